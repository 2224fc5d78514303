"""A thread's place in the launch."""

from collections.abc import Callable

from llvmlite.ir import Value
from numba import types

from labkit.base.numba_internals.compiler import cgutils
from labkit.runtime.cpu.builtins.table import builtin, concrete
from labkit.runtime.cpu.complaints import Complaint
from labkit.runtime.cpu.emitter import Emitter
from labkit.runtime.cpu.kinds import DIM3, Native
from labkit.runtime.cpu.state import I32, Thread

REGISTERS = {
    **{f"cuda.{name}": DIM3 for name in ("threadIdx", "blockIdx", "blockDim", "gridDim")},
    "cuda.laneid": types.int32,
    "cuda.warpsize": types.int32,
}


def _lane(code: Emitter) -> Value:
    return code.builder.trunc(code.thread.lane(), I32)


def read_register(code: Emitter, path: str) -> Value:
    name = path.removeprefix("cuda.")
    if REGISTERS[path] == DIM3:
        return cgutils.pack_array(code.builder, [code.thread[f"{name}.{axis}"] for axis in "xyz"])
    return _lane(code) if name == "laneid" else I32(32)


def _along_axes(ndim: types.Type, along: Callable[[Thread, str], Value]) -> Native:
    if not isinstance(ndim, types.IntegerLiteral) or ndim.literal_value not in (1, 2, 3):
        raise Complaint("cuda.grid and cuda.gridsize take the constant 1, 2 or 3.")
    axes = "xyz"[: ndim.literal_value]

    def generate(code: Emitter, _: Value) -> Value:
        values = [along(code.thread, axis) for axis in axes]
        return values[0] if axes == "x" else cgutils.pack_array(code.builder, values)

    return Native(types.int64 if axes == "x" else types.UniTuple(types.int64, len(axes)), [ndim], generate)


@builtin("cuda.grid")
def _grid(ndim: types.Type) -> Native:
    return _along_axes(ndim, Thread.position)


@builtin("cuda.gridsize")
def _gridsize(ndim: types.Type) -> Native:
    def size(thread: Thread, axis: str) -> Value:
        return thread.builder.mul(thread.wide(f"gridDim.{axis}"), thread.wide(f"blockDim.{axis}"))

    return _along_axes(ndim, size)


concrete(
    "cuda.lanemask_lt",
    [types.uint32()],
    lambda code, _: code.builder.sub(code.builder.shl(I32(1), _lane(code)), I32(1)),
)
