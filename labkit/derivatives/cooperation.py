"""Barriers and warp operations, and keeping threads that return early in step with the others."""

import ast
import re

import numpy as np

from labkit.derivatives.jumps import before_jumps, jumps_out, own_jumps, without_jumps
from labkit.derivatives.program import Program
from labkit.derivatives.syntax import (
    Block,
    Loop,
    assigned_by,
    assignment,
    called_by,
    callee,
    changed,
    code,
    expression,
    from_line_of,
    name,
    names_in,
    own_parts,
    range_of,
    rewrite,
    statements_in,
    text,
)

_OWN_TO_A_THREAD = re.compile(r"cuda\.(threadIdx|lane|grid\(|atomic|activemask|\w+_sync)")
_WHILE_ANY_THREAD = """
looping = on
while True:
    looping = looping and running and bool(test)
    anyone = cuda.syncthreads_or(int(looping))
    if not anyone: break
    body
"""


def syncs_block(statement: ast.stmt) -> bool:
    return called_by(statement).startswith("cuda.syncthreads") or syncs_grid(statement)


def syncs_grid(statement: ast.stmt) -> bool:
    return called_by(statement).endswith(".sync")


def is_barrier(statement: ast.stmt) -> bool:
    return syncs_block(statement) or called_by(statement) == "cuda.syncwarp"


def is_warp_operation(statement: ast.AST) -> bool:
    path = called_by(statement)
    return path.startswith("cuda.") and path.endswith(("_sync", ".syncwarp", ".activemask"))


def cooperates(block: Block) -> bool:
    return any(syncs_block(each) or is_warp_operation(each) for each in statements_in(block))


def plain_barrier(barrier: ast.stmt, orders: set[str]) -> ast.stmt:
    """The same barrier, without a vote or a result."""
    counts = called_by(barrier).startswith("cuda.syncthreads")
    call = expression("cuda.syncthreads()") if counts else barrier.value  # type: ignore[attr-defined]
    return changed(ast.Expr(call), orders=orders)


def is_guard(statement: ast.stmt) -> bool:
    """Whether it is `if ...: return`."""
    return isinstance(statement, ast.If) and [*map(type, statement.body + statement.orelse)] == [ast.Return]


def without_late_returns(program: Program) -> None:
    """Leave only the guards that come before a thread has done anything that others could see.

    Any other thread has work to do in reverse, so it cannot leave. If others still meet at barriers, it must
    wait at each of them too, and so it is in the right place when the reverse reaches its last statement.
    """
    body, local = _without_continues(program.body, program), program.arrays_in("local")
    # To skip the kernel's last barriers is to return before them.
    while body and isinstance(last := body[-1], ast.If) and not last.orelse and cooperates(last.body):
        body = [*body[:-1], *from_line_of(last, code("if not test: return", test=last.test)), *last.body]

    def is_unseen(statement: ast.stmt) -> bool:
        stored = set().union(*map(program.stored_by, statements_in([statement])))
        return not (stored - local or cooperates([statement]) or jumps_out([statement], ast.Return))

    start = next((k for k, each in enumerate(body) if not (is_guard(each) or is_unseen(each))), len(body))
    divergent: set[ast.stmt] = set()
    _find_divergent(body, set(local), False, divergent)
    for k in range(start, len(body)):
        parting = divergent.intersection(statements_in([body[k]]))
        returns = any(isinstance(each, ast.Return) for each in parting)
        if any(map(syncs_block, parting)) or (returns and _meets_after_return(body[k:])):
            body = body[:k] + _InStep(program).whole(body[k:])
            break
    program.body = body[:start] + without_jumps(body[start:], ast.Return, program.variable)


def _differs(statement: ast.stmt, varying: set[str]) -> bool:
    """Whether its value, test or range may differ among a block's threads."""
    parts = own_parts(statement)[bool(assigned_by(statement)) :]
    is_own = any(names_in(part) & varying or _OWN_TO_A_THREAD.search(text(part)) for part in parts)
    return is_own and not syncs_block(statement)


def _find_divergent(block: Block, varying: set[str], is_divergent: bool, found: set[ast.stmt]) -> None:
    """Add to `found` what only some of a block's threads may reach, and keep `varying` up to date."""
    for statement in block:
        if is_divergent:
            found.add(statement)
        if isinstance(statement, ast.If):
            sides, parts = (set(varying), set(varying)), is_divergent or _differs(statement, varying)
            _find_divergent(statement.body, sides[0], parts, found)
            _find_divergent(statement.orelse, sides[1], parts, found)
            varying.update(*sides)
        elif isinstance(statement, Loop):
            size = None
            while size != (size := len(varying) + len(found)):
                some_break = not found.isdisjoint(own_jumps(statement.body, ast.Break))
                parts = is_divergent or some_break or _differs(statement, varying)
                inside = varying - {assigned_by(statement)} | ({assigned_by(statement)} if parts else set())
                _find_divergent(statement.body, inside, parts, found)
                varying |= inside
        elif variable := assigned_by(statement):
            (varying.add if is_divergent or _differs(statement, varying) else varying.discard)(variable)


