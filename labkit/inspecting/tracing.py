"""`trace`: run a kernel on the CPU engine, recording what each thread does, and report on it."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from labkit.inspecting import problems
from labkit.inspecting.banks import Banks
from labkit.inspecting.copies import copy_arguments, kernel_function, named_arguments
from labkit.inspecting.display import Report, counted
from labkit.inspecting.divergence import Divergence
from labkit.inspecting.problems import Problem
from labkit.inspecting.records import Recording, TraceTooLong
from labkit.inspecting.sectors import Sectors
from labkit.runtime import CompileError, launch_shape, record

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_THREADS, MAX_ACCESSES, MAX_STEPS = 65_536, 500_000, 5_000_000


@dataclass(frozen=True, eq=False, repr=False)
class Counts(Report):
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


class Trace(Report):
    """One traced launch: its `problems`, its `accesses`, and its `arrays` as the kernel left them."""

    def __init__(
        self, kernel: str, recording: Recording, arrays: dict[str, np.ndarray], found: list[Problem]
    ) -> None:
        self._kernel, self._recording = kernel, recording
        self.accesses, self.arrays, self.problems = recording.accesses, arrays, found
        self.shapes, self.shared = recording.shapes, recording.shared

    @property
    def ok(self) -> bool:
        return not self.problems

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
        return Sectors(self._kernel, self._recording)

    @cached_property
    def banks(self) -> Banks:
        return Banks(self._kernel, self._recording)

    @cached_property
    def divergence(self) -> Divergence:
        return Divergence(self._kernel, self._recording)

    def figure(self, *arrays: str) -> "Figure":
        """A picture of which thread read and wrote which element, for the named arrays or all of them."""
        from labkit.inspecting.access_pictures import draw_accesses

        return draw_accesses(self._kernel, self._recording, self.problems, self._to_draw(arrays))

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
        return draw_threads(self._kernel, self._recording, threads or (int(work.argmax()),), names)

    def _to_draw(self, arrays: Iterable[str]) -> list[str]:
        known = list(self._recording.shapes)
        if unknown := [name for name in arrays if name not in known]:
            raise ValueError(f"arrays must be among {known}, but got {unknown}.")
        if not known:
            raise ValueError(f"{self._kernel} has no arrays to draw.")
        return list(arrays) or known

    def __repr__(self) -> str:
        size = self._recording.block_size
        launch = f"{counted(self._recording.thread_count // size, 'block')} of {counted(size, 'thread')}"
        verdict = counted(len(self.problems), "problem") if self.problems else "no problems"
        lines = [f"{self._kernel}, traced on {launch}: {verdict}"]
        lines += [f"- {problem}".replace("\n", "\n    ") for problem in self.problems]
        return "\n".join(lines)


def trace(
    kernel: Any,
    blocks: Any,
    threads: Any,
    *args: Any,
    outputs: Iterable[str] | None = None,
    shared_bytes: int = 0,
) -> Trace:
    """Run a `@cuda.jit` kernel on the CPU, on copies of `args`, and look for bad indices, races and gaps.

    The arguments are `launch`'s. `outputs` names the parameters that must be written in full. By default they
    are those that the kernel stores to without reading what the caller put there.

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
    function, shape = kernel_function(kernel), launch_shape(blocks, threads)
    copies = copy_arguments(named_arguments(function, args))
    recording = Recording(*shape, copies.arrays)
    if recording.thread_count > MAX_THREADS:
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
    limits = {"max_accesses": MAX_ACCESSES, "max_steps": MAX_STEPS}
    try:
        log = record(kernel, *shape, *copies.args, shared_bytes=shared_bytes, **limits)
    except CompileError as error:
        return Trace(function.__name__, recording, copies.arrays, [problems.DoesNotCompile(str(error))])
    stopped = log.failure and _failure_problem(recording, log.failure)
    recording.read(log, copies.addresses)
    found = [*problems.index_problems(recording), *problems.race_problems(recording)]
    if stopped:  # What is missing then proves nothing.
        found.append(stopped)
    else:
        found += problems.uninitialised_problems(recording)
        found += problems.unwritten_problems(
            recording, problems.default_outputs(recording) if names is None else names
        )
    return Trace(function.__name__, recording, copies.arrays, found)


def _failure_problem(recording: Recording, failure: Any) -> Problem:
    """Why the launch stopped early. A limit is no fault of the kernel's, so it raises instead."""
    if failure.kind == "barrier":
        return Problem("barrier", None, failure.message)
    thread, where = recording.name(failure.thread), f"\n{failure.site}" if failure.site else ""
    if failure.kind == "error":
        return Problem("error", None, f"{thread} raised {failure.message.rstrip('.')}.{where}")
    limit = (
        f"records at most {MAX_ACCESSES:,} array accesses"
        if failure.kind == "accesses"
        else f"runs at most {MAX_STEPS:,} tests and turns of loops"
    )
    raise TraceTooLong(
        f"The tracer {limit}, and {thread} passed that. "
        f"Look for a loop that never ends, or trace a smaller input.{where}"
    )


def _names(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
