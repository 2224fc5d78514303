"""One kernel's LLVM module while it is being generated, and the tables that Python will need to run it."""

import contextlib
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

import numpy as np
from llvmlite.ir import DIToken, DIValue, Function, Module

from labkit.base.numba_internals.compiler import CodeLibrary, CPUContext
from labkit.runtime.cpu.kinds import Typed
from labkit.runtime.cpu.state import I32, DeclaredArray, Message, Site, Wait
from labkit.runtime.cpu.warps import WarpLayout


@dataclass
class BuildFacts:
    """What the code generator found out. It is stored with the machine code."""

    sites: list[Site] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    allocations: list[DeclaredArray] = field(default_factory=list)
    waits: set[Wait] = field(default_factory=set)
    shared_bytes: int = 0
    local_bytes: int = 0
    # What a GPU's compiler would say, with the line.
    rejections: list[str] = field(default_factory=list)
    layout: WarpLayout | None = None  # None if it runs thread by thread.
    has_loops: bool = False
    # What each warp needs in the workspace, and each thread.
    warp_bytes: int = 0
    slot_bytes: int = 0

    @property
    def is_widened(self) -> bool:
        return self.layout is not None

    @property
    def needs_workspace(self) -> bool:
        return bool(self.waits or self.warp_bytes) or any(
            array.space == "shared" for array in self.allocations
        )


class CompilationUnit:
    """Also stands in for numba's code library, so that all functions go into one module."""

    def __init__(self, context: CPUContext, recording: bool, widening: bool = False) -> None:
        self.recording, self.context, self.facts = recording, context, BuildFacts()
        self.module = self.context.create_module("kernel")
        # Whether the module's code will be widened, and whether its instructions must tell their lines.
        self.widening, self.marks_lines = widening, False
        self.may_suspend = False  # Whether a loop that polls memory lets other threads run.
        self.recursive: set[Typed] = set()
        self.holds_addresses = False  # In this process, so that its machine code is of no use to another.
        self.returned_local_bytes = 0
        self.libraries: list[CodeLibrary] = []
        self.constants: list[np.ndarray] = []
        self.functions: dict[Hashable, Function] = {}
        self.being_lowered: dict[Typed, Function] = {}
        self.shared_arrays: dict[Hashable, int] = {}
        self._sites: dict[Hashable, Site] = {}

    def assembly(self) -> str:
        text = str(self.module)
        self.holds_addresses |= "numba.dynamic.globals" in text
        return text

    @contextlib.contextmanager
    def not_widening(self) -> Iterator[None]:
        """Functions that are lowered inside will stay as one thread's code."""
        outer = self.widening, self.may_suspend, self.functions, self.being_lowered
        self.widening, self.may_suspend, self.functions, self.being_lowered = False, False, {}, {}
        yield
        self.widening, self.may_suspend, self.functions, self.being_lowered = outer

    def start_module(self) -> None:
        """For the code around a widened kernel, which is not itself widened."""
        self.module, self.libraries, self.functions = self.context.create_module("driver"), [], {}
        self.widening = self.may_suspend = False

    def debug_location(self, function: Function, line: int) -> DIValue:
        add = self.module.add_debug_info
        file = add("DIFile", {"filename": "kernel", "directory": ""})
        if "llvm.dbg.cu" not in self.module.namedmetadata:
            whole = add("DICompileUnit", {"language": DIToken("DW_LANG_C"), "file": file}, is_distinct=True)
            self.module.add_named_metadata("llvm.dbg.cu", whole)
            self.module.add_named_metadata("llvm.module.flags", [I32(2), "Debug Info Version", I32(3)])
        if "dbg" not in function.metadata:
            whole = self.module.namedmetadata["llvm.dbg.cu"].operands[0]
            function.set_metadata(
                "dbg", add("DISubprogram", {"name": function.name, "unit": whole}, is_distinct=True)
            )
        return add("DILocation", {"line": line, "scope": function.metadata["dbg"]})

    def create_ir_module(self, name: str) -> Module:
        return self.module

    def add_linking_library(self, library: CodeLibrary) -> None:
        if library not in self.libraries:
            self.libraries.append(library)

    def site(self, key: Hashable, place: Site) -> Site:
        if key not in self._sites:
            self._sites[key] = place._replace(number=len(self.facts.sites))
            self.facts.sites.append(self._sites[key])
        return self._sites[key]

    def message(self, kind: str, site: Site, detail: tuple = ()) -> int:
        self.facts.messages.append(Message(kind, site, detail))
        return len(self.facts.messages) - 1

    def allocate(self, allocation: DeclaredArray) -> int:
        """Number an array, from 1. A kernel's arguments get the numbers after these."""
        self.facts.allocations.append(allocation)
        return len(self.facts.allocations)

    def reject(self, reason: str, site: Site) -> None:
        if (text := f"{reason}\n{site.quoted}") not in self.facts.rejections:
            self.facts.rejections.append(text)
