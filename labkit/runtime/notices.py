"""Saying that a kernel is compiling, once that has taken long enough to look like a hang."""

import contextlib
import contextvars
import sys
import threading
import time
from collections.abc import Iterator

from labkit.base.frontend import Frontend, current_frontend

PATIENCE_SECONDS = 2.0
# `check` compiles a kernel for a launch, for a trace and in float64, and one notice stands for them all.
SILENT_SECONDS = 60.0
_silent_until: dict[str, float] = {}  # By the kernel's name.


@contextlib.contextmanager
def compiling_notice(name: str) -> Iterator[None]:
    frontend = current_frontend()
    # In a batch nobody is waiting, and saved output should not depend on the clock.
    if frontend is Frontend.BATCH or time.monotonic() < _silent_until.get(name, 0):
        yield
        return

    def say() -> None:
        _silent_until[name] = time.monotonic() + SILENT_SECONDS
        # A notebook shows stderr as an error.
        stream = sys.stderr if frontend is Frontend.SCRIPT else sys.stdout
        print(f"labkit: compiling {name}, once for these types.", file=stream, flush=True)

    # The context tells a notebook's kernel which cell the text belongs to.
    timer = threading.Timer(PATIENCE_SECONDS, contextvars.copy_context().run, [say])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
