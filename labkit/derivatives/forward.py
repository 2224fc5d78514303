"""Forward mode: beside each variable `v` runs its tangent `d_v`, through any loop, branch or barrier."""

import ast
import itertools
from typing import Any

from labkit.derivatives.analysis import Analysis
from labkit.derivatives.program import Program, Unsupported, same_place, store_in
from labkit.derivatives.rules import as_choice, slopes
from labkit.derivatives.syntax import (
    Block,
    assignment,
    callee,
    changed,
    code,
    expression,
    name,
    names_in,
    plus,
    rewrite,
)

_ZERO = name("ZERO")


class Forward:
    """Changes `program` into one that takes (inputs, their tangents, outputs, their tangents)."""

    def __init__(self, program: Program, inputs: list[str], wrt: list[str]) -> None:
        self.program, self.inputs = program, inputs
        outputs = [each for each in program.parameters if each not in inputs]
        self.analysis = Analysis(
            program, wrt, [each for each in outputs if program.arrays[each].dtype.kind == "f"]
        )
        prefixes = (f"d{order if order > 1 else ''}_" for order in itertools.count(1))
        prefix = next(each for each in prefixes if not any(p.startswith(each) for p in program.parameters))
        self.twins = {each: program.fresh(prefix + each) for each in sorted(self.analysis.active)}
        body = self.block(program.body)
        program.body = self._twin_allocations() + body
        self.wrt = [each for each in inputs if each in self.twins]
        kinds, program.parameters = program.parameters, {}
        for group in (inputs, outputs):
            program.parameters |= {each: kinds[each] for each in group}
            program.parameters |= {self.twins[each]: kinds[each] for each in group if each in self.twins}

    def _twin_allocations(self) -> Block:
        """Dynamic shared memory is one piece, so the launch doubles it and tangents take its second half."""
        allocations, halving = self.program.allocations, []
        dynamic = {array: allocation for array, allocation in allocations.items() if allocation.is_dynamic}
        doubles = not self.twins.keys().isdisjoint(dynamic)
        self.dynamic_itemsize = max(each.dtype.itemsize for each in dynamic.values()) if doubles else 0
        for array, allocation in list(allocations.items()):
            if doubles and allocation.is_dynamic:
                whole = self.program.allocate(
                    self.program.fresh(f"{array}_and_tangent"), allocations.pop(array)
                )
                halving += code("half = whole[: whole.size // 2]", half=array, whole=whole)
                if array in self.twins:
                    halving += code("half = whole[whole.size // 2 :]", half=self.twins[array], whole=whole)
            elif array in self.twins:
                self.program.allocate(self.twins[array], allocation)
        return halving

    def block(self, statements: Block) -> Block:
        result: Block = []
        for statement in statements:
            try:
                self.analysis.check(statement, self.inputs)
                result += self._statement(statement)
            except Unsupported as error:
                raise Unsupported(error.reason, error.origin or getattr(statement, "origin", None)) from None
        return result

    def _statement(self, statement: Any) -> Block:
        if isinstance(statement, ast.If | ast.While | ast.For):
            statement = changed(
                statement, body=self.block(statement.body), orelse=self.block(statement.orelse)
            )
            if isinstance(statement, ast.For):
                return [statement]
            return [changed(statement, test=self._guarded(statement.test))]
        if not hasattr(statement, "value") or statement.value is None:
            return [statement]
        original, statement = statement, changed(statement, value=self._guarded(statement.value))
        if (store := store_in(original)) and self.analysis.is_active(store.array):
            tangent, array = self.tangent(store.value), same_place(store.array, self.twins)
            place = ast.Subscript(array, store.index, ast.Store())
            if store.how == "set":
                return [assignment(place, tangent or _ZERO), statement]
            if tangent is None:
                return [statement]
            if isinstance(statement, ast.AugAssign):
                return [changed(statement, target=place, value=tangent), statement]
            return [ast.Expr(changed(statement.value, args=[array, store.index, tangent])), statement]
        match original:
            case ast.Assign([ast.Name(variable)], value) if variable in self.twins:
                if variable in self.program.arrays:
                    return [assignment(self.twins[variable], same_place(value, self.twins)), statement]
                if variable in names_in(value):  # The tangent needs the old value.
                    return [assignment(self.twins[variable], self.tangent(value) or _ZERO), statement]
                return [
                    statement,
                    assignment(self.twins[variable], self.tangent(value, name(variable)) or _ZERO),
                ]
        return [statement]

    def tangent(self, node: ast.expr, result: ast.expr | None = None) -> ast.expr | None:
        """None if it is zero. `result` is a variable that already holds the value."""
        if not self.analysis.is_active(node):
            return None
        if isinstance(node, ast.Name) or (
            isinstance(node, ast.Subscript) and self.program.array_kind(node.value)
        ):
            return same_place(node, self.twins)
        if choice := as_choice(node):
            first, second = self.tangent(choice.body), self.tangent(choice.orelse)
            return ast.IfExp(self._guarded(choice.test), first or _ZERO, second or _ZERO)
        total = None
        for argument, slope in slopes(node, result or node):
            if change := self.tangent(argument):
                total = plus(total, slope(change))
        return total

    def _guarded(self, node: ast.expr) -> ast.expr:
        """An earlier pass skipped work where a derivative was zero. Its own derivative may not be."""

        def widen(part: Any) -> Any:
            if callee(part) == "nonzero" and (tangent := self.tangent(part.args[0])):
                return expression("part or nonzero(tangent)", part=part, tangent=tangent)
            return None

        return rewrite(node, widen) if "nonzero" in names_in(node) else node
