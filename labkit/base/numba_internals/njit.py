"""A quicker way through numba's compiler, for `@njit` functions that are as plain as the tuned kernels."""

from collections.abc import Sequence
from types import FunctionType
from typing import Any

from llvmlite.binding import ModuleRef
from numba import _dynfunc, types
from numba.core import codegen, compiler, typed_passes
from numba.core.funcdesc import FunctionDescriptor
from numba.core.typing.templates import Signature

from labkit.base.numba_internals.compiler import compiling, cpu_typing_context
from labkit.base.numba_internals.forms import strip_phis, untyped_form
from labkit.base.numba_internals.lowering import CPUContext, Lower, resolve_call
from labkit.base.numba_internals.machine import run_and_free


class _Typing:
    def __getattr__(self, name: str) -> Any:
        return getattr(cpu_typing_context(), name)

    def resolve_function_type(
        self, function: types.Type, args: Sequence[types.Type], kws: dict[str, types.Type]
    ) -> Signature:
        return resolve_call(function, args, kws)


class _Lowering(typed_passes.NativeLowering):
    lowering_class = Lower


class _Library(codegen.JITCodeLibrary):
    def _optimize_functions(self, module: ModuleRef) -> None:
        """numba would set up the passes for each declaration too."""
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if not function.is_declaration:
                passes, builder = self._codegen._function_pass_manager()
                run_and_free(passes, function, builder)


class _HelperLibrary(_Library):
    """Callers inline its LLVM code, so it needs no machine code of its own."""

    def _finalize_final_module(self) -> None:
        self._finalize_dynamic_globals()
        self._finalized = True


class _HelperContext(CPUContext):
    def get_executable(
        self, library: _Library, description: FunctionDescriptor, environment: object
    ) -> object:
        """Only the key under which callers find the library."""
        module, name = description.lookup_module(), description.qualname
        return _dynfunc.make_function(module, name, "", 0, environment, (library,))


class Pipeline(compiler.CompilerBase):
    """A `pipeline_class`. It has no `with`, `literally`, `inline="always"` or parallel loops."""

    def compile_extra(self, function: FunctionType) -> compiler.CompileResult:
        state, is_helper = self.state, self.state.flags.no_cpython_wrapper
        state.targetctx.__class__ = _HelperContext if is_helper else CPUContext
        library = _HelperLibrary if is_helper else _Library
        state.library = library(state.targetctx.codegen(), function.__qualname__)
        state.library.enable_object_caching()
        state.typingctx, state.lifted = _Typing(), ()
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
