"""A quicker way through numba's compiler, for `@njit` functions that are as plain as the tuned kernels."""

from collections.abc import Sequence
from types import FunctionType
from typing import Any

from numba import types
from numba.core import compiler, typed_passes
from numba.core.typing.templates import Signature

from labkit.base.numba_internals.compiler import compiling, cpu_typing_context
from labkit.base.numba_internals.forms import strip_phis, untyped_form
from labkit.base.numba_internals.lowering import CPUContext, Lower, resolve_call


class _Typing:
    def __getattr__(self, name: str) -> Any:
        return getattr(cpu_typing_context(), name)

    def resolve_function_type(
        self, function: types.Type, args: Sequence[types.Type], kws: dict[str, types.Type]
    ) -> Signature:
        return resolve_call(function, args, kws)


class _Lowering(typed_passes.NativeLowering):
    lowering_class = Lower


class Pipeline(compiler.CompilerBase):
    """A `pipeline_class`. It has no `with`, `literally`, `inline="always"` or parallel loops."""

    def compile_extra(self, function: FunctionType) -> compiler.CompileResult:
        state = self.state
        state.targetctx.__class__, state.typingctx = CPUContext, _Typing()
        state.lifted = ()
        with compiling(), compiler.ConfigStack().enter(state.flags.copy()):
            untyped_form(state, function)
            typed_passes.NopythonTypeInference().run_pass(state)
            strip_phis(state.func_ir)
            state.typingctx = cpu_typing_context()
            for step in (
                typed_passes.InlineOverloads,
                typed_passes.IRLegalization,
                _Lowering,
                typed_passes.NoPythonBackend,
            ):
                step().run_pass(state)
        return state.cr
