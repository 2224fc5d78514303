"""The bounds check around each array access. A launch stops at a bad index, and a recording goes on."""

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from llvmlite import ir
from numba import types

from labkit.base.numba_internals.compiler import array_value, cgutils
from labkit.runtime.cpu.complaints import NO_ALLOCATION, Complaint
from labkit.runtime.cpu.state import BYTES, I8, I64

if TYPE_CHECKING:
    from labkit.runtime.cpu.lowering import Code

# In a recording, an array's unused `parent` field numbers the memory that it is a view of.
# numba copies the field into each view. 0 is memory that is not followed; this is a view out of range.
_MISSING = -1


class _Axis(NamedTuple):
    number: int
    given: Any
    wrapped: Any
    size: Any
    outside: Any


def _axes(code: "Code", shape: list[Any], index_type: Any, index: Any, wraps: bool) -> Iterator[_Axis]:
    """The axes that get an integer. Slices need no check: numba clips them."""
    builder = code.builder
    if isinstance(index_type, types.BaseTuple):
        parts = list(zip(index_type, cgutils.unpack_tuple(builder, index, len(index_type)), strict=True))
    else:
        parts = [(index_type, index)]
    parts = [part for part in parts if part[0] != types.none]
    axis = 0
    for kind, value in parts:
        if isinstance(kind, types.Array):
            raise Complaint(NO_ALLOCATION)
        if isinstance(kind, types.Integer) and axis < len(shape):
            wrapped = given = code.cast(value, kind, types.int64)
            if kind.signed and wraps:
                negative = builder.icmp_signed("<", given, I64(0))
                wrapped = builder.select(negative, builder.add(given, shape[axis]), given)
            yield _Axis(axis, given, wrapped, shape[axis], builder.icmp_unsigned(">=", wrapped, shape[axis]))
        axis += len(shape) - len(parts) + 1 if kind == types.ellipsis else 1


def with_memory_number(code: Any, kind: Any, value: Any, number: int) -> Any:
    array = code.context.make_array(kind)(code.context, code.builder, value)
    array.parent = code.builder.inttoptr(I64(number), array.parent.type)
    return array_value(array)


def checked(
    code: "Code",
    action: str,
    name: str,
    kinds: tuple[Any, Any],
    values: tuple[Any, Any],
    result_type: Any,
    perform: Callable[[], Any],
) -> Any:
    """`perform()` an `action` ("load", "store" or "atomic") at an (array, index), if that is inside."""
    builder, context = code.builder, code.context
    (array_type, index_type), (value, index) = kinds, values
    flat = isinstance(array_type, types.NumpyFlatType)
    if flat:
        array_type, value = array_type.array_type, context.make_helper(builder, array_type, value).array
    array = context.make_array(array_type)(context, builder, value)
    shape = [array.nitems] if flat else cgutils.unpack_tuple(builder, array.shape, array_type.ndim)
    axes = list(_axes(code, shape, index_type, index, wraps=not flat))
    if not code.recording:
        for axis in axes:
            with builder.if_then(axis.outside, likely=False):
                code.fail("out_of_range", (name, axis.number, code.own_site()), axis.given, axis.size)
        return perform()

    memory = builder.ptrtoint(array.parent, I64)
    outside = functools.reduce(builder.or_, [axis.outside for axis in axes], cgutils.false_bit)
    wraps = [builder.icmp_signed("!=", axis.given, axis.wrapped) for axis in axes]
    present = builder.icmp_signed("!=", memory, I64(_MISSING))
    with builder.if_then(builder.and_(present, functools.reduce(builder.or_, wraps, outside))):
        strides = [array.itemsize] if flat else cgutils.unpack_tuple(builder, array.strides, len(shape))
        action = "view" if isinstance(result_type, types.Array) else action
        code.send(
            "bad_index",
            (action, name, [axis.number for axis in axes], len(shape)),
            *(memory, builder.ptrtoint(array.data, I64), builder.zext(outside, I64)),
            *(*shape, *strides, *(axis.given for axis in axes)),
        )
    element = builder.ptrtoint(array.meminfo, I64)
    for axis in axes:
        element = builder.add(builder.mul(element, axis.size), axis.wrapped)
    result = cgutils.alloca_once_value(builder, _nothing(code, result_type))
    with builder.if_then(builder.and_(present, builder.not_(outside))):
        code.accessing = memory, element
        found = perform()
        code.accessing = None
        if isinstance(result_type, types.Array):  # A row of a broadcast array must remember which it is.
            view = context.make_array(result_type)(context, builder, found)
            view.meminfo = builder.inttoptr(element, view.meminfo.type)
            found = array_value(view)
        if result_type != types.none:
            builder.store(found, result)
    return builder.load(result)


def _nothing(code: "Code", kind: Any) -> Any:
    """What a skipped access gives: zero, an empty view, or a record that belongs to no array."""
    if isinstance(kind, types.Record):
        spare = cgutils.alloca_once_value(code.builder, ir.Constant(ir.ArrayType(I8, kind.size), None))
        spare.align = 16
        return code.builder.bitcast(code.builder.bitcast(spare, BYTES), code.context.get_value_type(kind))
    zero = code.context.get_constant_null(kind)
    return with_memory_number(code, kind, zero, _MISSING) if isinstance(kind, types.Array) else zero
