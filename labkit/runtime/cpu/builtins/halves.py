"""float16 arithmetic: the operators and `cuda.fp16`. Each is done in a wider type and rounded once."""

import functools
import math
import operator
from collections.abc import Callable

from llvmlite.ir import Value
from numba import types
from numba.types import boolean, float16, float32, float64, int16, uint16

from labkit.base.numba_internals.compiler import Signature, cpu_typing_context
from labkit.runtime.cpu.builtins.arithmetic import WITH_FLOAT16, c_math, from_c_math, rounded_alone
from labkit.runtime.cpu.builtins.table import OPERATORS, concrete, in_python, native
from labkit.runtime.cpu.emitter import Emitter
from labkit.runtime.cpu.kinds import Generate

_ARITHMETIC = {"add": "add", "sub": "sub", "mul": "mul", "div": "truediv"}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_FIT_IN_HALF = (float16, types.int8, boolean)


def _in_float32(function: Callable, code: Emitter, signature: Signature, *values: Value) -> Value:
    wide = [code.cast(value, float16, float32) for value in values]
    typing = cpu_typing_context()
    wide_signature = typing.resolve_function_type(function, (float32,) * len(wide), {})
    result = code.context.get_function(typing.resolve_value_type(function), wide_signature)(
        code.builder, wide
    )
    return code.cast(result, wide_signature.return_type, signature.return_type)


def _operator(
    function: Callable, result: types.Type, generate: Generate, *args: types.Type
) -> Signature | None:
    if float16 not in args:
        return None
    if result and all(arg in _FIT_IN_HALF for arg in args):
        return native(result(*[float16] * len(args)), generate)
    widened = tuple(float32 if arg == float16 else arg for arg in args)
    return cpu_typing_context().resolve_function_type(function, widened, {})


def _enter(name: str, result: types.Type, generate: Generate | None = None) -> Generate:
    function = getattr(operator, name)
    generate = generate or functools.partial(_in_float32, function)
    for key in function, getattr(operator, f"i{name}", function):
        OPERATORS[key] = functools.partial(_operator, function, result, generate)
    return generate


def _fp16(name: str, count: int, generate: Generate, result: types.Type = float16) -> None:
    concrete(f"cuda.fp16.h{name}", [result(*[float16] * count)], generate)


for _name, _operation in _ARITHMETIC.items():
    _generate = _enter(_operation, float16, rounded_alone(f"f{_name}"))
    for _suffix in ("",) if _name == "div" else ("", "_rn"):
        _fp16(_name + _suffix, 2, _generate)
_fp16("neg", 1, _enter("neg", float16))
for _name in _COMPARISONS:
    _fp16(_name, 2, _enter(_name, boolean), boolean)
_enter("floordiv", None)  # It has no float16 form on a GPU, and gives a float32.
_enter("pos", float16)
OPERATORS[abs] = functools.partial(_operator, abs, float16, from_c_math("fabs"))
for _function in bool, operator.not_:
    OPERATORS[_function] = functools.partial(
        _operator, _function, None, functools.partial(_in_float32, _function)
    )

for _name in *WITH_FLOAT16.split(), "rint":
    _fp16(_name, 1, from_c_math(_name))
_fp16("tanh_approx", 1, from_c_math("tanh"))
_fp16("abs", 1, from_c_math("fabs"))
_fp16("max", 2, from_c_math("maxnum"))
_fp16("min", 2, from_c_math("minnum"))


def _fused(code: Emitter, _: Signature, *values: Value) -> Value:
    return code.cast(c_math(code, "fma", *(code.cast(x, float16, float64) for x in values)), float64, float16)


_fp16("fma", 3, _fused)
in_python("cuda.fp16.hrcp", [float16(float16)], lambda x: 1 / float32(x))
in_python("cuda.fp16.hrsqrt", [float16(float16)], lambda x: 1 / math.sqrt(float32(x)))
in_python("cuda.fp16.hexp10", [float16(float16)], lambda x: math.pow(10.0, float64(x)))
in_python("cuda.fp16.hisnan", [boolean(float16)], lambda x: x != x)

for _name, _case in {
    "float2half": float16(float32),
    "float2half_rn": float16(float32),
    "double2half": float16(float64),
    "half2float": float32(float16),
}.items():
    in_python(f"cuda.fp16.{_name}", [_case], lambda x: x)
for _name, _bits in {"short": int16, "ushort": uint16}.items():
    concrete(f"cuda.fp16.half_as_{_name}", [_bits(float16)], lambda code, _, x: x)
    concrete(f"cuda.fp16.{_name}_as_half", [float16(_bits)], lambda code, _, x: x)
