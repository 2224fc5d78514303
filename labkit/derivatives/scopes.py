"""What each name means while a function is flattened."""

import ast
import builtins
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from labkit.base.numba_internals.functions import python_function
from labkit.derivatives.helpers import HELPERS, PRIMITIVES
from labkit.derivatives.program import BUILTINS, Kind, Program, Unsupported
from labkit.derivatives.reading import FunctionNode
from labkit.derivatives.syntax import expression, name, text
from labkit.kernel import cuda_path

# A Value is an expression of the program, a Symbol, a Closure, a Cursor, or a tuple of Values.
Value = Any
# For a name whose meaning depends on the path taken, in a way that no variable can hold.
AMBIGUOUS: Any = object()

_MEMBERS = {"np.": vars(np), "math.": vars(math), "": {name: getattr(builtins, name) for name in BUILTINS}}
_NAMES = {
    id(value): f"{prefix}{name}"
    for prefix, members in _MEMBERS.items()
    for name, value in members.items()
    if callable(value) and getattr(value, "__name__", None) == name
}


@dataclass(frozen=True)
class Symbol:
    """A module, function or type. `path` is what generated code calls it, if it has a standard name."""

    value: Any
    path: str | None = None

    @property
    def dtype(self) -> np.dtype | None:
        is_number_type = isinstance(self.value, type) and issubclass(self.value, np.generic | int | float)
        return np.dtype(self.value) if is_number_type or isinstance(self.value, np.dtype) else None


@dataclass(frozen=True)
class Closure:
    definition: FunctionNode
    scope: "Scope"


@dataclass(frozen=True, eq=False)
class Cursor:
    """An iterator that is kept in a variable: a sequence, and the variable that says how far it has got."""

    position: ast.expr
    length: ast.expr
    item: Callable[[ast.expr], Value]


class Range(NamedTuple):
    """A `range` that is kept in a variable or passed on. As a tuple, it gets a variable for each bound."""

    start: ast.expr
    stop: ast.expr
    step: ast.expr

    @property
    def length(self) -> ast.expr:
        return expression("max(0, -((start - stop) // step))", **self._asdict())

    def at(self, k: ast.expr) -> ast.expr:
        return expression("start + k * step", start=self.start, k=k, step=self.step)

    @property
    def whole(self) -> ast.expr:
        return ast.Call(name("range"), list(self), [])


class Flat(NamedTuple):
    """An array's `.flat`. A variable holds the array itself, since an atomic cannot take its `.flat`."""

    array: ast.expr

    @property
    def length(self) -> ast.expr:
        return expression("array.size", array=self.array)

    def at(self, k: ast.expr) -> ast.expr:
        return ast.Subscript(self.whole, k, ast.Load())

    @property
    def whole(self) -> ast.expr:
        return expression("array.flat", array=self.array)


# Tuples whose parts describe their items, and are not the items themselves.
Described = Range | Flat


