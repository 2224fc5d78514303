"""A line that says how far a long audit has got. A short one shows nothing."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from labkit.base.frontend import Frontend, current_frontend

QUIET_SECONDS = 3.0


@contextmanager
def progress_line(enabled: bool) -> Iterator[Callable[[str], None]]:
    """Yield a function that shows a text. A notebook or a terminal keeps one line, and clears it."""
    began, shown = time.monotonic(), False
    write = _writer()

    def show(text: str) -> None:
        nonlocal shown
        if enabled and time.monotonic() - began >= QUIET_SECONDS:
            shown = True
            write(text)

    try:
        yield show
    finally:
        if shown:
            write("")


def _writer() -> Callable[[str], object]:
    if (frontend := current_frontend()) is Frontend.BATCH:  # Saved outputs must not vary.
        return lambda text: None
    if frontend is not Frontend.SCRIPT:
        from IPython.display import DisplayHandle

        handle = DisplayHandle()
        methods = iter([handle.display])
        return lambda text: next(methods, handle.update)({"text/plain": text}, raw=True)
    if sys.stderr and sys.stderr.isatty():
        return lambda text: print(f"\r{text:<78.78}\r", end="", file=sys.stderr, flush=True)
    return lambda text: text and print(text, file=sys.stderr, flush=True)
