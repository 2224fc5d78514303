"""What indexing, attributes and the functions of Python, NumPy and CUDA do to `values`."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import cuda

from labkit.base.numba_internals.reshaping import view_at
from labkit.kernel import formulas
from labkit.kernel.cuda_names import cuda_path
from labkit.kernel.formulas import AtLeast, Bound, Coordinate, Number, Uniform, combined, mixed
from labkit.kernel.values import (
    UNKNOWN,
    Loop,
    Method,
    Parts,
    Register,
    Slice,
    Static,
    Value,
    View,
    any_of,
    known,
    static,
    views_in,
)

_STORING = ("cuda.stcg", "cuda.stcs", "cuda.stwb", "cuda.stwt")
_COOPERATING = ("cuda.sync", "cuda.cg", "cuda.activemask", "cuda.lanemask")
_RESHAPING = ("reshape", "ravel", "transpose", "view", "swapaxes", "squeeze", "asarray", "ascontiguousarray")
_ZERO, _ONE = Uniform(formula="0"), Uniform(formula="1")


class Line(NamedTuple):
    filename: str
    number: int
    function: str


@dataclass(frozen=True)
class ArrayAccess:
    """`kind` is "read", "store", "add" (an atomic add or subtract whose result is dropped) or "atomic".

    It may also be "place", where a thread's position counts though no element is touched, as in taking a row.
    """

    kind: str
    roots: frozenset[str]
    line: Line
    # The positions that decide where it goes and, for a write, what it writes and whether it happens.
    axes: frozenset[str] = frozenset()
    # What is known about the position from the tests on the way here, and from the indices.
    guards: frozenset[Bound] = frozenset()
    bounds: frozenset[Bound] = frozenset()


@dataclass
class Threads:
    """How a kernel uses its threads."""

    # The positions that it reads, such as "grid.x" and "thread.y".
    asks: set[str] = field(default_factory=set)
    # Whether it has barriers or warp operations.
    cooperates: bool = False
    syncs_grid: bool = False
    # The number of elements of each shared array: 0 if the launch decides, and None if it is not known.
    shared_sizes: set[object] = field(default_factory=set)


@dataclass
class Statement:
    """One statement's operations. They leave their accesses in `found`."""

    threads: Threads
    found: list[ArrayAccess]
    line: Line
    # The root for an array that it allocates, and whether anything reads its result.
    target: str = ""
    result_is_used: bool = True

    def touch(self, kind: str, target: Value, index: Value = UNKNOWN, stored: Value = UNKNOWN) -> None:
        parts = _indices(index)
        for view in views_in(target):
            places = zip(parts, view.shape, strict=False) if _is_positional(parts) else ()
            bounds = [part.under(size) for part, size in places if isinstance(part, Coordinate) and size]
            axes = mixed([*parts, stored]).axes
            self.found.append(
                ArrayAccess(kind, view.roots, self.line, axes, bounds=frozenset().union(*bounds))
            )

    def binary(self, function: object, left: Value, right: Value, in_place: bool) -> Value:
        if isinstance(left, Parts) and isinstance(right, Parts) and function is operator.add:
            return Parts(left.items + right.items)
        if function not in (operator.is_, operator.is_not):
            self.touch("read", Parts((left, right)))
        if in_place and isinstance(left, View):
            self.touch("store", left)
            return left
        return combined(formulas.SYMBOLS.get(function), left, right)

    def attribute(self, owner: Value, name: str) -> Value:
        match owner:
            case Parts(items, fields):
                return items[fields.index(name)] if name in fields else any_of(items)
            case Static(options):
                return any_of(_static_attribute(option, name) for option in options)
            case Register("threadIdx" | "blockIdx" as register):
                return self._position(f"{register.removesuffix('Idx')}.{name}")
            case Register(register):
                return AtLeast(formula="1", is_block_size=register == "blockDim")
            case View():
                return _array_attribute(owner, name)
        return mixed([owner])

    def _position(self, axis: str) -> Coordinate:
        self.threads.asks.add(axis)
        return formulas.position(axis)

    def item(self, owner: Value, index: Value) -> Value:
        match owner, index:
            case Parts(items), Slice(bounds):
                return Parts(items[slice(*bounds)]) if bounds else Loop(any_of(items))
            case Parts(items), _:
                place = known(index)
                is_inside = isinstance(place, int) and -len(items) <= place < len(items)
                return items[place] if is_inside else any_of(items)
            case Loop(item), _:
                return owner if isinstance(index, Slice) else item
            case Method(view), _:  # A field of an array of records.
                return self.item(view, index)
            case View(roots, shape), _ if _is_positional(parts := _indices(index)):
                shape = (*(None for part in parts if isinstance(part, Slice)), *shape[len(parts) :])
                self.touch("place" if shape else "read", owner, index)
                return View(roots, shape) if shape else UNKNOWN
            case View(roots, shape), _:
                self.touch("read", owner, index)
                return View(roots, (None,) * len(shape))
        return mixed([owner, index])

    def loop(self, value: Value) -> Loop:
        return value if isinstance(value, Loop) else Loop(self.item(value, UNKNOWN))

    def method(self, view: View, name: str, args: Sequence[Value]) -> Value:
        if name not in _RESHAPING:
            self.touch("store" if name in ("fill", "sort") else "read", view)
            return UNKNOWN
        count = sum(len(_indices(arg)) for arg in args) if name == "reshape" else len(view.shape)
        is_flat = name == "ravel" or (name == "reshape" and count == 1)
        return _array_attribute(view, "flat") if is_flat else View(view.roots, (None,) * count)

    def call_builtin(self, callee: Any, given: Sequence[Value]) -> Value:
        name, first = getattr(callee, "__name__", ""), given[0] if given else UNKNOWN
        match given:
            case [_, *_] if callee is slice:
                bounds = tuple(map(known, given))
                is_known = all(
                    b is not None or each == static(None) for b, each in zip(bounds, given, strict=True)
                )
                return Slice(bounds if is_known else (), mixed(given).axes)
            case [Parts(items)] if callee is len:
                return static(len(items))
            case [_] if callee is len:
                return self.item(self.attribute(first, "shape"), _ZERO)
            case [_, *_] if callee is range or callee is numba.prange:
                return _range(*given)
            case _ if callee is zip:
                return Loop(Parts(tuple(self.loop(each).item for each in given)))
            case _ if callee is enumerate:
                return Loop(Parts((UNKNOWN, self.loop(first).item)), self.loop(first).more)
            case [Uniform(formula=formula)] if _is_integer_type(callee):
                return Uniform(formula=f"int({formula})")
            case [_] if name in ("iter", "bool", "literal_unroll") or _is_integer_type(callee):
                return first
            case [_] if callee is next:
                return self.loop(first).item
            case [left, right] if callee is divmod:
                return Parts((combined("//", left, right), combined("%", left, right)))
            case [Uniform(formula=left), Uniform(formula=right)] if callee is min or callee is max:
                return Uniform(formula=f"{name}({left}, {right})")
            case [owner, index] if callee is operator.getitem:
                return self.item(owner, index)
            case [View() as view, _, shape] if callee is view_at:
                return View(view.roots, (None,) * len(_indices(shape)))
            case [View() as view, *others] if name in _RESHAPING:
                return self.method(view, name, others)
        written = given[callee.nin :] if isinstance(callee, np.ufunc) else given[: callee is operator.setitem]
        self.touch("store", Parts(tuple(written)), stored=mixed(given))
        self.touch("read", Parts(tuple(given)), stored=mixed(given))
        return mixed(given)

    def call_cuda(self, path: str, given: Sequence[Value]) -> Value:
        first, index = [*given, UNKNOWN, UNKNOWN][:2]
        self.threads.cooperates |= path.startswith(_COOPERATING) or path.endswith("_sync")
        self.threads.syncs_grid |= path == "cuda.cg.this_grid"
        if path in ("cuda.grid", "cuda.gridsize"):
            axes = {2: "xy", 3: "xyz"}.get(known(first), "x")
            parts = [
                self._position(f"grid.{axis}") if path == "cuda.grid" else AtLeast(formula="1")
                for axis in axes
            ]
            return parts[0] if len(parts) == 1 else Parts(tuple(parts))
        if path == "cuda.shared.array":
            self.threads.shared_sizes.add(known(formulas.product(_indices(first))))
        if path in ("cuda.shared.array", "cuda.local.array"):
            return View(frozenset([self.target]), (None,) * len(_indices(first)))
        if path == "cuda.const.array_like":
            return first
        if path.startswith("cuda.atomic.") or path in _STORING:
            adds = path.endswith((".add", ".sub")) and not self.result_is_used
            kind = "store" if path in _STORING else "add" if adds else "atomic"
            self.touch(kind, first, index, mixed(given[2:]))
            return UNKNOWN
        self.touch("read", first, index)
        return UNKNOWN if path.startswith("cuda.ld") else mixed(given)