@dataclass(eq=False)
class Scope:
    """One call of a function."""

    function: FunctionType
    definition: FunctionNode
    parent: "Scope | None" = None
    values: dict[str, Value] = field(default_factory=dict)
    # The program's variable for a name, or for a part of a tuple. An array of another kind gets another.
    variables: dict[tuple[str, Kind | None], str] = field(default_factory=dict)
    # Names that the kernel has a claim to, so that its device functions' variables are the ones renamed.
    reserved: set[str] = field(default_factory=set)
    result: Value = None
    # Each name that has been read, what it meant, and whether that was a guess, before a loop sets it.
    reads: list[tuple[str, Value, bool]] = field(default_factory=list)

    def __post_init__(self) -> None:
        nodes = list(_own_nodes(self.definition))
        stored = (node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
        self.assignments = Counter(node.id for node in stored)
        self.loop_counts = Counter(text(node.target) for node in nodes if isinstance(node, ast.For))
        self.parameters = {node.arg for node in ast.walk(self.definition.args) if isinstance(node, ast.arg)}

    def is_fixed(self, name: str) -> bool:
        """Whether the name is given a value in one place only."""
        return self.assignments[name] + (name in self.parameters) == 1

    def variable(self, program: Program, name: str, kind: Kind | None) -> str:
        if (name, kind) not in self.variables:
            self.variables[name, kind] = name if name in self.reserved else program.fresh(name)
            self.reserved.discard(name)
            if kind:
                program.arrays[self.variables[name, kind]] = kind
        return self.variables[name, kind]


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Every node in a function, but not those in its inner functions."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, FunctionNode):
            yield child
            yield from _own_nodes(child)


def outer(program: Program, wish: str, value: object) -> Value:
    """A global or an attribute of one, as a Value."""
    if isinstance(value, tuple):
        return like(value, [outer(program, f"{wish}_{k}", part) for k, part in enumerate(value)])
    if value is None or isinstance(value, str):
        return ast.Constant(value)
    if type(value).__module__.startswith("numba") and hasattr(value, "bitwidth"):  # Such as numba.float32.
        value = np.dtype(str(value)).type
    if isinstance(value, int | float | complex | np.generic | np.ndarray):
        return name(global_name(program, wish, value))
    return Symbol(value, _primitive(value) or cuda_path(value) or _NAMES.get(id(value)))


def _primitive(value: object) -> str | None:
    """Its name, if it is one of those helpers, or a copy that a user pasted with a generated kernel."""
    function = python_function(value)
    if function is None or function.__name__ not in PRIMITIVES:
        return None
    helper, parts = HELPERS[function.__name__].py_func.__code__, ("co_varnames", "co_names")
    return helper.co_name if all(getattr(function.__code__, p) == getattr(helper, p) for p in parts) else None


def global_name(program: Program, wish: str, value: object) -> str:
    is_number = isinstance(value, int | float | np.number)
    for known, other in program.globals.items():
        if known.startswith(wish) and (other is value or (is_number and repr(other) == repr(value))):
            return known
    found = program.fresh(wish if wish.isidentifier() else "function")
    program.globals[found] = value
    if not callable(value):
        program.constants[found] = value
    if isinstance(value, np.ndarray):
        program.arrays[found] = Kind(value.dtype, value.ndim)
    return found


def as_expression(program: Program, value: Value) -> ast.expr:
    if isinstance(value, Described):
        return value.whole
    if isinstance(value, tuple):
        return ast.Tuple([as_expression(program, part) for part in value], ast.Load())
    if isinstance(value, Symbol):
        if value.path:
            return expression(value.path)
        return name(global_name(program, getattr(value.value, "__name__", "constant"), value.value))
    if isinstance(value, Closure):
        raise Unsupported("it uses an inner function as a value")
    if isinstance(value, Cursor):
        raise Unsupported("it uses an iterator for something other than a `for` loop or `next`")
    return value


def like(original: tuple[Any, ...], parts: list[Value]) -> tuple[Value, ...]:
    """A tuple, or a named tuple if `original` is one."""
    return getattr(type(original), "_make", tuple)(parts)


def each_part(change: Callable[[Any, str], Value], value: Value, label: str) -> Value:
    """`change(part, label)` for each expression in a value. The parts of `point` are `point_0` and so on."""
    if isinstance(value, tuple):
        labels = getattr(value, "_fields", range(len(value)))
        return like(value, [each_part(change, v, f"{label}_{k}") for k, v in zip(labels, value, strict=True)])
    return change(value, label) if isinstance(value, ast.AST) else value


def parts_of(value: Value) -> Iterator[ast.expr]:
    if isinstance(value, tuple):
        for part in value:
            yield from parts_of(part)
    elif isinstance(value, ast.expr):
        yield value


def same(first: Value, second: Value) -> bool:
    if first is second:
        return True
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(same, first, second))
    if isinstance(first, ast.AST) and isinstance(second, ast.AST):
        return text(first) == text(second)
    return isinstance(first, Symbol) and first == second


def merged(first: dict[str, Value], second: dict[str, Value]) -> dict[str, Value]:
    """The names' meanings where two paths meet."""
    differing = [key for key in first if key in second and not same(first[key], second[key])]
    return first | second | dict.fromkeys(differing, AMBIGUOUS)