def _without_continues(block: Block, program: Program) -> Block:
    def simplified(node: ast.AST) -> ast.stmt | None:
        if isinstance(node, Loop):
            body = _without_continues(node.body, program)
            return changed(node, body=without_jumps(body, ast.Continue, program.variable))
        return None

    return rewrite(block, simplified)


def _meets_after_return(block: Block) -> bool:
    returned = False
    for statement in statements_in(block):
        returned |= not isinstance(statement, ast.If) and jumps_out([statement], ast.Return)
        if returned and cooperates([statement]):
            return True
    return False


class _InStep:
    """Predication: each thread goes through each barrier, and flags say if it runs what lies between."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.running = program.variable("running")
        self.lanes = program.variable("running_lanes", np.int32)

    def whole(self, block: Block) -> Block:
        start = code("running = True\nlanes = np.int32(-1)", running=self.running, lanes=self.lanes)
        return start + self._block(rewrite(block, self._among_running_lanes), [self.running], "")

    def _among_running_lanes(self, node: ast.AST) -> ast.stmt | None:
        """A warp operation does not wait for lanes that have returned."""
        if not isinstance(node, ast.Assign | ast.Expr) or not is_warp_operation(node):
            return None
        call: ast.Call = node.value  # type: ignore[assignment]
        if callee(call) == "cuda.activemask":
            return node
        lanes = name(self.lanes)
        mask = ast.BinOp(call.args[0], ast.BitAnd(), lanes) if call.args else lanes
        return changed(node, value=changed(call, args=[mask, *call.args[1:]]))

    def _block(self, block: Block, flags: list[str], looping: str) -> Block:
        on, result = expression(" and ".join(flags)), []
        for statement in block:
            returns = jumps_out([statement], ast.Return)
            meets = any(map(syncs_block, statements_in([statement]))) or (returns and cooperates([statement]))
            if syncs_block(statement):
                made = self._barrier(statement, on)
            elif not meets:
                made = code("if on: alone", on=on, alone=self._flagged(statement, looping))
                made += code("lanes = cuda.ballot_sync(-1, running)", **vars(self)) if returns else []
            elif isinstance(statement, ast.If):
                first, second = self.program.variable("taken"), self.program.variable("not_taken")
                template = "first = on and bool(test)\nsecond = on and not first"
                made = code(template, first=first, second=second, on=on, test=statement.test)
                made += self._block(statement.body, [*flags, first], looping)
                made += self._block(statement.orelse, [*flags, second], looping)
            else:
                assert isinstance(statement, Loop)
                made = self._loop(statement, on)
            result += from_line_of(statement, made)
        return result

    def _flagged(self, statement: ast.stmt, looping: str) -> Block:
        block = [statement]
        for jump, flag in ((ast.Break, looping), (ast.Return, self.running)):
            block = before_jumps(block, jump, assignment(flag, False))
        block = without_jumps(block, ast.Return, self.program.variable)
        return without_jumps(block, ast.Break, self.program.variable)

    def _barrier(self, statement: ast.stmt, on: ast.expr) -> Block:
        variable, path = assigned_by(statement), called_by(statement)
        if not variable or syncs_grid(statement):
            return [plain_barrier(statement, set())]
        vote = "not on or bool(vote)" if path.endswith("_and") else "on and bool(vote)"
        votes, call = self.program.variable("votes", np.int32), own_parts(statement)[-1]
        template = f"{votes} = {path}(int({vote}))\nif on: {variable} = {votes}"
        return code(template, vote=call.args[0], on=on)  # type: ignore[attr-defined]

    def _loop(self, loop: Loop, on: ast.expr) -> Block:
        """It goes on while any thread of the block does."""
        looping, anyone = self.program.variable("looping"), self.program.variable("any_looping", np.int32)
        before, body = [], loop.body
        if isinstance(loop, ast.For):
            names = {each: self.program.variable(each, np.int64) for each in ("position", "stop", "stride")}
            for variable, bound in zip(names.values(), range_of(loop), strict=True):
                before += code(f"{variable} = np.int64(bound if on else 0)", bound=bound, on=on)
            test = expression("(stop - position) * stride > 0", **names)
            dtype = self.program.dtypes[text(loop.target)]
            template = f"counter = np.{dtype}(position)\nposition = position + stride"
            body = code(template, counter=loop.target, **names) + body
        else:
            test = loop.test
        body = self._block(body, [self.running, looping], looping)
        flags = {"looping": looping, "running": self.running, "anyone": anyone}
        return before + code(_WHILE_ANY_THREAD, on=on, test=test, body=body, **flags)
