"""What can be said about a kernel's numbers before it runs, as formulas in its arguments' sizes.

A formula is Python source in which `args[2].shape[-1]` is a size of the third argument.
"""

import ast
import math
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

_OPERATORS = {
    **{"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"},
    **{"lshift": "<<", "rshift": ">>", "and_": "&", "or_": "|"},
    **{"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="},
}
SYMBOLS: dict[object, str] = {getattr(operator, name): symbol for name, symbol in _OPERATORS.items()}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "==": "==", "!=": "!=", "+": "+", "*": "*"}
# Given that `v OP c < bound`, the bound on v.
_INVERSES = {
    "+": "({bound} - {c})",
    "-": "({bound} + {c})",
    "*": "(-(-{bound} // ({c} or 1)))",
    "//": "({bound} * {c})",
    "/": "({bound} * {c})",
    "<<": "(-(-{bound} >> {c}))",
    ">>": "({bound} << {c})",
}
# In each block of a default grid along x.
THREADS = 256
BLOCK_SIZE = "blockDim"
# What a formula may name. `plain` makes a Python number of NumPy's, which could overflow.
FUNCTIONS = {
    **{"min": min, "max": max, "int": int, "ceil": math.ceil, "inf": math.inf, "nan": math.nan},
    "plain": lambda number: number.item() if isinstance(number, np.generic) else number,
}


def constant(expression: str | ast.expr, known: Mapping[str, object] | None = None) -> Any:
    """An expression's value, or None if it names anything that is not `known`, or has no value."""
    source = expression if isinstance(expression, str) else ast.unparse(expression)
    try:
        return eval(source, {"__builtins__": FUNCTIONS, **(known or {})})
    except (NameError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        return None  # It may lie in a branch that never runs.


class Bound(NamedTuple):
    """The position along `axis` is under `formula`."""

    axis: str
    formula: str


@dataclass(frozen=True)
class Number:
    """Any number. `axes` are the positions that it is worked out from: "grid.x", "thread.y", "block.z"."""

    axes: frozenset[str] = frozenset()


@dataclass(frozen=True, kw_only=True)
class Uniform(Number):
    """The same in all threads."""

    formula: str


@dataclass(frozen=True, kw_only=True)
class AtLeast(Number):
    """A loop's counter, or a size of the launch."""

    formula: str
    is_block_size: bool = False


@dataclass(frozen=True, kw_only=True)
class Coordinate(Number):
    """At least what `steps` make of a thread's position. Each step is an operator and its other operand."""

    steps: tuple[tuple[str, str], ...] = ()

    def under(self, bound: str) -> frozenset[Bound]:
        for symbol, operand in reversed(self.steps):
            bound = _INVERSES[symbol].format(bound=bound, c="1" if operand == BLOCK_SIZE else operand)
        return frozenset(Bound(axis, bound) for axis in self.axes)


@dataclass(frozen=True, kw_only=True)
class Test(Number):
    """A comparison, with what follows from each answer."""

    if_true: frozenset[Bound] = frozenset()
    if_false: frozenset[Bound] = frozenset()


def position(axis: str) -> Coordinate:
    return Coordinate(frozenset([axis]))


def mixed(values: Iterable[object]) -> Number:
    """Some number that is worked out from these."""
    return Number(frozenset().union(*(getattr(value, "axes", ()) for value in values)))


def negation(value: object) -> Number:
    if isinstance(value, Test):
        return Test(value.axes, if_true=value.if_false, if_false=value.if_true)
    return mixed([value])


def combined(symbol: str | None, left: object, right: object) -> Number:
    """`left SYMBOL right`."""
    unknown = mixed([left, right])
    if symbol is None:
        return unknown
    if isinstance(left, Uniform) and isinstance(right, Uniform):
        return Uniform(formula=f"({left.formula} {symbol} {right.formula})")
    if isinstance(left, Test) and isinstance(right, Test) and symbol in "&|":
        both = {"if_true": left.if_true | right.if_true}, {"if_false": left.if_false | right.if_false}
        return Test(unknown.axes, **both[symbol == "|"])
    if isinstance(left, Coordinate) and isinstance(right, Coordinate):
        return (symbol == "+" and (_in_grid(left, right) or _in_grid(right, left))) or unknown
    if symbol in _MIRRORED and _rank(right) > _rank(left):
        symbol, left, right = _MIRRORED[symbol], right, left
    if isinstance(left, AtLeast) and isinstance(right, Uniform | AtLeast) and symbol in ("+", "*"):
        return AtLeast(formula=f"({left.formula} {symbol} {right.formula})")
    if not isinstance(left, Coordinate):
        return unknown
    if isinstance(right, AtLeast) and (symbol == "+" or (symbol == "*" and right.is_block_size)):
        operand = BLOCK_SIZE if symbol == "*" else right.formula
        return Coordinate(left.axes, steps=(*left.steps, (symbol, operand)))
    if not isinstance(right, Uniform):
        return unknown
    if symbol in _INVERSES and (symbol in "+-" or (constant(right.formula) or 0) >= 0):
        return Coordinate(left.axes, steps=(*left.steps, (symbol, right.formula)))
    return _compared(symbol, left, right.formula)


def _rank(value: object) -> int:
    return 2 if isinstance(value, Coordinate) else isinstance(value, AtLeast)


def _compared(symbol: str, value: Coordinate, bound: str) -> Number:
    if symbol not in ("<", "<=", "==", ">=", ">", "!="):
        return Number(value.axes)
    limits = value.under(bound if symbol in ("<", ">=") else f"({bound} + 1)")
    test = Test(value.axes, if_true=limits)
    return test if symbol in ("<", "<=", "==") else negation(test)


def _in_grid(block: Coordinate, thread: Coordinate) -> Coordinate | None:
    """`blockIdx.x * blockDim.x + threadIdx.x`, which is `cuda.grid(1)` written out."""
    for axis in "xyz":
        if block.axes == {f"block.{axis}"} and thread == position(f"thread.{axis}"):
            sizes = (BLOCK_SIZE, f"({THREADS})") if axis == "x" else (BLOCK_SIZE,)
            return position(f"grid.{axis}") if any(block.steps == (("*", size),) for size in sizes) else None
    return None


def joined(first: Number, second: Number) -> Number:
    """A variable that holds either. A position that a loop only adds to is at least its start."""
    if isinstance(first, Coordinate) and isinstance(second, Coordinate) and first.axes == second.axes:
        start, later = sorted((first, second), key=lambda value: len(value.steps))
        added = later.steps[len(start.steps) :]
        rises = all(symbol == "+" and (constant(operand) or 0) >= 0 for symbol, operand in added)
        if later.steps[: len(start.steps)] == start.steps and rises:
            return start
    return mixed([first, second])


def product(values: Iterable[object]) -> Number:
    result: Number = Uniform(formula="1")
    for value in values:
        result = combined("*", result, value)
    return result
