"""The common functions of `cuda.libdevice`. Each fast or approximate one is its exact counterpart here."""

import math
from collections.abc import Callable

from llvmlite import ir
from llvmlite.ir import Value
from numba import cuda, types
from numba.types import float32, float64, int32, int64, uint32, uint64

from labkit.base.numba_internals.compiler import Signature
from labkit.runtime.cpu.builtins.arithmetic import RINT, c_math, from_c_math, rounded_alone
from labkit.runtime.cpu.builtins.table import BUILTINS, concrete, in_python
from labkit.runtime.cpu.emitter import Emitter
from labkit.runtime.cpu.kinds import Generate, Named

_FORMS = {"": float64, "f": float32}
_round = Named("cuda.libdevice.round")


def _like(name: str, case: Signature, path: str) -> None:
    """The builtin at `path`, held to one signature."""

    def generate(code: Emitter, _: Signature, *values: Value) -> Value:
        builtin = BUILTINS[path](*case.args)
        converted = map(code.cast, values, case.args, builtin.args)
        return code.cast(builtin.generate(code, *converted), builtin.return_type, case.return_type)

    concrete(f"cuda.libdevice.{name}", [case], generate)


def _python(name: str, case: Signature, function: Callable) -> None:
    in_python(f"cuda.libdevice.{name}", [case], function)


def _sinpi(x: float) -> float:
    whole = RINT(x)
    return math.sin((x - whole) * math.pi) * (1 - 2 * math.fabs(math.fmod(whole, 2.0)))


def _cospi(x: float) -> float:
    return _sinpi(0.5 - math.fabs(x - 2 * RINT(x / 2)))


def _erfcinv(y: float) -> float:
    """Newton's method on log(erfc), which is close to a parabola."""
    tail = min(float64(y), 2.0 - y)
    if not 0 < y < 2:
        return math.inf if y == 0 else -math.inf if y == 2 else math.nan
    x = math.sqrt(-math.log(tail)) * 0.9
    for _ in range(8):
        value = math.erfc(x)
        half_growth = math.exp(x * x / 2)  # Its square alone would overflow.
        x += math.log(value / tail) * value * half_growth * half_growth * math.sqrt(math.pi) / 2
    return x if y <= 1 else -x


def _erfinv(y: float) -> float:
    x = math.copysign(_erfcinv(1.0 - math.fabs(y)), y)
    if math.fabs(y) < 0.5:  # 1 - y has lost the last digits of a small y.
        x -= (math.erf(x) - y) * math.exp(x * x) * math.sqrt(math.pi) / 2
    return x


_UNARY = """
    acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 fabs floor j0 j1 lgamma log
    log10 log1p log2 logb rint round sin sinh sqrt tan tanh tgamma trunc y0 y1
"""
_BINARY = "atan2 copysign fdim fmod hypot nextafter pow remainder"
# By libdevice's name: the C library's, and the number of arguments.
_FROM_C = {name: (name, 1) for name in _UNARY.split()} | {name: (name, 2) for name in _BINARY.split()}
_FROM_C |= {"nearbyint": ("rint", 1), "fmax": ("maxnum", 2), "fmin": ("minnum", 2), "fma": ("fma", 3)}
_IN_PYTHON: dict[str, Callable] = {
    "rsqrt": lambda x: float32(1) / math.sqrt(x),
    "rcbrt": lambda x: 1 / cuda.cbrt(x),
    "exp10": lambda x: math.pow(10.0, float64(x)),
    "sinpi": _sinpi,
    "cospi": _cospi,
    "normcdf": lambda x: math.erfc(-x / math.sqrt(2.0)) / 2,
    "normcdfinv": lambda p: -math.sqrt(2.0) * _erfcinv(2.0 * p),
    "erfinv": _erfinv,
    "erfcinv": _erfcinv,
}

for _suffix, _real in _FORMS.items():
    for _name, (_c_name, _count) in _FROM_C.items():
        concrete(f"cuda.libdevice.{_name}{_suffix}", [_real(*[_real] * _count)], from_c_math(_c_name))
    for _name, _function in _IN_PYTHON.items():
        _python(_name + _suffix, _real(_real), _function)
    _pair = types.UniTuple(_real, 2)
    _python(f"sincos{_suffix}", _pair(_real), lambda x: (math.sin(x), math.cos(x)))
    _python(f"sincospi{_suffix}", _pair(_real), lambda x: (_sinpi(x), _cospi(x)))
    _python(f"llrint{_suffix}", int64(_real), lambda x: round(x))
    _python(f"llround{_suffix}", int64(_real), lambda x: _round(x))
    _python(f"signbit{_suffix or 'd'}", int32(_real), lambda x: math.copysign(1.0, x) < 0)
    _like(f"modf{_suffix}", _pair(_real), "math.modf")
    _like(f"frexp{_suffix}", types.Tuple([_real, int32])(_real), "math.frexp")
    _like(f"powi{_suffix}", _real(_real, int32), "math.pow")
    _like(f"isnan{_suffix or 'd'}", int32(_real), "math.isnan")
    _like(f"isinf{_suffix or 'd'}", int32(_real), "math.isinf")
    _like("finitef" if _suffix else "isfinited", int32(_real), "math.isfinite")
    for _name in ("ldexp", "scalbn"):
        _like(_name + _suffix, _real(_real, int32), "math.ldexp")

