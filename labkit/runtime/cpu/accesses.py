"""The bounds check around each array access. A launch stops at a bad index, and a recording goes on."""

from collections.abc import Callable, Iterator

from llvmlite.ir import Value
from numba import types

from labkit.base.numba_internals.compiler import cgutils
from labkit.base.numba_internals.lowering import typed_parts
from labkit.runtime.cpu.complaints import NO_ALLOCATION, Complaint
from labkit.runtime.cpu.emitter import Action, Axis, Emitter, Indexing
from labkit.runtime.cpu.state import I64


def _axes(
    code: Emitter, shape: list[Value], index_type: types.Type, index: Value, wraps: bool
) -> Iterator[Axis]:
    """The axes that get an integer. Slices need no check: numba clips them."""
    builder = code.builder
    parts = [part for part in typed_parts(builder, index_type, index) if part[0] != types.none]
    axis = 0
    for kind, value in parts:
        if isinstance(kind, types.Array):
            raise Complaint(NO_ALLOCATION)
        if isinstance(kind, types.Integer) and axis < len(shape):
            wrapped = given = code.cast(value, kind, types.int64)
            if kind.signed and wraps:
                negative = builder.icmp_signed("<", given, I64(0))
                wrapped = builder.select(negative, builder.add(given, shape[axis]), given)
            yield Axis(axis, given, wrapped, shape[axis], builder.icmp_unsigned(">=", wrapped, shape[axis]))
        axis += len(shape) - len(parts) + 1 if kind == types.ellipsis else 1


def checked(
    code: Emitter,
    action: Action,
    name: str,
    kinds: tuple[types.Type, types.Type],
    values: tuple[Value, Value],
    result_type: types.Type,
    perform: Callable[[], Value],
) -> Value:
    """`perform()` an `action` at an (array, index), if that is inside."""
    builder, context = code.builder, code.context
    (array_type, index_type), (value, index) = kinds, values
    flat = isinstance(array_type, types.NumpyFlatType)
    if flat:
        array_type, value = array_type.array_type, context.make_helper(builder, array_type, value).array
    sizes = context.array_field(builder, array_type, value, "nitems" if flat else "shape")
    shape = [sizes] if flat else cgutils.unpack_tuple(builder, sizes, array_type.ndim)
    axes = list(_axes(code, shape, index_type, index, wraps=not flat))
    if code.hooks:
        array = code.array(array_type, value)
        return code.hooks.index(Indexing(action, name, array, shape, flat, axes), result_type, perform)
    for axis in axes:
        with builder.if_then(axis.outside, likely=False):
            code.fail("out_of_range", (name, axis.number, code.own_site()), axis.given, axis.size)
    return perform()
