"""Following values through a kernel and its device functions, to each place where it touches an array.

This is abstract interpretation of numba's intermediate form. It needs no source, and no types but each
argument's number of axes, so it also serves kernels that compile only for a GPU.
"""

import functools
import inspect
import operator
from collections.abc import Sequence
from dataclasses import replace
from types import CellType, CodeType, FunctionType
from typing import NamedTuple

from numba import cuda

from labkit.base.numba_internals.compiler import control_flow, ir
from labkit.base.numba_internals.forms import plain_form
from labkit.base.numba_internals.functions import overloads_of, python_function
from labkit.kernel.copying import is_compilers
from labkit.kernel.cuda_names import cuda_path
from labkit.kernel.formulas import Bound, Test, combined, mixed, negation
from labkit.kernel.operations import ArrayAccess, Line, Statement, Threads
from labkit.kernel.values import UNKNOWN, Loop, Method, Parts, Static, Value, any_of, blurred, static

# A kernel whose tuples nest ever deeper does not compile, and the launch will say so.
_MAX_ROUNDS = 50


class Summary(NamedTuple):
    result: Value = UNKNOWN
    accesses: Sequence[ArrayAccess] = ()
    # What each variable may hold.
    values: dict[str, Value] = {}


class Flow:
    """One kernel's analysis. A function is followed once for each set of arguments that it gets."""

    def __init__(self, follows_calls: bool = True) -> None:
        self.follows_calls, self.threads = follows_calls, Threads()
        self._form_of = functools.cache(plain_form)
        self._summaries: dict[tuple[FunctionType, tuple[Value, ...]], Summary] = {}
        self._callers: list[FunctionType] = []

    def call(self, function: FunctionType, args: Sequence[Value], keywords: dict[str, Value]) -> Summary:
        signature = inspect.signature(function)
        try:
            bound = signature.bind(*args, **keywords).arguments
        except TypeError:
            return Summary()
        given = tuple(
            Parts(bound.get(name, ()))
            if each.kind is each.VAR_POSITIONAL
            else bound.get(name) or static(each.default)
            for name, each in signature.parameters.items()
        )
        key = function, tuple(map(blurred, given)) if function in self._callers else given
        if key not in self._summaries:
            self._summaries[key] = Summary()  # Ends a recursion.
            prefix = f"{function.__name__}." if self._callers else ""
            self._callers.append(function)
            if form := self._form_of(function):  # If not, the launch says why it does not compile.
                self._summaries[key] = Frame(self, form, key[1], prefix).run()
            self._callers.pop()
        return self._summaries[key]


def _implementations(callee: object) -> list[FunctionType]:
    """The Python functions that a call may run. Which one an overload returns depends on types."""
    if function := python_function(callee):
        return [function]
    if not isinstance(callee, FunctionType) or is_compilers(callee.__module__):
        return []
    found: list[FunctionType] = []
    for overload, _ in overloads_of(callee):
        inner = (code for code in overload.__code__.co_consts if isinstance(code, CodeType))
        found += [_inner(code, overload) for code in inner]
        found += filter(inspect.isfunction, map(overload.__globals__.get, overload.__code__.co_names))
    return found if overloads_of(callee) else [callee]


@functools.lru_cache(256)
def _inner(code: CodeType, outer: FunctionType) -> FunctionType:
    cells = dict(zip(outer.__code__.co_freevars, outer.__closure__ or (), strict=True))
    closure = tuple(cells.get(name, CellType(None)) for name in code.co_freevars)
    return FunctionType(code, outer.__globals__, closure=closure)


