"""`reshape` inside a kernel. numba's own needs a C library on a GPU, and indexing cannot give a 0-d view."""

from typing import Any

from numba import types
from numba.extending import intrinsic

from labkit.base.numba_internals.compiler import array_value, populate_array


@intrinsic
def reshape(typing_context: Any, vector: types.Array, shape: types.BaseTuple) -> Any:
    """The first elements of a contiguous 1-D array, in a shape of int64 sizes. It must hold that many."""
    result = vector.copy(ndim=len(shape), layout="C")

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        given = context.make_array(vector)(context, builder, args[0])
        view = context.make_array(result)(context, builder)
        sizes = [builder.extract_value(args[1], axis) for axis in range(result.ndim)]
        strides = [
            context.get_constant(types.intp, context.get_abi_sizeof(context.get_data_type(vector.dtype)))
        ]
        for size in reversed(sizes):
            strides.insert(0, builder.mul(size, strides[0]))
        populate_array(
            view, data=given.data, shape=sizes, strides=strides[1:], itemsize=strides[-1], meminfo=None
        )
        return array_value(view)

    return result(vector, shape), generate
