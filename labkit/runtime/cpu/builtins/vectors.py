"""`cuda.float32x4` and its like, as named tuples."""

import functools
from collections import namedtuple

from llvmlite.ir import Value
from numba import types

from labkit.base.numba_internals.compiler import cgutils
from labkit.runtime.cpu.builtins.table import BUILTINS
from labkit.runtime.cpu.complaints import Complaint, listed
from labkit.runtime.cpu.emitter import Emitter
from labkit.runtime.cpu.kinds import Native


@functools.cache
def _vector_type(element: types.Type, count: int) -> types.Type:
    return types.NamedUniTuple(element, count, namedtuple(f"{element}x{count}", list("xyzw"[:count])))


def _construct(element: types.Type, count: int, *parts: types.Type) -> Native:
    """From numbers, shorter vectors, or both."""
    sizes = [len(part) if isinstance(part, types.NamedUniTuple) else 1 for part in parts]
    numbers = [part.dtype if isinstance(part, types.NamedUniTuple) else part for part in parts]
    if sum(sizes) != count or not all(
        isinstance(kind, types.Integer | types.Float | types.Boolean) for kind in numbers
    ):
        raise Complaint(f"cuda.{element}x{count} is made of {count} numbers, but got ({listed(parts)}).")

    def generate(code: Emitter, *values: Value) -> Value:
        items = [
            code.cast(item, number, element)
            for part, number, value in zip(parts, numbers, values, strict=True)
            for item in ([value] if part == number else cgutils.unpack_tuple(code.builder, value))
        ]
        return cgutils.pack_array(code.builder, items)

    return Native(_vector_type(element, count), parts, generate)


for _element in (*types.integer_domain, *types.real_domain):
    for _count in range(1, 5):
        BUILTINS[f"cuda.{_element}x{_count}"] = functools.partial(_construct, _element, _count)
