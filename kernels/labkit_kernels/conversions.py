"""LLVM instructions that convert between 16-bit storage and float32, for one value or a vector of them."""

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types

from labkit_kernels.annotations import Target

FLOAT16_BITS, BFLOAT16_BITS = types.uint16, types.int16
_I16, _I32, _F16, _F32 = ir.IntType(16), ir.IntType(32), ir.HalfType(), ir.FloatType()


def arithmetic_type(stored: types.Type) -> types.Type:
    return types.float32 if stored in (FLOAT16_BITS, BFLOAT16_BITS) else stored


def _like(value: Value, element: ir.Type) -> ir.Type:
    return ir.VectorType(element, value.type.count) if isinstance(value.type, ir.VectorType) else element


def _constant(value: Value, number: float) -> Value:
    """`number` in the type of `value`."""
    if isinstance(value.type, ir.VectorType):
        return ir.Constant(value.type, [number] * value.type.count)
    return ir.Constant(value.type, number)


def _is_cuda(builder: IRBuilder) -> bool:
    return builder.module.triple.startswith("nvptx")


def _converts_float16(context: Target) -> bool:
    """Without the instruction, LLVM would call a helper library that a JIT does not have."""
    triple, _, features = context.codegen().magic_tuple()
    return triple.startswith(("aarch64", "arm64")) or {"+f16c", "+avx"} <= set(features.split(","))


def split(builder: IRBuilder, word: Value, half: ir.Type) -> list[Value]:
    bits = ir.IntType(word.type.width // 2)
    parts = word, builder.lshr(word, word.type(bits.width))
    return [builder.bitcast(builder.trunc(part, bits), half) for part in parts]


def widen(context: Target, builder: IRBuilder, value: Value, stored: types.Type) -> Value:
    if stored not in (FLOAT16_BITS, BFLOAT16_BITS):
        return value
    floats = _like(value, _F32)
    if stored == FLOAT16_BITS and _is_cuda(builder):
        return builder.asm(ir.FunctionType(_F32, [_I16]), "cvt.f32.f16 $0, $1;", "=f,h", [value], False)
    if stored == FLOAT16_BITS and _converts_float16(context):
        return builder.fpext(builder.bitcast(value, _like(value, _F16)), floats)
    bits = builder.zext(value, _like(value, _I32))
    high = builder.shl(bits, _constant(bits, 16))
    if stored == BFLOAT16_BITS:
        return builder.bitcast(high, floats)
    # Move the exponent and fraction into place; one multiply then corrects the bias, subnormals included.
    magnitude = builder.shl(builder.and_(bits, _constant(bits, 0x7FFF)), _constant(bits, 13))
    unscaled = builder.bitcast(magnitude, floats)
    finite = builder.bitcast(builder.fmul(unscaled, _constant(unscaled, 2.0**112)), bits.type)
    is_finite = builder.icmp_unsigned("<", magnitude, _constant(bits, 0x7C00 << 13))
    result = builder.select(is_finite, finite, builder.or_(magnitude, _constant(bits, 0x7F800000)))
    return builder.bitcast(builder.or_(result, builder.and_(high, _constant(bits, -(2**31)))), floats)


def _drop_bits(builder: IRBuilder, bits: Value, count: int) -> Value:
    """`bits >> count`, rounded to nearest even."""
    odd = builder.and_(builder.lshr(bits, _I32(count)), _I32(1))
    return builder.lshr(builder.add(builder.add(bits, _I32(2 ** (count - 1) - 1)), odd), _I32(count))


def narrow(context: Target, builder: IRBuilder, value: Value, stored: types.Type) -> Value:
    if stored not in (FLOAT16_BITS, BFLOAT16_BITS):
        return value
    if stored == FLOAT16_BITS and _is_cuda(builder):
        return builder.asm(ir.FunctionType(_I16, [_F32]), "cvt.rn.f16.f32 $0, $1;", "=h,f", [value], False)
    if stored == FLOAT16_BITS and _converts_float16(context):
        return builder.bitcast(builder.fptrunc(value, _F16), _I16)
    bits = builder.bitcast(value, _I32)
    is_nan = builder.fcmp_unordered("uno", value, value)
    if stored == BFLOAT16_BITS:
        return builder.trunc(builder.select(is_nan, _I32(0x7FC0), _drop_bits(builder, bits, 16)), _I16)
    magnitude = builder.and_(bits, _I32(0x7FFFFFFF))
    normal = _drop_bits(builder, builder.sub(magnitude, _I32(112 << 23)), 13)
    # Adding 0.5 leaves a float32 whose last place is float16's smallest subnormal, so the hardware rounds.
    aligned = builder.bitcast(builder.fadd(builder.bitcast(magnitude, _F32), _F32(0.5)), _I32)
    subnormal = builder.sub(aligned, _I32(126 << 23))
    result = builder.select(builder.icmp_unsigned("<", magnitude, _I32(113 << 23)), subnormal, normal)
    result = builder.select(builder.icmp_unsigned("<", magnitude, _I32(143 << 23)), result, _I32(0x7C00))
    sign = builder.and_(builder.lshr(bits, _I32(16)), _I32(0x8000))
    return builder.trunc(builder.or_(builder.select(is_nan, _I32(0x7E00), result), sign), _I16)
