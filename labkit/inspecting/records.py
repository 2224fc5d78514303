"""What a traced launch did: who touched which bytes, from where in the code, and after which barriers."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

Dim3 = tuple[int, int, int]
KINDS = ("load", "store", "atomic")
WARP_SIZE = 32
# Each allocation gets its own range of pretend addresses, aligned as cudaMalloc's are (to 256 bytes or more).
ALLOCATION_SPACING = 2**40
_FIRST_SHARED_ALLOCATION = 2**10


class TraceTooLong(ValueError):
    """The launch passed one of the tracer's limits."""


class Access(NamedTuple):
    thread: int  # Counted through the whole launch: block by block, x fastest.
    kind: str
    array: str
    element: int  # Row-major position in the argument, whatever its strides.
    address: int
    size: int
    site: Any  # One indexing expression, reached through one chain of calls.
    barriers: int  # How many barriers the thread had passed.


class Moment(NamedTuple):
    """When an access was made, beyond `Access.barriers`."""

    turn: int  # Equal for threads that are in the same turn of every enclosing loop.
    grid_syncs: int
    # For each lane of the warp, how many of its `syncwarp`s this thread knows to be over: a vector clock.
    syncwarps: tuple[int, ...]


class Recording:
    """The engine's log, in the terms that the reports use. With no log, it is a launch that never began."""

    def __init__(self, blocks: Dim3, threads: Dim3, arrays: dict[str, np.ndarray]) -> None:
        self.blocks, self.threads, self.block_size = blocks, threads, math.prod(threads)
        self.thread_count = math.prod(blocks) * self.block_size
        self.shapes = {name: array.shape for name, array in arrays.items()}
        self.itemsizes = {name: array.itemsize for name, array in arrays.items()}
        self.shared: set[str] = set()
        self.accesses: list[Access] = []  # Of global and shared memory.
        self.moments: list[Moment] = []  # One for each of those.
        self.local_accesses: list[Any] = []
        self.bad_indices: list[Any] = []
        self.branches = np.empty((0, 4), np.int64)  # Thread, site number, way taken and turn.
        self.sites: Sequence[Any] = ()
        self.barriers: Counter[int] = Counter()  # By thread.
        self.synced_warps: set[int] = set()  # Those that call `syncwarp`.

    def read(self, log: Any, addresses: Sequence[int]) -> None:
        """Take in what `runtime.record` gave. `addresses` are the arguments' pretend ones."""
        self.bad_indices, self.branches, self.sites = log.bad_indices, log.branches, log.sites
        arguments = [memory for memory in log.memories if memory.space == "global"]
        starts = dict(zip(arguments, addresses, strict=True))
        for memory in log.memories:
            if memory.space == "shared":
                self.shared.add(memory.name)
                self.shapes[memory.name], self.itemsizes[memory.name] = memory.shape, memory.itemsize
        grid_syncs: Counter[int] = Counter()
        clocks = _WarpClocks()
        for event in log.events:
            thread, kind = event.thread, event.kind
            if kind in KINDS:
                memory = event.memory
                if memory.space == "local":
                    self.local_accesses.append(event)
                    continue
                start = starts.get(memory)
                if start is None:
                    block = thread // self.block_size
                    start = (_FIRST_SHARED_ALLOCATION + block) * ALLOCATION_SPACING + memory.start
                where = memory.name, event.element, start + event.offset, event.size
                self.accesses.append(Access(thread, kind, *where, event.site, self.barriers[thread]))
                self.moments.append(Moment(event.turn, grid_syncs[thread], clocks.of[thread]))
            elif kind == "syncwarp":
                clocks.let_through(thread, thread - self.lane(thread), event.lanes)
                self.synced_warps.add(self.warp(thread))
            elif kind in ("barrier", "grid"):
                self.barriers[thread] += 1
                grid_syncs[thread] += kind == "grid"

    def warp(self, thread: Any) -> Any:
        """The warp's number in the launch, for a thread or an array of them. Warps do not span blocks."""
        block, within = divmod(thread, self.block_size)
        return block * -(-self.block_size // WARP_SIZE) + within // WARP_SIZE

    def lane(self, thread: Any) -> Any:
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


def _position(number: int, shape: Dim3) -> str:
    x, y, z = number % shape[0], number // shape[0] % shape[1], number // (shape[0] * shape[1])
    return str((x, y, z) if shape[2] > 1 else (x, y) if shape[1] > 1 else x)
