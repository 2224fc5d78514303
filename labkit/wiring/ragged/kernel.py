# mypy: allow-untyped-defs
"""The kernel that runs a one-sample kernel on every segment. It is an ordinary `@cuda.jit` kernel.

For `energy(atoms, out)` it reads as follows, less a prefix on the new names:

    def energy_ragged(blocks, starts, kinds, atoms, out):
        block = blocks[cuda.blockIdx.x]
        start, kind = starts[block[0]], kinds[block[1]]
        if enter(block, kind):
            energy(view_at(atoms, start[0], (kind[7], kind[8])), ...)

`enter` leaves the block's own place in its segment's grid in shared memory. That is where the stand-ins for
`blockIdx` and the rest find it, so device functions need no new argument.
"""

import enum
import functools
import itertools
from typing import NamedTuple

from numba import cuda, int32

from labkit.base.numba_internals.functions import Jitted
from labkit.base.numba_internals.linking import merge_shared_arrays
from labkit.kernel import Rank, Reading
from labkit.wiring.wrapping import parameter_names, stand_ins_for, wrapper

# The columns of `kinds` before the arrays' shapes: gridDim, blockDim and the bytes of dynamic shared memory.
_GRID_COLUMNS = 7
# Shared memory holds those, then blockIdx, and then the block's first thread. That is not 0 where a segment's
# block is cut into several of the launch's.
_GRID_DIM, _BLOCK_DIM, _BYTES, _BLOCK_IDX, _FIRST_THREAD = 0, 3, 6, 7, 10
_SLOTS = 12  # A multiple of 16 bytes, so that what follows stays aligned.
SHARED_BYTES = 4 * _SLOTS


class BlockSizes(enum.IntEnum):
    """How a segment's blocks compare with those of the launch."""

    SAME = 0
    # Their sizes differ along x alone.
    LINES = 1
    BOXES = 2


class Variant(NamedTuple):
    threads: BlockSizes
    # Whether the segments have different amounts of dynamic shared memory.
    trims_shared: bool


def ragged_kernel(reading: Reading, variant: Variant, ranks: tuple[Rank, ...]) -> Jitted:
    """`ranks` are those of one segment's arguments. The result takes the three tables, then flat arrays."""
    return reading.derived((variant, ranks), lambda: _wrap(reading.kernel, variant, ranks))


def _wrap(kernel: Jitted, variant: Variant, ranks: tuple[Rank, ...]) -> Jitted:
    names = parameter_names(kernel, len(ranks))
    arrays, columns, arguments = itertools.count(), itertools.count(_GRID_COLUMNS), []
    for name, rank in zip(names, ranks, strict=True):
        if isinstance(rank, int):
            shape = "".join(f"labkit_kind[{next(columns)}], " for _ in range(rank))
            name = f"labkit_view_at({name}, labkit_start[{next(arrays)}], ({shape}))"
        arguments.append(name)
    body = [
        "labkit_block = labkit_blocks[labkit_cuda.blockIdx.x]",
        "labkit_start, labkit_kind = labkit_starts[labkit_block[0]], labkit_kinds[labkit_block[1]]",
        f"if labkit_enter(labkit_block, labkit_kind): labkit_kernel({', '.join(arguments)})",
    ]
    tables = ["labkit_blocks", "labkit_starts", "labkit_kinds"]
    return wrapper(kernel, "ragged", [*tables, *names], body, _stand_ins(variant))


# Not inlined by numba, and always called with the same types: either would give a caller an array of its own.
@cuda.jit(device=True, forceinline=True)
def _exchange(slot, value):
    """Store a value in a slot, unless it is negative, and return what the slot holds."""
    slots = cuda.shared.array(_SLOTS, int32)
    merge_shared_arrays()
    if value >= 0:
        slots[slot] = value
    return slots[slot]


@cuda.jit(device=True, inline="always")
def _dynamic_shared(shape, dtype):
    whole = cuda.shared.array(0, dtype)
    return whole[: _exchange(int32(_BYTES), int32(-1)) // whole.itemsize]


@functools.cache
def _stand_ins(variant: Variant) -> dict[str, Jitted]:
    """`enter`, and the functions that give one segment's view of the launch, by what they replace."""
    same = variant.threads == BlockSizes.SAME

    @cuda.jit(device=True, inline="always")
    def enter(block, kind):
        if cuda.threadIdx.x + cuda.threadIdx.y + cuda.threadIdx.z == 0:
            for slot in range(_FIRST_THREAD + 1):
                value = kind[slot] if slot < _GRID_COLUMNS else block[slot - _GRID_COLUMNS + 2]
                _exchange(int32(slot), int32(value))
        cuda.syncthreads()
        if same:
            return True
        threads = kind[_BLOCK_DIM] * kind[_BLOCK_DIM + 1] * kind[_BLOCK_DIM + 2]
        return _exchange(int32(_FIRST_THREAD), int32(-1)) + cuda.threadIdx.x < threads

    slots = [f"exchange(int32({slot}), int32(-1))" for slot in range(_SLOTS)]
    firsts = {"gridDim": _GRID_DIM, "blockIdx": _BLOCK_IDX, "blockDim": _BLOCK_DIM}
    registers = {name: slots[first : first + 3] for name, first in firsts.items()}
    thread, (width, height, _) = f"({slots[_FIRST_THREAD]} + labkit_cuda.threadIdx.x)", registers["blockDim"]
    if variant.threads == BlockSizes.LINES:
        registers["threadIdx"] = [thread, "0", "0"]
    elif variant.threads == BlockSizes.BOXES:
        row = f"({thread} // {width})"
        registers["threadIdx"] = [f"{thread} % {width}", f"{row} % {height}", f"{row} // {height}"]
    else:
        del registers["blockDim"]
    found = stand_ins_for(registers, exchange=_exchange) | {"enter": enter}
    return found | ({"dynamic_shared": _dynamic_shared} if variant.trims_shared else {})
