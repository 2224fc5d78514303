"""Running a kernel on one core, with a log of what each thread did."""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.lib.array_utils import byte_bounds

from labkit.runtime.cpu.building import Build
from labkit.runtime.cpu.driver import shared_extent
from labkit.runtime.cpu.hooks import ROW_WORDS
from labkit.runtime.cpu.host import Host, unravel
from labkit.runtime.cpu.running import run_in_phases
from labkit.runtime.cpu.state import Control, Message, Site, Wait
from labkit.runtime.geometry import Dim3

_LOG_ROWS = 2**14
_SYNCS = {Wait.BLOCK: "barrier", Wait.GRID: "grid", Wait.ACTIVE: "activemask"}
_ACCESSES, _STEPS = ("load", "store", "atomic"), ("line", "variable", "exit")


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


class LoggedAccess(NamedTuple):
    """`element` is row-major, and `offset` is in bytes from element 0.

    `iteration` is equal for two threads when they are in the same iteration of every loop around the access.
    `time` is its row's number in the log. `value` is what the element then held, or None for a whole record.
    """

    thread: int
    kind: str
    memory: Memory
    element: int
    offset: int
    size: int
    site: Site
    iteration: int
    time: int
    value: np.generic | None


class Sync(NamedTuple):
    """A thread passes a "barrier", "grid", "syncwarp", "shuffle", "vote", "match" or "activemask"."""

    thread: int
    kind: str
    site: Site
    iteration: int
    time: int
    kernel_line: int  # In a device function, the line of the kernel that calls it.
    lanes: int  # Of a warp operation: those that took part, and those that its mask named.
    mask: int


class NotFinite(NamedTuple):
    """An operation gives a NaN that no operand was, or an infinity from finite numbers."""

    thread: int
    site: Site
    time: int
    value: float
    dtype: str
    operands: list[float]  # Empty if it has more than two.


class BadIndex(NamedTuple):
    thread: int
    fault: str  # "out of range" or "negative index"
    kind: str
    memory: Memory
    element: int
    indices: tuple[int, ...]
    shape: tuple[int, ...]
    site: Site
    time: int


class Failure(NamedTuple):
    kind: str  # "barrier", "error", or the limit that was passed: "accesses", "steps" or "threads"
    thread: int
    site: Site
    message: str
    time: int


@dataclass(eq=False)
class Record:
    """What `record` saw. `branches` has a row (thread, site number, taken, iteration) for each test.

    `steps` has a row (time, probe, thread, iteration, data, data) for each "line" that a thread began, each
    "variable" that it set and its "exit". The probe is a position in `probes`.
    """

    sites: list[Site]
    probes: list[Message]
    memories: list[Memory] = field(default_factory=list)
    events: list[LoggedAccess | Sync] = field(default_factory=list)
    bad_indices: list[BadIndex] = field(default_factory=list)
    branches: np.ndarray = field(default_factory=lambda: np.empty((0, 4), np.int64))
    steps: np.ndarray = field(default_factory=lambda: np.empty((0, 6), np.int64))
    has_all_steps: bool = True
    exits: dict[int, Site] = field(default_factory=dict)  # By thread.
    not_finite: dict[bool, NotFinite] = field(default_factory=dict)  # The first NaN (True) and infinity.
    # Each shuffle that read a lane which took no part: the first thread to do so, the lane, and the time.
    absent_lanes: dict[Site, tuple[int, int, int]] = field(default_factory=dict)
    failure: Failure | None = None


class _Stop(Exception):
    pass


def _arrays(name: str, value: object) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(value, np.ndarray):
        yield name, value
    elif isinstance(value, tuple):
        for position, item in enumerate(value):
            yield from _arrays(f"{name}[{position}]", item)


class _ElementFinder:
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


class Options(NamedTuple):
    max_accesses: int = 500_000
    max_steps: int = 5_000_000  # Tests of branches, and iterations of loops.
    max_threads: int = 65_536
    max_history: int = 1_000_000  # Rows of `Record.steps`. Past this the run goes on without them.
    history_block: int | None = None  # Keep only this block's steps.
    undefined: int = 0  # The bits that a shuffle reads from a lane that takes no part.
    prints: bool = True


