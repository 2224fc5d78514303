"""What a GPU thread keeps in registers, as one tuple that the translated kernel takes first."""

from typing import Any, NamedTuple

from numba import types
from numba.core.errors import TypingError
from numba.extending import overload


class Dim3(NamedTuple):
    x: int
    y: int
    z: int


class Thread(NamedTuple):
    threadIdx: Dim3
    blockIdx: Dim3
    blockDim: Dim3
    gridDim: Dim3
    laneid: int
    warpsize: int
    fault_address: int


REGISTERS = {f"cuda.{name}" for name in Thread._fields[:-1]}


def grid(thread: Thread, ndim: int) -> Any:
    raise NotImplementedError("only for compiled code")


def gridsize(thread: Thread, ndim: int) -> Any:
    raise NotImplementedError("only for compiled code")


def _axes(ndim: Any) -> int:
    if not isinstance(ndim, types.IntegerLiteral) or ndim.literal_value not in (1, 2, 3):
        raise TypingError("cuda.grid and cuda.gridsize take the constant 1, 2 or 3.")
    return ndim.literal_value


@overload(grid, prefer_literal=True)
def _grid(thread: Any, ndim: Any) -> Any:
    axes = _axes(ndim)

    def position(thread: Any, ndim: Any) -> Any:
        x = thread.blockIdx.x * thread.blockDim.x + thread.threadIdx.x
        y = thread.blockIdx.y * thread.blockDim.y + thread.threadIdx.y
        z = thread.blockIdx.z * thread.blockDim.z + thread.threadIdx.z
        if axes == 1:
            return x
        if axes == 2:
            return x, y
        return x, y, z

    return position


@overload(gridsize, prefer_literal=True)
def _gridsize(thread: Any, ndim: Any) -> Any:
    axes = _axes(ndim)

    def size(thread: Any, ndim: Any) -> Any:
        x = thread.gridDim.x * thread.blockDim.x
        y = thread.gridDim.y * thread.blockDim.y
        z = thread.gridDim.z * thread.blockDim.z
        if axes == 1:
            return x
        if axes == 2:
            return x, y
        return x, y, z

    return size
