"""Removing statements whose results nothing reads.

The backward is first written in full, with every variable saved and recomputed. This keeps what it needs.
"""

import ast
import functools
from typing import Any

from labkit.derivatives.analysis import Analysis
from labkit.derivatives.program import store_in
from labkit.derivatives.syntax import (
    LOOPS,
    Block,
    callee,
    changed,
    is_comment,
    names_in,
    own_parts,
    statements_in,
    text,
)


class Liveness:
    """A variable is *live* where its value may be read later. An array counts as one variable."""

    def __init__(self, analysis: Analysis, outputs: set[str]) -> None:
        self.analysis, self.outputs = analysis, outputs
        self.effect = functools.cache(self._effect)

    def reads(self, *parts: ast.expr) -> set[str]:
        names = {name for part in parts for name in names_in(part)}
        return names.union(*(self.analysis.roots.get(name, ()) for name in names))

    def _effect(self, statement: Any) -> tuple[set[str], set[str], list[ast.expr]]:
        """The variables that a statement replaces, the arrays that it changes in part, and what it reads."""
        match statement:
            case ast.Delete([ast.Name(array)]) | ast.Expr(ast.Call(ast.Name("clear"), [ast.Name(array)])):
                return {array}, set(), []
            case ast.Expr(ast.Call(ast.Name("copy"), [source, ast.Name(array)])):
                return {array}, set(), [source]
            case ast.Expr(ast.Call(ast.Name("copy"), [source, part])):
                return set(), self.analysis.roots_of(part), [source, part]
            case ast.For(ast.Name(counter), bounds):
                return {counter}, set(), [bounds]
        target = (
            statement.target
            if isinstance(statement, ast.AugAssign)
            else getattr(statement, "targets", [0])[0]
        )
        replaced = {target.id} if isinstance(target, ast.Name) else set()
        parts = [statement.value] if replaced and isinstance(statement, ast.Assign) else own_parts(statement)
        if store := store_in(statement):
            return replaced, self.analysis.roots_of(store.array) - self.outputs, parts
        value = getattr(statement, "value", None)
        if (
            isinstance(value, ast.Call)
            and not self.analysis.program.array_kind(value)
            and callee(value) != "len"
        ):
            return (
                replaced,
                self.analysis.arrays_given(value) & self.analysis.program.allocations.keys(),
                parts,
            )
        return replaced, set(), parts

    def written(self, block: Block) -> set[str]:
        return {
            name for statement in statements_in(block) for part in self.effect(statement)[:2] for name in part
        }

    def needed_by(self, block: Block) -> set[str]:
        """The variables that a block may read before it assigns them."""
        return self._prune(block, set(), set(), keep_all=True)[1]

    def pruned(self, block: Block, results: set[str]) -> Block:
        size = None
        while size != (size := len(list(statements_in(block)))):
            block = self._without_repeats(self._prune(block, results, set())[0])
        return block

    def _prune(
        self, block: Block, live: set[str], after_loop: set[str], keep_all: bool = False
    ) -> tuple[Block, set[str]]:
        """The block's useful statements, and what is live before them. `after_loop` is where `break` goes."""
        kept: Block = []
        for statement in reversed(block):
            if is_comment(statement):
                if not kept or is_comment(kept[-1]) or not getattr(kept[-1], "is_adjoint", False):
                    continue
            elif isinstance(statement, ast.Break):
                live = after_loop
            elif isinstance(statement, ast.If):
                body, live_in_body = self._prune(statement.body, live, after_loop, keep_all)
                orelse, live_in_orelse = self._prune(statement.orelse, live, after_loop, keep_all)
                if not (body or orelse or keep_all):
                    continue
                statement = changed(statement, body=body, orelse=orelse)
                live = live_in_body | live_in_orelse | self.reads(statement.test)
            elif not keep_all and live.isdisjoint(self.written([statement])):
                continue
            elif isinstance(statement, LOOPS):
                statement, live = self._prune_loop(statement, live, keep_all)
            else:
                replaced, _, parts = self.effect(statement)
                live = live - replaced | self.reads(*parts)
            kept.append(statement)
        return kept[::-1], live

    def _prune_loop(self, loop: Any, after: set[str], keep_all: bool) -> tuple[ast.stmt, set[str]]:
        counter, _, parts = self.effect(loop)
        at_start, previous = after | self.reads(*parts), None
        while at_start != previous:
            body, live = self._prune(loop.body, at_start, after, keep_all)
            at_start, previous = at_start | live - counter, at_start
        return changed(loop, body=body), at_start

    def _without_repeats(self, block: Block) -> Block:
        """Drop an assignment that would change nothing, such as `v = v_before` if `v` is as it was."""
        kept, holding = [], dict[str, set[str]]()  # Assignments that still hold, and the names in each.
        for statement in block:
            if isinstance(statement, (ast.If, *LOOPS)):
                body, orelse = map(self._without_repeats, (statement.body, statement.orelse))
                statement = changed(statement, body=body, orelse=orelse)
            replaced, changed_in_part, parts = self.effect(statement)
            computes = (
                isinstance(statement, ast.Assign) or callee(getattr(statement, "value", None)) == "copy"
            )
            line = text(statement) if computes and replaced and not changed_in_part else None
            if line in holding:
                continue
            written, read = self.written([statement]), self.reads(*parts)
            holding = {other: names for other, names in holding.items() if names.isdisjoint(written)}
            if line and read.isdisjoint(replaced):
                holding[line] = read | replaced
                if restore := getattr(statement, "undone_by", None):
                    holding[text(restore)] = read | replaced
            kept.append(statement)
        return kept


def is_accumulation(statement: ast.stmt, analysis: Analysis) -> bool:
    """Whether it is `v = v + term` or `v = v - term`, where the term has no derivative by `v`."""
    match statement:
        case ast.Assign([ast.Name(variable)], ast.BinOp(left, ast.Add() | ast.Sub(), term)):
            return text(left) == variable and variable not in analysis.sources(term)
    return False
