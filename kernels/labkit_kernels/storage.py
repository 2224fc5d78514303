"""Reading and writing floats in any storage type, with arithmetic in at least float32.

numba's CPU target has no 16-bit floats and NumPy has no bfloat16, so kernels see the bits:

| Stored as | One value | Two neighbours in one word |
|---|---|---|
| float16 | uint16 | uint32 |
| bfloat16 | int16 | int32 |
| float32 | float32 | uint64 |
| float64 | float64 | complex128 |

The bodies here run in the simulator. Compiled code gets the instructions in `conversions`.
"""

from types import ModuleType

import numpy as np
from llvmlite.ir import IRBuilder, Value
from numba import cuda, extending, types

from labkit_kernels import conversions
from labkit_kernels.annotations import Intrinsic, Real, Stored, Target

_HALF_OF_WORD: dict[type, type] = {np.uint32: np.uint16, np.int32: np.int16, np.uint64: np.float32}


def widen(stored: Real) -> Real:
    """A stored value as a float32 or float64."""
    if isinstance(stored, np.uint16):
        return np.float32(stored.view(np.float16))
    if isinstance(stored, np.int16):
        return np.int32(int(stored) << 16).view(np.float32)
    return stored


def narrow(value: Real, array: Stored) -> Real:
    """`value` as `array` stores it, rounded to nearest even."""
    if array.dtype == np.uint16:
        return np.float16(np.float32(value)).view(np.uint16)
    if array.dtype == np.int16:
        bits = int(np.float32(value).view(np.int32))
        return np.int16(0x7FC0 if value != value else (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    return value


def widen_pair(word: np.integer | complex) -> tuple[Real, Real]:
    """The two values in a word."""
    if isinstance(word, complex):
        return np.float64(word.real), np.float64(word.imag)
    low, high = np.array([word]).view(_HALF_OF_WORD[type(word)])
    return widen(low), widen(high)


def _register(api: ModuleType, **target: str) -> None:
    @api.intrinsic
    def widened(typing_context: object, stored: types.Type) -> Intrinsic:
        def generate(context: Target, builder: IRBuilder, signature: object, args: list[Value]) -> Value:
            return conversions.widen(context, builder, args[0], stored)

        return conversions.arithmetic_type(stored)(stored), generate

    @api.intrinsic
    def narrowed(typing_context: object, value: types.Type, array: types.Type) -> Intrinsic:
        def generate(context: Target, builder: IRBuilder, signature: object, args: list[Value]) -> Value:
            return conversions.narrow(context, builder, args[0], array.dtype)

        return array.dtype(conversions.arithmetic_type(array.dtype), array), generate

    @api.intrinsic
    def widened_pair(typing_context: object, word: types.Type) -> Intrinsic:
        stored = getattr(types, np.dtype(_HALF_OF_WORD[np.dtype(str(word)).type]).name)
        pair = types.UniTuple(types.float32, 2)

        def generate(context: Target, builder: IRBuilder, signature: object, args: list[Value]) -> Value:
            halves = conversions.split(builder, args[0], context.get_value_type(stored))
            return context.make_tuple(
                builder, pair, [conversions.widen(context, builder, h, stored) for h in halves]
            )

        return pair(word), generate

    @api.overload(widen_pair, **target)
    def _(word):  # type: ignore[no-untyped-def]  # numba compares these parameters with the lambda's.
        if isinstance(word, types.Complex):
            return lambda word: (word.real, word.imag)
        return lambda word: widened_pair(word)

    api.overload(widen, **target)(lambda stored: lambda stored: widened(stored))
    api.overload(narrow, **target)(lambda value, array: lambda value, array: narrowed(value, array))


_register(extending, target="cpu")
if getattr(cuda, "implementation", None) == "NVIDIA":
    from numba.cuda import extending as cuda_extending

    _register(cuda_extending, target="cuda")
