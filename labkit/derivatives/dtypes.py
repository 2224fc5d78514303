"""Giving each expression of a program the dtype that the compiler gives it."""

import ast
from collections import Counter

import numba
import numpy as np
from numba import types

from labkit.derivatives.program import MODULES, REGISTERS, UNKNOWN, Program, Unsupported
from labkit.derivatives.syntax import (
    Block,
    assigned_by,
    assignment,
    changed,
    code,
    name,
    rewrite,
    rewrite_parts,
    statements_in,
    text,
)
from labkit.runtime import CompileError, infer_types


def dtype_of(node: ast.AST) -> np.dtype:
    """UNKNOWN for what is not a number, and for what was built after `assign_dtypes`."""
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float | complex):
        return np.asarray(node.value).dtype
    return getattr(node, "dtype", UNKNOWN)


def assign_dtypes(program: Program) -> None:
    # One variable may have another dtype at each use, so no two uses may share a node.
    program.body = rewrite(program.body, lambda node: name(node.id) if isinstance(node, ast.Name) else None)
    probing = _Probing(program)
    found = _inferred(program, probing.block(program.body))
    for variable, node in probing.nodes:
        node.dtype = found.get(variable, UNKNOWN)  # type: ignore[attr-defined]
    program.dtypes = found | {each: kind.dtype for each, kind in program.arrays.items()}


class _Probing:
    """The program in three-address form, where each expression sets a variable whose type can be read."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.nodes: list[tuple[str, ast.expr]] = []
        self.definitions = Counter([*program.parameters, *map(assigned_by, statements_in(program.body))])
        self.lines: Block = []

    def block(self, statements: Block) -> Block:
        result: Block = []
        for statement in statements:
            made = self._statement(statement)
            result += [changed(each, origin=getattr(statement, "origin", None)) for each in made]
        return result or [ast.Pass()]

    def _statement(self, statement: ast.stmt) -> Block:
        lines: Block = []
        self.lines = lines
        match statement:
            case ast.For(counter, bounds, body):
                bounds, self.lines = rewrite_parts(bounds, self._probed), []
                self._probed(counter)
                return [*lines, ast.For(counter, bounds, [*self.lines, *self.block(body)], [])]
            case ast.While(test, body):
                lines += code("if not test: break", test=rewrite(test, self._probed))
                return [ast.While(ast.Constant(True), lines + self.block(body), [])]
            case ast.If(test, body, orelse):
                test = rewrite(test, self._probed)
                return [*lines, ast.If(test, self.block(body), self.block(orelse))]
            case ast.Assign([target], value) | ast.AugAssign(target, _, value):
                lines.append(assignment(rewrite_parts(target, self._probed), rewrite(value, self._probed)))
            case ast.Expr() | ast.Return() | ast.Break() | ast.Continue():
                lines.append(rewrite_parts(statement, self._probed))
        return lines

    def _probed(self, node: ast.expr) -> ast.expr | None:
        if isinstance(node, ast.Constant | ast.Slice | ast.Tuple | ast.keyword):
            return None
        if isinstance(node, ast.Name) and self.definitions[node.id] < 2:  # It has one type everywhere.
            self.nodes.append((node.id, node))
            return node
        is_register = isinstance(node, ast.Attribute) and node.attr in REGISTERS
        if isinstance(node, ast.Attribute) and not is_register and text(node).partition(".")[0] in MODULES:
            return node
        value = node if is_register else rewrite_parts(node, self._probed)
        if self.program.array_kind(node):
            return value
        self.nodes.append((variable := f"probe__{len(self.nodes)}", node))
        self.lines.append(assignment(variable, value))
        return name(variable)


def _inferred(program: Program, body: Block) -> dict[str, np.dtype]:
    """The dtype that can hold all the values of each variable, if they are numbers."""
    function, source = program.as_function(body)
    given = []
    for dtype, ndim in program.parameters.values():
        element = types.float16 if dtype == np.float16 else numba.from_dtype(dtype)
        given.append(element if ndim is None else types.Array(element, ndim, "C"))
    try:
        assignments = infer_types(function, given)
    except CompileError as error:
        reason, _, place = str(error).partition("\nIn ")
        written = statements_in(ast.parse(source).body[0].body)  # type: ignore[attr-defined]
        pairs = zip(written, statements_in(program.declarations() + body), strict=True)
        at = [getattr(own, "origin", None) for each, own in pairs if f"kernel, line {each.lineno} " in place]
        raise Unsupported(f"its types cannot be found ({reason.rstrip('.')})", *at[:1]) from None
    found = {each: np.asarray(v).dtype for each, v in program.globals.items() if np.isscalar(v)}
    for variable, kind in ((each.name, each.type) for each in assignments):
        dtype = np.dtype(str(kind)) if isinstance(kind, types.Number | types.Boolean) else UNKNOWN
        found[variable] = np.promote_types(found.get(variable, dtype), dtype)
    return found
