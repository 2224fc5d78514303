"""What a variable can hold, as far as a kernel's effects go: arrays' views, tuples, functions and numbers."""

import functools
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numba import cuda

from labkit.kernel.formulas import Number, Uniform, constant, joined, mixed

UNKNOWN = Number()


@dataclass(frozen=True)
class View:
    """All or part of the arrays called `roots`. Each size is a formula, or None if it is not known."""

    roots: frozenset[str]
    shape: tuple[str | None, ...]


@dataclass(frozen=True)
class Parts:
    items: tuple["Value", ...]
    fields: tuple[str, ...] = ()


@dataclass(frozen=True)
class Static:
    """One of these modules, functions, types or other constants."""

    options: frozenset[Hashable]


@dataclass(frozen=True)
class Method:
    view: View
    name: str


@dataclass(frozen=True)
class Loop:
    """What a `for` runs over: each item, and the test for whether there is one more."""

    item: "Value"
    more: Number = UNKNOWN


@dataclass(frozen=True)
class Register:
    """`cuda.threadIdx` or one of its kin."""

    name: str


@dataclass(frozen=True)
class Slice:
    """`bounds` is () unless they are all constants. `axes` are as for a `Number`."""

    bounds: tuple[int | None, ...] = ()
    axes: frozenset[str] = frozenset()


Value: TypeAlias = Number | View | Parts | Static | Method | Loop | Register | Slice
# An argument: an array's number of axes, None for a number, or a tuple of those.
Rank: TypeAlias = "int | None | tuple[Rank, ...]"

_REGISTERS = {
    id(getattr(cuda, name)): Register(name) for name in ("threadIdx", "blockIdx", "blockDim", "gridDim")
}


def argument(name: str, formula: str, rank: Rank) -> Value:
    if isinstance(rank, tuple):
        return Parts(tuple(argument(name, f"{formula}[{k}]", part) for k, part in enumerate(rank)))
    if rank is None:
        return Uniform(formula=f"plain({formula})")
    # Counted from the last axis, so that the formulas hold for a batch too.
    return View(frozenset([name]), tuple(f"{formula}.shape[{axis}]" for axis in range(-rank, 0)))


def static(value: object, name: str = "") -> Value:
    """A constant, a global or a module's attribute. If it is an array, `name` is its root."""
    if isinstance(value, tuple):
        return Parts(tuple(static(part, name) for part in value), getattr(value, "_fields", ()))
    if isinstance(value, np.ndarray):
        return View(frozenset([name]), tuple(map(str, value.shape)))
    if isinstance(value, int | float | np.integer | np.floating):
        return Uniform(formula=f"({int(value) if isinstance(value, int | np.integer) else float(value)})")
    if isinstance(value, slice):
        return Slice((value.start, value.stop, value.step))
    if id(value) in _REGISTERS:
        return _REGISTERS[id(value)]
    is_hashable = isinstance(value, Hashable) and not isinstance(value, np.void)
    return Static(frozenset([value])) if is_hashable else UNKNOWN


def known(value: Value) -> Any:
    """The constant that a value is, or None."""
    if isinstance(value, Parts):
        parts = tuple(map(known, value.items))
        return None if any(part is None for part in parts) else parts
    if isinstance(value, Static):
        return next(iter(value.options)) if len(value.options) == 1 else None
    return constant(value.formula) if isinstance(value, Uniform) else None


def views_in(value: Value) -> Iterator[View]:
    if isinstance(value, View):
        yield value
    elif isinstance(value, Method | Loop):
        yield from views_in(value.view if isinstance(value, Method) else value.item)
    elif isinstance(value, Parts):
        for item in value.items:
            yield from views_in(item)


def either(first: Value, second: Value) -> Value:
    """What a variable holds where two paths meet."""
    match first, second:
        case _ if first == second:
            return first
        case Number(), Number():
            return joined(first, second)
        case View(), View():
            longer = max(first.shape, second.shape, key=len)
            shape = first.shape if first.shape == second.shape else (None,) * len(longer)
            return View(first.roots | second.roots, shape)
        case Parts(), Parts() if len(first.items) == len(second.items):
            return Parts(tuple(map(either, first.items, second.items)), first.fields)
        case Slice(), Slice():
            return Slice((), first.axes | second.axes)
        case Static(), Static():
            return Static(first.options | second.options)
        case Loop(), Loop():
            return Loop(either(first.item, second.item), mixed([first.more, second.more]))
        case Method(), Method():
            return Method(View(first.view.roots | second.view.roots, first.view.shape), first.name)
    for one, other in (first, second), (second, first):
        if not any(views_in(other)) and (any(views_in(one)) or isinstance(one, Parts)):
            return one  # The other is None, or not set on that path.
    views: list[Value] = [*views_in(first), *views_in(second)]
    return any_of(views) if views else mixed([first, second])


def any_of(values: Iterable[Value]) -> Value:
    first, *others = list(values) or [UNKNOWN]
    return functools.reduce(either, others, first)


def blurred(value: Value) -> Value:
    """The value without its formulas, which would grow for ever in a recursion."""
    if isinstance(value, Parts):
        return Parts(tuple(map(blurred, value.items)), value.fields)
    if isinstance(value, View):
        return View(value.roots, (None,) * len(value.shape))
    return mixed([value]) if isinstance(value, Number) else value
