"""The values that one thread cannot compute again, and the tapes that keep them.

They are what other threads hand over (shuffles, votes, counts), and loads from memory that is overwritten
later. The forward sweep runs the kernel with all its barriers, and *records* each such value. After that a
thread can *replay* any part of its own work alone, reading them back, as if no thread cooperated.
"""

import ast
from collections import defaultdict
from collections.abc import Collection
from functools import partial
from typing import NamedTuple

import numpy as np

from labkit.derivatives.cooperation import (
    cooperates,
    is_barrier,
    is_warp_operation,
    plain_barrier,
    syncs_grid,
)
from labkit.derivatives.dtypes import dtype_of
from labkit.derivatives.launches import Buffer
from labkit.derivatives.program import UNKNOWN, Kind, Program, Unsupported, arrays_under, store_in
from labkit.derivatives.syntax import (
    Block,
    Loop,
    Node,
    assigned_by,
    assignment,
    changed,
    code,
    expression,
    from_line_of,
    indices,
    name,
    names_in,
    own_parts,
    rewrite,
    rewrite_parts,
    statements_in,
    text,
    turn_of,
    with_blocks,
)
from labkit.derivatives.tiles import Reloading, is_final


class _Hoisting(NamedTuple):
    """A statement, the counters of the loops around it, and the loads that have been taken out of it."""

    statement: ast.stmt
    turns: tuple[str, ...]
    loads: Block


