"""Reshaping inside a kernel. numba's `reshape` needs a C library on a GPU, and no index gives a 0-d view."""

from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.extending import intrinsic

from labkit.base.numba_internals import compiler


@intrinsic
def view_at(
    _: object, vector: types.Array, start: types.Integer, shape: types.BaseTuple
) -> compiler.Intrinsic:
    """A contiguous 1-D array from `start` on, in a shape of int64 sizes. It must hold that many elements."""
    result = vector.copy(ndim=len(shape), layout="C")

    def generate(context: compiler.CPUContext, builder: IRBuilder, _: object, args: list[Value]) -> Value:
        data = builder.gep(context.make_array(vector)(context, builder, args[0]).data, [args[1]])
        sizes = [builder.extract_value(args[2], axis) for axis in range(result.ndim)]
        return compiler.array_value(compiler.contiguous_array(context, builder, result, data, sizes))

    return result(vector, types.intp, shape), generate
