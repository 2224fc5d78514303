"""`math`, the bit functions, and the operators whose result on a GPU is not numba's on a CPU."""

import functools
import math
import operator
from collections.abc import Callable

import numpy as np
from llvmlite import ir
from llvmlite.ir import Value
from numba import types
from numba.types import boolean, float16, float32, float64, int32, int64, uint32, uint64

from labkit.base.numba_internals.compiler import Signature, cgutils, cpu_typing_context
from labkit.runtime.cpu.builtins import elementary
from labkit.runtime.cpu.builtins.table import OPERATORS, builtin, concrete, in_python, native
from labkit.runtime.cpu.complaints import Complaint, listed
from labkit.runtime.cpu.emitter import Emitter
from labkit.runtime.cpu.kinds import Generate, Named, Native
from labkit.runtime.cpu.state import I32, call, declare
from labkit.runtime.cpu.target import real_suffix

REALS = (float32, float64)
RINT = Named("cuda.libdevice.rint")
_INTEGERS = [getattr(types, f"{sign}int{width}") for sign in ("", "u") for width in (8, 16, 32, 64)]
_LLVM_HAS = "ceil copysign fabs floor fma maxnum minnum rint round sqrt trunc"
# Not every C library has a float32 form of these, and float64 gives the same result or a better one.
_THROUGH_FLOAT64 = ("hypot", "ldexp", "j0", "j1", "y0", "y1")


def c_math(code: Emitter, name: str, *values: Value) -> Value:
    """A function of C's math library, in the precision of its first argument."""
    builder, real = code.builder, values[0].type
    if elementary.has(name):
        return elementary.emit(builder, name, *values)
    if name in _LLVM_HAS.split():
        return call(builder, f"llvm.{name}.{real_suffix(values[0])}", real, *values)
    if isinstance(real, ir.FloatType) and name in _THROUGH_FLOAT64:
        wide = [builder.fpext(value, ir.DoubleType()) if value.type == real else value for value in values]
        return builder.fptrunc(c_math(code, name, *wide), real)
    function = declare(builder, name + "f" * isinstance(real, ir.FloatType), real, *(v.type for v in values))
    for attribute in ("readnone", "nounwind"):
        function.attributes.add(attribute)
    return builder.call(function, values)


def _in_result_type(operation: Callable[..., Value]) -> Generate:
    """float16 goes through float32, which has more than twice its digits and so rounds the same."""

    def generate(code: Emitter, signature: Signature, *values: Value) -> Value:
        real = float32 if signature.return_type == float16 else signature.return_type
        converted = [code.cast(value, kind, real) for value, kind in zip(values, signature.args, strict=True)]
        return code.cast(operation(code, *converted), real, signature.return_type)

    return generate


def from_c_math(name: str) -> Generate:
    return _in_result_type(lambda code, *values: c_math(code, name, *values))


def rounded_alone(instruction: str) -> Generate:
    """`fadd` or its like, where LLVM must not fuse it with another."""
    # `allow` skips an instruction that has a flag, and this one means nothing here.
    return _in_result_type(lambda code, *values: getattr(code.builder, instruction)(*values, flags=["afn"]))


def _cases(count: int, *, integers: bool = True, halves: bool = False) -> list[Signature]:
    """In numba-cuda's order, which settles ties."""
    from_integers = [float64(*[kind] * count) for kind in (int64, uint64) if integers]
    return from_integers + [kind(*[kind] * count) for kind in (*REALS, *[float16] * halves)]


# As on a GPU, floor, ceil and trunc give floats.
WITH_FLOAT16 = "ceil cos exp exp2 floor log log10 log2 sin sqrt tanh trunc"
_WITHOUT_FLOAT16 = "acos acosh asin asinh atan atanh cosh erf erfc expm1 gamma lgamma log1p sinh tan"
for _name in *WITH_FLOAT16.split(), "fabs":
    concrete(f"math.{_name}", _cases(1, halves=True), from_c_math(_name))
for _name in _WITHOUT_FLOAT16.split():
    concrete(f"math.{_name}", _cases(1), from_c_math("tgamma" if _name == "gamma" else _name))
for _name in ("atan2", "hypot"):
    concrete(f"math.{_name}", _cases(2), from_c_math(_name))
for _name in ("copysign", "fmod", "nextafter", "remainder"):
    concrete(f"math.{_name}", _cases(2, integers=False), from_c_math(_name))
