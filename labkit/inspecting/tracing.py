"""`trace`: run a kernel on the CPU engine, recording what each thread does, and report on it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from labkit.base.numba_internals.functions import Jitted
from labkit.inspecting import problems
from labkit.inspecting.banks import Banks
from labkit.inspecting.convergence import absent_lane_problem, convergence_problems
from labkit.inspecting.copies import ArgumentCopies, copy_arguments, named_arguments
from labkit.inspecting.display import TextReport, counted
from labkit.inspecting.divergence import Divergence
from labkit.inspecting.history import History
from labkit.inspecting.launches import KernelLaunch, launch_of
from labkit.inspecting.problems import Problem
from labkit.inspecting.records import Recording, TraceTooLong
from labkit.inspecting.sectors import Sectors
from labkit.inspecting.stepper.position import Position
from labkit.inspecting.stepper.replay import Replay
from labkit.inspecting.stepper.widget import Stepper
from labkit.runtime import CompileError, Failure, record
from labkit.wiring import Op

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_THREADS, MAX_ACCESSES, MAX_STEPS = 65_536, 500_000, 5_000_000
MAX_HISTORY, MAX_STEPPED_BYTES = 1_000_000, 32 * 2**20
_OTHER_BITS = 0x5555_5555_5555_5555  # Large and finite, as a float or an integer of either width.


@dataclass(frozen=True, eq=False, repr=False)
class Counts(TextReport):
    """How many accesses each thread made."""

    per_thread: np.ndarray

    @property
    def total(self) -> int:
        return int(self.per_thread.sum())

    @property
    def most(self) -> int:
        return int(self.per_thread.max())

    def __repr__(self) -> str:
        return f"{self.total:,} in all, and at most {self.most:,} by one thread"


class Trace(TextReport):
    """One traced launch: its `problems`, its `accesses`, and its `arrays` as the kernel left them."""

    def __init__(
        self, recording: Recording, before: ArgumentCopies | None, after: ArgumentCopies, found: list[Problem]
    ) -> None:
        self._recording, self._before = recording, before
        self.accesses, self.arrays, self.problems = recording.accesses, after.arrays, found
        self.blocks, self.threads = recording.blocks, recording.threads
        self.shapes, self.shared = recording.shapes, recording.shared

    @property
    def ok(self) -> bool:
        return not self.problems

    @property
    def complete(self) -> bool:
        """False if `truncate=True` cut the launch short."""
        failure = self._recording.log.failure
        return not failure or failure.kind in ("barrier", "error")

    @cached_property
    def not_finite(self) -> list[Problem]:
        """Where the first NaN and the first infinity came from, if there were any."""
        return problems.not_finite_notes(self._recording)

    def thread_name(self, thread: int) -> str:
        """For a thread that is counted through the launch, as in `accesses`."""
        return self._recording.name(thread)

    def history(self, thread: int | Sequence[int], block: int | Sequence[int] = 0) -> History:
        """The lines that one thread of a block ran, in order. Each step has `line`, `source` and `values`.

        >>> import labkit, numpy
        >>> from numba import cuda
        >>> @cuda.jit
        ... def double(x):
        ...     i = cuda.grid(1)
        ...     x[i] *= 2
        >>> labkit.trace(double, 2, 4, numpy.ones(8)).history(3, block=1)[0].values
        {'i': 7}
        """
        return History(self._recording, self._recording.thread_number(thread, block))

    def stepper(
        self,
        thread: int | Sequence[int] | None = None,
        block: int | Sequence[int] = 0,
        *,
        array: str | None = None,
        index: int | Sequence[int] = 0,
    ) -> Stepper:
        """A widget that steps through a thread, and shows its variables, its warp's, and the arrays.

        It opens at the start of `thread`, or at the step that last wrote `array[index]`. With neither, it
        opens at the first problem or NaN.
        """
        recording, found = self._recording, [*self.problems, *self.not_finite]
        if found and isinstance(found[0], problems.DoesNotCompile):
            raise ValueError(f"There is nothing to step through. {found[0].message}")
        if self._before is None:
            limit = f"{MAX_STEPPED_BYTES >> 20} MiB"
            raise TraceTooLong(f"The stepper takes at most {limit} of arguments. Trace a smaller input.")
        position = Position(recording, Replay(recording, self._before), found)
        position.thread = recording.thread_number(thread or 0, block)
        first = next((problem for problem in found if problem.thread is not None), None)
        if array is not None:
            position.go_to_writer(array, recording.element_number(array, index))
        elif thread is None and block == 0 and first:
            position.go_to_time(first.thread or 0, first.time)
        else:
            position.go(position.thread)
            if thread is None and found and found[0].kind == "never written":
                position.go_to_writer(found[0].array or "", found[0].elements[0])
        if not position.history:
            raise ValueError(f"The trace stopped before {recording.name(position.thread)} began.")
        return Stepper(position)

    @property
    def barriers(self) -> int:
        """The most barriers that one thread passed."""
        return max(self._recording.barriers.values(), default=0)

    def counts(self, array: str | None = None, kind: str | None = None, memory: str | None = None) -> Counts:
        """The accesses to one array, of one kind ("load", "store" or "atomic"), both, or all.

        `memory` is "global" or "shared". By default it is where `array` lies, or else global.
        """
        recording = self._recording
        memory = memory or ("shared" if array in recording.shared else "global")
        recording.check_selection(memory, array, kind)
        arrays = {array} if array else set(recording.arrays_in(memory))
        threads = [a.thread for a in self.accesses if a.array in arrays and kind in (None, a.kind)]
        return Counts(np.bincount(np.array(threads, int), minlength=recording.thread_count))

    @cached_property
    def sectors(self) -> Sectors:
        return Sectors(self._recording)

    @cached_property
    def banks(self) -> Banks:
        return Banks(self._recording)

    @cached_property
    def divergence(self) -> Divergence:
        return Divergence(self._recording)

    def figure(self, *arrays: str) -> "Figure":
        """A picture of which thread read and wrote which element, for the named arrays or all of them."""
        from labkit.inspecting.access_pictures import draw_accesses

        return draw_accesses(self._recording, self.problems, self._to_draw(arrays))

    def thread_figure(self, *threads: int, arrays: Iterable[str] | None = None) -> "Figure":
        """A picture of the arrays, with the cells that these threads read and wrote coloured in.

        Threads are counted through the launch, block by block and x fastest. The default is the busiest.
        """
        from labkit.inspecting.thread_pictures import draw_threads

        count = self._recording.thread_count
        if not all(isinstance(thread, int | np.integer) and 0 <= thread < count for thread in threads):
            raise ValueError(f"threads must be numbers from 0 to {count - 1}, but they are {threads}.")
        work = self.counts().per_thread + self.counts(memory="shared").per_thread
        names = self._to_draw(_names(arrays or ()))
        return draw_threads(self._recording, threads or (int(work.argmax()),), names)

    def _to_draw(self, arrays: Iterable[str]) -> list[str]:
        known = list(self._recording.shapes)
        if unknown := [name for name in arrays if name not in known]:
            raise ValueError(f"arrays must be among {known}, but got {unknown}.")
        if not known:
            raise ValueError(f"{self._recording.kernel} has no arrays to draw.")
        return list(arrays) or known

    def __repr__(self) -> str:
        size = self._recording.block_size
        launch = f"{counted(self._recording.thread_count // size, 'block')} of {counted(size, 'thread')}"
        verdict = counted(len(self.problems), "problem") if self.problems else "no problems"
        lines = [f"{self._recording.kernel}, traced on {launch}: {verdict}"]
        lines[0] += " so far (it was cut short)" * (not self.complete)
        lines += [f"- {problem}".replace("\n", "\n    ") for problem in (*self.problems, *self.not_finite)]
        return "\n".join(lines)


def trace(
    kernel: Jitted | Op,
    blocks: object = ...,
    threads: object = ...,
    /,
    *args: object,
    outputs: Iterable[str] | None = None,
    shared_bytes: int = 0,
    history_block: int | None = None,
    truncate: bool = False,
    **inputs: object,
) -> Trace:
    """Run a `@cuda.jit` kernel on the CPU, on copies of `args`, and look for bad indices, races and gaps.

    Call it as `trace(kernel, blocks, threads, *args)`, like `launch`, or as `trace(op, *inputs)`.

    Args:
        outputs: The parameters that must be written in full. By default they are those that a kernel stores
            to without reading what the caller put there, or those that an op makes with `torch.empty`.
        history_block: Keep only this block's steps, for a launch that has too many.
        truncate: Trace a launch that passes a limit up to there. Its trace is then not `complete`.
        inputs: An op's inputs, by name.

    >>> import torch
    >>> from numba import cuda
    >>> import labkit
    >>> @cuda.jit
    ... def total(x, out):
    ...     out[0] += x[cuda.grid(1)]
    >>> result = labkit.trace(total, 1, 4, torch.ones(4), torch.zeros(1))
    >>> [problem.kind for problem in result.problems]
    ['write-write race']
    >>> result.counts("x", "load")
    4 in all, and at most 1 by one thread
    """
    launch = launch_of(kernel, (blocks, threads, *args), inputs, shared_bytes)
    return trace_launch(launch, outputs, history_block, truncate)


def trace_launch(
    launch: KernelLaunch,
    outputs: Iterable[str] | None,
    history_block: int | None = None,
    truncate: bool = False,
) -> Trace:
    shape, function = (launch.blocks, launch.threads), launch.kernel.py_func
    named = named_arguments(function, launch.args)
    copies = copy_arguments(named)
    recording = Recording(function.__name__, *shape, copies.arrays)
    if recording.thread_count > MAX_THREADS and not truncate:
        raise TraceTooLong(
            f"The tracer runs at most {MAX_THREADS:,} threads, but blocks and threads ask for "
            f"{recording.thread_count:,}. Trace a smaller input."
        )
    names = None if outputs is None else _names(outputs)
    if not all(isinstance(name, str) and name in copies.arrays for name in names or ()):
        raise ValueError(
            f"outputs must hold names of array parameters, out of {list(copies.arrays)}, "
            f"but it is {outputs!r}."
        )
    recording.unset = {named[at][0]: mask for at, mask in (launch.unset or {}).items() if mask.any()}
    limits = {"max_accesses": MAX_ACCESSES, "max_steps": MAX_STEPS, "max_threads": MAX_THREADS}
    run = partial(
        record, launch.kernel, *shape, shared_bytes=launch.shared_bytes, max_history=MAX_HISTORY, **limits
    )
    try:
        log = run(*copies.args, history_block=history_block)
    except CompileError as error:
        return Trace(recording, None, copies, [problems.DoesNotCompile(str(error))])
    is_cut = log.failure and log.failure.kind not in ("barrier", "error")
    stopped = [_failure_problem(recording, log.failure)] if log.failure and not (is_cut and truncate) else []
    recording.read(log, copies.addresses)
    found = [*problems.index_problems(recording), *convergence_problems(function, recording)]
    found += [*problems.race_problems(recording), *stopped]
    if not stopped:  # After a stop, what is missing proves nothing.
        found += problems.uninitialised_problems(recording)
    if launch.unset is None:  # What a bare kernel's outputs held is of no account, and is often garbage.
        overwritten = [name for name in problems.default_outputs(recording) if names is None or name in names]
        recording.unset = _all_of(overwritten, recording)
    if not log.failure:
        to_write = recording.unset if names is None else _all_of(names, recording)
        found += problems.unwritten_problems(recording, to_write)
    if log.absent_lanes and not log.failure:  # That is harmless if other bits there give the same results.
        other = copy_arguments(named)
        run(*other.args, undefined=_OTHER_BITS, prints=False)
        if any(other.arrays[name].tobytes() != array.tobytes() for name, array in copies.arrays.items()):
            found.append(absent_lane_problem(recording))
    is_small = sum(array.nbytes for array in copies.arrays.values()) <= MAX_STEPPED_BYTES
    return Trace(recording, copy_arguments(named) if is_small else None, copies, found)


def _failure_problem(recording: Recording, failure: Failure) -> Problem:
    """Why the launch stopped early. A limit is no fault of the kernel's, so it raises instead."""
    thread, where = recording.name(failure.thread), f"\n{failure.site}"
    if failure.kind in ("barrier", "error"):
        text = (
            failure.message
            if failure.kind == "barrier"
            else f"{thread} raised {failure.message.rstrip('.')}.{where}"
        )
        return Problem(failure.kind, None, text, (), failure.thread, failure.time)
    limit = (
        f"records at most {MAX_ACCESSES:,} array accesses"
        if failure.kind == "accesses"
        else f"runs at most {MAX_STEPS:,} tests and turns of loops"
    )
    raise TraceTooLong(
        f"The tracer {limit}, and {thread} passed that. "
        f"Look for a loop that never ends, or trace a smaller input.{where}"
    )


def _all_of(arrays: Iterable[str], recording: Recording) -> dict[str, np.ndarray]:
    return {name: np.broadcast_to(True, math.prod(recording.shapes[name])) for name in arrays}


def _names(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
