"""From LLVM's assembly to an object file, and from that to functions that Python can call."""

import ctypes
import functools
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

from llvmlite import binding as llvm
from llvmlite.binding import ModuleRef, ValueRef

from labkit.base.numba_internals.compiler import CodeLibrary
from labkit.base.numba_internals.machine import (
    host_features,
    host_machine,
    library_bitcode,
    run_and_free,
    use_own_memory_manager,
)


class ObjectFile(NamedTuple):
    data: bytes
    imports: tuple[str, ...]

    def missing(self) -> list[str]:
        """The functions that it needs and this process lacks. Loading it then would end the process."""
        return [name for name in self.imports if not llvm.address_of_symbol(name)]


@functools.cache
def has_feature(name: str) -> bool:
    """By LLVM's name for it. Every 64-bit ARM has "fma"."""
    triple, features = host_features()
    return f"+{name}" in features or (name == "fma" and triple.startswith(("aarch64", "arm64")))


class Module:
    """LLVM code on its way to machine code."""

    def __init__(self, level: int) -> None:
        # LLVM frees types and constants only with their context, so each kernel has its own.
        self.context, self.machine, self.level = llvm.create_context(), host_machine(level), level
        self.code: ModuleRef = None  # Until the first `link`.

    def link(self, sources: Iterable[str], libraries: Sequence[CodeLibrary] = ()) -> ModuleRef:
        parts = [llvm.parse_assembly(source, self.context) for source in sources]
        for part in parts + [llvm.parse_bitcode(library_bitcode(one), self.context) for one in libraries]:
            # Found in one cycle, the context might be collected first, and the module freed twice.
            weakref.finalize(part, id, self.context)
            part.triple, part.data_layout = self.machine.triple, str(self.machine.target_data)
            if self.code is None:
                self.code = part
            else:
                self.code.link_in(part)
        return self.code

    def _globals(self) -> list[ValueRef]:
        return [*self.code.functions, *self.code.global_variables]

    def export_only(self, names: Collection[str]) -> None:
        for value in self._globals():
            if not value.is_declaration and not value.name.startswith("llvm."):
                value.linkage = "external" if value.name in names else "internal"

    def _pass_builder(self, level: int, vectorises: bool = False) -> llvm.PassBuilder:
        options = llvm.create_pipeline_tuning_options(speed_level=level)
        options.loop_vectorization, options.slp_vectorization = vectorises, False
        return llvm.create_pass_builder(self.machine, options)

    def run_passes(self, names: str) -> None:
        passes = llvm.create_new_module_pass_manager()
        for name in names.split():
            getattr(passes, f"add_{name}_pass")()
        run_and_free(passes, self.code, self._pass_builder(0))

    def simplify(self, function: ValueRef) -> None:
        """The first half of LLVM's pipeline. It vectorises nothing, and unrolls only short loops, whole."""
        builder = self._pass_builder(self.level)
        run_and_free(builder.getFunctionPassManager(), function, builder)

    def optimise(self) -> None:
        builder = self._pass_builder(self.level, vectorises=self.level > 1)
        # It inlines, and then splits a coroutine.
        run_and_free(builder.getModulePassManager(), self.code, builder)

    def object_file(self) -> ObjectFile:
        declared = [value.name for value in self._globals() if value.is_declaration]
        imports = tuple(name for name in declared if not name.startswith("llvm."))
        return ObjectFile(self.machine.emit_object(self.code), imports)


class Loaded:
    """An object file in memory. The memory is freed with this object."""

    def __init__(self, file: ObjectFile) -> None:
        machine, empty = host_machine(0), llvm.parse_assembly("")
        empty.triple = machine.triple
        self._engine = llvm.create_mcjit_compiler(empty, machine, use_lmm=use_own_memory_manager())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(file.data))
        self._engine.finalize_object()

    def function(self, name: str, result: Any, *parameters: Any) -> Callable[..., Any]:
        """The function is called with the GIL held, and may leave an exception set."""
        return ctypes.PYFUNCTYPE(result, *parameters)(self._engine.get_function_address(name))