concrete("math.pow", _cases(2, integers=False) + [real(real, int32) for real in REALS], from_c_math("pow"))
concrete("cuda.cbrt", _cases(1, integers=False), from_c_math("cbrt"))
concrete("cuda.fma", _cases(3, integers=False), from_c_math("fma"))
concrete("math.ldexp", [real(real, int32) for real in REALS], lambda code, _, *xs: c_math(code, "ldexp", *xs))


def _scaled(factor: float, code: Emitter, signature: Signature, x: Value) -> Value:
    x = code.cast(x, signature.args[0], signature.return_type)
    return code.builder.fmul(x, x.type(factor))


concrete("math.degrees", _cases(1), functools.partial(_scaled, 180 / math.pi))
concrete("math.radians", _cases(1), functools.partial(_scaled, math.pi / 180))


def _classify(comparison: str, code: Emitter, signature: Signature, x: Value) -> Value:
    if isinstance(signature.args[0], types.Integer):
        return ir.IntType(1)(comparison == "<")
    return code.builder.fcmp_ordered(comparison, c_math(code, "fabs", x), x.type(math.inf))


for _name, _comparison in {"isnan": "uno", "isinf": "==", "isfinite": "<"}.items():
    _tested = [boolean(kind) for kind in (int64, uint64, *REALS)]
    concrete(f"math.{_name}", _tested, functools.partial(_classify, _comparison))


def _frexp(code: Emitter, signature: Signature, x: Value) -> Value:
    builder, real, exponent = code.builder, signature.args[0], cgutils.alloca_once_value(code.builder, I32(0))
    fraction = call(builder, "frexp", ir.DoubleType(), code.cast(x, real, float64), exponent)
    parts = [code.cast(fraction, float64, real), builder.load(exponent)]
    return code.context.make_tuple(builder, signature.return_type, parts)


def _modf(x: float) -> tuple[float, float]:
    whole = math.trunc(x)
    return math.copysign(float32(0) if math.isinf(x) else x - whole, x), whole


concrete("math.frexp", [types.Tuple([real, int32])(real) for real in REALS], _frexp)
in_python("math.modf", [types.UniTuple(real, 2)(real) for real in REALS[::-1]], _modf)


def _first_set(code: Emitter, _: Signature, x: Value) -> Value:
    builder = code.builder
    if x.type.width < 32:
        raise Complaint("cuda.ffs takes a 32-bit or 64-bit integer, here and on a GPU.")
    position = builder.add(builder.cttz(x, cgutils.false_bit), x.type(1))
    position = builder.select(cgutils.is_null(builder, x), x.type(0), position)
    return builder.trunc(position, I32) if x.type.width > 32 else builder.zext(position, I32)


_SAME_INTEGER = [kind(kind) for kind in _INTEGERS]
concrete("cuda.popc", _SAME_INTEGER, lambda code, _, x: code.builder.ctpop(x))
concrete("cuda.clz", _SAME_INTEGER, lambda code, _, x: code.builder.ctlz(x, cgutils.false_bit))
concrete("cuda.brev", [uint32(uint32), uint64(uint64)], lambda code, _, x: code.builder.bitreverse(x))
concrete("cuda.ffs", [uint32(kind) for kind in _INTEGERS], _first_set)


@builtin("cuda.selp")
def _select(predicate: types.Type, a: types.Type, b: types.Type) -> Native:
    a, b = types.unliteral(a), types.unliteral(b)
    if (kind := cpu_typing_context().unify_types(a, b)) is None:
        raise Complaint(f"cuda.selp chooses between two numbers, but got ({listed([a, b])}).")
    valid = a == b and a in (*REALS, *_INTEGERS) and a.bitwidth > 8 and isinstance(predicate, types.Boolean)
    rejected = "On a GPU, cuda.selp takes a bool and two numbers of one type. Use `a if predicate else b`."
    return Native(
        kind,
        [boolean, kind, kind],
        lambda code, *values: code.builder.select(*values),
        rejected=rejected * (not valid),
    )


