"""Short SIMD vectors for the CPU kernels, where LLVM will not find them unaided.

They are LLVM's generic vectors, so no instruction set is assumed. `+ - * /` mix them with scalars.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.extending import intrinsic, models, overload, register_model

from labkit_kernels import conversions
from labkit_kernels.annotations import Intrinsic, Target


class Vector(types.Type):
    def __init__(self, dtype: types.Float, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(
            manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), kind.lanes)
        )


def _pointer(
    context: Target, builder: IRBuilder, kind: types.Array, array: Value, index: Value, lanes: int
) -> Value:
    first = builder.gep(context.make_array(kind)(context, builder, array).data, [index])
    return builder.bitcast(first, ir.VectorType(context.get_data_type(kind.dtype), lanes).as_pointer())


def _broadcast(builder: IRBuilder, scalar: Value, lanes: int) -> Value:
    single = builder.insert_element(ir.VectorType(scalar.type, lanes)(None), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(single, single, ir.VectorType(ir.IntType(32), lanes)(None))


@intrinsic(prefer_literal=True)
def load(typing_context: object, array: types.Type, index: types.Type, lanes: types.Type) -> Intrinsic:
    """`array[index : index + lanes]` of a flat contiguous array, widened. Not bounds-checked."""
    if not isinstance(lanes, types.IntegerLiteral):
        return None
    count = lanes.literal_value

    def generate(context: Target, builder: IRBuilder, signature: object, args: list[Value]) -> Value:
        stored = builder.load(_pointer(context, builder, array, args[0], args[1], count), align=1)
        return conversions.widen(context, builder, stored, array.dtype)

    return Vector(conversions.arithmetic_type(array.dtype), count)(array, types.intp, lanes), generate


@intrinsic
def store(typing_context: object, array: types.Type, index: types.Type, vector: types.Type) -> Intrinsic:
    def generate(context: Target, builder: IRBuilder, signature: object, args: list[Value]) -> Value:
        builder.store(args[2], _pointer(context, builder, array, args[0], args[1], vector.lanes), align=1)
        return context.get_dummy_value()

    return (types.none(array, types.intp, vector), generate) if array.dtype == vector.dtype else None


def _keep_lanes(comparison: str) -> Callable:
    @intrinsic
    def keep(typing_context: object, vector: types.Type, lane: types.Type) -> Intrinsic:
        def generate(context: Target, builder: IRBuilder, signature: object, args: list[Value]) -> Value:
            numbers = ir.VectorType(ir.IntType(32), vector.lanes)(list(range(vector.lanes)))
            kept = builder.icmp_signed(comparison, numbers, _broadcast(builder, args[1], vector.lanes))
            return builder.select(kept, args[0], args[0].type(None))

        return vector(vector, types.int32), generate

    return keep


# (vector, lane) -> the vector with every other lane set to zero.
lanes_below = _keep_lanes("<")
lanes_except = _keep_lanes("!=")


@intrinsic
def lane_sum(typing_context: object, vector: types.Type) -> Intrinsic:
    def generate(context: Target, builder: IRBuilder, signature: object, args: list[Value]) -> Value:
        value, lanes = args[0], vector.lanes
        while lanes := lanes // 2:
            picks = ir.VectorType(ir.IntType(32), lanes)
            low, high = (
                builder.shuffle_vector(value, value, picks(list(range(k, k + lanes)))) for k in (0, lanes)
            )
            value = builder.fadd(low, high)
        return builder.extract_element(value, ir.IntType(32)(0))

    return vector.dtype(vector), generate


def _define(instruction: str, *operators: Callable) -> None:
    @intrinsic
    def apply(typing_context: object, a: types.Type, b: types.Type) -> Intrinsic:
        vector = a if isinstance(a, Vector) else b
        kinds = [vector if isinstance(kind, Vector) else vector.dtype for kind in (a, b)]

        def generate(context: Target, builder: IRBuilder, signature: object, args: list[Value]) -> Value:
            operands = [
                value if kind == vector else _broadcast(builder, value, vector.lanes)
                for kind, value in zip(kinds, args, strict=True)
            ]
            return getattr(builder, instruction)(*operands, flags=("contract",))

        return vector(*kinds), generate

    for function in operators:
        overload(function, target="cpu")(
            lambda a, b: (
                (lambda a, b: apply(a, b)) if isinstance(a, Vector) or isinstance(b, Vector) else None
            )
        )


_define("fadd", operator.add, operator.iadd)
_define("fsub", operator.sub)
_define("fmul", operator.mul)
_define("fdiv", operator.truediv)
