"""Saying that a kernel is compiling, once that has taken long enough to look like a hang."""

import contextlib
import contextvars
import sys
import threading
from collections.abc import Iterator

from labkit.base.frontend import Frontend, current_frontend

PATIENCE_SECONDS = 2.0


@contextlib.contextmanager
def compiling_notice(name: str) -> Iterator[None]:
    frontend = current_frontend()
    if frontend is Frontend.BATCH:  # Nobody is waiting, and saved output should not depend on the clock.
        yield
        return

    def say() -> None:
        # A notebook shows stderr as an error.
        stream = sys.stderr if frontend is Frontend.SCRIPT else sys.stdout
        print(
            f"labkit: compiling {name}, which happens once for these argument types.", file=stream, flush=True
        )

    # The context tells a notebook's kernel which cell the text belongs to.
    timer = threading.Timer(PATIENCE_SECONDS, contextvars.copy_context().run, [say])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
