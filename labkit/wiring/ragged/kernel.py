# mypy: allow-untyped-defs
"""The kernel that runs a one-sample kernel on every segment. It is an ordinary `@cuda.jit` kernel.

For `energy(atoms, out)` it reads as follows, less a prefix on the new names:

    def energy_ragged(blocks, starts, kinds, atoms, out):
        segment, kind = blocks[cuda.blockIdx.x, 0], blocks[cuda.blockIdx.x, 1]
        if enter(blocks, kinds, kind):
            energy(reshape(atoms[starts[segment, 0]:], (kinds[kind, 7], kinds[kind, 8])), ...)

`enter` leaves the block's own place in its segment's grid in shared memory. That is where the stand-ins for
`blockIdx` and the rest find it, so device functions need no new argument.
"""

import enum
import functools
import inspect
import itertools
from typing import NamedTuple

from numba import cuda, int32

from labkit.base.numba_internals.functions import Jitted
from labkit.base.numba_internals.linking import merge_shared_arrays
from labkit.base.numba_internals.reshaping import reshape
from labkit.kernel import Rank, Reading, function_from_source, jit_like
from labkit.wiring.redirecting import seeing_one_sample
from labkit.wiring.sample_grid import Dim3

# The columns of `kinds` before the arrays' shapes: gridDim, blockDim and the bytes of dynamic shared memory.
_GRID_COLUMNS = 7
_SLOTS = 12  # A multiple of 16 bytes, so that what follows stays aligned.
SHARED_BYTES = 4 * _SLOTS

_device_function = cuda.jit(device=True, inline="always")


class _Place(NamedTuple):
    """A block's place in its segment's launch."""

    blocks: Dim3
    threads: Dim3
    shared_bytes: int
    block: Dim3
    # Not 0 where a segment's block is cut into several of the launch's.
    first_thread: int


class Threads(enum.IntEnum):
    """How a segment's blocks compare with those of the launch."""

    SAME = 0
    # Their sizes differ along x alone.
    LINES = 1
    BOXES = 2


class Variant(NamedTuple):
    threads: Threads
    # Whether the segments have different amounts of dynamic shared memory.
    trims_shared: bool


def ragged_kernel(reading: Reading, variant: Variant, ranks: tuple[Rank, ...]) -> Jitted:
    """`ranks` are those of one segment's arguments. The result takes the three tables, then flat arrays."""
    return reading.derived((variant, ranks), lambda: _wrap(reading.kernel, variant, ranks))


def _wrap(kernel: Jitted, variant: Variant, ranks: tuple[Rank, ...]) -> Jitted:
    function = kernel.py_func
    title = f"{function.__name__.strip('<>')}_ragged"
    names = inspect.getfullargspec(function).args
    names = [*names, *(f"labkit_argument{k}" for k in range(len(names), len(ranks)))][: len(ranks)]
    arrays, columns, arguments = itertools.count(), itertools.count(_GRID_COLUMNS), []
    for name, rank in zip(names, ranks, strict=True):
        if isinstance(rank, int):
            shape = "".join(f"labkit_kinds[labkit_kind, {next(columns)}], " for _ in range(rank))
            name = f"labkit_reshape({name}[labkit_starts[labkit_segment, {next(arrays)}] :], ({shape}))"
        arguments.append(name)
    source = (
        f"def {title}(labkit_blocks, labkit_starts, labkit_kinds, {', '.join(names)}):\n"
        "    labkit_block = labkit_cuda.blockIdx.x\n"
        "    labkit_segment, labkit_kind = labkit_blocks[labkit_block, 0], labkit_blocks[labkit_block, 1]\n"
        "    if labkit_enter(labkit_blocks, labkit_kinds, labkit_kind):\n"
        f"        labkit_kernel({', '.join(arguments)})\n"
    )
    enter, stand_ins = _stand_ins(variant)
    namespace = {
        "__name__": function.__module__,
        "labkit_kernel": seeing_one_sample(kernel, stand_ins),
        "labkit_enter": enter,
        "labkit_reshape": reshape,
        "labkit_cuda": cuda,
    }
    return jit_like(kernel, function_from_source(title, source, namespace), device=False)


# Not inlined by numba, and always called with the same types: either would give a caller an array of its own.
@cuda.jit(device=True, forceinline=True)
def _exchange(slot, value):
    """Store a value, unless `slot` is negative, and return the place."""
    s = cuda.shared.array(_SLOTS, int32)
    merge_shared_arrays()
    if slot >= 0:
        s[slot] = value
    return _Place(Dim3(s[0], s[1], s[2]), Dim3(s[3], s[4], s[5]), s[6], Dim3(s[7], s[8], s[9]), s[10])


@_device_function
def _place():
    return _exchange(int32(-1), int32(0))


@functools.cache
def _stand_ins(variant: Variant) -> tuple[Jitted, dict[str, Jitted]]:
    """`enter`, and the functions that give one segment's view of the launch, by what they replace."""
    same = variant.threads == Threads.SAME

    @_device_function
    def enter(blocks, kinds, kind):
        if cuda.threadIdx.x + cuda.threadIdx.y + cuda.threadIdx.z == 0:
            for slot in range(_GRID_COLUMNS + 4):
                if slot < _GRID_COLUMNS:
                    value = int32(kinds[kind, slot])
                else:
                    value = blocks[cuda.blockIdx.x, slot - _GRID_COLUMNS + 2]
                _exchange(int32(slot), value)
        cuda.syncthreads()
        if same:
            return True
        place = _place()
        return place.first_thread + cuda.threadIdx.x < place.threads.x * place.threads.y * place.threads.z

    @_device_function
    def grid_shape():
        return _place().blocks

    @_device_function
    def block_index():
        return _place().block

    @_device_function
    def block_shape():
        return _place().threads

    @_device_function
    def own_thread():
        return Dim3(int32(cuda.threadIdx.x), int32(cuda.threadIdx.y), int32(cuda.threadIdx.z))

    @_device_function
    def thread_in_line():
        return Dim3(int32(_place().first_thread + cuda.threadIdx.x), int32(0), int32(0))

    @_device_function
    def thread_in_box():
        place = _place()
        row, x = divmod(place.first_thread + cuda.threadIdx.x, place.threads.x)
        return Dim3(int32(x), int32(row % place.threads.y), int32(row // place.threads.y))

    thread_index = (own_thread, thread_in_line, thread_in_box)[variant.threads]

    @_device_function
    def grid(ndim):
        place, thread = _place(), thread_index()
        block, size = place.block, place.threads
        x, y, z = block.x * size.x + thread.x, block.y * size.y + thread.y, block.z * size.z + thread.z
        # Not an `if`: the result's type depends on `ndim`, which is a constant.
        return (None, x, (x, y), (x, y, z))[ndim]

    @_device_function
    def gridsize(ndim):
        place = _place()
        blocks, size = place.blocks, place.threads
        x, y, z = blocks.x * size.x, blocks.y * size.y, blocks.z * size.z
        return (None, x, (x, y), (x, y, z))[ndim]

    @_device_function
    def dynamic_shared(shape, dtype):
        whole = cuda.shared.array(0, dtype)
        return whole[: _place().shared_bytes // whole.itemsize]

    found = {"blockIdx": block_index, "gridDim": grid_shape, "grid": grid, "gridsize": gridsize}
    found |= {} if same else {"threadIdx": thread_index, "blockDim": block_shape}
    return enter, found | ({"dynamic_shared": dynamic_shared} if variant.trims_shared else {})