for _name in ("cos", "exp", "exp10", "log", "log10", "log2", "pow", "sin", "sincos", "tan"):
    BUILTINS[f"cuda.libdevice.fast_{_name}f"] = BUILTINS[f"cuda.libdevice.{_name}f"]
BUILTINS["cuda.libdevice.frsqrt_rn"] = BUILTINS["cuda.libdevice.rsqrtf"]
_python("fast_fdividef", float32(float32, float32), lambda x, y: x / y)
_python("sad", int32(int32, int32, int32), lambda x, y, z: abs(x - y) + z)
_python("saturatef", float32(float32), lambda x: min(max(x, float32(0)), float32(1)))

# Arithmetic that rounds to nearest. The other rounding modes have no CPU version.
for _letter, _real in {"f": float32, "d": float64}.items():
    for _name in ("add", "div", "mul"):
        concrete(f"cuda.libdevice.{_letter}{_name}_rn", [_real(_real, _real)], rounded_alone(f"f{_name}"))
    _python(f"{_letter}rcp_rn", _real(_real), lambda x: 1 / x)
    _like(f"{_letter}sqrt_rn", _real(_real), "math.sqrt")
    _like("fmaf_rn" if _letter == "f" else "fma_rn", _real(_real, _real, _real), "cuda.fma")
concrete("cuda.libdevice.fsub_rn", [float32(float32, float32)], rounded_alone("fsub"))


def _rounded_to(integer: types.Type, rounding: str) -> Generate:
    def generate(code: Emitter, signature: Signature, x: Value) -> Value:
        return code.cast(c_math(code, rounding, x), signature.args[0], integer)

    return generate


# libdevice declares its unsigned integers as signed ones of the same width.
for _name, _integer in {"int": int32, "uint": uint32, "ll": int64, "ull": uint64}.items():
    _declared = int32 if _integer.bitwidth == 32 else int64
    for _real_name, _real in {"float": float32, "double": float64}.items():
        for _mode, _rounding in {"rn": "rint", "rz": "trunc", "ru": "ceil", "rd": "floor"}.items():
            _path = f"cuda.libdevice.{_real_name}2{_name}_{_mode}"
            concrete(_path, [_declared(_real)], _rounded_to(_integer, _rounding))
        concrete(
            f"cuda.libdevice.{_name}2{_real_name}_rn",
            [_real(_declared)],
            lambda code, signature, x, integer=_integer: code.cast(x, integer, signature.return_type),
        )
_python("double2float_rn", float32(float64), lambda x: x)


def _same_bits(code: Emitter, signature: Signature, x: Value) -> Value:
    return code.builder.bitcast(x, code.context.get_value_type(signature.return_type))


for _name, _case in {
    "float_as_int": int32(float32),
    "int_as_float": float32(int32),
    "double_as_longlong": int64(float64),
    "longlong_as_double": float64(int64),
}.items():
    concrete(f"cuda.libdevice.{_name}", [_case], _same_bits)


def _high_half(extend: Callable[..., Value]) -> Generate:
    def generate(code: Emitter, _: Signature, x: Value, y: Value) -> Value:
        builder, wide = code.builder, ir.IntType(2 * x.type.width)
        product = builder.mul(extend(builder, x, wide), extend(builder, y, wide))
        return builder.trunc(builder.lshr(product, wide(x.type.width)), x.type)

    return generate


for _suffix, _integer in {"": int32, "ll": int64}.items():
    _both = _integer(_integer, _integer)
    for _name in ("popc", "clz", "ffs"):
        _like(_name + _suffix, int32(_integer), f"cuda.{_name}")
    concrete(
        f"cuda.libdevice.brev{_suffix}", [_integer(_integer)], lambda code, _, x: code.builder.bitreverse(x)
    )
    _python(f"{_suffix}abs", _integer(_integer), lambda x: abs(x))
    _python(f"{_suffix}max", _both, lambda x, y: max(x, y))
    _python(f"{_suffix}min", _both, lambda x, y: min(x, y))
    _python(f"u{_suffix}max", _both, lambda x, y: x if uint64(x) > uint64(y) else y)
    _python(f"u{_suffix}min", _both, lambda x, y: x if uint64(x) < uint64(y) else y)
    _name = "mul64hi" if _suffix else "mulhi"
    concrete(f"cuda.libdevice.{_name}", [_both], _high_half(ir.IRBuilder.sext))
    concrete(f"cuda.libdevice.u{_name}", [_both], _high_half(ir.IRBuilder.zext))
