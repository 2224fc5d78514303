"""Liveness, and removing statements whose results nothing reads.

The backward is first written in full, with every value saved, taped and recomputed. This keeps what it needs.
"""

import ast
import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from labkit.derivatives.program import Program, store_in
from labkit.derivatives.syntax import (
    Block,
    Loop,
    assigned_by,
    called_by,
    changed,
    is_comment,
    own_parts,
    statements_in,
    text,
    with_blocks,
)


class Effect(NamedTuple):
    """What a statement does, without the statements inside it."""

    replaces: set[str]
    updates: set[str]  # The arrays that it changes in part.
    reads: set[str]


# What is live where each kind of jump goes.
Exits = dict[type[ast.stmt], set[str]]


class Liveness:
    """A variable is *live* where its value may be read later. An array's contents count as one variable.

    A barrier has the attribute `orders`: the arrays that it makes visible, and so in effect updates.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        self.effect = functools.cache(self._effect)
        self._written = functools.cache(self._written_by)
        self._is_kept: Callable[[ast.stmt], bool] = lambda statement: False

    def reads(self, *parts: ast.AST) -> set[str]:
        """Taking a view of an array, or its size, does not read it."""
        found: set[str] = set()
        for node in (node for part in parts for node in ast.walk(part)):
            if not isinstance(node, ast.Name):
                found |= self.program.loaded_by(node)
            elif node.id not in self.program.roots.get(node.id, ()):
                found.add(node.id)
        return found

    def _effect(self, statement: ast.stmt) -> Effect:
        roots_of = self.program.roots_of
        match statement:
            case ast.Delete([ast.Name(array)]):
                return Effect({array}, set(), getattr(statement, "reads", set()))
            case ast.Expr(ast.Call(ast.Name("clear" | "clear_together"), [ast.Name(array), *others])):
                return Effect({array}, set(), self.reads(*others))
            case ast.Expr(ast.Call(ast.Name("copy"), [source, target])):
                reads, arrays = self.reads(source, target) | roots_of(source), roots_of(target)
                is_whole = isinstance(target, ast.Name)
                return Effect(arrays, set(), reads) if is_whole else Effect(set(), arrays, reads)
            case ast.For(ast.Name(counter), bounds):
                return Effect({counter}, set(), self.reads(bounds))
            case ast.AugAssign(ast.Name(variable)):
                return Effect({variable}, set(), self.reads(*own_parts(statement)))
        replaces, parts = {assigned_by(statement)} - {""}, own_parts(statement)
        if (store := store_in(statement)) and not replaces:
            parts = [store.array, store.index, store.value]
        updates = self.program.stored_by(statement) | getattr(statement, "orders", set())
        return Effect(replaces, updates, self.reads(*parts[len(replaces) :]))

    def _written_by(self, statement: ast.stmt) -> set[str]:
        replaces, updates, _ = self.effect(statement)
        inside = getattr(statement, "body", []) + getattr(statement, "orelse", [])
        return replaces | updates | self.written(inside)

    def read_in(self, statements: Iterable[ast.stmt]) -> set[str]:
        return set().union(*(self.effect(statement).reads for statement in statements))

    def written(self, block: Block) -> set[str]:
        return set().union(*map(self._written, block))

    def needed_by(self, block: Block) -> set[str]:
        """The variables that a block may read before it assigns them."""
        return self.without_dead(block, set(), lambda statement: True)[1]

    def without_dead(
        self, block: Block, results: set[str], is_kept: Callable[[ast.stmt], bool] = lambda statement: False
    ) -> tuple[Block, set[str]]:
        """The statements that `results` or `is_kept` ones depend on, and what is live before them."""
        self._is_kept = is_kept
        return self._prune(block, results, {ast.Return: results, ast.Break: set(), ast.Continue: set()})

    def pruned(self, block: Block, results: set[str]) -> Block:
        size = None
        while size != (size := len(list(statements_in(block)))):
            block = self._without_repeats(self.without_dead(block, results)[0])
        return block

    def _prune(self, block: Block, live: set[str], exits: Exits) -> tuple[Block, set[str]]:
        kept: Block = []
        for statement in reversed(block):
            if is_comment(statement):
                if not kept or is_comment(kept[-1]) or not getattr(kept[-1], "is_adjoint", False):
                    continue
            elif isinstance(statement, ast.Return | ast.Break | ast.Continue):
                live = exits[type(statement)]
            elif isinstance(statement, ast.If):
                body, live_in_body = self._prune(statement.body, live, exits)
                orelse, live_in_orelse = self._prune(statement.orelse, live, exits)
                if not (body or orelse or self._is_kept(statement)):
                    continue
                live = live_in_body | live_in_orelse | self.effect(statement).reads
                statement = changed(statement, body=body, orelse=orelse)
            elif live.isdisjoint(self._written(statement)) and not self._is_kept(statement):
                continue
            elif isinstance(statement, Loop):
                statement, live = self._prune_loop(statement, live, exits)
            else:
                live = live - self.effect(statement).replaces | self.effect(statement).reads
            kept.append(statement)
        return kept[::-1], live

    def _prune_loop(self, loop: Loop, after: set[str], exits: Exits) -> tuple[ast.stmt, set[str]]:
        counter, _, reads = self.effect(loop)
        at_start, previous = after | reads, None
        while at_start != previous:
            body, live = self._prune(loop.body, at_start, exits | {ast.Break: after, ast.Continue: at_start})
            at_start, previous = at_start | live - counter, at_start
        return changed(loop, body=body), at_start

    def _without_repeats(self, block: Block) -> Block:
        """Drop what would change nothing, such as `v = v_before` if `v` is as it was, or a second barrier."""
        kept: Block = []
        holding: dict[str, set[str]] = {}  # Assignments that still hold, and the names in each.
        for statement in block:
            if isinstance(statement, ast.If | Loop):
                statement = with_blocks(statement, self._without_repeats)
            if kept and hasattr(statement, "orders") and text(statement) == text(kept[-1]):
                kept[-1] = changed(statement, orders=statement.orders | getattr(kept[-1], "orders", set()))
                continue
            replaces, updates, reads = self.effect(statement)
            computes = isinstance(statement, ast.Assign) or called_by(statement) == "copy"
            line = text(statement) if computes and replaces and not updates else None
            if line in holding:
                continue
            written = self._written(statement)
            holding = {other: names for other, names in holding.items() if names.isdisjoint(written)}
            if line and reads.isdisjoint(replaces):
                holding[line] = reads | replaces
                if restore := getattr(statement, "undone_by", None):
                    holding[text(restore)] = reads | replaces
            kept.append(statement)
        return kept
