"""A kernel reduced to a few kinds of statement, which is what the two transformations work on.

    v = value                    a number, or a view of an array
    a[index] = value             also += and -=; always one element
    call(...), v = call(...)     an atomic, a barrier, a shuffle, or a function with no source
    del a                        the local array `a` starts afresh here
    if, while, for v in range(...), break, continue, return

Values have no side effects. Device functions are inlined, and each part of a tuple is its own variable.
"""

import ast
import builtins
import contextlib
import copy
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple, Self, TypeGuard

import numpy as np
from numba import cuda
from numpy.typing import DTypeLike

from labkit.derivatives.helpers import HELPERS, TAKES
from labkit.derivatives.syntax import Block, callee, changed, code, indices, names_in, text
from labkit.kernel import Line, constant, function_from_source

# Python's 1.0 would turn float32 arithmetic into float64. These leave either type as it is.
NUMBERS = {"ZERO": np.float32(0), "ONE": np.float32(1), "TWO": np.float32(2)}
MODULES = {"math": math, "np": np, "cuda": cuda}
BUILTINS = ("abs", "bool", "divmod", "float", "int", "len", "max", "min", "pow", "range", "round", "type")
_FOLDED = {"np": np, "math": math} | {name: getattr(builtins, name) for name in BUILTINS}
SIZES = ("size", "shape", "strides", "itemsize", "nbytes")
VIEW_METHODS = ("reshape", "ravel", "transpose")
REGISTERS = ("x", "y", "z", "laneid", "warpsize")
UNKNOWN = np.dtype(object)


class Kind(NamedTuple):
    """What a kernel's argument is: an array with `ndim` axes, or a number if that is None."""

    dtype: np.dtype
    ndim: int | None = None


class Unsupported(Exception):
    """A reason, which follows the word "because", and the line that it is about."""

    def __init__(self, reason: str, origin: Line | None = None) -> None:
        self.reason, self.origin = reason, origin


@contextlib.contextmanager
def blaming(statement: ast.stmt) -> Iterator[None]:
    """Give the statement's line to a refusal that has none yet."""
    try:
        yield
    except Unsupported as error:
        raise Unsupported(error.reason, error.origin or getattr(statement, "origin", None)) from None


class BlockBuilder:
    """Collects statements in `block`."""

    def __init__(self, program: "Program") -> None:
        self.program = program
        self.block: Block = []
        self.origin: Line | None = None  # The user's line that they come from.

    def emit(self, *statements: ast.stmt) -> None:
        self.block += [changed(statement, origin=self.origin) for statement in statements]

    @contextlib.contextmanager
    def aside(self) -> Iterator[Block]:
        """Collect them in a new block."""
        around, self.block = self.block, []
        yield self.block
        self.block = around


def gradient_dtype(dtype: np.dtype) -> np.dtype:
    """Gradients add up in float32 at least."""
    return np.promote_types(dtype, np.float32)


class Allocation(NamedTuple):
    space: str  # "local" or "shared"
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def is_dynamic(self) -> bool:
        return self.shape == (0,)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Store(NamedTuple):
    array: ast.expr
    index: ast.expr  # type: ignore[assignment]
    value: ast.expr
    how: str  # "set", "add", "sub", "take", or another atomic's name

    @property
    def element(self) -> ast.Subscript:
        return ast.Subscript(self.array, self.index, ast.Load())


