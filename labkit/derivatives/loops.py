"""Reversing a loop: in its own order where that is free, and else backwards from checkpoints."""

import ast
from collections import Counter

import numpy as np

from labkit.derivatives.adjoints import Adjoints
from labkit.derivatives.cooperation import is_barrier
from labkit.derivatives.jumps import jumps_out, without_jumps
from labkit.derivatives.program import UNKNOWN, Allocation, store_in
from labkit.derivatives.syntax import (
    Block,
    Loop,
    assigned_in,
    assignment,
    changed,
    code,
    expression,
    indices,
    literal,
    name,
    names_in,
    nodes_in,
    range_of,
    renamed,
    statements_in,
    text,
    turn_of,
)

CHECKPOINTS = 32

# The checkpoints are a stack of the loop's states. It holds every step if they fit. If not, it holds the
# state halfway to the step wanted, then halfway again, and the steps between are recomputed. So a loop may
# have any number of steps n, and takes O(n log n) time.
_FROM_CHECKPOINTS = """
top = 0
saved_step[top] = 0
record
for step in range(steps - 1, -1, -1):
    recall
    set_aside
    for done in range(saved_step[top], step):
        replay
        if worth_saving(done + 1, saved_step[top], step, last_slot - top):
            top += 1
            saved_step[top] = done + 1
            record
    put_back
    top -= 1
    adjoint
"""
# A loop that halves or doubles its variable has so few turns that each can start from the first.
_FROM_THE_START = """
record
for step in range(steps - 1, -1, -1):
    recall
    set_aside
    for done in range(step):
        replay
    put_back
    adjoint
"""


