"""How one launch's grid holds a batch of smaller grids, and how a thread finds its own.

Blocks are untouched, so `threadIdx`, `blockDim`, warps and shared memory need no help. The samples' grids are
stacked along z. Everything is worked out from the index registers, so device functions need no new argument.
"""

import functools
from typing import Any, NamedTuple

from numba import cuda, int32

from labkit.runtime import MAX_BLOCKS

_device_function = cuda.jit(device=True, inline="always")


class Layout(NamedTuple):
    # z stops at 65,535. A taller stack lies along x, and the sample's x along z.
    swapped: bool
    # Whether a sample has several blocks along z.
    deep: bool


class Dim3(NamedTuple):
    x: Any
    y: Any
    z: Any


def stack_grids(blocks: tuple[int, int, int], samples: int) -> tuple[Layout, tuple[int, int, int]]:
    """The layout and the blocks of a launch that holds `samples` grids of `blocks`."""
    x, y, depth = blocks
    height = samples
    if depth > 1:
        # Threads need the depth, and no register is left for it. So the height is rounded up to a power of
        # two times 2 * depth - 1, from which they can read it. Under half the blocks are spare, and return.
        height = 2 * depth - 1
        while height < samples * depth:
            height *= 2
    if height <= MAX_BLOCKS[2]:
        return Layout(False, depth > 1), (x, y, height)
    if height <= MAX_BLOCKS[0] and x <= MAX_BLOCKS[2]:
        return Layout(True, depth > 1), (height, y, x)
    raise ValueError(
        f"{samples:,} samples of {blocks} blocks are more than one launch can hold. "
        "Use labkit.chunked_vmap, or fewer blocks."
    )


@functools.cache
def stand_ins(layout: Layout) -> dict[str, Any]:
    """Device functions that give one sample's view of the grid, under the names that they stand in for."""
    swapped, deep = layout

    @_device_function
    def depth() -> Any:
        height = cuda.gridDim.x if swapped else cuda.gridDim.z
        return int32((height // (height & -height) + 1) >> 1) if deep else int32(1)

    @_device_function
    def layer() -> Any:
        return cuda.blockIdx.x if swapped else cuda.blockIdx.z

    @_device_function
    def sample() -> Any:
        return layer() // depth()

    @_device_function
    def block_index() -> Dim3:
        x = cuda.blockIdx.z if swapped else cuda.blockIdx.x
        return Dim3(int32(x), int32(cuda.blockIdx.y), int32(layer() % depth()))

    @_device_function
    def grid_shape() -> Dim3:
        return Dim3(int32(cuda.gridDim.z if swapped else cuda.gridDim.x), int32(cuda.gridDim.y), depth())

    @_device_function
    def grid(ndim: int) -> Any:
        block = block_index()
        x = block.x * cuda.blockDim.x + cuda.threadIdx.x
        y = block.y * cuda.blockDim.y + cuda.threadIdx.y
        z = block.z * cuda.blockDim.z + cuda.threadIdx.z
        # Not an `if`: the result's type depends on `ndim`, which is a constant.
        return (None, x, (x, y), (x, y, z))[ndim]

    @_device_function
    def gridsize(ndim: int) -> Any:
        blocks = grid_shape()
        x, y, z = blocks.x * cuda.blockDim.x, blocks.y * cuda.blockDim.y, blocks.z * cuda.blockDim.z
        return (None, x, (x, y), (x, y, z))[ndim]

    return {
        "sample": sample,
        "blockIdx": block_index,
        "gridDim": grid_shape,
        "grid": grid,
        "gridsize": gridsize,
    }
