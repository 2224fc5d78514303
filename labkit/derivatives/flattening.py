"""Flattening a kernel into a `Program`, statement by statement."""

import ast
import functools
import re
from collections.abc import Callable, Sequence
from types import FunctionType

import numpy as np
from numba import cuda

from labkit.derivatives.calls import Calls, function_name, origin_of
from labkit.derivatives.jumps import before_jumps
from labkit.derivatives.program import Kind, Program, Unsupported
from labkit.derivatives.reading import definition_of
from labkit.derivatives.scopes import (
    Closure,
    Cursor,
    Described,
    Range,
    Scope,
    Symbol,
    Value,
    merged,
    parts_of,
    same,
)
from labkit.derivatives.syntax import (
    Block,
    Loop,
    assignment,
    callee,
    code,
    expression,
    indices,
    name,
    renamed,
    statements_in,
    text,
)


def flatten(function: FunctionType, kinds: Sequence[Kind]) -> Program:
    """The program that the kernel is, for arguments of these kinds."""
    if not (definition := definition_of(function)):
        raise Unsupported(
            "its source cannot be read. Define it in a notebook cell or a file, not in `exec` or at the "
            "`>>>` prompt, and import it again if its file has changed"
        )
    program, scope = Program(function.__name__.strip("<>")), Scope(function, definition)
    names = [argument.arg for argument in definition.args.posonlyargs + definition.args.args]
    if rest := definition.args.vararg:
        names += [f"{rest.arg}_{k}" for k in range(len(kinds) - len(names))]
    if len(names) != len(kinds):
        raise TypeError(
            f"{program.name} takes {len(names)} arguments ({', '.join(names)}), not {len(kinds)}."
        )
    program.parameters = {program.fresh(wish): kind for wish, kind in zip(names, kinds, strict=True)}
    program.arrays = {key: kind for key, kind in program.parameters.items() if kind.ndim is not None}
    scope.reserved = scope.assignments.keys() - program.taken
    program.taken |= scope.reserved
    flattener = Flattener(program)
    flattener.origin = origin_of(scope, definition)
    try:
        flattener.enter(scope, [name(parameter) for parameter in program.parameters], {}, [])
        flattener.run(definition.body if isinstance(definition, ast.FunctionDef) else [])
    except Unsupported as error:
        raise Unsupported(error.reason, flattener.origin) from None
    program.body = renamed(flattener.block, flattener.new_names)
    return program


