"""What a kernel does with each of its arrays, found from its bytecode without compiling it."""

import inspect
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from numba.core import ir
from numba.core.compiler import run_frontend
from numba.core.errors import NumbaError, UnsupportedBytecodeError
from numba.core.ssa import reconstruct_ssa

from labkit.base.numba_internals.functions import python_function
from labkit.kernel import cuda_path

_DESCRIPTIONS = {"shape", "size", "ndim", "dtype", "strides", "itemsize", "nbytes"}
_VIEWS = {"getitem", "static_getitem", "getattr", "cast", "getiter", "iternext", "pair_first", "exhaust_iter"}


class Line(NamedTuple):
    filename: str
    number: int
    function: str


@dataclass
class Uses:
    """The first line of each kind of use of one parameter, also through views and device functions.

    "add" is an atomic add or subtract whose result is dropped, and "atomic" any other atomic.
    "store" is an assignment, and "read" is everything else.
    """

    lines: dict[str, Line] = field(default_factory=dict)
    returned: bool = False

    @property
    def write(self) -> Line | None:
        return next((line for kind, line in self.lines.items() if kind != "read"), None)

    @property
    def has_atomics(self) -> bool:
        return "add" in self.lines or "atomic" in self.lines

    @property
    def only_adds(self) -> bool:
        return self.lines.keys() == {"add"}


def array_uses(function: FunctionType, seen: dict[Any, dict[str, Uses]] | None = None) -> dict[str, Uses]:
    """The uses of each parameter, by name."""
    seen = {} if seen is None else seen
    if function not in seen:
        seen[function] = {name: Uses() for name in inspect.signature(function).parameters}
        try:
            form = reconstruct_ssa(run_frontend(function, inline_closures=True))
        except (NumbaError, UnsupportedBytecodeError):
            return seen[function]  # The launch says why it does not compile.
        _Search(function, seen).run([step for block in form.blocks.values() for step in block.body])
    return seen[function]


class _Search:
    def __init__(self, function: FunctionType, seen: dict[Any, dict[str, Uses]]) -> None:
        self.function, self.seen, self.uses = function, seen, seen[function]
        self.origins: dict[str, set[str]] = {}  # A variable -> the parameters that it may be part of.
        self.constants: dict[str, Any] = {}
        self.needed: set[str] = set()

    def run(self, steps: list[Any]) -> None:
        for step in steps:
            target = step.target if isinstance(step, ir.Assign) else None
            self.needed |= {variable.name for variable in step.list_vars() if variable is not target}
        # Blocks come in any order, so constants and views are followed to the end before any use is noted.
        known = None
        while known != (known := (len(self.constants), sum(map(len, self.origins.values())))):
            for step in steps:
                if isinstance(step, ir.Assign):
                    self._follow(step.target.name, step.value)
        for step in steps:
            self._note_uses(step)

    def _of(self, variable: Any) -> set[str]:
        return self.origins.get(variable.name, set()) if isinstance(variable, ir.Var) else set()

    def _follow(self, target: str, value: Any) -> None:
        operation = value.op if isinstance(value, ir.Expr) else None
        if isinstance(value, ir.Arg):
            self.origins[target] = {value.name}
        elif isinstance(value, ir.Global | ir.FreeVar):
            self.constants[target] = value.value
        elif isinstance(value, ir.Var) and value.name in self.constants:
            self.constants[target] = self.constants[value.name]
        elif operation == "getattr" and isinstance(self.constants.get(value.value.name), ModuleType | type):
            self.constants[target] = getattr(self.constants[value.value.name], value.attr, None)
        elif not (operation == "getattr" and value.attr in _DESCRIPTIONS):
            self.origins.setdefault(target, set()).update(*map(self._of, self._sources(value)))

    def _sources(self, value: Any) -> list[Any]:
        """The variables that `value` may be a view of."""
        if not isinstance(value, ir.Expr):
            return [value]
        if value.op == "phi":
            return value.incoming_values
        if value.op == "call":
            return [value.func, *(given for given, uses in self._passed(value) if uses.returned)]
        return [value.value] if value.op in _VIEWS else []

    def _passed(self, call: Any) -> list[tuple[Any, Uses]]:
        """Each argument of a call to a device function, with what that function does to it."""
        function = python_function(self.constants.get(call.func.name))
        if function is None or function.__code__.co_flags & inspect.CO_VARARGS:
            return []
        uses = array_uses(function, self.seen)
        named = [*zip(uses, call.args, strict=False), *call.kws]
        return [(given, uses[name]) for name, given in named if name in uses]

    def _note_uses(self, step: Any) -> None:
        here = Line(self.function.__code__.co_filename, step.loc.line, self.function.__name__)

        def note(variable: Any, kind: str, line: Line = here) -> None:
            for name in self._of(variable):
                self.uses[name].lines.setdefault(kind, line)

        value: Any = step.value if isinstance(step, ir.Assign) else None
        operation = getattr(value, "op", None) if isinstance(value, ir.Expr) else None
        others = [] if isinstance(step, ir.Del) else list(step.list_vars())

        def besides(*variables: Any) -> None:
            for variable in variables:
                if variable in others:
                    others.remove(variable)

        if isinstance(step, ir.SetItem | ir.StaticSetItem | ir.SetAttr):
            note(step.target, "store")
            besides(step.target)
        elif isinstance(step, ir.Return):
            for name in self._of(step.value):
                self.uses[name].returned = True
            besides(step.value)
        elif operation == "call":
            callee = self.constants.get(value.func.name)
            path = cuda_path(callee) or ""
            besides(step.target, value.func, *value.args * (callee is len))
            if path.startswith("cuda.atomic.") and value.args:
                adds = path.endswith((".add", ".sub")) and step.target.name not in self.needed
                note(value.args[0], "add" if adds else "atomic")
                besides(value.args[0])
            for given, uses in self._passed(value):
                for kind, line in list(uses.lines.items()):
                    note(given, kind, line)
                besides(given)
        elif value is not None:
            if operation == "getattr" and value.attr == "fill":
                note(value.value, "store")
            besides(step.target, *self._sources(value))
        for variable in others:
            note(variable, "read")
