"""Running a kernel's threads one at a time, in a fixed order."""

import math
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType, FunctionType
from typing import Any

import numpy as np

from labkit.inspecting.arguments import HostArray
from labkit.inspecting.arrays import copy_together, traced
from labkit.inspecting.device import Device, Rebinder
from labkit.inspecting.display import source_line
from labkit.inspecting.problems import Problem
from labkit.inspecting.records import Dim3, Recording, Site, TraceTooLong

MAX_THREADS = 65_536
MAX_LINES = 5_000_000


class _Unwind(BaseException):
    """Leaves a kernel from inside a barrier."""


@dataclass(eq=False)
class _Turn:
    """One CUDA thread on a Python thread of its own, which runs only while it holds the baton."""

    thread: int
    baton: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))
    waiting_at: Site | None = None
    vote: bool = False


class Run:
    """One pass over the launch, on copies of the arguments."""

    def __init__(
        self, function: FunctionType, blocks: Dim3, threads: Dim3, arguments: dict[str, Any]
    ) -> None:
        self.recording = Recording(blocks, threads)
        self.failure: Problem | None = None
        copies = copy_together({name: a for name, a in arguments.items() if isinstance(a, HostArray)})
        self.arrays = {name: values for name, (values, _) in copies.items()}
        self.recording.shapes = {name: values.shape for name, values in self.arrays.items()}
        self.recording.itemsizes = {name: values.itemsize for name, values in self.arrays.items()}
        self._args = [
            # numba types a Python float as float64, and it then widens any float32 that it meets.
            traced(self.recording, name, *copies[name])
            if name in copies
            else np.float64(a)
            if type(a) is float
            else a
            for name, a in arguments.items()
        ]
        rebinder = Rebinder(Device(self.recording, self._barrier))
        self._kernel, self._codes = rebinder.copy(function), rebinder.codes
        self.recording.entry = self._kernel.__code__
        self._lines = 0
        self._turn: _Turn | None = None
        self._votes: list[bool] = []
        self._baton_returned = threading.Semaphore(0)
        self._stopping = False
        self._refusal: BaseException | None = None

    def straight_through(self) -> bool:
        """Run each thread to its end. False as soon as one meets a barrier."""
        try:
            for thread in range(math.prod(self.recording.blocks) * self.recording.block_size):
                self.recording.thread = thread
                self._call_kernel()
                if self.failure:
                    break
        except _Unwind:
            return False
        return True

    def in_turns(self) -> None:
        """Run each block's threads up to a barrier, then all of them up to the next."""
        size = self.recording.block_size
        for block in range(math.prod(self.recording.blocks)):
            turns = [_Turn(block * size + within) for within in range(size)]
            workers = []
            self._stopping = False
            try:
                for turn in turns:
                    workers.append(threading.Thread(target=self._take_turns, args=(turn,), daemon=True))
                    workers[-1].start()
                self._pass_baton(turns)
            finally:
                self._stopping = True
                for turn, worker in zip(turns, workers, strict=False):
                    turn.baton.release()
                    if worker.is_alive():
                        worker.join()
            if self._refusal:
                raise self._refusal
            if self.failure:
                return

    def _pass_baton(self, turns: list[_Turn]) -> None:
        self.recording.barriers = 0
        while turns:
            for turn in turns:
                self._turn, self.recording.thread, turn.waiting_at = turn, turn.thread, None
                turn.baton.release()
                self._baton_returned.acquire()
                if self.failure or self._refusal:
                    return
            # A thread that has returned no longer takes part, as on Volta and later GPUs.
            turns = [turn for turn in turns if turn.waiting_at]
            if other := next((turn for turn in turns if turn.waiting_at != turns[0].waiting_at), None):
                first, second = (
                    f"{self.recording.name(t.thread)} ({t.waiting_at})" for t in (turns[0], other)
                )
                message = (
                    f"{first} and {second} wait at different barriers. Move the barrier out of the branch."
                )
                self.failure = Problem("barrier", None, message)
                return
            self._votes = [turn.vote for turn in turns]
            self.recording.barriers += 1

    def _take_turns(self, turn: _Turn) -> None:
        try:
            self._wait_for(turn)
            self._call_kernel()
        except _Unwind:
            pass
        except BaseException as error:
            self._refusal = error
        finally:
            if not self._stopping:
                self._baton_returned.release()

    def _wait_for(self, turn: _Turn) -> None:
        turn.baton.acquire()
        if self._stopping:
            raise _Unwind

    def _barrier(self, vote: bool) -> list[bool]:
        turn = self._turn
        if turn is None:
            raise _Unwind
        turn.waiting_at, turn.vote = self.recording.site(), vote
        self._lines += 50  # A change of thread costs about as much time as 50 lines.
        self._baton_returned.release()
        self._wait_for(turn)
        return self._votes

    def _call_kernel(self) -> None:
        debugger = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            with np.errstate(all="ignore"):
                result = self._kernel(*self._args)
            if result is not None:
                raise TypeError("a kernel cannot return a value; store it in an output array")
        except (TraceTooLong, NotImplementedError):
            raise
        except Exception as error:
            self.failure = Problem("error", None, self._describe(error))
        finally:
            sys.settrace(debugger)

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> Callable | None:
        """Follow the kernel and whatever it calls, but not the tracer's own arrays and barriers."""
        if frame.f_globals.get("__package__") == __package__:
            return None
        from_kernel = frame.f_back is not None and frame.f_back.f_trace == self._on_line
        return self._on_line if from_kernel or frame.f_code in self._codes else None

    def _on_line(self, frame: FrameType, event: str, arg: Any) -> Callable:
        """Counting lines stops a loop that touches no array, at the same point on every machine."""
        self._lines += 1
        if self._lines > MAX_LINES:
            thread = self.recording.name(self.recording.thread)
            raise TraceTooLong(
                f"The tracer runs at most {MAX_LINES:,} lines, and {thread} passed that in "
                f"{frame.f_code.co_name}. Look for a loop that never ends, or trace a smaller input."
            )
        return self._on_line

    def _describe(self, error: Exception) -> str:
        message = f"{self.recording.name(self.recording.thread)} raised {type(error).__name__}: {error}."
        places = [
            (f.f_code, line) for f, line in traceback.walk_tb(error.__traceback__) if f.f_code in self._codes
        ]
        if places:
            code, line = places[-1]
            message += f"\n{Site(0, code.co_name, line, source_line(code.co_filename, line))}"
        return message


def run(function: FunctionType, blocks: Dim3, threads: Dim3, arguments: dict[str, Any]) -> Run:
    if (count := math.prod(blocks) * math.prod(threads)) > MAX_THREADS:
        raise TraceTooLong(
            f"The tracer runs at most {MAX_THREADS:,} threads, but blocks and threads ask for {count:,}. "
            "Trace a smaller input."
        )
    attempt = Run(function, blocks, threads, arguments)
    if not attempt.straight_through():
        attempt = Run(function, blocks, threads, arguments)
        attempt.in_turns()
    return attempt
