"""From an LLVM module to an object file, and from that to functions that Python can call."""

import ctypes
from collections.abc import Callable, Sequence
from typing import NamedTuple

from llvmlite import binding as llvm

from labkit.base.numba_internals.compiler import CodeLibrary
from labkit.base.numba_internals.machine import host_machine, library_bitcode, use_own_memory_manager


class ObjectFile(NamedTuple):
    data: bytes
    imports: tuple[str, ...]

    def missing(self) -> list[str]:
        """The functions that it needs and this process lacks. Loading it then would end the process."""
        return [name for name in self.imports if not llvm.address_of_symbol(name)]


def optimised(
    sources: Sequence[str],
    libraries: Sequence[CodeLibrary],
    exports: Sequence[str],
    machine: llvm.TargetMachine,
    level: int,
) -> llvm.ModuleRef:
    # LLVM frees types and constants only with their context, so each kernel has its own.
    context = llvm.create_context()
    module, *others = (llvm.parse_assembly(source, context) for source in sources)
    for other in others + [llvm.parse_bitcode(library_bitcode(library), context) for library in libraries]:
        other.triple, other.data_layout = module.triple, module.data_layout
        module.link_in(other)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name not in exports and not value.name.startswith("llvm."):
            value.linkage = "internal"
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=level)
    options.loop_vectorization, options.slp_vectorization = level > 1, False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)  # It inlines, and then splits the coroutine.
    return module


def compile_object(
    sources: Sequence[str], libraries: Sequence[CodeLibrary], exports: Sequence[str], level: int
) -> ObjectFile:
    machine = host_machine(level)
    module = optimised(sources, libraries, exports, machine, level)
    declared = [value.name for value in (*module.functions, *module.global_variables) if value.is_declaration]
    return ObjectFile(
        machine.emit_object(module), tuple(name for name in declared if not name.startswith("llvm."))
    )


class Loaded:
    """An object file in memory. The memory is freed with this object."""

    def __init__(self, file: ObjectFile) -> None:
        machine, empty = host_machine(0), llvm.parse_assembly("")
        empty.triple = machine.triple
        self._engine = llvm.create_mcjit_compiler(empty, machine, use_lmm=use_own_memory_manager())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(file.data))
        self._engine.finalize_object()

    def function(self, name: str, result: type, *parameters: type) -> Callable[..., int]:
        """The function is called with the GIL held, and may leave an exception set."""
        return ctypes.PYFUNCTYPE(result, *parameters)(self._engine.get_function_address(name))