class Flattener(Calls):
    """Each `_run_X` method emits the statements for a statement of type X."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.new_names: dict[str, str] = {}

    def run(self, statements: Block) -> None:
        for statement in statements:
            self.origin = origin_of(self.scope, statement)
            if isinstance(statement, ast.Break | ast.Continue):
                self.emit(statement)
            elif method := getattr(self, f"_run_{type(statement).__name__}", None):
                method(statement)
            elif not isinstance(statement, ast.Pass | ast.Assert | ast.Global):  # The kernel itself asserts.
                raise Unsupported(f"it has a `{text(statement).split()[0]}` statement")

    def _run_Expr(self, node: ast.Expr) -> None:
        with self.aside() as block:
            result = self.read(node.value)
        match block:
            case [*others, ast.Assign([target], ast.Call() as call)] if same(target, result):
                self.block += others  # Nothing reads the call's result.
                self.emit(ast.Expr(call))
            case _:
                self.block += block

    def _run_FunctionDef(self, node: ast.FunctionDef) -> None:
        self.scope.values[node.name] = Closure(node, self.scope)

    def _run_Raise(self, node: ast.Raise) -> None:
        self.emit(ast.Return(None))

    def _run_Return(self, node: ast.Return) -> None:
        if node.value and self.callers:
            result = self.store(f"{function_name(self.scope.definition)}_result", self.read(node.value))
            if self.scope.result is not None and not same(self.scope.result, result):
                raise Unsupported("it returns different kinds of value on different paths")
            self.scope.result = result
        elif node.value:
            self._run_Expr(ast.Expr(node.value))
        self.emit(ast.Return(None))

    def _run_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self._assign([node.target], self.read(node.value))

    def _read_NamedExpr(self, node: ast.NamedExpr) -> Value:
        self._assign([node.target], self.read(node.value))
        return self.read(node.target)

    def _run_Assign(self, node: ast.Assign) -> None:
        for target, value in zip(indices(node.targets[0]), indices(node.value), strict=False):
            if isinstance(target, ast.Name) and self.scope.is_fixed(target.id):
                self.labels[value] = target.id
        self._assign(node.targets, self.read(node.value))

    def _assign(self, targets: list[ast.expr], value: Value) -> None:
        """Python computes every value before it changes any target."""
        if len(targets) > 1:
            value = self.named(value, "value")
        pairs = [pair for target in targets for pair in self._unpacked(target, value)]
        assigned: set[str] = set()
        values, stored = [], False
        for target, part in pairs:
            calls = any(isinstance(node, ast.Call) for node in ast.walk(target))
            values.append(self.shielded(part, assigned, stored or calls))
            stored |= not isinstance(target, ast.Name)
            if isinstance(target, ast.Name):
                assigned |= set(map(text, parts_of(self.scope.values.get(target.id))))
        for (target, _), part in zip(pairs, values, strict=True):
            if isinstance(target, ast.Name):
                self._assign_name(target.id, part)
            else:
                self._assign_item(self.plain(self.read(target)), part)

    def _unpacked(self, target: ast.expr, value: Value) -> list[tuple[ast.expr, Value]]:
        if not isinstance(target, ast.Tuple | ast.List):
            return [(target, value)]
        parts = [self.item(value, ast.Constant(k)) for k in range(len(target.elts))]
        return [pair for pairs in map(self._unpacked, target.elts, parts) for pair in pairs]

    def _assign_name(self, label: str, value: Value) -> None:
        fixed = self.scope.is_fixed(label)
        is_expression = isinstance(value, ast.expr)
        if fixed and is_expression and (text(value) in self.program.allocations or callee(value) == "type"):
            self.scope.values[label] = value
            return
        unseen = fixed and label not in self.scope.values
        if unseen and isinstance(value, ast.Name) and value.id in self.left_over - self.program.arrays.keys():
            # A device function's result takes the caller's name, in place of a copy.
            self.left_over.remove(value.id)
            self.new_names[value.id] = self.scope.variable(self.program, label, None)
            self.scope.variables[label, None], self.scope.values[label] = value.id, value
            return
        self.scope.values[label] = variables = self.store(label, value)
        for variable, part in zip(parts_of(variables), parts_of(value), strict=True):
            if fixed and (known := self.program.constant(part)) is not None:
                self.program.constants[text(variable)] = known

    def _assign_item(self, place: ast.expr, value: Value, array: str = "") -> None:
        if not isinstance(place, ast.Subscript) or not self.program.array_kind(place.value):
            raise Unsupported(f"it assigns to `{text(place)}`, which is not part of an array")
        self.effects.append(array := array or _array_named(place))
        if not (kind := self.program.array_kind(place)):
            self.emit(assignment(place, self.plain(value)))
            return
        view, value = self.named(place, "part"), self.named(value, "value")
        k = name(self.program.fresh("k"))
        source = None if isinstance(value, tuple) else self.program.array_kind(value)
        per_row = kind.ndim == (1 if isinstance(value, tuple) else source and source.ndim)
        with self.aside() as body:
            self._assign_item(self.item(view, k), self.item(value, k) if per_row else value, array)
        self.emit(*code("for k in range(view.shape[0]): body", k=k, view=view, body=body))

    def _run_AugAssign(self, node: ast.AugAssign) -> None:
        if isinstance(node.target, ast.Name):
            self._assign([node.target], self.read(ast.BinOp(node.target, node.op, node.value)))
            return
        place = self.number(self.read(node.target))
        effects = len(self.effects)
        with self.aside() as block:
            value = self.number(self.read(node.value))
        old = place
        if changed := set(self.effects[effects:]):
            place = self.item(place.value, self.shielded(place.slice, set(), True))
            old = place if changed <= self._local_arrays_beside(place, block) else self.copied(place, "value")
        self.block += block
        if old is place and isinstance(node.op, ast.Add | ast.Sub):
            self.effects.append(_array_named(place))
            self.emit(ast.AugAssign(place, node.op, value))
        else:
            self._assign_item(place, ast.BinOp(old, node.op, value))

    def _local_arrays_beside(self, place: ast.expr, block: Block) -> set[str]:
        """Those that `place` cannot be part of: all for a parameter, or else those that the block makes."""
        arrays = {text(each.targets[0]) for each in statements_in(block) if isinstance(each, ast.Delete)}
        if _array_named(place) in self.program.parameters:
            arrays = set(self.program.allocations)
        return {array for array in arrays if self.program.allocations[array].space == "local"}

    def _run_If(self, node: ast.If) -> None:
        test, origin = self.plain(self.read(node.test)), self.origin
        if (known := self.program.constant(test)) is not None:
            self.run(node.body if known else node.orelse)
            return
        before = dict(self.scope.values)
        with self.aside() as body:
            self.run(node.body)
        after_body, self.scope.values = self.scope.values, before
        with self.aside() as orelse:
            self.run(node.orelse)
        self.scope.values, self.origin = merged(after_body, self.scope.values), origin
        self.emit(ast.If(test, body, orelse))

    def _run_While(self, node: ast.While) -> None:
        with self.aside() as head:
            test = self.plain(self.read(node.test))
        if head:
            head, test = head + code("if not test: break", test=test), ast.Constant(True)
        self._loop(node, head, lambda body: ast.While(test, body, []))

    def _run_For(self, node: ast.For) -> None:
        target, iterable = node.target, node.iter
        if isinstance(iterable, ast.Name) and isinstance(cursor := self.read(iterable), Cursor):
            with self.aside() as head:
                self._assign([target], self._next(cursor))
            test = expression("position < length", position=cursor.position, length=cursor.length)
            self._loop(node, head, lambda body: ast.While(test, body, []))
            return
        bounds, item = self._range_bounds(iterable), lambda k: k
        if bounds:
            label = text(target)
            only_counts = self.scope.assignments[label] == self.scope.loop_counts[label]
            if only_counts and label not in self.scope.parameters:
                counter = self.scope.values[label] = name(self.scope.variable(self.program, label, None))
                self._loop(node, [], lambda body: _for(counter, bounds, body))
                return
        else:
            length, item = self._sequence(iterable)
            bounds = [length]
        counter = name(self.program.fresh("k"))
        with self.aside() as head:
            self._assign([target], item(counter))
        self._loop(node, head, lambda body: _for(counter, bounds, body))

    def _range_bounds(self, node: ast.expr) -> list[ast.expr]:
        """Empty if this is not a range."""
        if isinstance(node, ast.Call) and self._is(node.func, range):
            return [self.plain(bound) for bound in self.read_all(node.args)]
        value = self.read(node) if isinstance(node, ast.Name) else None
        return list(value) if isinstance(value, Range) else []

    def _is(self, node: ast.expr, function: object) -> bool:
        value = self.read(node) if re.fullmatch(r"[\w.]+", text(node)) else None
        return isinstance(value, Symbol) and value.value is function

    def _read_Call(self, node: ast.Call) -> Value:
        """Iterators, and the calls that are stores."""
        if any(self._is(node.func, each) for each in (enumerate, zip, iter, np.ndindex, np.ndenumerate)):
            length, item = self._sequence(node)
            self.emit(assignment(position := self.program.fresh("position"), 0))
            return Cursor(name(position), self.copied(length, "length"), item)
        if self._is(node.func, next) and isinstance(cursor := self.read(node.args[0]), Cursor):
            return self._next(cursor)
        if any(self._is(node.func, getattr(cuda, hint, None)) for hint in ("stcg", "stcs", "stwb", "stwt")):
            array, index, value = self.read_all(node.args)
            self._assign_item(self.item(array, index), value)
        elif isinstance(node.func, ast.Attribute) and node.func.attr == "fill":
            array, value = self.read_all([node.func.value, *node.args])
            self._assign_item(self.item(array, ast.Slice()), value)
        else:
            return super()._read_Call(node)
        return ast.Constant(None)

    def _next(self, cursor: Cursor) -> Value:
        value = self.copied(cursor.item(cursor.position), "item")
        self.emit(*code("position = position + 1", position=cursor.position))
        return value

    def _sequence(self, node: ast.expr) -> tuple[ast.expr, Callable[[ast.expr], Value]]:
        """The length of something that a `for` runs over, and a function for its items."""
        if isinstance(node, ast.Call):
            if self._is(node.func, enumerate):
                length, item = self._sequence(node.args[0])
                starts = self.read_all(node.args[1:] + [keyword.value for keyword in node.keywords])
                start = self.copied(starts[0], "start") if starts else None
                return length, lambda k: (ast.BinOp(start, ast.Add(), k) if start else k, item(k))
            if self._is(node.func, zip):
                lengths, items = zip(*map(self._sequence, node.args), strict=True)
                return ast.Call(name("min"), [*lengths, lengths[0]], []), lambda k: tuple(f(k) for f in items)
            if self._is(node.func, iter) or text(node.func).endswith("literal_unroll"):
                return self._sequence(node.args[0])
            if self._is(node.func, np.ndindex):
                sizes = self.copied(tuple(self.read_all(node.args)), "size")
                return _positions(sizes[0] if isinstance(sizes[0], tuple) else sizes)
            if self._is(node.func, np.ndenumerate):
                array = self.copied(self.read(node.args[0]), "values")
                length, position = _positions(self.attribute(array, "shape"))
                return length, lambda k: (position(k), self.item(array, position(k)))
        values = self.copied(self.read(node), "values")
        if isinstance(values, Described):
            return values.length, values.at
        if isinstance(values, tuple):
            return ast.Constant(len(values)), lambda k: self.item(values, k)
        return expression("len(values)", values=self.plain(values)), lambda k: self.item(values, k)

    def _loop(self, node: Loop, head: Block, build: Callable[[Block], ast.stmt]) -> None:
        origin, before, first_read = self.origin, dict(self.scope.values), len(self.scope.reads)
        with self.aside() as body:
            self.run(node.body)
        self.origin, after = origin, self.scope.values
        self.scope.values = merged(before, after)
        for label, value, guessed in self.scope.reads[first_read:]:
            # The body was flattened for the kind of value that its first turn finds.
            if (guessed or same(value, before.get(label))) and not same(value, after[label]):
                raise Unsupported(f"`{label}` changes from one kind of value to another in this loop")
        if not node.orelse:
            self.emit(build(head + body))
            return
        completed = self.program.fresh("completed")
        body = before_jumps(body, ast.Break, assignment(completed, False))
        self.emit(assignment(completed, True), build(head + body))
        self.scope.values[completed] = name(completed)
        self._run_If(ast.If(name(completed), node.orelse, []))


def _positions(sizes: tuple[ast.expr, ...]) -> tuple[ast.expr, Callable[[ast.expr], Value]]:
    """How many positions an array of this shape has, and a function for each, with the last axis fastest."""

    def position(k: ast.expr) -> Value:
        found: tuple[ast.expr, ...] = ()
        for size in sizes[:0:-1]:
            k, found = ast.BinOp(k, ast.FloorDiv(), size), (ast.BinOp(k, ast.Mod(), size), *found)
        return k, *found

    return functools.reduce(lambda a, b: ast.BinOp(a, ast.Mult(), b), sizes), position


def _array_named(place: ast.expr) -> str:
    return _array_named(place.value) if isinstance(place, ast.Subscript) else text(place)


def _for(counter: ast.expr, bounds: list[ast.expr], body: Block) -> ast.stmt:
    return ast.For(counter, ast.Call(name("range"), bounds, []), body, [])
