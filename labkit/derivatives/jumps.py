"""Replacing `return`, `break` and `continue` by branches."""

import ast
from collections.abc import Callable

from labkit.derivatives.syntax import LOOPS, Block, assignment, changed, code, rewrite

Jump = type[ast.Return | ast.Break | ast.Continue]


def jumps_out(block: Block, kinds: Jump) -> bool:
    """Whether the block has such a jump. A `break` or `continue` of a loop inside it does not count."""
    return any(
        isinstance(statement, kinds)
        or (isinstance(statement, ast.If) and jumps_out(statement.body + statement.orelse, kinds))
        or (isinstance(statement, LOOPS) and kinds is ast.Return and jumps_out(statement.body, kinds))
        for statement in block
    )


def before_jumps(block: Block, kinds: Jump, first: ast.stmt) -> Block:
    """The block with the statement `first` before each such jump."""

    def mark(node: ast.AST) -> Block | ast.stmt | None:
        if isinstance(node, kinds):
            return [first, node]
        return node if isinstance(node, LOOPS) and kinds is not ast.Return else None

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
        if isinstance(statement, LOOPS):
            marked = [changed(statement, body=_returns_as_breaks(marked[0].body, flag))]  # type: ignore[attr-defined]
        return done + code(
            "flag = False\nmarked\nif not flag: rest",
            flag=flag,
            marked=without_jumps(marked, kinds, fresh),
            rest=without_jumps(rest, kinds, fresh),
        )
    return block


def _always_jumps(block: Block, kinds: Jump) -> bool:
    return any(
        isinstance(each, kinds)
        or (
            isinstance(each, ast.If) and _always_jumps(each.body, kinds) and _always_jumps(each.orelse, kinds)
        )
        for each in block
    )


def _returns_as_breaks(body: Block, flag: str) -> Block:
    def leave(node: ast.AST) -> Block | ast.stmt | None:
        if isinstance(node, LOOPS) and jumps_out(node.body, ast.Return):
            return [
                changed(node, body=_returns_as_breaks(node.body, flag)),
                *code("if flag: break", flag=flag),
            ]
        return ast.Break() if isinstance(node, ast.Return) else None

    return rewrite(body, leave)
