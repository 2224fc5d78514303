"""Which loads from shared memory and outputs can simply be done again in the reverse sweep.

One that no store can follow can. So can one from a *tile*: a shared array that each turn of a loop fills and
then reads. The reverse of a turn fills it again. That brings back all that the turn saw if no later turn
stores to an element that this one did not, which holds if the elements are the same in each turn, or dwindle.
"""

import ast
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from labkit.derivatives.cooperation import syncs_block
from labkit.derivatives.jumps import jumps_out
from labkit.derivatives.program import Program, store_in
from labkit.derivatives.syntax import Block, Loop, assigned_in, callee, range_of, text

# How a value changes from turn to turn: 0 not at all, 1 never down, -1 never up, None in any way.
Trend = int | None
Trends = dict[str, Trend]


class _PathStep(NamedTuple):
    """One level of the way to a statement."""

    block: Block
    position: int
    order: tuple[bool, int]

    @property
    def statement(self) -> ast.stmt:
        return self.block[self.position]


Path = tuple[_PathStep, ...]


def is_final(statement: ast.stmt) -> bool:
    """Whether it is a store that no load can see, which the backward leaves out."""
    return isinstance(statement, ast.Assign) and hasattr(statement.targets[0], "is_final")


def _paths(block: Block, around: Path = (), is_else: bool = False) -> Iterator[Path]:
    for position, statement in enumerate(block):
        yield (path := (*around, _PathStep(block, position, (is_else, position))))
        yield from _paths(getattr(statement, "body", []), path)
        yield from _paths(getattr(statement, "orelse", []), path, True)


def _loops(path: Path) -> list[ast.stmt]:
    return [step.statement for step in path if isinstance(step.statement, Loop)]


def _sum(*trends: Trend) -> Trend:
    moving = set(trends) - {0}
    return moving.pop() if len(moving) == 1 else None if moving else 0


def _minus(trend: Trend) -> Trend:
    return trend and -trend