def _extreme(comparison: str, *args: types.Type) -> Native | None:
    if len(args) < 2 or not all(isinstance(arg, types.Integer | types.Float) for arg in args):
        return None
    kind = functools.reduce(cpu_typing_context().unify_types, args)
    # Only two floats go to CUDA's fmax, which drops a NaN. With an integer or a third, a leading NaN stays.
    drops_nan = len(args) == 2 and (all(arg in REALS for arg in args) or kind == float16)

    def generate(code: Emitter, *values: Value) -> Value:
        builder, real = code.builder, float32 if kind == float16 else kind
        best, *others = (code.cast(value, kind, real) for value in values)
        if drops_nan:
            return code.cast(
                c_math(code, "maxnum" if comparison == ">" else "minnum", best, *others), real, kind
            )
        integers = builder.icmp_signed if getattr(kind, "signed", False) else builder.icmp_unsigned
        compare = builder.fcmp_ordered if isinstance(kind, types.Float) else integers
        for other in others:
            best = builder.select(compare(comparison, other, best), other, best)
        return code.cast(best, real, kind)

    return Native(kind, [kind] * len(args), generate)


def _shift(function: Callable, value: types.Type, amount: types.Type) -> Native | None:
    """A GPU shifts every bit out when the amount passes the width. To LLVM that has no meaning."""
    if not isinstance(value, types.Integer) or not isinstance(amount, types.Integer):
        return None
    kind = cpu_typing_context().resolve_function_type(function, (value, amount), {}).return_type

    def generate(code: Emitter, x: Value, count: Value) -> Value:
        builder, last = code.builder, I32(kind.bitwidth - 1)
        fits = builder.icmp_unsigned("<=", count, last)
        count = builder.zext(builder.select(fits, count, last), x.type)
        if function is operator.rshift and kind.signed:
            return builder.ashr(x, count)
        return builder.select(
            fits, (builder.lshr if function is operator.rshift else builder.shl)(x, count), x.type(0)
        )

    return Native(kind, [kind, uint32], generate)


def _round_to(x: float, digits: int) -> float:
    """Scales in float64, and in two steps past 1e22, the last power of ten that is exact."""
    first, second = math.pow(10.0, abs(digits) - 22 * (digits > 22)), 1e22 if digits > 22 else 1.0
    scaled = x * first * second if digits >= 0 else x / first
    if not math.isfinite(scaled):
        return float64(x)
    return RINT(scaled) / second / first if digits >= 0 else RINT(scaled) * first


def _round(*args: types.Type) -> Native | None:
    if len(args) == 2 and args[0] in REALS and isinstance(args[1], types.Integer):
        kinds = args[0], int64
        return Native(args[0], kinds, lambda code, *xs: code.call_python(_round_to, kinds, xs, args[0]))
    if len(args) != 1 or not isinstance(args[0], types.Float):
        return None
    return Native(int64, [float64], lambda code, x: code.cast(c_math(code, "rint", x), float64, int64))


def _conversion(family: type, otherwise: types.Type, *args: types.Type) -> Native | None:
    """`int` and `float`. numba would compile its own, with a CPU's idea of a value that does not fit."""
    if len(args) != 1 or not isinstance(args[0], types.Integer | types.Float):
        return None
    kind = args[0] if isinstance(args[0], family) else otherwise
    return Native(kind, [kind], lambda code, x: x)


def _on_floats(name: str, function: Callable, *args: types.Type) -> Signature | None:
    """What numba would send to the C library. A float16 counts as a float32."""
    if not all(isinstance(arg, types.Integer | types.Float) for arg in args):
        return None
    typing, wide = cpu_typing_context(), tuple(float32 if arg == float16 else arg for arg in args)
    signature = typing.resolve_function_type(typing.resolve_value_type(function), wide, {})
    if signature and all(arg in REALS for arg in signature.args) and elementary.has(name):
        return native(signature, from_c_math(name))
    return signature if float16 in args else None


_SPELLINGS: dict[str, list[Callable]] = {
    "pow": [operator.pow, operator.ipow, pow],
    "mod": [operator.mod, operator.imod],
    **{name: [getattr(np, f"arc{name[1:]}")] for name in ("acos", "asin", "atan", "atan2")},
}
for _name in elementary.FORMULAS.keys() - {"erf", "erfc"}:
    for _function in _SPELLINGS.get(_name) or [getattr(np, _name)]:
        OPERATORS[_function] = functools.partial(_on_floats, _name, _function)
OPERATORS[int] = functools.partial(_conversion, types.Integer, int64)
OPERATORS[float] = functools.partial(_conversion, types.Float, float64)
OPERATORS[max], OPERATORS[min] = (functools.partial(_extreme, comparison) for comparison in "><")
OPERATORS[round] = _round
OPERATORS[operator.lshift] = OPERATORS[operator.ilshift] = functools.partial(_shift, operator.lshift)
OPERATORS[operator.rshift] = OPERATORS[operator.irshift] = functools.partial(_shift, operator.rshift)
