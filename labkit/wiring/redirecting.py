"""Copying a kernel so that it, and the device functions that it calls, see one sample's grid.

The copy is made from bytecode, so it needs no source file, and it keeps the names and lines of the original.
Names are recognised by what they stand for: `cuda.grid`, `numba.cuda.grid` and an alias are all the same.
"""

import sys
from types import CodeType, FunctionType, ModuleType
from typing import Any

from bytecode import Bytecode, Instr
from numba import cuda

from labkit.base.numba_internals.functions import python_function
from labkit.wiring.copying import jit_like
from labkit.wiring.sample_grid import Layout, stand_ins

_REGISTERS = ("blockIdx", "gridDim")
_CALL = ("PRECALL", "CALL") if sys.version_info < (3, 12) else ("CALL",)


def seeing_one_sample(kernel: Any, layout: Layout) -> Any:
    """`kernel` as a device function, for a launch whose grid has this layout."""
    function = _Redirection(kernel.py_func, layout, {}).copy() or kernel.py_func
    return jit_like(kernel, function, device=True, forceinline=True)


class _Redirection:
    def __init__(self, function: FunctionType, layout: Layout, copies: dict[Any, Any]) -> None:
        self.function, self.layout, self.copies = function, layout, copies
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        self.variables = {name: cell.cell_contents for name, cell in cells}
        self.added: dict[str, Any] = {}

    def copy(self) -> FunctionType | None:
        """The redirected function, or None if it never asks about the grid."""
        original = self.function
        code = self._rewrite(original.__code__)
        if not self.added:
            return None
        namespace = original.__globals__ | self.added
        copy = FunctionType(code, namespace, original.__name__, original.__defaults__, original.__closure__)
        copy.__kwdefaults__, copy.__module__ = original.__kwdefaults__, original.__module__
        return copy

    def _rewrite(self, code: CodeType) -> CodeType:
        program = Bytecode.from_code(code)
        rewritten: list[Any] = []
        top = None  # What the last instruction left on the stack, where that is known.
        for step in program:
            if isinstance(step, Instr) and isinstance(step.arg, CodeType):
                step.arg = self._rewrite(step.arg)
            top = self._loaded(step, top) if isinstance(step, Instr) else None
            rewritten += self._instead_of(step, top)
        program[:] = rewritten
        return program.to_code()

    def _loaded(self, step: Instr, top: Any) -> Any:
        parts: Any = step.arg if isinstance(step.arg, tuple) else (step.arg,)
        if step.name == "LOAD_GLOBAL":
            return self.function.__globals__.get(parts[-1])
        if step.name in ("LOAD_ATTR", "LOAD_METHOD"):
            owner = cuda if parts[-1] in _REGISTERS else top
            return getattr(owner, parts[-1], None) if isinstance(owner, ModuleType) else None
        if "_FAST" in step.name or "_DEREF" in step.name:
            names = [getattr(part, "name", part) for part in parts]
            if step.name.startswith("STORE") and isinstance(top, ModuleType):
                self.variables[names[0]] = top
            elif step.name.startswith("STORE"):
                self.variables.pop(names[0], None)
            known = self.variables.get(names[-1]) if "LOAD" in step.name else None
            # From Python 3.13, LOAD_FAST also loads a closure's cell, which must stay as it is.
            return known if step.name == "LOAD_DEREF" or isinstance(known, ModuleType) else None
        return None

    def _instead_of(self, step: Any, value: Any) -> list[Any]:
        stand_in = self._stand_in(value)
        if stand_in is None:
            return [step]
        name = f"labkit_{len(self.added)}"
        self.added[name] = stand_in
        at = step.location
        # An attribute's owner is on the stack, and is no longer needed.
        steps = [Instr("POP_TOP", location=at)] if step.name in ("LOAD_ATTR", "LOAD_METHOD") else []
        if value is cuda.blockIdx or value is cuda.gridDim:
            call = [Instr(operation, 0, location=at) for operation in _CALL]
            return [*steps, Instr("LOAD_GLOBAL", (True, name), location=at), *call]
        is_callee = step.name == "LOAD_METHOD" or (isinstance(step.arg, tuple) and step.arg[0] is True)
        return [*steps, Instr("LOAD_GLOBAL", (is_callee, name), location=at)]

    def _stand_in(self, value: Any) -> Any:
        for name in (*_REGISTERS, "grid", "gridsize"):
            if value is getattr(cuda, name):
                return stand_ins(self.layout)[name]
        if self.layout.deep and value is cuda.cg.this_grid:
            raise NotImplementedError(
                f"{self.function.__name__} waits for its whole grid, so under vmap it can have only one "
                "block along z. Use x and y."
            )
        function = python_function(value)
        if function is None:
            return None
        if function not in self.copies:
            self.copies[function] = None  # Ends a recursion.
            if copy := _Redirection(function, self.layout, self.copies).copy():
                self.copies[function] = jit_like(value, copy, device=True)
                # A function that calls itself must now call its copy.
                copy.__globals__.update(
                    {
                        name: self.copies[function]
                        for name, known in copy.__globals__.items()
                        if known is value
                    }
                )
        return self.copies[function]