class Reloading:
    def __init__(self, program: Program, mutable: set[str]) -> None:
        self.program, self.mutable = program, mutable
        self.paths = {path[-1].statement: path for path in _paths(program.body)}
        self.stores: dict[str, list[Path]] = defaultdict(list)
        for statement, path in self.paths.items():
            for array in program.stored_by(statement) & mutable if not is_final(statement) else ():
                self.stores[array].append(path)
        self.tile_stores: set[ast.stmt] = set()
        self.refilling: set[ast.stmt] = set()  # The statements of the blocks that fill tiles.
        # For each loop, the tiles that owe nothing to what came before it.
        self.self_contained: dict[ast.stmt, set[str]] = defaultdict(set)

    def can_reload(self, statement: ast.stmt, arrays: set[str]) -> bool:
        return all(self._can_reload(self.paths[statement], array) for array in sorted(arrays & self.mutable))

    def _can_reload(self, load: Path, array: str) -> bool:
        order, loops = [step.order for step in load], _loops(load)[:1]
        if any([step.order for step in store] >= order for store in self.stores[array]):
            return False
        stores = [store for store in self.stores[array] if loops and _loops(store)[:1] == loops]
        return not stores or (array in self.program.allocations and self._is_tile(load, stores, array))

    def _is_tile(self, load: Path, stores: list[Path], array: str) -> bool:
        shortest = min(map(len, [load, *stores]))
        depth = max(k for k in range(shortest) if all(path[k].block is load[k].block for path in stores))
        block, last = load[depth].block, load[depth].position
        first, loops = min(path[depth].position for path in stores), _loops(load[:depth])
        # A barrier must keep one turn's loads from the next one's stores, in whatever order the turns come.
        if not loops or not any(map(syncs_block, block[:first] + block[last + 1 :])):
            return False
        if jumps_out(block[first:], ast.Break):
            return False
        trends: Trends = dict.fromkeys(assigned_in(loops[:1]))
        if len(loops) == 1 and isinstance(loops[0], ast.For):
            trends[text(loops[0].target)] = 1 if self._is_positive(range_of(loops[0])[2]) else None
        found: dict[ast.stmt, Trend] = {}
        outermost = [step.statement for step in load].index(loops[0])
        for step in load[outermost + 1 : depth]:
            self._follow(step.block[: step.position], trends, 0, {})
            if isinstance(step.statement, Loop):
                trends |= dict.fromkeys(assigned_in([step.statement]))
        self._follow(block, trends, 0, found)
        trend = _sum(*(found.get(path[-1].statement) for path in stores))
        if trend not in (0, -1) or (trend and len(loops) > 1):
            return False
        self.tile_stores.update(path[-1].statement for path in stores)
        self.refilling.update(block)
        if trend == 0 and stores == self.stores[array]:
            for loop in loops:
                self.self_contained[loop].add(array)
        return True

    def _is_positive(self, step: ast.expr) -> bool:
        known = self.program.constant(step)
        if known is not None:
            return bool(known > 0)
        values = [
            each.value
            for each in self.paths
            if isinstance(each, ast.Assign) and text(each.targets[0]) == text(step)
        ]
        return text(values[0] if len(values) == 1 else step).startswith(("cuda.blockDim.", "cuda.gridsize("))

    def _follow(self, block: Block, trends: Trends, around: Trend, found: dict[ast.stmt, Trend]) -> None:
        """Note the trend of the set of elements that each store sets. `around` is that of running at all."""
        for statement in block:
            if (store := store_in(statement)) and store.how == "set":
                found[statement] = around if self._trend(store.element, trends, is_place=True) == 0 else None
            elif isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name):
                trends[statement.targets[0].id] = self._trend(statement.value, trends)
            elif isinstance(statement, ast.If):
                test, sides = self._trend(statement.test, trends), (dict(trends), dict(trends))
                self._follow(statement.body, sides[0], _sum(around, test), found)
                self._follow(statement.orelse, sides[1], _sum(around, _minus(test)), found)
                for pair in itertools.product(statement.body, statement.orelse):
                    if self._set_one_element(pair, trends | dict.fromkeys(assigned_in([statement]))):
                        found |= dict.fromkeys(pair, around)  # Whatever the test says.
                for variable in assigned_in([statement]):
                    trends[variable] = 0 if test == sides[0][variable] == sides[1][variable] == 0 else None
            elif isinstance(statement, Loop):
                inside, turns = trends | dict.fromkeys(assigned_in([statement])), None
                if isinstance(statement, ast.For) and not jumps_out(statement.body, ast.Break):
                    start, stop, step = (self._trend(bound, trends) for bound in range_of(statement))
                    is_rising = self._is_positive(range_of(statement)[2])
                    turns = stop if start == step == 0 and (stop == 0 or is_rising) else None
                    inside[text(statement.target)] = 0
                self._follow(statement.body, inside, _sum(around, turns), found)
                trends |= dict.fromkeys(assigned_in([statement]))

    def _set_one_element(self, statements: Iterable[ast.stmt], trends: Trends) -> bool:
        stores = [store for store in map(store_in, statements) if store and store.how == "set"]
        if len(stores) < 2 or text(stores[0].element) != text(stores[1].element):
            return False
        return self._trend(stores[0].element, trends, is_place=True) == 0

    def _trend(self, node: ast.AST, trends: Trends, is_place: bool = False) -> Trend:
        def of(part: ast.AST) -> Trend:
            return self._trend(part, trends)

        if not is_place and self.program.loaded_by(node) & (self.mutable | self.program.allocations.keys()):
            return None
        match node:
            case ast.Name(variable):
                return trends.get(variable, 0)
            case ast.BinOp(a, ast.Add(), b) | ast.Call(ast.Name("min" | "max"), [a, b]):
                return _sum(of(a), of(b))
            case ast.BinOp(a, ast.Sub(), b):
                return _sum(of(a), _minus(of(b)))
            case ast.BinOp(a, ast.Mult(), b) if self._is_positive(a) or self._is_positive(b):
                return _sum(of(a), of(b)) if 0 in (of(a), of(b)) else None
            case ast.Compare(a, [ast.Lt() | ast.LtE()], [b]) | ast.Compare(b, [ast.Gt() | ast.GtE()], [a]):
                return _sum(_minus(of(a)), of(b))
            case ast.BoolOp(_, parts) if getattr(node, "dtype", None) == "bool":
                return _sum(*map(of, parts))
            case ast.UnaryOp(ast.Not(), ast.Compare() as part):
                return _minus(of(part))
            case ast.Call() if re.search("sync|activemask|atomic", callee(node)):
                return None
        return 0 if all(of(part) == 0 for part in ast.iter_child_nodes(node)) else None