class LoopAdjoints(Adjoints):
    # For each running minimum or maximum of the loops being reversed: its loop, and its last value.
    extremes: dict[str, tuple[str, ast.expr]]

    def reverse(self, block: Block) -> None:
        raise NotImplementedError

    def copy_of(self, variable: str, wish: str, slots: tuple[int, ...] = ()) -> str:
        copy, local = self.program.temporary(wish), self.program.allocations.get(variable)
        if local or slots:
            dtype = UNKNOWN if self.program.is_view(variable) else self.program.dtypes[variable]
            self.program.allocate(copy, Allocation("local", slots + (local.shape if local else ()), dtype))
        return copy

    def copying(self, source: str | ast.expr, target: str | ast.expr) -> ast.stmt:
        if source in self.program.allocations or target in self.program.allocations:
            return ast.Expr(expression("copy(source, target)", source=source, target=target))
        return assignment(target, source)

    def own_state(self, block: Block) -> set[str]:
        """The thread's variables and local arrays that a replay of the block changes."""
        return self.liveness.written(self.tapes.replayed(block)) - self.tapes.mutable - self.tapes.turns

    def keep_extremes(self, loop: Loop) -> None:
        """Right after the loop: keep the last value of each `v = max(v, new)` that it uses in no other way.

        The gradient is all for the one turn that reached that value, so the turns may come in any order.
        """
        uses = Counter(node.id for node in nodes_in([loop]) if isinstance(node, ast.Name))
        for statement in statements_in(loop.body):
            match statement:
                case ast.Assign([ast.Name(variable)], ast.Call(ast.Name("min" | "max"), [ast.Name(old), _])):
                    if old == variable and uses[variable] == 2 and variable in self.started:
                        last = self.held(name(old), f"{old}_last")
                        self.extremes.setdefault(variable, (turn_of(loop), last))

    def reverse_extreme(self, variable: str, value: ast.Call) -> None:
        old, new, gradient = name(variable), value.args[1], self.twins[variable]
        test = expression("new == last and old != last", old=old, new=new, last=self.extremes[variable][1])

        def hand_on() -> None:
            self.pull(new, name(gradient), unsure=True)
            self.emit(assignment(gradient, "ZERO"))

        self.branch(test, hand_on)

    def reverse_loop(self, loop: Loop) -> None:
        body = without_jumps(loop.body, ast.Break, self.program.temporary)
        read_first = self.liveness.needed_by(body)
        self.start(*(read_first & self.twins.keys() - (self.program.arrays.keys() - self.local)))
        for statement in statements_in(body):
            for variable in self.liveness.effect(statement).replaces & self.started.keys():
                self.started[variable] |= not self.is_accumulation(statement)
        outside = dict(self.started)
        with self.aside() as adjoint:
            self.reverse(body)
            self.start(*outside)
        self.started = outside
        carried = {self.twins[each] for each in outside.keys() - self.extremes.keys()} | self.mutable_twins
        self.extremes = {v: found for v, found in self.extremes.items() if found[0] != turn_of(loop)}
        if self._order_is_free(loop, adjoint, carried):
            self.emit(*self.tapes.counted(loop, adjoint + self.tapes.replayed(loop.body)))
        else:
            self._emit_backwards(loop, body, adjoint, sorted(read_first & self.own_state(body)))

    def _order_is_free(self, loop: Loop, adjoint: Block, carried: set[str]) -> bool:
        """Whether every turn only reads, or only adds to, each gradient that outlives it, as in a sum."""
        if any(map(is_barrier, statements_in(loop.body))):
            return False
        carried = {each for each in carried if not self._turns_keep_apart(loop, adjoint, each)}
        added, read = set(), set()
        for statement in statements_in(adjoint):
            replaces, updates, reads = self.liveness.effect(statement)
            if isinstance(statement, ast.AugAssign):
                added |= replaces | updates
                reads = self.liveness.reads(statement.value)
            elif (store := store_in(statement)) and store.how == "add":
                added |= updates
            elif (replaces | updates) & carried:
                return False
            read |= reads
        return carried.isdisjoint(added & read)

    def _turns_keep_apart(self, loop: Loop, adjoint: Block, array: str) -> bool:
        """Whether the loop's counter is the index along one axis, wherever the adjoint uses the array."""
        if isinstance(loop, ast.While) or array not in self.program.arrays:
            return False
        if text(loop.target) in assigned_in(loop.body) or (literal(range_of(loop)[0]) or 0) < 0:
            return False
        uses, places = 0, []
        for node in nodes_in(adjoint):
            match node:
                case ast.Name():
                    uses += array in self.program.roots_of(node)
                case ast.Subscript(base, index) | ast.Call(_, [base, index, *_]) if text(base) == array:
                    places.append(indices(index))
        axes = [{k for k, part in enumerate(index) if text(part) == text(loop.target)} for index in places]
        return uses == len(places) and (not axes or bool(set.intersection(*axes)))

    def _emit_backwards(self, loop: Loop, body: Block, adjoint: Block, state: list[str]) -> None:
        """If the adjoint needs none of the state, pruning leaves a plain reversed loop."""
        names = {each: self.program.temporary(each) for each in ("top", "step", "done")}
        turn = turn_of(loop)
        steps, counting = expression("turn + 1", turn=turn), []
        if isinstance(loop, ast.For):
            changing, dtype = self.liveness.written([loop]), self.program.dtypes[text(loop.target)]
            start, stop, stride = (
                self.held(bound, "bound") if self.liveness.reads(bound) & changing else bound
                for bound in range_of(loop)
            )
            value = name(turn) if literal(stride) == 1 else ast.BinOp(name(turn), ast.Mult(), stride)
            value = value if literal(start) == 0 else ast.BinOp(start, ast.Add(), value)
            value = value if dtype == np.int64 else expression(f"np.{dtype}(value)", value=value)
            counting = [assignment(loop.target, value)]
            if not jumps_out(loop.body, ast.Break):
                is_plain = literal(start) == 0 and literal(stride) == 1 and dtype.kind == "i"
                steps = stop if is_plain else expression("len(range(a, b, c))", a=start, b=stop, c=stride)

        def at(step: str) -> Block:
            return [assignment(turn, step), *renamed(counting, {turn: step})]

        if is_short := _halves_or_doubles(loop):
            slots: dict[str, str | ast.expr] = {each: self.copy_of(each, f"{each}_first") for each in state}
        else:
            saved = {each: self.copy_of(each, f"saved_{each}", (CHECKPOINTS,)) for each in state}
            slots = {each: expression("saved[top]", saved=saved[each], **names) for each in state}
        self.program.dtypes[names["step"]] = np.dtype(np.int64)
        # These make no code. They tell pruning that a turn needs no tile from the turns replayed on the way.
        aside = {tile: self.program.temporary(tile) for tile in sorted(self.tapes.tiles)}
        self.emit(
            *(ast.Delete([name(tile)]) for tile in sorted(vars(loop)["self_contained"])),
            *code(
                _FROM_THE_START if is_short else _FROM_CHECKPOINTS,
                **names,
                steps=steps,
                saved_step=self.copy_of(names["step"], "saved_step", (CHECKPOINTS,)),
                last_slot=CHECKPOINTS - 1,
                record=[self.copying(each, slot) for each, slot in slots.items()],
                recall=[self.copying(slot, each) for each, slot in slots.items()],
                set_aside=[changed(ast.Delete([name(b)]), reads={a}) for a, b in aside.items()],
                put_back=[changed(ast.Delete([name(a)]), reads={b}) for a, b in aside.items()],
                replay=at(names["done"]) + self.tapes.replayed(body),
                adjoint=at(names["step"]) + adjoint,
            ),
        )


def _halves_or_doubles(loop: Loop) -> bool:
    if isinstance(loop, ast.For):
        return False
    tested = names_in(loop.test) & assigned_in(loop.body)
    match [each for each in loop.body if tested & assigned_in([each])]:
        case [ast.Assign([ast.Name(variable)], ast.BinOp(ast.Name(old), how, ast.Constant(int() as by)))]:
            scales = isinstance(how, ast.Mult | ast.FloorDiv) and by > 1
            return old == variable and (scales or isinstance(how, ast.LShift | ast.RShift))
    return False
