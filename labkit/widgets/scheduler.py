"""One queue that runs plots in short steps on the kernel's own event loop.

A blocking cell never sees a click on Stop, and a worker thread's timings suffer while the main thread draws.
Between two steps the kernel is free to handle clicks and to run other cells. A click would wait behind
every cell that is running or queued, as under Run All, so the controls are disabled until there is none.
"""

import asyncio
import contextvars
import functools
import math
import signal
import threading
import time
from collections.abc import Callable
from typing import Protocol

from labkit.base.frontend import current_request, shell

PAUSE_SECONDS = 0.01
# An interrupt is a signal and a drag is a message, so the interrupt can overtake a drag that came before it.
OVERTAKING_SECONDS = 0.25
# A queued cell starts within this many turns of the loop after the one before it.
TURNS_BETWEEN_CELLS = 4


class Job(Protocol):
    def advance(self) -> None:
        """Do one short step, and leave the queue after the last."""

    def stop(self) -> None:
        """Give up and leave the queue."""

    def report(self, message: str) -> None:
        """Show this status."""


class Scheduler:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._queue: list[Job] = []
        self._cleanups: dict[str, list[Callable[[], None]]] = {}
        self._tick_is_due = False
        self._in_step = False
        self._interrupted_at = -math.inf
        self._is_blocked = "code" in current_request()["content"]  # By a cell, if one makes the first plot.
        self._on_blocked: list[Callable[[bool], None]] = []
        self._unblocking: asyncio.TimerHandle | None = None

    def post(self, action: Callable[..., None], *args: object) -> None:
        """Run `action` on the loop, between steps. Safe from any thread, and from a signal handler."""
        self._loop.call_soon_threadsafe(action, *args)

    def post_start(self, start: Callable[..., None], *args: object, dragged: bool = False) -> None:
        """`post` an action that starts a job. An interrupt that comes before its turn still stops the job."""
        asked_at = time.monotonic() - OVERTAKING_SECONDS * dragged

        def start_unless_interrupted() -> None:
            start(*args)
            if self._interrupted_at > asked_at:
                self.stop_all()

        self.post(start_unless_interrupted)

    def add(self, job: Job, *, first: bool = False) -> None:
        self.remove(job)
        self._queue.insert(0 if first else len(self._queue), job)
        self._schedule()

    def remove(self, job: Job) -> None:
        if job in self._queue:
            self._queue.remove(job)

    def stop_all(self) -> None:
        for job in list(self._queue):
            job.stop()

    def when_cell_is_replaced(self, cleanup: Callable[[], None]) -> None:
        """Call `cleanup` when the running cell is run again, or is found to have been deleted."""
        if cell := current_request().get("metadata", {}).get("cellId"):
            self._cleanups.setdefault(cell, []).append(cleanup)

    def when_blocked(self, tell: Callable[[bool], None]) -> None:
        """Tell whether cells keep clicks from being heard: now, and whenever that changes."""
        self._on_blocked.append(tell)
        self.when_cell_is_replaced(lambda: self._on_blocked.remove(tell))
        tell(self._is_blocked)

    def _block(self, is_blocked: bool) -> None:
        if is_blocked != self._is_blocked:
            self._is_blocked = is_blocked
            for tell in self._on_blocked:
                tell(is_blocked)

    def _unblock_after(self, turns: int) -> None:
        if turns:
            self._unblocking = self._loop.call_later(PAUSE_SECONDS, self._unblock_after, turns - 1)
        else:
            self._block(False)
            self._schedule()

    def before_cell(self, _: object) -> None:
        if self._unblocking:
            self._unblocking.cancel()
            self._unblocking = None
        self._block(True)
        metadata = current_request().get("metadata", {})
        for cell in [metadata.get("cellId"), *metadata.get("deletedCells", [])]:
            for cleanup in self._cleanups.pop(cell, []):
                cleanup()
        for job in self._queue:
            job.report("Waiting for a cell to finish")

    def after_cell(self, result: object) -> None:
        self._unblock_after(TURNS_BETWEEN_CELLS)
        if isinstance(getattr(result, "error_in_exec", None), KeyboardInterrupt):
            self._obey_interrupt()

    def _schedule(self) -> None:
        if not self._tick_is_due:
            self._tick_is_due = True
            # An empty context, so that one plot's context variables never reach another's steps.
            contextvars.Context().run(self._loop.call_later, PAUSE_SECONDS, self._tick)

    def _tick(self) -> None:
        self._tick_is_due = False
        self._listen_for_interrupt()
        # Just after a cell, a step would hold up the next cell, or else the enabling of Stop.
        if not self._queue or (self._is_blocked and self._unblocking):
            return
        for job in self._queue[1:]:
            job.report("Waiting for another plot to finish")
        try:
            self._in_step = True
            self._queue[0].advance()
            self._in_step = False
        except KeyboardInterrupt:
            self._obey_interrupt()
        finally:
            self._in_step = False
            self._schedule()

    def _listen_for_interrupt(self) -> None:
        """Between cells ipykernel ignores SIGINT. Keep it from now on: a drag can start a job at any time."""
        handler = signal.getsignal(signal.SIGINT)
        if handler is signal.SIG_IGN and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, self._interrupt)
        elif handler is signal.default_int_handler:  # A cell has it just now.
            self._schedule()

    def _obey_interrupt(self) -> None:
        self.stop_all()
        self._interrupted_at = time.monotonic()

    def _interrupt(self, *_: object) -> None:
        # Raised anywhere but in a step, KeyboardInterrupt would break the kernel's own code.
        self.post(self._obey_interrupt)
        if self._in_step:
            self._in_step = False
            raise KeyboardInterrupt


@functools.cache
def kernel_scheduler() -> Scheduler:
    """The scheduler of the running Jupyter kernel."""
    scheduler = Scheduler(shell().kernel.io_loop.asyncio_loop)
    shell().events.register("pre_run_cell", scheduler.before_cell)
    shell().events.register("post_run_cell", scheduler.after_cell)
    return scheduler