@dataclass(eq=False)
class Program:
    name: str
    parameters: dict[str, Kind] = field(default_factory=dict)
    body: Block = field(default_factory=list)
    allocations: dict[str, Allocation] = field(default_factory=dict)
    # Every name that holds an array: parameters, allocations, global arrays and views.
    arrays: dict[str, Kind] = field(default_factory=dict)
    # For each of those, the parameters, allocations and global arrays that it may be a view of.
    roots: dict[str, set[str]] = field(default_factory=dict)
    # Of each variable's value, or of its elements.
    dtypes: dict[str, np.dtype] = field(default_factory=dict)
    globals: dict[str, Any] = field(default_factory=lambda: NUMBERS | HELPERS)
    # Globals, and variables that are only ever given one constant.
    constants: dict[str, Any] = field(default_factory=lambda: dict(NUMBERS))
    taken: set[str] = field(default_factory=lambda: {*MODULES, *BUILTINS, *NUMBERS, *HELPERS})
    # Stand-in names, each with the name that it wishes for. Most are pruned, so they get those at the end.
    temporaries: dict[str, str] = field(default_factory=lambda: {"block__": "block", "thread__": "thread"})
    block, thread = "block__", "thread__"  # For the block's number, and the thread's within it.

    def copy(self) -> Self:
        """One that can be changed apart. The nodes stay shared, since a pass replaces them."""
        other = copy.copy(self)
        vars(other).update({key: copy.copy(value) for key, value in vars(self).items()})
        return other

    def temporary(self, wish: str) -> str:
        self.temporaries[stand_in := f"{wish}__{len(self.temporaries)}"] = wish
        return stand_in

    def names_used(self) -> frozenset[str]:
        return frozenset().union(*map(names_in, self.body))

    def fresh(self, wish: str) -> str:
        numbered = (f"{wish}_{number}" for number in itertools.count(1))
        found = next(name for name in itertools.chain([wish], numbered) if name not in self.taken)
        self.taken.add(found)
        return found

    def variable(self, wish: str, dtype: DTypeLike = bool) -> str:
        self.dtypes[found := self.fresh(wish)] = np.dtype(dtype)
        return found

    def add_array(self, name: str, kind: Kind) -> str:
        self.arrays[name], self.dtypes[name], self.roots[name] = kind, kind.dtype, {name}
        return name

    def allocate(self, name: str, allocation: Allocation) -> str:
        self.allocations[name] = allocation
        return self.add_array(name, Kind(allocation.dtype, len(allocation.shape)))

    def arrays_in(self, space: str) -> set[str]:
        return {array for array, allocation in self.allocations.items() if allocation.space == space}

    def is_view(self, variable: str) -> bool:
        return variable in self.arrays and variable not in self.roots[variable]

    def is_place(self, node: ast.AST) -> TypeGuard[ast.Name | ast.Subscript]:
        """Whether it is a variable or an array's element."""
        return (
            bool(self.array_kind(node.value))
            if isinstance(node, ast.Subscript)
            else isinstance(node, ast.Name)
        )

    def roots_of(self, view: ast.AST) -> set[str]:
        """The parameters, allocations and global arrays that a view or an element may lie in."""
        return {root for name in arrays_under(view) for root in self.roots.get(name, ())}

    def loaded_by(self, node: ast.AST) -> set[str]:
        """The arrays whose contents this very node reads: as an element, or as a function that gets them."""
        if not isinstance(node, ast.Subscript | ast.Call | ast.Compare) or self.array_kind(node):
            return set()
        parts = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.Call):
            if callee(node) == "len":
                return set()
            parts = [getattr(part, "value", part) if part not in node.args else part for part in parts]
        parts += [inner for part in parts if isinstance(part, ast.Tuple) for inner in part.elts]
        return {root for part in parts if self.array_kind(part) for root in self.roots_of(part)}

    def stored_by(self, statement: ast.stmt) -> set[str]:
        """The arrays that a statement may write to. A function with no source may write to any it gets."""
        if store := store_in(statement):
            return self.roots_of(store.array)
        value = getattr(statement, "value", None)
        return self.loaded_by(value) if isinstance(value, ast.Call) else set()

    def declarations(self) -> Block:
        """The statements that make the local and shared arrays that the body uses."""
        used = self.names_used()
        return [
            code(f"{array} = cuda.{space}.array({shape[0] if len(shape) == 1 else shape}, np.{dtype})")[0]
            for array, (space, shape, dtype) in self.allocations.items()
            if array in used
        ]

    def as_function(self, body: Block) -> tuple[FunctionType, str]:
        """A function with this body in place of the program's, for the compiler to read, and its source."""
        definition = code(f"def kernel({', '.join(self.parameters)}): pass")[0]
        source = text(changed(definition, body=self.declarations() + body))
        return function_from_source(source, MODULES | self.globals), source

    def constant(self, node: ast.expr) -> Any:
        """The value of an expression that is the same for every thread and launch, or else None."""
        known = _FOLDED | self.constants
        return constant(text(node), known) if names_in(node) <= known.keys() else None

    def array_kind(self, node: ast.AST) -> Kind | None:
        """None if the expression is not an array."""
        match node:
            case ast.Name(name):
                return self.arrays.get(name)
            case ast.Subscript(ast.Tuple([first, *_])):
                return self.array_kind(first)
            case ast.Subscript(base, index) if kind := self.array_kind(base):
                assert kind.ndim is not None
                constants = [part.value for part in indices(index) if isinstance(part, ast.Constant)]
                kept = sum(isinstance(part, ast.Slice) for part in indices(index)) + constants.count(...)
                ndim = kind.ndim - len(indices(index)) + kept + 2 * constants.count(None)
                return Kind(kind.dtype, ndim) if ndim > 0 else None
            case ast.Attribute(base, "T"):
                return self.array_kind(base)
            case ast.Attribute(base, "flat") if kind := self.array_kind(base):
                return Kind(kind.dtype, 1)
            case ast.Call(ast.Attribute(base, method), args) if method in VIEW_METHODS:
                if (kind := self.array_kind(base)) and method != "transpose":
                    return Kind(kind.dtype, sum(len(indices(arg)) for arg in args) or 1)
                return kind
        return None


def store_in(statement: ast.stmt) -> Store | None:
    """What a statement writes to an array, if anything."""
    match statement:
        case ast.Assign([ast.Subscript(array, index)], value):
            return Store(array, index, value, "set")
        case ast.AugAssign(ast.Subscript(array, index), operator, value):
            return Store(array, index, value, "add" if isinstance(operator, ast.Add) else "sub")
        case ast.Assign(value=ast.Call() as call) | ast.Expr(ast.Call() as call):
            if callee(call).startswith("cuda.atomic."):
                return Store(call.args[0], call.args[1], call.args[-1], callee(call).rpartition(".")[2])
            if callee(call) in TAKES.values():
                return Store(call.args[0], call.args[1], ast.Constant(0), "take")
    return None


def arrays_under(view: ast.AST) -> set[str]:
    """The variables that a view or an element is taken from."""
    match view:
        case ast.Name(name):
            return {name}
        case ast.Tuple(parts):
            return set().union(*map(arrays_under, parts))
        case ast.Subscript(base) | ast.Attribute(base) | ast.Call(base):
            return arrays_under(base)
    return set()


def same_place(view: Any, twins: dict[str, str]) -> Any:
    """The same view or element, of each array's twin."""
    match view:
        case ast.Name(name):
            return ast.Name(twins[name], ast.Load())
        case ast.Tuple(parts):
            return ast.Tuple([same_place(part, twins) for part in parts], ast.Load())
        case ast.Subscript(base, index):
            return ast.Subscript(same_place(base, twins), index, ast.Load())
        case ast.Attribute(base, attribute):
            return ast.Attribute(same_place(base, twins), attribute, ast.Load())
    return ast.Call(same_place(view.func, twins), view.args, [])
