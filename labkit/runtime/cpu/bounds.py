"""The bounds check that goes before each array access, and the message for a failed one."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from labkit.runtime.cpu.thread import Thread
from labkit.runtime.numba_internals import cgutils

# threadIdx (3), blockIdx (3), then the axis, the index and the axis's size.
FAULT_FIELDS = 9


class OutOfRange(IndexError):
    """Raised by compiled code with the access's place in the source; the numbers are in the fault record."""


def describe_fault(kernel_name: str, site: str, fault: np.ndarray) -> str:
    *position, axis, index, size = fault.tolist()
    return (
        f"kernel {kernel_name}, thread {tuple(position[:3])} of block {tuple(position[3:])}: "
        f"index {index} is out of range for axis {axis} (size {size}) of {site}. "
        "A GPU would touch other memory and say nothing. "
        "Guard spare threads with `if i < n`, and clamp indices that come from data."
    )


def _integer_indices(builder: Any, ndim: int, index_type: Any, index: Any) -> Iterator[tuple[int, Any, Any]]:
    """(axis, type, value) for each integer in an index. Slices need no check: numba clips them."""
    if isinstance(index_type, types.BaseTuple):
        parts = list(zip(index_type, cgutils.unpack_tuple(builder, index), strict=True))
    else:
        parts = [(index_type, index)]
    parts = [part for part in parts if part[0] != types.none]
    axis = 0
    for kind, value in parts:
        if isinstance(kind, types.Integer) and axis < ndim:
            yield axis, kind, value
        axis += ndim - len(parts) + 1 if kind == types.ellipsis else 1


def _record_fault(context: Any, builder: Any, thread: Any, numbers: list[Any]) -> None:
    registers = dict(zip(Thread._fields, cgutils.unpack_tuple(builder, thread), strict=True))
    record = builder.inttoptr(registers["fault_address"], context.get_value_type(types.int64).as_pointer())
    position = [
        v for name in ("threadIdx", "blockIdx") for v in cgutils.unpack_tuple(builder, registers[name])
    ]
    for slot, value in enumerate(position + numbers):
        builder.store(value, cgutils.gep(builder, record, slot))


@intrinsic(prefer_literal=True)
def check_index(typing_context: Any, thread: Any, site: Any, array: Any, index: Any) -> Any:
    if not isinstance(site, types.StringLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if isinstance(array, types.Array):
            shape = cgutils.unpack_tuple(builder, context.make_array(array)(context, builder, args[2]).shape)
        elif isinstance(array, types.NumpyFlatType):
            flat = context.make_helper(builder, array, args[2])
            shape = [context.make_array(array.array_type)(context, builder, flat.array).nitems]
        else:
            shape = []  # numba checks tuples itself.
        for axis, kind, value in _integer_indices(builder, len(shape), index, args[3]):
            wrapped = given = context.cast(builder, value, kind, types.int64)
            if kind.signed:
                negative = builder.icmp_signed("<", given, given.type(0))
                wrapped = builder.select(negative, builder.add(given, shape[axis]), given)
            with builder.if_then(builder.icmp_unsigned(">=", wrapped, shape[axis]), likely=False):
                _record_fault(context, builder, args[0], [given.type(axis), given, shape[axis]])
                context.call_conv.return_user_exc(builder, OutOfRange, (site.literal_value,))
        return context.get_dummy_value()

    return types.none(thread, site, array, index), generate


def _lengths(context: Any, builder: Any, kinds: Any, args: Any) -> Iterator[Any]:
    for kind, value in zip(kinds, cgutils.unpack_tuple(builder, args, len(kinds)), strict=True):
        if isinstance(kind, types.Array):
            array = context.make_array(kind)(context, builder, value)
            yield from (array.nitems, builder.extract_value(array.shape, 0))


@intrinsic
def all_reach(typing_context: Any, args: Any, end: Any) -> Any:
    """Whether every array among a kernel's arguments is 1-D with at least `end` elements."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if any(isinstance(kind, types.Array) and kind.ndim != 1 for kind in args):
            return cgutils.false_bit
        result = cgutils.true_bit
        for length in _lengths(context, builder, args, values[0]):
            result = builder.and_(result, builder.icmp_signed(">=", length, values[1]))
        return result

    return types.boolean(args, types.int64), generate


@intrinsic
def promise_inside(typing_context: Any, args: Any, index: Any) -> Any:
    """Tell LLVM what `all_reach` found: `index` is inside every array, so its checks can go."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if all(kind.ndim == 1 for kind in args if isinstance(kind, types.Array)):
            builder.assume(builder.icmp_signed(">=", values[1], values[1].type(0)))
            for length in _lengths(context, builder, args, values[0]):
                builder.assume(builder.icmp_signed("<", values[1], length))
                builder.assume(builder.icmp_unsigned("<", values[1], length))
        return context.get_dummy_value()

    return types.none(args, types.int64), generate