def _static_attribute(owner: object, name: str) -> Value:
    if owner is cuda and name in ("laneid", "warpsize"):
        return Number(frozenset(["thread.x"])) if name == "laneid" else static(32)
    is_namespace = isinstance(owner, ModuleType | type) or cuda_path(owner)
    return static(getattr(owner, name, None), f".{name}") if is_namespace else UNKNOWN


def _array_attribute(view: View, name: str) -> Value:
    sizes = tuple(Uniform(formula=size) if size else UNKNOWN for size in view.shape)
    size = formulas.product(sizes)
    attributes: dict[str, Value] = {
        "shape": Parts(sizes),
        "size": size,
        "ndim": static(len(sizes)),
        "flat": View(view.roots, (size.formula if isinstance(size, Uniform) else None,)),
        "T": View(view.roots, view.shape[::-1]),
        **dict.fromkeys(("real", "imag"), view),
        **dict.fromkeys(("dtype", "strides", "itemsize", "nbytes", "flags"), UNKNOWN),
    }
    return attributes.get(name, Method(view, name))


def _indices(index: Value) -> tuple[Value, ...]:
    return index.items if isinstance(index, Parts) else (index,)


def _is_positional(parts: Sequence[Value]) -> bool:
    """Whether each index is for the axis at its own place. `...`, None and a record's field are not."""
    return all(isinstance(part, Number | Slice) for part in parts)


def _is_integer_type(callee: object) -> bool:
    is_numpys = isinstance(callee, type) and issubclass(callee, np.integer)
    return callee is int or is_numpys or isinstance(callee, numba.types.Integer)


def _range(*bounds: Value) -> Loop:
    start, stop, step = (*[_ZERO] * (len(bounds) == 1), *bounds, _ONE)[:3]
    if not (isinstance(step, AtLeast) or (isinstance(step, Uniform) and (known(step) or 0) > 0)):
        return Loop(mixed(bounds), mixed(bounds))
    counter = AtLeast(formula=start.formula) if isinstance(start, Uniform) else start
    return Loop(counter, combined("<", start, stop))