class Recorder(Host):
    def __init__(self, build: Build, grid: Dim3, block: Dim3, shared_bytes: int, **options: Any) -> None:
        self.options = Options(**options)
        self.fuel = min(self.options.max_steps, 2**16)
        super().__init__(build, grid, block, shared_bytes, {})
        self.log = np.empty((_LOG_ROWS, ROW_WORDS), np.int64)
        self.words[Control.log], self.words[Control.log_rows] = self.log.ctypes.data, _LOG_ROWS
        self.record = Record(build.facts.sites, build.facts.messages)
        self.kinds = np.array([probe.kind for probe in build.facts.messages])
        self.site_numbers = np.array([probe.site.number for probe in build.facts.messages])
        self.finders: dict[int, _ElementFinder] = {}
        self.arguments: list[int] = []
        # For each thread, where its shared and local arrays start, by their numbers.
        self.starts: dict[int, dict[int, int]] = {}
        self.branches, self.steps = [self.record.branches], [self.record.steps]
        self.time = self.accesses = self.branch_tests = self.iterations = self.syncs = self.step_rows = 0

    def record_launch(self, function: Callable, args: tuple[object, ...]) -> Record:
        self._number_memories(inspect.signature(function).bind(*args).arguments)
        blocks, allowed = math.prod(self.grid), self.options.max_threads // math.prod(self.block)
        with contextlib.suppress(_Stop):
            if not self.build.syncs_grid:
                self.run(0, min(blocks, allowed), args)
            elif blocks <= allowed:
                run_in_phases(self, lambda *phase: self.run(0, blocks, args, *phase))
            self._read_log()
            if blocks > allowed:
                self._stop("threads", 0, Site(0, function.__name__, "", 0))
        self.record.branches, self.record.steps = np.concatenate(self.branches), np.concatenate(self.steps)
        return self.record

    def _number_memories(self, arguments: dict[str, object]) -> None:
        facts, dynamic_bytes = self.build.facts, self.words[Control.shared_bytes]
        arrays = [found for name, value in arguments.items() for found in _arrays(name, value)]
        for number, (name, array) in enumerate(arrays, len(facts.allocations) + 1):
            self.finders[number] = _ElementFinder(
                Memory(name, "global", array.shape, array.itemsize, array.ctypes.data), array
            )
            self.arguments.append(number)
        for number, (name, space, shape, itemsize, start) in enumerate(facts.allocations, 1):
            if start is None:
                start, shape = shared_extent(facts.shared_bytes, 0)[0], (dynamic_bytes // itemsize,)
            while any(finder.memory.name == name for finder in self.finders.values()):
                name += "'"
            self.finders[number] = _ElementFinder(Memory(name, space, shape, itemsize, start))
        self.record.memories = [finder.memory for finder in self.finders.values()]

    def _start_of(self, number: int, thread: int) -> int:
        memory = self.finders[number].memory
        return memory.start if memory.space == "global" else self.starts[thread][number]

    def _number_at(self, address: int, thread: int) -> int:
        """For an access that numba's own code made, which does not say whose memory it is."""
        for number in (*reversed(self.starts.get(thread, ())), *self.arguments):
            finder, offset = self.finders[number], address - self._start_of(number, thread)
            if finder.low <= offset < finder.high and finder.element(offset) is not None:
                return number
        return 0

    def _read_log(self) -> None:
        rows, record = self.log[: self.words[Control.logged]], self.record
        times = np.arange(self.time, self.time + len(rows))
        self.words[Control.logged], self.time = 0, self.time + len(rows)

        def of_kind(*kinds: str) -> np.ndarray:
            return np.isin(self.kinds, kinds)[rows[:, 0]]

        tests = rows[of_kind("branch")]
        self.branches.append(np.column_stack([tests[:, 1], self.site_numbers[tests[:, 0]], tests[:, [3, 2]]]))
        self.branch_tests += len(tests)
        self._keep_steps(np.column_stack([times, rows[:, [0, 1, 2, 6, 7]]])[of_kind(*_STEPS)])
        rest = ~of_kind("branch", "line", "variable")
        for time, row, data in zip(
            times[rest].tolist(), rows[rest, :6].tolist(), rows[rest, 6:], strict=True
        ):
            self._read_row(time, data, record.probes[row[0]], *row[1:])
        # A barrier counts as several steps, since its event takes as much memory as several tests.
        if self.branch_tests + 4 * self.syncs > self.options.max_steps:
            self._stop("steps", int(rows[-1, 1]), record.probes[rows[-1, 0]].site)

    def _keep_steps(self, steps: np.ndarray) -> None:
        if (block := self.options.history_block) is not None:
            steps = steps[steps[:, 2] // math.prod(self.block) == block]
        self.step_rows += len(steps)
        self.record.has_all_steps = self.step_rows <= self.options.max_history
        if self.record.has_all_steps:
            self.steps.append(steps)

    def _read_row(
        self,
        time: int,
        data: np.ndarray,
        probe: Message,
        thread: int,
        iteration: int,
        first: int,
        second: int,
        address: int,
    ) -> None:
        record, (kind, site, detail) = self.record, probe
        if kind in _ACCESSES:
            if finder := self.finders.get(number := first or self._number_at(address, thread)):
                self._count_access(thread, site)
                (dtype, size), offset = detail, address - self._start_of(number, thread)
                value = None if dtype is None else data.view(dtype)[0]
                where = finder.memory, finder.element(offset, second) or 0, offset, size
                record.events.append(LoggedAccess(thread, kind, *where, site, iteration, time, value))
        elif kind == "allocate":
            starts = self.starts.setdefault(thread, {})
            starts.pop(first, None)  # The newest goes last: it may reuse the stack of an older one.
            starts[first] = address
        elif kind == "wait":
            wait, line = detail
            lanes = (first, second) if wait > Wait.ACTIVE else (0, 0)
            record.events.append(
                Sync(thread, _SYNCS.get(wait, wait.name.lower()), site, iteration, time, line, *lanes)
            )
            self.syncs += 1
        elif kind == "exit":
            record.exits[thread] = site
        elif math.isnan(value := np.int64(first).view(float).item()) not in record.not_finite:
            count, dtype = detail
            operands = data.view(float)[: count * (count <= 2)].tolist()
            record.not_finite[math.isnan(value)] = NotFinite(thread, site, time, value, dtype, operands)

    def _count_access(self, thread: int, site: Site) -> None:
        self.accesses += 1
        if self.accesses > self.options.max_accesses:
            self._stop("accesses", thread, site)

    def _stop(self, kind: str, thread: int, site: Site, message: str = "") -> NoReturn:
        self.record.failure = Failure(kind, thread, site, message, self.time)
        raise _Stop

    def _running_thread(self) -> int:
        return self.words[Control.block] * math.prod(self.block) + self.words[Control.rank]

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
        self.iterations += self.fuel + 1
        if self.iterations > self.options.max_steps:
            self._read_log()
            self._stop("steps", self._running_thread(), site)

    def printed(self, *message: Any) -> None:
        if self.options.prints:
            super().printed(*message)

    def absent_lane(self, site: Site, values: Sequence[int]) -> None:
        time = self.time + self.words[Control.logged]
        self.record.absent_lanes.setdefault(site, (self._running_thread(), values[0], time))
        self.words[Control.values] = self.options.undefined

    def bad_index(
        self, site: Site, values: Sequence[int], kind: str, name: str, axes: list[int], ndim: int
    ) -> None:
        self._read_log()
        thread, (number, address, outside, *rest) = self._running_thread(), values
        shape, strides = tuple(rest[:ndim]), rest[ndim : 2 * ndim]
        indices = tuple(rest[2 * ndim :][: len(axes)])
        self._count_access(thread, site)
        wrapped = [
            index + shape[axis] * (-shape[axis] <= index < 0)
            for axis, index in zip(axes, indices, strict=True)
        ]
        element = sum(index * math.prod(shape[axis + 1 :]) for axis, index in zip(axes, wrapped, strict=True))
        if finder := self.finders.get(number := number or self._number_at(address, thread)):
            memory = finder.memory
            if shape != memory.shape:
                offset = address - self._start_of(number, thread)
                step = sum(index * strides[axis] for axis, index in zip(axes, wrapped, strict=True))
                if finder.plain:
                    element = finder.element(offset + step) or 0
                else:
                    element += finder.element(offset) or 0
        else:
            memory = Memory(name or "an array", "constant", shape, 0, address)
        fault = "out of range" if outside else "negative index"
        self.record.bad_indices.append(
            BadIndex(thread, fault, kind, memory, element, indices, shape, site, self.time)
        )

    def raised(self, site: Site, values: Sequence[int], kind: type[BaseException], args: tuple) -> NoReturn:
        self._read_log()
        self._stop(
            "error", self._running_thread(), site, f"{kind.__name__}: {kind(*args)}".removesuffix(": ")
        )

    def stuck(self, thread: int, site: Site, text: str) -> NoReturn:
        self._read_log()
        self._stop("barrier", thread, site, text)
