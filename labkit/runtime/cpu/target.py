"""numba's CPU target, changed to convert numbers as a GPU does and to report through the engine.

numba also compiles its own helpers with it. Their builders have no emitter, and get numba's behaviour.
"""

import copy
import functools

import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.extending import models

from labkit.base.numba_internals import compiler as internals
from labkit.runtime.cpu.emitter import emitter_of
from labkit.runtime.cpu.state import I32, I64, call
from labkit_kernels import conversions

_BITS = ir.IntType(16)


def real_suffix(value: Value) -> str:
    return "f32" if isinstance(value.type, ir.FloatType) else "f64"


def _to_integer(builder: IRBuilder, value: Value, target: types.Type) -> Value:
    """PTX's `cvt.rzi`: it saturates, at 16 bits or more. NaN gives 0, or the top bit if either is 64-bit."""
    width = max(target.bitwidth, 16)
    integer, top_bit = ir.IntType(width), 1 << (width - 1)
    real = real_suffix(value)

    def saturated() -> Value:
        result = call(
            builder, f"llvm.fpto{'si' if target.signed else 'ui'}.sat.i{width}.{real}", integer, value
        )
        is_nan = builder.fcmp_unordered("uno", value, value)
        return builder.select(is_nan, integer(-top_bit), result) if width == 64 or real == "f64" else result

    if target.signed:  # The plain instruction is several times as quick, and nearly every value fits.
        quick = ir.IntType(min(width, 32))  # AVX2 converts vectors to nothing wider.
        size = call(builder, f"llvm.fabs.{real}", value.type, value)
        place = internals.cgutils.alloca_once_value(
            builder, builder.sext(builder.fptosi(value, quick), integer)
        )
        with builder.if_then(
            builder.fcmp_unordered(">=", size, value.type(2.0 ** (quick.width - 1))), likely=False
        ):
            builder.store(saturated(), place)
        result = builder.load(place)
    else:
        result = saturated()
    return builder.trunc(result, ir.IntType(target.bitwidth))


def _round_to_odd(builder: IRBuilder, value: Value) -> Value:
    """A float64 as a float32 that then rounds to float16 as the float64 itself would."""
    rounded = builder.fptrunc(value, ir.FloatType())
    back, bits = builder.fpext(rounded, value.type), builder.bitcast(rounded, I32)
    sizes = [call(builder, "llvm.fabs.f64", value.type, number) for number in (back, value)]
    bits = builder.sub(bits, builder.zext(builder.fcmp_ordered(">", *sizes), I32))
    bits = builder.or_(bits, builder.zext(builder.fcmp_ordered("!=", *sizes), I32))
    return builder.bitcast(bits, rounded.type)


class _Convention(internals.CPUCallConv):
    """Sends each exception to Python at once, where the thread and the line are still known."""

    def return_user_exc(
        self, builder: IRBuilder, exc: type, exc_args: tuple = (), *place: object, **where: object
    ) -> None:
        if code := emitter_of(builder):
            code.fail("raised", (exc or RuntimeError, exc_args or ()))
        else:
            super().return_user_exc(builder, exc, exc_args, *place, **where)

    def return_dynamic_user_exc(
        self, builder: IRBuilder, exc: type, exc_args: tuple, *_: object, **__: object
    ) -> None:
        self.return_user_exc(builder, exc, tuple(arg for arg in exc_args if not isinstance(arg, ir.Value)))

    def return_status_propagate(self, builder: IRBuilder, status: internals.Status) -> None:
        if code := emitter_of(builder):
            record = builder.select(status.is_user_exc, builder.ptrtoint(status.excinfoptr, I64), I64(0))
            code.fail("raised_by_numba", (), record)
        else:
            super().return_status_propagate(builder, status)


class _Target(internals.CPUContext):
    @property
    def call_conv(self) -> _Convention:
        return _Convention(self)

    def cast(self, builder: IRBuilder, value: Value, source: types.Type, target: types.Type) -> Value:
        numbers = types.Number | types.Boolean
        if source == target or not (isinstance(source, numbers) and isinstance(target, numbers)):
            return super().cast(builder, value, source, target)
        if source == types.float16:
            value = conversions.widen(self, builder, value, conversions.FLOAT16_BITS)
            if isinstance(target, types.Integer):  # numba-cuda rounds a float16, and truncates the others.
                value = call(builder, "llvm.rint.f32", value.type, value)
            return self.cast(builder, value, types.float32, target)
        if target == types.float16:
            if source != types.float32:
                value = _round_to_odd(builder, self.cast(builder, value, source, types.float64))
            return conversions.narrow(self, builder, value, conversions.FLOAT16_BITS)
        if isinstance(source, types.Float) and isinstance(target, types.Integer):
            return _to_integer(builder, value, target)
        return super().cast(builder, value, source, target)

    def compile_subroutine(self, *args: object, **options: object) -> internals.CompileResult:
        """So that numba's helpers, such as the one for `x ** -1`, divide by zero without a word too."""
        return super().compile_subroutine(*args[:4], **{**options, "flags": internals.kernel_flags()})

    def get_constant_generic(self, builder: IRBuilder, kind: types.Type, value: float) -> Value:
        if kind == types.float16:
            return _BITS(int(np.float16(value).view(np.int16)))
        return super().get_constant_generic(builder, kind, value)

    def make_constant_array(self, builder: IRBuilder, kind: types.Type, array: np.ndarray) -> Value:
        if code := emitter_of(builder):
            # numba refers to a large array by its address. A copy freezes it, as a GPU's compiler does.
            array = array.copy(order="A")
            code.unit.constants.append(array)
        return super().make_constant_array(builder, kind, array)

    # numba reads and writes every element and field through these two.

    def unpack_value(
        self, builder: IRBuilder, kind: types.Type, pointer: Value, align: int | None = None
    ) -> Value:
        if (code := emitter_of(builder)) and code.hooks and not isinstance(kind, types.Record):
            code.hooks.accessed("load", kind, pointer)
        return super().unpack_value(builder, kind, pointer, align)

    def pack_value(
        self, builder: IRBuilder, kind: types.Type, value: Value, pointer: Value, align: int | None = None
    ) -> None:
        super().pack_value(builder, kind, value, pointer, align)
        if (code := emitter_of(builder)) and code.hooks:
            code.hooks.accessed("store", kind, pointer)


def _float_model(manager: internals.DataModelManager, kind: types.Type) -> models.PrimitiveModel:
    # A float16 is kept as its bits, since some CPUs have no instruction for it at all.
    return (
        models.PrimitiveModel(manager, kind, _BITS)
        if kind == types.float16
        else models.FloatModel(manager, kind)
    )


@functools.cache
def target() -> internals.CPUContext:
    context = copy.copy(internals.cpu_target_context())
    context.__class__ = _Target
    internals.isolate(context, {types.Float: _float_model})
    return context
