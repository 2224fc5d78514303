"""LLVM's target for this CPU, as numba sets it up."""

import sys

import numba
from llvmlite import binding as llvm
from numba.core import config
from numba.core.codegen import CodeLibrary
from numba.core.registry import cpu_target


def library_bitcode(library: CodeLibrary) -> bytes:
    return library._get_module_for_linking().as_bitcode()


def host_machine(level: int) -> llvm.TargetMachine:
    """A new LLVM target for this CPU, set up as numba's own."""
    codegen, options = cpu_target.target_context.codegen(), {"opt": level}
    codegen._customize_tm_options(options)
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(**options)


def host_features() -> tuple[str, set[str]]:
    """The target's triple, and its features as LLVM spells them: "+avx2", "-avx512f"."""
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    return triple, set(features.split(","))


def run_and_free(
    passes: llvm.ModulePassManager | llvm.FunctionPassManager,
    code: llvm.ModuleRef | llvm.ValueRef,
    builder: llvm.PassBuilder,
) -> None:
    """llvmlite never frees a pass manager, nor the tables that its passes have filled."""
    passes.run(code, builder)
    llvm.newpassmanagers.NewPassManager._dispose(passes)
    passes.detach()


def machine_identity() -> tuple[object, ...]:
    return *cpu_target.target_context.codegen().magic_tuple(), numba.__version__, sys.version


def use_own_memory_manager() -> bool | None:
    return config.USE_LLVMLITE_MEMORY_MANAGER
