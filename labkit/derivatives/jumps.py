"""Replacing `return`, `break` and `continue` by branches."""

import ast
from collections.abc import Callable, Iterator

from labkit.derivatives.syntax import Block, Loop, assignment, changed, code, rewrite

Jump = type[ast.Return | ast.Break | ast.Continue]


def own_jumps(block: Block, kinds: Jump) -> Iterator[ast.stmt]:
    """The jumps of this kind that leave the block. A `break` or `continue` of a loop inside it does not."""
    for statement in block:
        if isinstance(statement, kinds):
            yield statement
        elif isinstance(statement, ast.If) or (isinstance(statement, Loop) and kinds is ast.Return):
            yield from own_jumps(statement.body + statement.orelse, kinds)


def jumps_out(block: Block, kinds: Jump) -> bool:
    return any(own_jumps(block, kinds))


def before_jumps(block: Block, kinds: Jump, first: ast.stmt) -> Block:
    """The block with the statement `first` before each such jump."""

    def mark(node: ast.AST) -> Block | ast.stmt | None:
        if isinstance(node, kinds):
            return [first, node]
        return node if isinstance(node, Loop) and kinds is not ast.Return else None

    return rewrite(block, mark)


def without_jumps(block: Block, kinds: Jump, fresh: Callable[[str], str]) -> Block:
    """A block that simply reaches its end where this one would make such a jump."""
    for position, statement in enumerate(block):
        if not jumps_out([statement], kinds):
            continue
        done, rest = block[:position], block[position + 1 :]
        if isinstance(statement, kinds):
            return done
        if isinstance(statement, ast.If):
            body, orelse = statement.body, statement.orelse
            if _always_jumps(body, kinds):
                orelse, rest = orelse + rest, []
            elif _always_jumps(orelse, kinds):
                body, rest = body + rest, []
            if not rest:
                body, orelse = (without_jumps(branch, kinds, fresh) for branch in (body, orelse))
                return [*done, changed(statement, body=body, orelse=orelse)]
        flag = fresh("finished")
        marked = before_jumps([statement], kinds, assignment(flag, True))
        if isinstance(statement, Loop):
            marked = [changed(statement, body=_returns_as_breaks(marked[0].body, flag))]  # type: ignore[attr-defined]
        marked, rest = without_jumps(marked, kinds, fresh), without_jumps(rest, kinds, fresh)
        return done + code("flag = False\nmarked\nif not flag: rest", flag=flag, marked=marked, rest=rest)
    return block


def _always_jumps(block: Block, kinds: Jump) -> bool:
    sides = ((each.body, each.orelse) for each in block if isinstance(each, ast.If))
    on_both_sides = (all(_always_jumps(side, kinds) for side in both) for both in sides)
    return any(isinstance(each, kinds) for each in block) or any(on_both_sides)


def _returns_as_breaks(body: Block, flag: str) -> Block:
    def leave(node: ast.AST) -> Block | ast.stmt | None:
        if isinstance(node, Loop) and jumps_out(node.body, ast.Return):
            return [changed(node, body=_returns_as_breaks(node.body, flag)), *code(f"if {flag}: break")]
        return ast.Break() if isinstance(node, ast.Return) else None

    return rewrite(body, leave)
