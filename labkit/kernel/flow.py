"""Following values through a kernel and its device functions, to each place where it touches an array.

This is abstract interpretation of numba's intermediate form. It needs no source, and no types but each
argument's number of axes, so it also serves kernels that compile only for a GPU.
"""

import functools
import inspect
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numba
import numpy as np

from labkit.base.numba_internals.compiler import control_flow, ir
from labkit.base.numba_internals.functions import overloads_of, plain_form, python_function
from labkit.kernel import formulas
from labkit.kernel.copying import is_compilers
from labkit.kernel.cuda_names import cuda_path
from labkit.kernel.formulas import AtLeast, Limit, Number, Position, Test, Uniform, combined, mixed
from labkit.kernel.values import (
    SLICE,
    UNKNOWN,
    Loop,
    Method,
    Parts,
    Static,
    Value,
    View,
    any_of,
    blurred,
    static,
    views_in,
)

_REGISTERS = {"threadIdx": "thread", "blockIdx": "block", "blockDim": "", "gridDim": ""}
_STORING = ("cuda.stcg", "cuda.stcs", "cuda.stwb", "cuda.stwt")
_COOPERATING = ("cuda.sync", "cuda.shfl", "cuda.cg", "cuda.match", "cuda.activemask", "cuda.lanemask")
_RESHAPING = ("reshape", "ravel", "transpose", "view", "swapaxes", "squeeze")
# A kernel whose tuples nest ever deeper does not compile, and the launch will say so.
_MAX_ROUNDS = 50


class Line(NamedTuple):
    filename: str
    number: int
    function: str


@dataclass(frozen=True)
class Access:
    """`kind` is "read", "store", "add" (an atomic add or subtract whose result is dropped) or "atomic"."""

    kind: str
    roots: frozenset[str]
    line: Line
    # The positions that decide where it goes and, for a write, what it writes and whether it happens.
    axes: frozenset[str] = frozenset()
    # What is known about the position from the tests on the way here, and from the indices.
    guards: frozenset[Limit] = frozenset()
    bounds: frozenset[Limit] = frozenset()


class _Summary(NamedTuple):
    result: Value
    accesses: Sequence[Access]


@dataclass
class Flow:
    """One kernel's analysis."""

    follows_calls: bool = True
    asks: set[str] = field(default_factory=set)
    cooperates: bool = False
    syncs_grid: bool = False
    shared_sizes: set[object] = field(default_factory=set)
    _forms: dict[CodeType | FunctionType, Any] = field(default_factory=dict)
    _summaries: dict[tuple[FunctionType, tuple[Value, ...]], _Summary] = field(default_factory=dict)
    _callers: list[FunctionType] = field(default_factory=list)

    def frame(self, function: FunctionType, args: Sequence[Value]) -> "Frame":
        if function not in self._forms:
            self._forms[function] = plain_form(function)
        self._callers.append(function)
        frame = Frame(
            self, self._forms[function], args, "" if len(self._callers) == 1 else f"{function.__name__}."
        )
        self._callers.pop()
        return frame

    def call(self, function: FunctionType, args: Sequence[Value], keywords: dict[str, Value]) -> _Summary:
        try:
            bound = inspect.signature(function).bind(*args, **keywords).arguments
        except TypeError:
            return _Summary(UNKNOWN, [])
        given = tuple(
            Parts(value) if isinstance(value := bound.get(name), tuple) else value or _default(parameter)
            for name, parameter in inspect.signature(function).parameters.items()
        )
        key = function, tuple(map(blurred, given)) if function in self._callers else given
        if key not in self._summaries:
            self._summaries[key] = _Summary(UNKNOWN, [])
            frame = self.frame(*key)
            self._summaries[key] = _Summary(frame.result, frame.accesses)
        return self._summaries[key]


def _default(parameter: inspect.Parameter) -> Value:
    return (
        Parts(()) if parameter.kind is parameter.VAR_POSITIONAL else static(parameter.name, parameter.default)
    )


