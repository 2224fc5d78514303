"""What a traced launch did: who touched which bytes, from where in the code, and after which barriers."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from labkit.inspecting.display import shown
from labkit.runtime import LoggedAccess, Record, Site, Sync

Dim3 = tuple[int, int, int]
ThreadOrArray = TypeVar("ThreadOrArray", int, np.ndarray)
KINDS = ("load", "store", "atomic")
WARP_SIZE = 32
# Each allocation gets its own range of pretend addresses, aligned as cudaMalloc's are (to 256 bytes or more).
ALLOCATION_SPACING = 2**40
_FIRST_SHARED_ALLOCATION = 2**10


class TraceTooLong(ValueError):
    """The launch passed one of the tracer's limits."""


class Moment(NamedTuple):
    """What the reports and the stepper need of an access, beyond its public fields."""

    time: int  # Its row in the log.
    iteration: int  # Equal for threads that are in the same iteration of every enclosing loop.
    grid_syncs: int
    # For each lane of the warp, how many of its `syncwarp`s this thread knows to be over: a vector clock.
    syncwarps: tuple[int, ...]
    data: np.generic | None  # The value in its own dtype.

    def __repr__(self) -> str:
        return str(self.time)


class Access(NamedTuple):
    thread: int  # Counted through the whole launch: block by block, x fastest.
    kind: str
    array: str
    element: int  # Row-major position in the argument, whatever its strides.
    address: int
    size: int
    site: Site  # One indexing expression, reached through one chain of calls.
    barriers: int  # How many barriers the thread had passed.
    value: Any  # What was read or written; after an atomic, what it left. None for a whole record.
    moment: Moment


