"""Copying a kernel so that it, and the device functions that it calls, see one sample's grid.

The copy is made from bytecode, so it needs no source file, and it keeps the names and lines of the original.
Names are recognised by what they stand for: `cuda.grid`, `numba.cuda.grid` and an alias are all the same.
"""

import sys
from collections.abc import Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

from bytecode import Bytecode, Instr
from numba import cuda

from labkit.base.numba_internals.functions import Jitted
from labkit.kernel import copy_kernel, jit_like

REGISTERS = ("blockIdx", "gridDim", "threadIdx", "blockDim")
_CALL = ("PRECALL", "CALL") if sys.version_info < (3, 12) else ("CALL",)


def seeing_one_sample(kernel: Jitted, stand_ins: Mapping[str, Jitted]) -> Jitted:
    """`kernel` as a device function that calls these in place of `cuda`'s attributes of the same names.

    One that is named "dynamic_shared" replaces `cuda.shared.array` where its shape is 0.
    """
    functions = {id(getattr(cuda, name)): stand_ins[name] for name in ("grid", "gridsize")}
    copy = copy_kernel(
        kernel,
        replace=lambda value: functions.get(id(value), value),
        finish=lambda function: _Redirection(function, stand_ins).apply(),
    )
    return jit_like(kernel, copy.py_func, device=True, forceinline=True)


class _Redirection:
    """Rewrites the attributes of `cuda` in one function. A copy of that module would not compile."""

    def __init__(self, function: FunctionType, stand_ins: Mapping[str, Jitted]) -> None:
        self.function, self.stand_ins, self.changed = function, stand_ins, False
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        self.variables = {name: cell.cell_contents for name, cell in cells}

    def apply(self) -> None:
        code = self._rewrite(self.function.__code__)
        if self.changed:
            self.function.__code__ = code

    def _rewrite(self, code: CodeType) -> CodeType:
        program = Bytecode.from_code(code)
        rewritten: list[Any] = []
        top = None  # What the last instruction left on the stack, where that is known.
        steps = list(program)
        for position, step in enumerate(steps):
            if isinstance(step, Instr) and isinstance(step.arg, CodeType):
                step.arg = self._rewrite(step.arg)
            top = self._loaded(step, top) if isinstance(step, Instr) else None
            rewritten += self._instead_of(step, self._role(top, steps[position + 1 : position + 3]))
        program[:] = rewritten
        return program.to_code()

    def _loaded(self, step: Instr, top: Any) -> Any:
        parts: Any = step.arg if isinstance(step.arg, tuple) else (step.arg,)
        if step.name == "LOAD_GLOBAL":
            return self.function.__globals__.get(parts[-1])
        if step.name in ("LOAD_ATTR", "LOAD_METHOD"):
            owner = cuda if parts[-1] in REGISTERS else top
            is_namespace = isinstance(owner, ModuleType) or owner is cuda.shared
            return getattr(owner, parts[-1], None) if is_namespace else None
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

    def _role(self, value: Any, following: list[Any]) -> str | None:
        if value is cuda.shared.array:
            shape = next((step for step in following if getattr(step, "name", "") != "PUSH_NULL"), None)
            if not isinstance(shape, Instr):
                return None
            size = shape.arg if shape.name in ("LOAD_CONST", "LOAD_SMALL_INT") else self._loaded(shape, None)
            return "dynamic_shared" if isinstance(size, int | tuple) and size in (0, (0,)) else None
        roles = (name for name in (*REGISTERS, "grid", "gridsize") if value is getattr(cuda, name))
        return next(roles, None)

    def _instead_of(self, step: Any, role: str | None) -> list[Any]:
        if role is None or role not in self.stand_ins:
            return [step]
        name, self.changed = f"labkit_{role}", True
        self.function.__globals__[name] = self.stand_ins[role]
        at = step.location
        # An attribute's owner is on the stack, and is no longer needed.
        steps = [Instr("POP_TOP", location=at)] if step.name in ("LOAD_ATTR", "LOAD_METHOD") else []
        if role in REGISTERS:
            call = [Instr(operation, 0, location=at) for operation in _CALL]
            return [*steps, Instr("LOAD_GLOBAL", (True, name), location=at), *call]
        is_callee = step.name == "LOAD_METHOD" or (isinstance(step.arg, tuple) and step.arg[0] is True)
        return [*steps, Instr("LOAD_GLOBAL", (is_callee, name), location=at)]