class Frame:
    """One function, for one set of arguments. `prefix` keeps its own arrays apart from the kernel's."""

    def __init__(self, flow: Flow, form: ir.FunctionIR, args: Sequence[Value], prefix: str = "") -> None:
        self.flow, self.form, self.args, self.prefix = flow, form, args, prefix
        self.function, self.graph = form.func_id.func, control_flow(form.blocks)
        self.values: dict[str, Value] = {}
        self.found: dict[int, list[ArrayAccess]] = {}
        statements = [statement for block in form.blocks.values() for statement in block.body]
        self.assignments = [each for each in statements if isinstance(each, ir.Assign)]
        self.used = {
            variable.name
            for statement in statements
            for variable in statement.list_vars()
            if not (isinstance(statement, ir.Assign) and variable is statement.target)
        }
        self.copies = {
            each.value.name: each.target for each in self.assignments if isinstance(each.value, ir.Var)
        }

    def run(self) -> Summary:
        has_loops = bool(self.graph.loops())
        for _ in range(_MAX_ROUNDS):
            before = dict(self.values)
            for label in self.graph.topo_order():
                self.found[label] = []
                for statement in self.form.blocks[label].body:
                    self._run(statement, self.found[label])
            if not has_loops or before == self.values:
                break
        ends = {label: block.terminator for label, block in self.form.blocks.items()}
        results = {label: self._of(end.value) for label, end in ends.items() if isinstance(end, ir.Return)}
        # A value that is chosen by a branch depends on its test, wherever it ends up.
        phis = (each.value for each in self.assignments if getattr(each.value, "op", None) == "phi")
        choosing = {label for phi in phis for label in phi.incoming_blocks}
        choosing |= {label for label, result in results.items() if result != static(None)}
        for label in choosing & self.found.keys():
            self.found[label].append(ArrayAccess("place", frozenset(), self._line(ends[label])))
        accesses = [access for label in self.found for access in self._with_conditions(label)]
        return Summary(any_of(results.values()), accesses, self.values)

    def _with_conditions(self, label: int) -> list[ArrayAccess]:
        """A block's accesses, with what the blocks on every path to it have shown."""
        axes: frozenset[str] = frozenset()
        guards: frozenset[Bound] = frozenset()
        dominators = self.graph.dominators()
        bounds = frozenset().union(
            *(each.bounds for block in dominators[label] for each in self.found[block])
        )
        for block in dominators[label]:
            entries = [
                source for source, _ in self.graph.predecessors(block) if block not in dominators[source]
            ]
            if len(entries) == 1 and isinstance(branch := self.form.blocks[entries[0]].terminator, ir.Branch):
                test = self._of(branch.cond)
                axes |= mixed([test]).axes
                if isinstance(test, Test):
                    guards |= test.if_true if branch.truebr == block else test.if_false
        return [
            replace(
                access,
                axes=access.axes if access.kind == "read" else access.axes | axes,
                guards=access.guards | guards,
                bounds=access.bounds | bounds,
            )
            for access in self.found[label]
        ]

    def _line(self, node: ir.Inst) -> Line:
        return Line(self.function.__code__.co_filename, node.loc.line, self.function.__name__)

    def _of(self, variable: object) -> Value:
        return self.values.get(variable.name, UNKNOWN) if isinstance(variable, ir.Var) else UNKNOWN

    def _index(self, node: ir.Inst) -> Value:
        index = getattr(node, "index", None)
        return self._of(index) if isinstance(index, ir.Var) else static(index)

    def _run(self, node: ir.Inst, found: list[ArrayAccess]) -> None:
        statement = Statement(self.flow.threads, found, self._line(node))
        if isinstance(node, ir.Assign):
            target = node.target
            while target.is_temp and target.name in self.copies:
                target = self.copies[target.name]
            statement.target = self.prefix + target.unversioned_name
            statement.result_is_used = node.target.name in self.used
            self.values[node.target.name] = self._value(statement, node.value, node.target)
        elif isinstance(node, ir.SetItem | ir.StaticSetItem | ir.SetAttr):
            statement.touch("store", self._of(node.target), self._index(node), self._of(node.value))
            statement.touch("read", self._of(node.value))

    def _value(self, statement: Statement, node: ir.Inst, target: ir.Var) -> Value:
        if isinstance(node, ir.Var):
            return self._of(node)
        if isinstance(node, ir.Arg):
            return self.args[node.index] if node.index < len(self.args) else UNKNOWN
        if isinstance(node, ir.Const | ir.Global | ir.FreeVar):
            return static(node.value, self.prefix + getattr(node, "name", ""))
        operands = [self._of(variable) for variable in node.list_vars()]
        match getattr(node, "op", None):
            case "phi":
                names = (getattr(each, "name", "") for each in (target, *node.incoming_values))
                return any_of(self.values[name] for name in names if name in self.values)
            case "cast":
                return operands[0]
            case "build_tuple":
                return Parts(tuple(map(self._of, node.items)))
            case "getattr":
                return statement.attribute(operands[0], node.attr)
            case "getitem" | "static_getitem":
                return statement.item(self._of(node.value), self._index(node))
            case "getiter" | "iternext":
                return statement.loop(operands[0])
            case "exhaust_iter":
                whole = operands[0]
                if isinstance(whole, Parts):
                    return whole
                return Parts((statement.loop(whole).item,) * node.count)
            case "pair_first" | "pair_second" if isinstance(operands[0], Loop):
                return operands[0].item if node.op == "pair_first" else operands[0].more
            case "binop" | "inplace_binop" as how:
                function = node.fn if how == "binop" else node.immutable_fn
                return statement.binary(function, self._of(node.lhs), self._of(node.rhs), how != "binop")
            case "unary" if node.fn is operator.not_:
                return negation(operands[0])
            case "unary" if node.fn is operator.neg:
                return combined("-", static(0), operands[0])
            case "call":
                return self._call(statement, node)
            case "make_function":
                return static(_inner(node.code, self.function))
        return mixed(operands)

    def _call(self, statement: Statement, node: ir.Inst) -> Value:
        callee, args = self._of(node.func), [self._of(variable) for variable in node.args]
        keywords = {name: self._of(variable) for name, variable in node.kws}
        if isinstance(starred := self._of(node.vararg), Parts):
            args += starred.items
        if isinstance(callee, Method):
            return statement.method(callee.view, callee.name, args)
        if not isinstance(callee, Static):
            return mixed([callee, statement.call_builtin(None, [*args, *keywords.values()])])
        return any_of([self._call_one(statement, option, args, keywords) for option in callee.options])

    def _call_one(
        self, statement: Statement, callee: object, args: list[Value], keywords: dict[str, Value]
    ) -> Value:
        path = "cuda.cg.this_grid" if callee is cuda.cg.this_grid else cuda_path(callee)
        if path and not python_function(callee):
            return statement.call_cuda(path, [*args, *keywords.values()])
        if self.flow.follows_calls and (functions := _implementations(callee)):
            summaries = [self.flow.call(function, args, keywords) for function in functions]
            statement.found += [access for summary in summaries for access in summary.accesses]
            return any_of(summary.result for summary in summaries)
        if isinstance(callee, type) and hasattr(callee, "_fields"):
            named = dict(zip(callee._fields, args, strict=False)) | keywords
            return Parts(tuple(named.get(each, UNKNOWN) for each in callee._fields), callee._fields)
        return statement.call_builtin(callee, [*args, *keywords.values()])