class Tapes:
    """Gives each such value a statement of its own, and marks the program's statements:

    slot            where the value is kept: a variable, an element of a tape, or None for its own variable
    turn            on a loop, the variable that counts its turns
    refills         on a statement of a block that fills tiles, and `is_tile` on the stores that do it
    self_contained  on a loop, the tiles that owe nothing to what came before it
    """

    def __init__(self, program: Program, mutable: set[str]) -> None:
        self.program, self.mutable = program, mutable
        self.turns: set[str] = set()
        self._tapes: dict[str, tuple[str, ...]] = {}  # The turns that index each.
        self._reloading = reloading = Reloading(program, mutable)
        self._definitions = list(map(assigned_by, statements_in(program.body)))
        self._unstable = {
            (statement, node)
            for statement in statements_in(program.body)
            for node in _evaluated(statement)
            if (arrays := program.loaded_by(node)) and not reloading.can_reload(statement, arrays)
        }
        self.tiles = set().union(*map(program.stored_by, reloading.tile_stores))
        program.body = self._marked(program.body, ())

    def _marked(self, block: Block, turns: tuple[str, ...]) -> Block:
        result: Block = []
        for statement in block:
            made = self._with_loads_apart(statement, turns)
            marks = {"refills": True} if statement in self._reloading.refilling else {}
            result += [changed(each, **marks) for each in from_line_of(statement, made)]
        return result

    def _with_loads_apart(self, statement: ast.stmt, turns: tuple[str, ...]) -> Block:
        loads: Block = []
        hoisting = _Hoisting(statement, turns, loads)
        if isinstance(statement, Loop):
            self.turns.add(turn := self.program.temporary("turn"))
            inside, tiles = (*turns, turn), self._reloading.self_contained[statement]
            body = self._marked(statement.body, inside)
            loop = changed(statement, body=body, turn=turn, self_contained=tiles)
            if isinstance(statement, ast.For):
                bounds = self._hoisted(statement.iter, hoisting, [])
                return [*loads, changed(loop, iter=bounds)]
            test = self._hoisted(statement.test, hoisting._replace(turns=inside), [])
            head = from_line_of(statement, loads + code("if not test: break", test=test))
            return [changed(loop, test=ast.Constant(True), body=head + body) if loads else loop]
        if isinstance(statement, ast.If):
            statement = changed(statement, test=self._hoisted(statement.test, hoisting, []))
            return [*loads, with_blocks(statement, lambda side: self._marked(side, turns))]
        value = getattr(statement, "value", None)
        is_taped = assigned_by(statement) and (
            is_barrier(statement)
            or is_warp_operation(statement)
            or (statement, value) in self._unstable
            or self.program.stored_by(statement) & self.mutable
        )
        if assigned_by(statement) or isinstance(statement, ast.Expr):  # The value is a statement already.
            self._unstable.discard((statement, value))
        new = rewrite_parts(statement, lambda part: self._hoisted(part, hoisting, []))
        if statement in self._reloading.tile_stores:
            new = changed(new, is_tile=True)
        return [*loads, self._taped(new, turns) if is_taped else new]

    def _hoisted(self, node: Node, hoisting: _Hoisting, guards: list[ast.expr]) -> Node | ast.Name:
        """The expression with a variable for each taped load. `guards` must hold for it to be evaluated."""
        if isinstance(node, ast.IfExp):
            test = self._hoisted(node.test, hoisting, guards)
            first = self._hoisted(node.body, hoisting, [*guards, test])
            second = self._hoisted(node.orelse, hoisting, [*guards, ast.UnaryOp(ast.Not(), test)])
            return changed(node, test=test, body=first, orelse=second)
        if isinstance(node, ast.BoolOp):
            parts: list[ast.expr] = []
            for part in node.values:
                so_far = parts if isinstance(node.op, ast.And) else [ast.UnaryOp(ast.Not(), p) for p in parts]
                parts.append(self._hoisted(part, hoisting, guards + so_far))
            return changed(node, values=parts)
        if isinstance(node, ast.Compare) and len(node.ops) > 1:  # `a < b < c` stops at the first that fails.
            parts = [self._hoisted(node.left, hoisting, guards)]
            for k, part in enumerate(node.comparators):
                earlier: list[ast.expr] = [ast.Compare(parts[0], node.ops[:k], parts[1:])] if k else []
                parts.append(self._hoisted(part, hoisting, guards + earlier))
            return changed(node, left=parts[0], comparators=parts[1:])
        new = rewrite_parts(node, lambda part: self._hoisted(part, hoisting, guards))
        statement, turns, loads = hoisting
        if (statement, node) not in self._unstable:
            return new
        dtype = dtype_of(node)
        variable = self.program.variable(f"{min(arrays_under(node), default='loaded')}_value", dtype)
        self._definitions += [variable] * (1 + bool(guards))
        load = from_line_of(statement, [self._taped(assignment(variable, new), turns)])
        for guard in reversed(guards):
            load = [ast.If(guard, load, [])]
        loads += code(f"{variable} = np.{dtype}(0)") * bool(guards) + load
        return changed(name(variable), dtype=dtype)

    def _taped(self, statement: ast.stmt, turns: tuple[str, ...]) -> ast.stmt:
        variable = assigned_by(statement)
        if turns:
            tape = self.program.temporary(f"tape_{variable}")
            self._tapes[self.program.add_array(tape, Kind(self.program.dtypes[variable], len(turns)))] = turns
            return changed(statement, slot=expression(f"{tape}[{', '.join(turns)}]"))
        if self._definitions.count(variable) == 1:
            return changed(statement, slot=None)
        return changed(statement, slot=name(self.program.temporary(f"{variable}_saved")))

    def counted(self, loop: Loop, body: Block) -> Block:
        """The loop with another body, counting its turns."""
        turn = turn_of(loop)
        return [*code(f"{turn} = -1"), changed(loop, body=code(f"{turn} += 1") + body)]

    def recorded(self, block: Block) -> Block:
        result: Block = []
        for statement in block:
            if isinstance(statement, Loop):
                result += self.counted(statement, self.recorded(statement.body))
            elif isinstance(statement, ast.If):
                result.append(with_blocks(statement, self.recorded))
            elif not is_final(statement):
                result.append(changed(statement, orders=self.mutable) if is_barrier(statement) else statement)
                if slot := getattr(statement, "slot", None):
                    result += from_line_of(statement, [assignment(slot, assigned_by(statement))])
        return result

    def replayed(self, block: Block, refills: bool = False) -> Block:
        result: Block = []
        for statement in block:
            inside = refills or hasattr(statement, "refills")
            if inside and is_barrier(statement):
                result.append(plain_barrier(statement, self.tiles))
            if isinstance(statement, Loop):
                result += self.counted(statement, self.replayed(statement.body, inside))
            elif isinstance(statement, ast.If):
                result.append(with_blocks(statement, partial(self.replayed, refills=inside)))
            elif hasattr(statement, "slot"):
                result += [assignment(assigned_by(statement), statement.slot)] if statement.slot else []
            elif (inside and hasattr(statement, "is_tile")) or self._is_private(statement):
                result.append(statement)
        return result

    def _is_private(self, statement: ast.stmt) -> bool:
        is_seen = self.program.stored_by(statement) & self.mutable or cooperates([statement])
        return not is_seen and not isinstance(statement, ast.Return)

    def loops_taped(self) -> list[str]:
        used = self.program.names_used()
        return list(dict.fromkeys(t for tape, turns in self._tapes.items() if tape in used for t in turns))

    def allocate(self, growing: Collection[str]) -> list[Buffer]:
        """After pruning, one scratch array for each loop and dtype: [block, *turns, value, thread].

        If a loop among `growing` takes more turns than its tapes hold, the block notes how many, and stops.
        """
        program, used = self.program, self.program.names_used()
        groups: dict[tuple[tuple[str, ...], np.dtype], list[str]] = defaultdict(list)
        for tape, turns in self._tapes.items():
            if tape in used:
                groups[turns, program.dtypes[tape]].append(tape)
        buffers, places = [], {}
        for (turns, dtype), tapes in groups.items():
            whole = program.fresh(program.temporaries[tapes[0]] if len(tapes) == 1 else "tape")
            which = [len(tapes)] * (len(tapes) > 1)
            buffers.append(Buffer(whole, dtype, "empty", axes=("blocks", *turns, *which, "threads")))
            for k, tape in enumerate(tapes):
                index = [program.block, *turns, *[str(k)] * len(which), program.thread]
                places[tape] = expression(f"{whole}[{', '.join(index)}]")
        needed, full = program.fresh("turns_needed"), program.fresh("tape_is_full")

        def placed(node: ast.AST) -> Block | ast.expr | None:
            if isinstance(node, ast.Subscript) and text(node.value) in places:
                return places[text(node.value)]
            store = store_in(node) if isinstance(node, ast.Assign) else None
            if not store or text(store.array) not in places:
                return None
            if program.dtypes[text(store.array)] == UNKNOWN:
                reason = f"`{text(store.value)}` is not one number, so no tape can hold it"
                raise Unsupported(reason, getattr(node, "origin", None))
            place = places[text(store.array)]
            record = [assignment(place, store.value)]
            axes = {
                turn: axis for axis, turn in enumerate(map(text, indices(place.slice))) if turn in growing
            }
            if not axes:
                return record
            fits = " and ".join(f"{turn} < {text(place.value)}.shape[{axis}]" for turn, axis in axes.items())
            notes = "; ".join(f"cuda.atomic.max({needed}, {list(growing).index(t)}, {t} + 1)" for t in axes)
            return code(f"if {fits}: record\nelse: {full} = True; {notes}", record=record)

        program.body = rewrite(program.body, placed)
        if growing:
            buffers.append(Buffer(needed, np.dtype(np.int64), "zeros", axes=(len(growing),)))
            self._stop_if_full(full, needed, len(growing))
        return buffers

    def _stop_if_full(self, full: str, needed: str, count: int) -> None:
        body = self.program.body
        end = 1 + max(k for k, statement in enumerate(body) if full in names_in(statement))
        if any(map(syncs_grid, statements_in(body))):
            any_full = " or ".join(f"{needed}[{k}] > 0" for k in range(count))
            stop = f"cuda.cg.this_grid().sync()\nif {any_full}: return"
        else:
            any_full = f"cuda.syncthreads_or(int({full}))" if cooperates(body) else full
            stop = f"if {any_full}: return"
        self.program.body = code(f"{full} = False") + body[:end] + code(stop) + body[end:]


def _evaluated(statement: ast.stmt) -> list[ast.AST]:
    """The nodes whose values a statement takes. The element that it stores to is not one."""
    parts = own_parts(statement)
    if store := store_in(statement):
        parts = [store.array, store.index, *getattr(statement.value, "args", [])[2:-1], store.value]  # type: ignore[attr-defined]
    return [node for part in parts for node in ast.walk(part)]