class Recording:
    """The engine's log, in the terms that the reports use. With no log, it is a launch that never began."""

    def __init__(self, kernel: str, blocks: Dim3, threads: Dim3, arrays: dict[str, np.ndarray]) -> None:
        self.kernel, self.log = kernel, Record([], [])
        self.blocks, self.threads, self.block_size = blocks, threads, math.prod(threads)
        self.thread_count = math.prod(blocks) * self.block_size
        self.shapes = {name: array.shape for name, array in arrays.items()}
        self.itemsizes = {name: array.itemsize for name, array in arrays.items()}
        self.shared: set[str] = set()
        self.unset: dict[str, np.ndarray] = {}  # By output, a flat mask of what starts with no value.
        self.dtypes: dict[str, np.dtype] = {}  # Of shared arrays, as their accesses show them.
        self._shared_starts: dict[str, int] = {}
        self.accesses: list[Access] = []  # Of global and shared memory.
        self.local_accesses: list[LoggedAccess] = []
        self.syncs: list[Sync] = []
        self.barriers: Counter[int] = Counter()  # By thread.
        self.synced_warps: set[int] = set()  # Those that call `syncwarp`.

    def read(self, log: Record, addresses: Sequence[int]) -> None:
        """Take in what `runtime.record` gave. `addresses` are the arguments' pretend ones."""
        self.log = log
        arguments = [memory for memory in log.memories if memory.space == "global"]
        starts = dict(zip(arguments, addresses, strict=True))
        for memory in log.memories:
            if memory.space == "shared":
                self.shared.add(memory.name)
                self._shared_starts[memory.name] = memory.start
                self.shapes[memory.name], self.itemsizes[memory.name] = memory.shape, memory.itemsize
        grid_syncs: Counter[int] = Counter()
        clocks = _WarpClocks()
        for event in log.events:
            thread, kind = event.thread, event.kind
            if not isinstance(event, Sync):
                memory = event.memory
                if memory.space == "local":
                    self.local_accesses.append(event)
                    continue
                start = starts.get(memory)
                if start is None:
                    start = self.shared_address(memory.name, thread // self.block_size)
                    if event.value is not None and event.size == memory.itemsize:
                        self.dtypes.setdefault(memory.name, event.value.dtype)
                where = memory.name, event.element, start + event.offset, event.size
                moment = Moment(
                    event.time, event.iteration, grid_syncs[thread], clocks.of[thread], event.value
                )
                value = None if event.value is None else event.value.item()
                self.accesses.append(
                    Access(thread, kind, *where, event.site, self.barriers[thread], value, moment)
                )
                continue
            self.syncs.append(event)
            if kind == "syncwarp":
                clocks.let_through(thread, thread - self.lane(thread), event.lanes)
                self.synced_warps.add(self.warp(thread))
            elif kind in ("barrier", "grid"):
                self.barriers[thread] += 1
                grid_syncs[thread] += kind == "grid"
        log.events.clear()

    def shared_address(self, array: str, block: int) -> int:
        return (_FIRST_SHARED_ALLOCATION + block) * ALLOCATION_SPACING + self._shared_starts[array]

    def meetings(self) -> Iterable[list[Sync]]:
        """For each barrier that a block passed, its threads' syncs, in the order in which they went on."""
        passed: Counter[int] = Counter()
        groups: dict[tuple[int, int], list[Sync]] = defaultdict(list)
        for sync in self.syncs:
            if sync.kind in ("barrier", "grid"):
                passed[sync.thread] += 1
                groups[sync.thread // self.block_size, passed[sync.thread]].append(sync)
        return groups.values()

    def steps_of(self, thread: int) -> np.ndarray:
        return self.log.steps[self.log.steps[:, 2] == thread]

    def accesses_of(self, thread: int) -> list[Access]:
        return self._accesses_by_thread[thread]

    @cached_property
    def _accesses_by_thread(self) -> dict[int, list[Access]]:
        groups = defaultdict(list)
        for access in self.accesses:
            groups[access.thread].append(access)
        return groups

    def thread_number(self, thread: int | Sequence[int], block: int | Sequence[int]) -> int:
        """Counted through the launch. Each is given as a number or as (x, y, z)."""
        return _number("block", block, self.blocks) * self.block_size + _number(
            "thread", thread, self.threads
        )

    def element_number(self, array: str, index: int | Sequence[int]) -> int:
        if array not in self.shapes:
            raise ValueError(f"array must be one of {list(self.shapes)}, but it is {array!r}.")
        return _number("index", index, self.shapes[array], "C")

    def element_name(self, array: str, element: int) -> str:
        return element_name(array, self.shapes[array], element)

    def describe(self, access: Access) -> str:
        verb = {"load": "read", "store": "wrote", "atomic": "atomically made"}[access.kind]
        value = "" if access.value is None else f" = {shown(access.value)}"
        return f"{verb} {self.element_name(access.array, access.element)}{value}"

    def warp(self, thread: ThreadOrArray) -> ThreadOrArray:
        """The warp's number in the launch, for a thread or an array of them. Warps do not span blocks."""
        block, within = divmod(thread, self.block_size)
        return block * -(-self.block_size // WARP_SIZE) + within // WARP_SIZE

    def lane(self, thread: ThreadOrArray) -> ThreadOrArray:
        return thread % self.block_size % WARP_SIZE

    def name(self, thread: int) -> str:
        block, within = divmod(thread, self.block_size)
        return f"thread {_position(within, self.threads)} of block {_position(block, self.blocks)}"

    def arrays_in(self, memory: str) -> list[str]:
        return [name for name in self.shapes if (name in self.shared) == (memory == "shared")]

    def check_selection(self, memory: str, array: str | None, kind: str | None) -> None:
        if memory not in ("global", "shared"):
            raise ValueError(f"memory must be 'global' or 'shared', but it is {memory!r}.")
        if array is not None and array not in self.arrays_in(memory):
            raise ValueError(
                f"array must be one of {self.arrays_in(memory)} in {memory} memory, but it is {array!r}."
            )
        if kind is not None and kind not in KINDS:
            raise ValueError(f"kind must be one of {KINDS}, but it is {kind!r}.")


class _WarpClocks:
    def __init__(self) -> None:
        never = (0,) * WARP_SIZE
        self.of: dict[int, tuple[int, ...]] = defaultdict(lambda: never)
        self._still_to_pass: set[int] = set()

    def let_through(self, thread: int, first_of_warp: int, mask: int) -> None:
        """The first lane through moves all their clocks, since then all still stand as they arrived."""
        if thread not in self._still_to_pass:
            met = [first_of_warp + lane for lane in range(WARP_SIZE) if mask >> lane & 1]
            known = map(max, zip(*{self.of[other] for other in met}, strict=True))
            clock = tuple(count + (mask >> lane & 1) for lane, count in enumerate(known))
            self.of.update(dict.fromkeys(met, clock))
            self._still_to_pass.update(met)
        self._still_to_pass.discard(thread)


def element_name(array: str, shape: tuple[int, ...], element: int) -> str:
    return f"{array}{[int(i) for i in np.unravel_index(element, shape)]}"


def _number(
    noun: str, given: int | Sequence[int], shape: Sequence[int], order: Literal["C", "F"] = "F"
) -> int:
    """A position's number. CUDA's axes, where x is fastest, are in Fortran's order and may be left out."""
    position, sizes = ([*given], shape) if isinstance(given, Sequence) else ([given], [math.prod(shape)])
    position += [0] * (len(sizes) - len(position)) * (order == "F")
    try:
        return int(np.ravel_multi_index(position, sizes, order=order))
    except (TypeError, ValueError):
        raise ValueError(
            f"{noun} must be a number from 0 to {math.prod(shape) - 1}, or a position inside {shape}, "
            f"but it is {given!r}." + " Threads are counted within their block." * (noun == "thread")
        ) from None


def _position(number: int, shape: Dim3) -> str:
    x, y, z = number % shape[0], number // shape[0] % shape[1], number // (shape[0] * shape[1])
    return str((x, y, z) if shape[2] > 1 else (x, y) if shape[1] > 1 else x)
