"""A 0-d view inside a kernel. Indexing gives a number instead, and `reshape` needs a C library on a GPU."""

from typing import Any

from numba import types
from numba.extending import intrinsic


@intrinsic
def first_as_array(typing_context: Any, vector: Any) -> Any:
    """The first element of a 1-D array, as a 0-d array."""
    result = vector.copy(ndim=0, layout="C")

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        given = context.make_array(vector)(context, builder, args[0])
        view = context.make_array(result)(context, builder)
        view.data, view.itemsize = given.data, given.itemsize
        view.nitems = context.get_constant(types.intp, 1)
        return view._getvalue()

    return result(vector), generate
