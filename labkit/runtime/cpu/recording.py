"""Running a kernel on one core, with a log of what each thread did."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

import numpy as np
from numpy.lib.array_utils import byte_bounds

from labkit.runtime.cpu.building import Build
from labkit.runtime.cpu.driver import shared_extent
from labkit.runtime.cpu.hooks import ROW_WORDS, Row
from labkit.runtime.cpu.host import Host, unravel
from labkit.runtime.cpu.running import run_in_phases
from labkit.runtime.cpu.state import Launch, Site, Wait
from labkit.runtime.geometry import Dim3

_LOG_ROWS = 2**14
_ACCESSES = {Row.LOAD: "load", Row.STORE: "store", Row.ATOMIC: "atomic"}
_SYNCS = {Wait.BLOCK: "barrier", Wait.GRID: "grid", Wait.SYNCWARP: "syncwarp"}


@dataclass(eq=False)
class Memory:
    """An argument ("global"), a shared array or a local one.

    `start` is the host address of an argument's first element, or a shared array's offset in shared memory.
    """

    name: str
    space: str
    shape: tuple[int, ...]
    itemsize: int
    start: int


class Access(NamedTuple):
    """`element` is row-major, and `offset` is in bytes from element 0.

    `turn` is equal for two threads when they are in the same turn of every loop around the access.
    """

    thread: int
    kind: str
    memory: Memory
    element: int
    offset: int
    size: int
    site: Site
    turn: int


class Sync(NamedTuple):
    """A thread passes a "barrier", "grid", "syncwarp" or other "warp" operation, with these `lanes`."""

    thread: int
    kind: str
    site: Site
    lanes: int


class BadIndex(NamedTuple):
    thread: int
    fault: str  # "out of range" or "negative index"
    kind: str
    memory: Memory
    element: int
    indices: tuple[int, ...]
    shape: tuple[int, ...]
    site: Site


class Failure(NamedTuple):
    kind: str  # "barrier", "error", or the limit that was passed: "accesses" or "steps"
    thread: int
    site: Site
    message: str


@dataclass(eq=False)
class Record:
    """What `record` saw. `branches` has a row (thread, site number, taken, turn) for each test."""

    sites: list[Site]
    memories: list[Memory] = field(default_factory=list)
    events: list[Access | Sync] = field(default_factory=list)
    bad_indices: list[BadIndex] = field(default_factory=list)
    branches: np.ndarray = field(default_factory=lambda: np.empty((0, 4), np.int64))
    failure: Failure | None = None


class _Stop(Exception):
    pass


def _arrays(name: str, value: object) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(value, np.ndarray):
        yield name, value
    elif isinstance(value, tuple):
        for position, item in enumerate(value):
            yield from _arrays(f"{name}[{position}]", item)


class _Layout:
    """Finds which element of an array lies at an offset."""

    def __init__(self, memory: Memory, array: np.ndarray | None = None) -> None:
        self.memory, self.size = memory, math.prod(memory.shape)
        self.plain = array is None or array.flags.c_contiguous
        self.low, self.high = 0, self.size * memory.itemsize
        if array is not None and not self.plain:
            self.low, self.high = (bound - memory.start for bound in byte_bounds(array))
            steps = [math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim)]
            axes = zip(array.strides, array.shape, steps, strict=True)
            self.axes = sorted(axes, key=lambda axis: -abs(axis[0]))

    def element(self, offset: int, guess: int = -1) -> int | None:
        """Where elements overlap, only the index that the kernel used can tell. That is the `guess`."""
        if self.plain:
            return offset // self.memory.itemsize
        if 0 <= guess < self.size and offset == sum(
            guess // step % n * stride for stride, n, step in self.axes
        ):
            return guess
        rest, element = offset - self.low, 0
        for stride, size, step in self.axes:
            if stride:
                index = min(rest // abs(stride), size - 1)
                rest -= index * abs(stride)
                element += step * (index if stride > 0 else size - 1 - index)
        return element if rest < self.memory.itemsize else None


class Recorder(Host):
    def __init__(
        self, build: Build, grid: Dim3, block: Dim3, shared_bytes: int, limits: tuple[int, int]
    ) -> None:
        self.max_accesses, self.max_steps = limits
        self.fuel = min(self.max_steps, 2**16)
        super().__init__(build, grid, block, shared_bytes, {})
        self.log = np.empty((_LOG_ROWS, ROW_WORDS), np.int64)
        self.words[Launch.log], self.words[Launch.log_rows] = self.log.ctypes.data, _LOG_ROWS
        self.record = Record(build.facts.sites)
        self.layouts: dict[int, _Layout] = {}
        self.arguments: list[int] = []
        # For each thread, where its shared and local arrays start, by their numbers.
        self.starts: dict[int, dict[int, int]] = {}
        self.branches = [self.record.branches]
        self.accesses = self.branch_tests = self.turns = self.syncs = 0

    def record_launch(self, function: Callable, args: tuple[object, ...]) -> Record:
        self._number_memories(inspect.signature(function).bind(*args).arguments)
        blocks = math.prod(self.grid)
        try:
            if self.build.syncs_grid:
                run_in_phases(self, lambda *phase: self.run(0, blocks, args, *phase))
            else:
                self.run(0, blocks, args)
            self._read_log()
        except _Stop:
            pass
        self.record.branches = np.concatenate(self.branches)
        return self.record

    def _number_memories(self, arguments: dict[str, object]) -> None:
        facts, dynamic_bytes = self.build.facts, self.words[Launch.shared_bytes]
        arrays = [found for name, value in arguments.items() for found in _arrays(name, value)]
        for number, (name, array) in enumerate(arrays, len(facts.allocations) + 1):
            self.layouts[number] = _Layout(
                Memory(name, "global", array.shape, array.itemsize, array.ctypes.data), array
            )
            self.arguments.append(number)
        for number, (name, space, shape, itemsize, start) in enumerate(facts.allocations, 1):
            if start is None:
                start, shape = shared_extent(facts.shared_bytes, 0)[0], (dynamic_bytes // itemsize,)
            while any(layout.memory.name == name for layout in self.layouts.values()):
                name += "'"
            self.layouts[number] = _Layout(Memory(name, space, shape, itemsize, start))
        self.record.memories = [layout.memory for layout in self.layouts.values()]

    def _start_of(self, number: int, thread: int) -> int:
        memory = self.layouts[number].memory
        return memory.start if memory.space == "global" else self.starts[thread][number]

    def _number_at(self, address: int, thread: int) -> int:
        """For an access that numba's own code made, which does not say whose memory it is."""
        for number in (*reversed(self.starts.get(thread, ())), *self.arguments):
            layout, offset = self.layouts[number], address - self._start_of(number, thread)
            if layout.low <= offset < layout.high and layout.element(offset) is not None:
                return number
        return 0

    def _read_log(self) -> None:
        rows, sites, events = self.log[: self.words[Launch.logged]], self.record.sites, self.record.events
        self.words[Launch.logged] = 0
        is_branch = rows[:, 0] == Row.BRANCH
        self.branches.append(rows[is_branch][:, [2, 1, 5, 3]])
        self.branch_tests += len(self.branches[-1])
        for kind, site, thread, turn, number, value, size, guess in rows[~is_branch].tolist():
            if kind in _ACCESSES:
                if layout := self.layouts.get(number := number or self._number_at(value, thread)):
                    self._count_access(thread, sites[site])
                    offset = value - self._start_of(number, thread)
                    element = layout.element(offset, guess) or 0
                    events.append(
                        Access(
                            thread, _ACCESSES[kind], layout.memory, element, offset, size, sites[site], turn
                        )
                    )
            elif kind == Row.ALLOCATE:
                starts = self.starts.setdefault(thread, {})
                starts.pop(number, None)  # The newest goes last: it may reuse the stack of an older one.
                starts[number] = value
            else:
                events.append(
                    Sync(thread, _SYNCS.get(size, "warp"), sites[site], value if size > Wait.GRID else 0)
                )
                self.syncs += 1
        # A barrier counts as several steps, since its event takes as much memory as several tests.
        if self.branch_tests + 4 * self.syncs > self.max_steps:
            self._stop("steps", int(rows[-1, 2]), sites[rows[-1, 1]])

    def _count_access(self, thread: int, site: Site) -> None:
        self.accesses += 1
        if self.accesses > self.max_accesses:
            self._stop("accesses", thread, site)

    def _stop(self, kind: str, thread: int, site: Site, message: str = "") -> NoReturn:
        self.record.failure = Failure(kind, thread, site, message)
        raise _Stop

    def _running_thread(self) -> int:
        return self.words[Launch.block] * math.prod(self.block) + self.words[Launch.rank]

    def thread_name(self, rank: int | None = None, block: int | None = None) -> str:
        """As `trace` names a thread, without the axes that the launch does not use."""

        def position(number: int, shape: Dim3) -> object:
            x, y, z = unravel(number, shape)
            return (x, y, z) if shape[2] > 1 else (x, y) if shape[1] > 1 else x

        return f"thread {position(rank or 0, self.block)} of block {position(block or 0, self.grid)}"

    # The kernel's messages.

    def log_is_full(self, site: Site, values: Sequence[int]) -> None:
        self._read_log()

    def pause(self, site: Site, values: Sequence[int]) -> None:
        self.turns += self.fuel + 1
        if self.turns > self.max_steps:
            self._read_log()
            self._stop("steps", self._running_thread(), site)

    def bad_index(
        self, site: Site, values: Sequence[int], kind: str, name: str, axes: list[int], ndim: int
    ) -> None:
        self._read_log()
        thread, (number, address, outside, *rest) = self._running_thread(), values
        shape, strides, indices = (
            tuple(part) for part in (rest[:ndim], rest[ndim : 2 * ndim], rest[2 * ndim :][: len(axes)])
        )
        self._count_access(thread, site)
        wrapped = [
            index + shape[axis] * (-shape[axis] <= index < 0)
            for axis, index in zip(axes, indices, strict=True)
        ]
        element = sum(index * math.prod(shape[axis + 1 :]) for axis, index in zip(axes, wrapped, strict=True))
        if layout := self.layouts.get(number or self._number_at(address, thread)):
            memory = layout.memory
            if shape != memory.shape:
                offset = address - self._start_of(number or self._number_at(address, thread), thread)
                step = sum(index * strides[axis] for axis, index in zip(axes, wrapped, strict=True))
                element = (
                    layout.element(offset + step) or 0
                    if layout.plain
                    else (layout.element(offset) or 0) + element
                )
        else:
            memory = Memory(name or "an array", "constant", shape, 0, address)
        fault = "out of range" if outside else "negative index"
        self.record.bad_indices.append(BadIndex(thread, fault, kind, memory, element, indices, shape, site))

    def raised(self, site: Site, values: Sequence[int], kind: type[BaseException], args: tuple) -> NoReturn:
        self._read_log()
        self._stop(
            "error", self._running_thread(), site, f"{kind.__name__}: {kind(*args)}".removesuffix(": ")
        )

    def stuck(self, thread: int, site: Site, text: str) -> NoReturn:
        self._read_log()
        self._stop("barrier", thread, site, text)
