"""Forward mode: beside each variable `v` runs its tangent `d_v`, through any loop, branch or barrier."""

import ast
import itertools
from typing import Any

import numpy as np

from labkit.derivatives.analysis import Analysis
from labkit.derivatives.program import Program, blaming, same_place, store_in
from labkit.derivatives.rules import as_choice, slopes
from labkit.derivatives.syntax import (
    Block,
    assigned_by,
    assignment,
    callee,
    changed,
    expression,
    name,
    names_in,
    plus,
    rewrite,
    with_blocks,
)

_ZERO = name("ZERO")


class ForwardMode:
    """Changes `program` into one that takes (inputs, their tangents, outputs, their tangents)."""

    def __init__(self, program: Program, inputs: list[str], wrt: list[str]) -> None:
        self.program, self.inputs = program, inputs
        outputs = [each for each in program.parameters if each not in inputs]
        floats = [each for each in outputs if program.arrays[each].dtype.kind == "f"]
        self.analysis = Analysis(program, wrt, floats)
        prefixes = (f"d{order if order > 1 else ''}_" for order in itertools.count(1))
        prefix = next(each for each in prefixes if not any(p.startswith(each) for p in program.parameters))
        self.twins = {each: program.fresh(prefix + each) for each in sorted(self.analysis.active)}
        for array, allocation in list(program.allocations.items()):
            if array in self.twins:
                program.allocate(self.twins[array], allocation)
        program.body = self.block(program.body)
        self.wrt = [each for each in inputs if each in self.twins]
        kinds, program.parameters = program.parameters, {}
        for group in (inputs, outputs):
            program.parameters |= {each: kinds[each] for each in group}
            program.parameters |= {self.twins[each]: kinds[each] for each in group if each in self.twins}

    def block(self, statements: Block) -> Block:
        result: Block = []
        for statement in statements:
            with blaming(statement):
                self.analysis.check(statement, self.inputs)
                result += self._statement(statement)
        return result

    def _statement(self, statement: Any) -> Block:
        if isinstance(statement, ast.For):
            return [with_blocks(statement, self.block)]
        if isinstance(statement, ast.If | ast.While):
            return [changed(with_blocks(statement, self.block), test=self._guarded(statement.test))]
        if not hasattr(statement, "value") or statement.value is None:
            return [statement]
        original, statement = statement, changed(statement, value=self._guarded(statement.value))
        if (store := store_in(original)) and self.analysis.is_active(store.array):
            tangent, array = self.tangent(store.value), same_place(store.array, self.twins)
            place = ast.Subscript(array, store.index, ast.Store())
            if store.how == "take":
                taken = changed(statement.value, args=[array, store.index])
                twin = self.twins.get(assigned_by(statement))
                return [assignment(twin, taken) if twin else ast.Expr(taken), statement]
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
                is_old = variable in names_in(value)  # Then the tangent needs the old value.
                tangent = self.tangent(value, None if is_old else name(variable)) or _ZERO
                if self.program.dtypes[variable] == np.float16:  # It rounds as its primal does.
                    tangent = expression("np.float16(tangent)", tangent=tangent)
                return [assignment(self.twins[variable], tangent), statement][:: 1 if is_old else -1]
        return [statement]

    def tangent(self, node: ast.expr, result: ast.expr | None = None) -> ast.expr | None:
        """None if it is zero. `result` is a variable that already holds the value."""
        if not self.analysis.is_active(node):
            return None
        if self.program.is_place(node):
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

        def widen(part: Any) -> ast.expr | None:
            tangent = self.tangent(part.args[0]) if callee(part) == "nonzero" else None
            return tangent and expression("part or nonzero(tangent)", part=part, tangent=tangent)

        return rewrite(node, widen) if "nonzero" in names_in(node) else node