def _implementations(callee: object) -> list[FunctionType]:
    """The Python functions that a call may run. Which one an overload returns depends on types."""
    if function := python_function(callee):
        return [function]
    if not isinstance(callee, FunctionType) or is_compilers(callee.__module__):
        return []
    found = [
        inner
        for overload, _ in overloads_of(callee)
        for inner in (
            *(
                _function_of(code, overload)
                for code in overload.__code__.co_consts
                if isinstance(code, CodeType)
            ),
            *(
                value
                for value in inspect.getclosurevars(overload).globals.values()
                if inspect.isfunction(value)
            ),
        )
    ]
    return found if overloads_of(callee) else [callee]


@functools.lru_cache(256)
def _function_of(code: CodeType, outer: FunctionType) -> FunctionType:
    cells = dict(zip(outer.__code__.co_freevars, outer.__closure__ or (), strict=True))
    closure = tuple(cells.get(name, CellType(None)) for name in code.co_freevars)
    return FunctionType(code, outer.__globals__, closure=closure)


class Frame:
    """One function for one set of arguments. `values` has what each of its variables may hold."""

    def __init__(self, flow: Flow, form: Any, args: Sequence[Value], prefix: str = "") -> None:
        self.flow, self.form, self.args, self.prefix = flow, form, args, prefix
        self.values: dict[str, Value] = {}
        self.result: Value = UNKNOWN
        self.accesses: list[Access] = []
        if form is None:  # The launch says why it does not compile.
            return
        self.statements = [statement for block in form.blocks.values() for statement in block.body]
        self.needed = {
            variable.name
            for statement in self.statements
            for variable in statement.list_vars()
            if not (isinstance(statement, ir.Assign) and variable is statement.target)
        }
        graph, found = control_flow(form.blocks), {}
        for _ in range(_MAX_ROUNDS):
            before = dict(self.values)
            for label in graph.topo_order():
                self.found = found[label] = []
                for self.statement in form.blocks[label].body:
                    self._run(self.statement)
            if before == self.values:
                break
        returns = (self._of(each.value) for each in self.statements if isinstance(each, ir.Return))
        self.result = any_of(returns)
        for label, accesses in found.items():
            self._add_conditions(graph, label, accesses, found)

    def _add_conditions(self, graph: Any, label: int, accesses: list[Access], found: dict[int, Any]) -> None:
        axes: frozenset[str] = frozenset()
        guards: frozenset[Limit] = frozenset()
        before = graph.dominators()[label]
        bounds = frozenset(limit for block in before for access in found[block] for limit in access.bounds)
        for block in before:
            entries = [
                source for source, _ in graph.predecessors(block) if block not in graph.dominators()[source]
            ]
            if len(entries) == 1 and isinstance(branch := self.form.blocks[entries[0]].terminator, ir.Branch):
                test = self._of(branch.cond)
                axes |= mixed([test]).axes
                if isinstance(test, Test):
                    guards |= test.if_true if branch.truebr == block else test.if_false
        self.accesses += [
            replace(
                access,
                axes=access.axes if access.kind == "read" else access.axes | axes,
                guards=access.guards | guards,
                bounds=access.bounds | bounds,
            )
            for access in accesses
        ]

    def _of(self, variable: Any) -> Value:
        return self.values.get(getattr(variable, "name", ""), UNKNOWN)

    def _touch(self, kind: str, target: Value, index: Value = UNKNOWN, stored: Value = UNKNOWN) -> None:
        function = self.form.func_id.func
        line = Line(function.__code__.co_filename, self.statement.loc.line, function.__name__)
        parts = _indices(index)
        for view in views_in(target):
            places = zip(parts, view.shape, strict=False) if _is_positional(parts) else ()
            bounds = [part.under(size) for part, size in places if isinstance(part, Position) and size]
            self.found.append(
                Access(
                    kind, view.roots, line, mixed([*parts, stored]).axes, bounds=frozenset().union(*bounds)
                )
            )

    def _run(self, statement: Any) -> None:
        if isinstance(statement, ir.Assign):
            self.values[statement.target.name] = self._value(statement.value)
        elif isinstance(statement, ir.SetItem | ir.StaticSetItem | ir.SetAttr):
            stored = self._of(statement.value)
            self._touch("store", self._of(statement.target), self._index(statement), stored)
            self._touch("read", stored)

    def _index(self, node: Any) -> Value:
        index = getattr(node, "index", None)
        return self._of(index) if isinstance(index, ir.Var) else static("", index)

    def _value(self, node: Any) -> Value:
        if isinstance(node, ir.Var):
            return self._of(node)
        if isinstance(node, ir.Arg):
            return self.args[node.index] if node.index < len(self.args) else UNKNOWN
        if isinstance(node, ir.Const | ir.Global | ir.FreeVar):
            value = node.value
            register = next((name for name in _REGISTERS if value is getattr(numba.cuda, name)), None)
            return static(self.prefix + getattr(node, "name", ""), register and f"cuda.{register}" or value)
        operands = [self._of(variable) for variable in node.list_vars()]
        match getattr(node, "op", None):
            case "phi":
                known = [
                    self.values.get(getattr(each, "name", ""))
                    for each in (self.statement.target, *node.incoming_values)
                ]
                return any_of(value for value in known if value is not None)
            case "cast":
                return operands[0]
            case "build_tuple":
                return Parts(tuple(map(self._of, node.items)))
            case "getattr":
                return self._attribute(operands[0], node.attr)
            case "getitem" | "static_getitem":
                return self._item(self._of(node.value), self._index(node))
            case "getiter" | "iternext":
                return self._loop(operands[0])
            case "exhaust_iter":
                whole = operands[0]
                return whole if isinstance(whole, Parts) else Parts((self._loop(whole).item,) * node.count)
            case "pair_first" | "pair_second" if isinstance(operands[0], Loop):
                return operands[0].item if node.op == "pair_first" else operands[0].more
            case "binop" | "inplace_binop":
                return self._operation(node, self._of(node.lhs), self._of(node.rhs))
            case "unary" if node.fn is operator.not_:
                return formulas.negation(operands[0])
            case "unary" if node.fn is operator.neg:
                return combined("-", Uniform(formula="0"), operands[0])
            case "call":
                return self._call(node)
            case "make_function":
                return static("", _function_of(node.code, self.form.func_id.func))
        return mixed(operands)

    def _operation(self, node: Any, left: Value, right: Value) -> Value:
        if isinstance(left, Parts) and isinstance(right, Parts) and node.fn in (operator.add, operator.iadd):
            return Parts(left.items + right.items)
        if node.fn not in (operator.is_, operator.is_not):
            self._touch("read", Parts((left, right)))
        if node.op == "inplace_binop" and isinstance(left, View):
            self._touch("store", left)
            return left
        return combined(
            formulas.SYMBOLS.get(node.fn if node.op == "binop" else node.immutable_fn), left, right
        )

    def _attribute(self, owner: Value, name: str) -> Value:
        if isinstance(owner, Parts):
            return owner.items[owner.fields.index(name)] if name in owner.fields else any_of(owner.items)
        if isinstance(owner, Static):
            return any_of(self._static_attribute(option, name) for option in owner.options)
        if not isinstance(owner, View):
            return mixed([owner])
        sizes = tuple(Uniform(formula=size) if size else UNKNOWN for size in owner.shape)
        size = formulas.folded("*", sizes)
        match name:
            case "shape" | "size" | "ndim":
                return {"shape": Parts(sizes), "size": size, "ndim": static("", len(sizes))}[name]
            case "dtype" | "strides" | "itemsize" | "nbytes" | "flags":
                return UNKNOWN
            case "flat":
                return View(owner.roots, (size.formula if isinstance(size, Uniform) else None,))
            case "T" | "real" | "imag":
                return View(owner.roots, owner.shape[::-1] if name == "T" else owner.shape)
        return Method(owner, name)

    def _static_attribute(self, owner: object, name: str) -> Value:
        if owner is numba.cuda and name in _REGISTERS:
            return static("", f"cuda.{name}")
        if owner is numba.cuda and name in ("laneid", "warpsize"):
            return Number(frozenset(["thread.x"])) if name == "laneid" else static("", 32)
        if isinstance(owner, str) and (register := owner.removeprefix("cuda.")) in _REGISTERS:
            if not _REGISTERS[register]:
                return AtLeast(formula="1", is_block_size=register == "blockDim")
            return self._position(f"{_REGISTERS[register]}.{name}")
        is_namespace = isinstance(owner, ModuleType | type) or cuda_path(owner)
        return static(self.prefix + name, getattr(owner, name, None)) if is_namespace else UNKNOWN

    def _position(self, axis: str) -> Position:
        self.flow.asks.add(axis)
        return formulas.position(axis)

    def _item(self, owner: Value, index: Value) -> Value:
        if isinstance(owner, Parts):
            place = formulas.constant(index.formula) if isinstance(index, Uniform) else None
            if isinstance(place, int) and -len(owner.items) <= place < len(owner.items):
                return owner.items[place]
            each = any_of(owner.items)
            return Loop(each) if index == SLICE else each
        if isinstance(owner, Loop):  # A slice of a tuple, or a range.
            return owner if index == SLICE else owner.item
        if isinstance(owner, Method):  # A field of an array of records.
            owner = owner.view
        if not isinstance(owner, View):
            return mixed([owner, index])
        parts = _indices(index)
        if not _is_positional(parts):
            self._touch("read", owner, index)
            return View(owner.roots, (None,) * len(owner.shape))
        shape = (*(None for part in parts if part == SLICE), *owner.shape[len(parts) :])
        self._touch("view" if shape else "read", owner, index)
        return View(owner.roots, shape) if shape else UNKNOWN

    def _loop(self, value: Value) -> Loop:
        if isinstance(value, Loop):
            return value
        return Loop(self._item(value, UNKNOWN))

    def _call(self, node: Any) -> Value:
        callee, args = self._of(node.func), [self._of(variable) for variable in node.args]
        if isinstance(starred := self._of(node.vararg), Parts):
            args += starred.items
        elif node.vararg:
            args += [self._loop(starred).item] * 8
        keywords = {name: self._of(variable) for name, variable in node.kws}
        if isinstance(callee, Method):
            return self._method(callee, args)
        if not isinstance(callee, Static):
            self._touch("read", Parts((*args, *keywords.values())))
            return mixed([callee, *args])
        return any_of([self._call_static(option, args, keywords) for option in callee.options])

    def _method(self, method: Method, args: list[Value]) -> Value:
        if method.name not in _RESHAPING:
            self._touch("store" if method.name in ("fill", "sort") else "read", method.view)
            return UNKNOWN
        sizes = [part for arg in args for part in _indices(arg)]
        count = (
            len(sizes)
            if method.name == "reshape"
            else 1
            if method.name == "ravel"
            else len(method.view.shape)
        )
        flat = self._attribute(method.view, "flat")
        return flat if count == 1 and method.name != "view" else View(method.view.roots, (None,) * count)

    def _call_static(self, callee: Any, args: list[Value], keywords: dict[str, Value]) -> Value:
        given = [*args, *keywords.values()]
        if callee is numba.cuda.cg.this_grid:
            return self._call_cuda("cuda.cg.this_grid", given)
        if (path := cuda_path(callee)) and not python_function(callee):
            return self._call_cuda(path, given)
        if self.flow.follows_calls and (functions := _implementations(callee)):
            summaries = [self.flow.call(function, args, keywords) for function in functions]
            self.found += [access for summary in summaries for access in summary.accesses]
            return any_of(summary.result for summary in summaries)
        name = getattr(callee, "__name__", "")
        if isinstance(callee, type) and hasattr(callee, "_fields"):
            named = dict(zip(callee._fields, args, strict=False)) | keywords
            return Parts(tuple(named.get(each, UNKNOWN) for each in callee._fields), callee._fields)
        if callee is slice:
            return SLICE
        if not given:
            return UNKNOWN
        first = given[0]
        if callee is len:
            return (
                static("", len(first.items))
                if isinstance(first, Parts)
                else self._item(self._attribute(first, "shape"), static("", 0))
            )
        if callee in (range, numba.prange):
            return _range(*given)
        if callee is zip:
            return Loop(Parts(tuple(self._loop(each).item for each in given)))
        if callee is enumerate:
            return Loop(Parts((UNKNOWN, self._loop(first).item)), self._loop(first).more)
        if (
            callee in (iter, bool)
            or name == "literal_unroll"
            or (_is_integer_type(callee) and not isinstance(first, Static))
        ):
            return first
        if callee is next:
            return self._loop(first).item
        if callee is divmod and len(given) == 2:
            return Parts((combined("//", *given[:2]), combined("%", *given[:2])))
        if callee in (min, max) and len(given) > 1 and all(isinstance(each, Uniform) for each in given):
            return Uniform(
                formula=f"{name}({', '.join(each.formula for each in given if isinstance(each, Uniform))})"
            )
        if callee is operator.getitem and len(given) == 2:
            return self._item(*given)
        written = given[callee.nin :] if isinstance(callee, np.ufunc) else given[: callee is operator.setitem]
        self._touch("store", Parts(tuple(written)))
        self._touch("read", Parts(tuple(given)))
        if isinstance(first, View) and name in (*_RESHAPING, "asarray", "ascontiguousarray"):
            return self._method(Method(first, name if name in _RESHAPING else "view"), given[1:])
        return mixed(given)

    def _call_cuda(self, path: str, given: list[Value]) -> Value:
        first = given[0] if given else UNKNOWN
        self.flow.cooperates |= path.startswith(_COOPERATING) or path.endswith("_sync")
        self.flow.syncs_grid |= path.endswith(".this_grid")
        if path in ("cuda.grid", "cuda.gridsize"):
            count = formulas.constant(first.formula) if isinstance(first, Uniform) else 1
            axes = {2: "xy", 3: "xyz"}.get(count, "x")
            parts = [
                self._position(f"grid.{axis}") if path == "cuda.grid" else AtLeast(formula="1")
                for axis in axes
            ]
            return parts[0] if len(parts) == 1 else Parts(tuple(parts))
        if path in ("cuda.shared.array", "cuda.local.array"):
            if path == "cuda.shared.array":
                size = formulas.folded("*", _indices(first))
                self.flow.shared_sizes.add(
                    formulas.constant(size.formula) if isinstance(size, Uniform) else None
                )
            return View(frozenset([self.prefix + self._assigned_name()]), (None,) * len(_indices(first)))
        if path == "cuda.const.array_like":
            return first
        if path.startswith("cuda.atomic.") or path in _STORING:
            adds = path.endswith((".add", ".sub")) and self.statement.target.name not in self.needed
            kind = "store" if path in _STORING else "add" if adds else "atomic"
            self._touch(kind, first, given[1] if len(given) > 2 else UNKNOWN, given[-1])
            return UNKNOWN
        self._touch("read", first, given[1] if path.startswith("cuda.ld") and len(given) > 1 else UNKNOWN)
        return mixed(given)

    def _assigned_name(self) -> str:
        target = self.statement.target
        for copy in self.statements:
            if target.is_temp and isinstance(copy, ir.Assign) and isinstance(copy.value, ir.Var):
                target = copy.target if copy.value.name == target.name else target
        return target.unversioned_name


def _indices(index: Value) -> tuple[Value, ...]:
    return index.items if isinstance(index, Parts) else (index,)


def _is_positional(parts: Sequence[Value]) -> bool:
    """Whether each index is for the axis at its own place. `...`, None and a record's field are not."""
    return all(isinstance(part, Number) or part == SLICE for part in parts)


def _is_integer_type(callee: object) -> bool:
    return isinstance(callee, numba.types.Integer) or (
        isinstance(callee, type) and issubclass(callee, int | np.integer)
    )


def _range(*bounds: Value) -> Loop:
    start, stop, step = (*[Uniform(formula="0")] * (len(bounds) == 1), *bounds, Uniform(formula="1"))[:3]
    rises = isinstance(step, AtLeast) or (
        isinstance(step, Uniform) and (formulas.constant(step.formula) or 0) > 0
    )
    if not rises:
        return Loop(mixed(bounds), mixed(bounds))
    counter = AtLeast(formula=start.formula) if isinstance(start, Uniform) else start
    return Loop(counter, combined("<", start, stop))
