"""Proving that only one thread touches an element, so that its gradient needs no atomics.

The proof is that the index *tells* the thread: the thread's position can be worked out from it. Where that
fails the backward is as right, but slower.
"""

import ast
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from labkit.derivatives.cooperation import cooperates, is_guard
from labkit.derivatives.launches import Assumptions
from labkit.derivatives.program import Program, Unsupported, store_in
from labkit.derivatives.syntax import (
    Block,
    Loop,
    assigned_by,
    assigned_in,
    expression,
    indices,
    literal,
    name,
    names_in,
    own_parts,
    range_of,
    rewrite,
    text,
)

_EXTENTS = {
    f"cuda.{a}Idx.{x}": f"cuda.{b}Dim.{x}" for a, b in [("thread", "block"), ("block", "grid")] for x in "xyz"
}
_ALONG_X = ("cuda.threadIdx.x", "cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x")
# Such a test may keep the threads that store apart from those that load.
_PICKS_THREADS = re.compile(r"[=!]=|[%&]|lane|< 1\b|>= \D")
_IN_GRID = re.compile(r"cuda\.(grid|gridsize)\((?:1\)|\d\)\[(\d)\])")


class _Nesting(NamedTuple):
    statement: ast.stmt
    loops: tuple[Loop, ...]
    branches: frozenset[tuple[ast.If, bool]]


class _Use(NamedTuple):
    site: _Nesting
    element: ast.Subscript
    how: str  # "load", or as in `Store`.


def _sites(block: Block, around: _Nesting) -> Iterator[_Nesting]:
    for statement in block:
        yield (site := around._replace(statement=statement))
        if isinstance(statement, ast.If):
            for side, taken in ((statement.body, True), (statement.orelse, False)):
                yield from _sites(side, site._replace(branches=site.branches | {(statement, taken)}))
        elif isinstance(statement, Loop):
            yield from _sites(statement.body, site._replace(loops=(*site.loops, statement)))


def _in_registers(node: ast.AST) -> ast.expr | None:
    """`cuda.grid` and `cuda.gridsize`, written out."""
    if isinstance(node, ast.Call | ast.Subscript) and (found := _IN_GRID.fullmatch(text(node))):
        x = "xyz"[int(found[2] or 0)]
        position = f"cuda.blockIdx.{x} * cuda.blockDim.{x} + cuda.threadIdx.{x}"
        return expression(position if found[1] == "grid" else f"cuda.gridDim.{x} * cuda.blockDim.{x}")
    return None


def with_threads_reversed(body: Block) -> Block:
    """The last thread does the first one's work, and so on.

    Where threads race to store to one element, the last to run wins. On one CPU core that is the last thread,
    which this makes the first to take the element's gradient.
    """

    def mirrored(node: ast.AST) -> ast.expr | None:
        path = text(node) if isinstance(node, ast.Attribute | ast.Call | ast.Subscript) else ""
        if path in _EXTENTS or ((found := _IN_GRID.fullmatch(path)) and found[1] == "grid"):
            return expression(f"{_EXTENTS.get(path, path.replace('grid', 'gridsize'))} - 1 - {path}")
        return None

    return body if any("cuda.lane" in text(statement) for statement in body) else rewrite(body, mirrored)


class Ownership:
    def __init__(self, program: Program, outputs: Iterable[str], assumptions: Assumptions) -> None:
        self.program, self.assumptions = program, assumptions
        self.changing = {*outputs, *program.allocations}
        sites = list(_sites(program.body, _Nesting(ast.Pass(), (), frozenset())))
        counts = Counter(assigned_by(site.statement) for site in sites)
        self.definitions = {
            assigned_by(site.statement): site
            for site in sites
            if isinstance(site.statement, ast.Assign) and counts[assigned_by(site.statement)] == 1
        }
        self.variables, self.statements = set(counts), [site.statement for site in sites]
        source = "\n".join(map(text, rewrite(program.body, _in_registers)))
        self.unasked = {register for register in _EXTENTS if register not in source}
        self.accesses: dict[str, list[_Use]] = defaultdict(list)
        for access in (access for site in sites for access in self._accesses(site)):
            for array in program.roots_of(access.element):
                self.accesses[array].append(access)

    def _accesses(self, site: _Nesting) -> Iterator[_Use]:
        target = None
        if store := store_in(site.statement):
            target = own_parts(site.statement)[0]
            yield _Use(site, target if isinstance(target, ast.Subscript) else store.element, store.how)
        for node in (node for part in own_parts(site.statement) for node in ast.walk(part)):
            if isinstance(node, ast.Subscript) and node is not target and self.program.loaded_by(node):
                yield _Use(site, node, "load")

    def mark(self, arrays: Iterable[str]) -> None:
        """Set `is_owned` on each load that no other thread shares, and each store that none repeats.

        Set `is_final` on an update such as `out[i] /= total` whose result no thread reads.
        """
        for array in sorted(arrays):
            accesses = self.accesses[array]
            # A thread that reads an element and then stores to it must be alone with it, or there is a race.
            sets = {(each.site, text(each.element)) for each in accesses if each.how == "set"}
            updates = sets & {(each.site, text(each.element)) for each in accesses if each.how == "load"}
            owned = [each for each in accesses if (each.site, text(each.element)) in updates]
            for how in ("load", "set"):
                others = [each for each in accesses if each.how == how and each not in owned]
                if others and self._have_one_owner(array, others) and self._has_own_gradient(array):
                    owned += others
            for access in owned:
                access.element.is_owned = True  # type: ignore[attr-defined]
            last = [each for each in accesses if each.site == accesses[-1].site]
            is_update = all((each.site, text(each.element)) in updates for each in last)
            if is_update and self._is_last(array, last):
                last[0].element.is_final = True  # type: ignore[attr-defined]

    def _has_own_gradient(self, array: str) -> bool:
        """Whether no other sample adds to it meanwhile."""
        if array in self.changing:
            return True
        position = list(self.program.parameters).index(array)
        return self.assumptions.assume({f"shared gradient {position}": (0, 0)})

    def _is_last(self, array: str, update: list[_Use]) -> bool:
        """Whether no load can follow this last update in the kernel's text, by a turn of a loop either."""
        loops = update[0].site.loops[:1] if update else None
        others = [each for each in self.accesses[array] if each not in update]
        if loops is None or (loops and any(each.site.loops[:1] == loops for each in others)):
            return False
        return self._tells_turns(update[0]) and self._have_one_owner(array, update[:1])

    def refuse_races(self, arrays: Iterable[str]) -> None:
        """Refuse a load that surely needs another thread's store, or must come before it, with no barrier."""
        for array in sorted(arrays):
            for store, load in itertools.product(self.accesses[array], repeat=2):
                if store.how == "set" and load.how == "load" and self._surely_race(array, store, load):
                    raise Unsupported(
                        f"`{text(load.element)}` is an element that another thread stores to, and nothing "
                        "puts the two in order. Put a barrier between them, or read from an input",
                        getattr(load.site.statement, "origin", None),
                    )

    def _surely_race(self, array: str, store: _Use, load: _Use) -> bool:
        first, last = sorted(self.statements.index(each.site.statement) for each in (store, load))
        if text(store.element.value) != text(load.element.value) or store.site.loops != load.site.loops:
            return False
        if store.site.branches != load.site.branches:
            return False
        tests = [text(branch.test) for branch, _ in store.site.branches]
        tests += [text(each) for each in self.statements if is_guard(each)]
        if cooperates(self.statements[first:last]) or _PICKS_THREADS.search(" ".join(tests)):
            return False
        parts = zip(map(text, self._index(store)), map(text, self._index(load)), strict=True)
        pairs = [(own, other) for own, other in parts if own != other]
        if len(pairs) != 1 or pairs[0][0] not in _ALONG_X:
            return False
        if self.assumptions.assume({"cuda.blockDim.x": (0, 1)}):
            return False
        own, other = pairs[0]
        return other in (f"{own} + 1", f"{own} - 1") or (array in self.program.allocations and not tests)

    def is_read(self, array: str) -> bool:
        return any(access.how == "load" for access in self.accesses[array])

    def may_race(self, output: str) -> bool:
        stores = (each.element for each in self.accesses[output] if each.how == "set")
        return not all(hasattr(element, "is_owned") for element in stores)

    def is_overwritten(self, output: str) -> bool:
        """Whether a store to it may replace what another has stored or added."""
        stores = [each for each in self.accesses[output] if each.how != "load"]
        if all(each.how != "set" for each in stores):
            return False
        return not (
            all(itertools.starmap(self._never_meet, itertools.combinations(stores, 2)))
            and all(self._tells_turns(each) and self._have_one_owner(output, [each]) for each in stores)
        )

    def _have_one_owner(self, array: str, accesses: list[_Use]) -> bool:
        needed = {each for each in _EXTENTS if "thread" in each or array not in self.program.allocations}
        if any(text(each.element.value) != array for each in accesses) or len(self.program.roots[array]) > 1:
            return False
        for one, other in itertools.combinations(accesses, 2):
            if self._pattern(one) != self._pattern(other) and not self._differ(one, other):
                return False
        untold = set().union(*(needed - self._told(each) for each in accesses))
        # Threads along an axis that the kernel never asks about would repeat each other.
        return untold <= self.unasked and self.assumptions.assume({_EXTENTS[each]: (0, 1) for each in untold})

    def _expanded(self, node: ast.expr, site: _Nesting) -> ast.expr:
        """In terms of registers, arguments and the counters of the loops around, as far as that goes."""

        def expand(part: ast.AST) -> ast.expr | None:
            if isinstance(part, ast.BinOp) and isinstance(part.op, ast.Sub) and literal(part.right):
                match self._expanded(part.left, site):  # As in `i - 1`, where `i = t + 1`.
                    case ast.BinOp(a, ast.Add(), b) if literal(b) == literal(part.right):
                        return a
            if not isinstance(part, ast.Name) or not (own := self.definitions.get(part.id)):
                return _in_registers(part)
            value = self._expanded(own.statement.value, own)  # type: ignore[attr-defined]
            is_current = own.loops == site.loops[: len(own.loops)] and own.branches <= site.branches
            return value if self._is_fixed(value, self._counters(own) if is_current else ()) else part

        return rewrite(node, expand)

    def _is_fixed(self, node: ast.expr, counters: Iterable[str] = ()) -> bool:
        """Whether it has one value in each thread, given those counters."""
        loaded = set().union(*map(self.program.loaded_by, ast.walk(node)))
        is_shared = re.search("sync|activemask|atomic", text(node))
        return not (names_in(node) & self.variables - set(counters) or loaded & self.changing or is_shared)

    def _is_uniform(self, node: ast.expr) -> bool:
        return self._is_fixed(node) and not re.search("Idx|lane", text(node))

    def _counters(self, site: _Nesting) -> dict[str, ast.For]:
        loops = [loop for loop in site.loops if isinstance(loop, ast.For)]
        return {text(loop.target): loop for loop in loops if text(loop.target) not in assigned_in(loop.body)}

    def _index(self, access: _Use) -> list[ast.expr]:
        return [self._expanded(part, access.site) for part in indices(access.element.slice)]

    def _bounds(self, loop: ast.For, site: _Nesting) -> list[ast.expr]:
        return [self._expanded(bound, site) for bound in range_of(loop)]

    def _pattern(self, access: _Use) -> str:
        """The index, with each counter's range in its place."""
        counters = self._counters(access.site)

        def ranged(node: ast.AST) -> ast.expr | None:
            if not isinstance(node, ast.Name) or node.id not in counters:
                return None
            return ast.Call(name("range"), self._bounds(counters[node.id], access.site), [])

        return text(ast.Tuple(rewrite(self._index(access), ranged)))

    def _told(self, access: _Use) -> set[str]:
        """The expressions whose values can be worked out from the index."""
        parts, site, counters = self._index(access), access.site, self._counters(access.site)
        for part in parts:  # Grows as it goes.
            match part:
                case ast.Name(counter) if counter in counters:
                    start, _, step = self._bounds(counters[counter], site)
                    parts += [start] if self._is_below(start, step, site) else []
                case ast.BinOp(a, ast.Add(), b):
                    for high, low in ((a, b), (b, a)):
                        if (offset := self.program.constant(low)) is not None:
                            parts += [high] if offset >= 0 else []  # A negative index would wrap around.
                            continue
                        for count, size in _factors(high):
                            parts += [count, low] if self._is_below(low, size, site) else []
                case ast.BinOp(_, ast.Mult()):
                    parts += [n for n, size in _factors(part) if (self.program.constant(size) or 0) > 0]
                case ast.BinOp(whole, ast.FloorDiv(), size) if self._is_uniform(size):
                    parts += [whole] if text(ast.BinOp(whole, ast.Mod(), size)) in map(text, parts) else []
        return set(map(text, parts))

    def _is_below(self, value: ast.expr, size: ast.expr, site: _Nesting) -> bool:
        """Whether 0 <= value < size, with one size in all threads."""
        if not self._is_uniform(size):
            return False
        if extent := _EXTENTS.get(text(value)):
            most = self.program.constant(size)
            return text(size) == extent or (most is not None and self.assumptions.assume({extent: (0, most)}))
        match value:
            case ast.Name(counter) if loop := self._counters(site).get(counter):
                return self._counts_up(loop, site) and text(self._bounds(loop, site)[1]) == text(size)
            case ast.BinOp(_, ast.Mod(), divisor):
                return text(divisor) == text(size)
            case ast.BinOp(a, ast.Add(), b):
                return any(
                    text(width) == text(other)
                    and self._is_below(n, count, site)
                    and self._is_below(low, width, site)
                    for high, low in ((a, b), (b, a))
                    for n, width in _factors(high)
                    for count, other in _factors(size)
                )
        return False

    def _counts_up(self, loop: ast.For, site: _Nesting) -> bool:
        """Whether the counter is surely never negative."""
        start, _, step = self._bounds(loop, site)
        return all(
            re.fullmatch(r"(cuda\.\w+\.[xyz]|\d+|[ +*()])+", text(bound))
            or (self.program.constant(bound) or -1) >= 0
            for bound in (start, step)
        )

    def _tells_turns(self, access: _Use) -> bool:
        counters, told = self._counters(access.site), self._told(access)
        are_told = (each in told and self._counts_up(loop, access.site) for each, loop in counters.items())
        return len(counters) == len(access.site.loops) and all(are_told)

    def _differ(self, first: _Use, second: _Use) -> bool:
        pairs = zip(map(text, self._index(first)), map(text, self._index(second)), strict=False)
        return any(a.isdigit() and b.isdigit() and a != b for a, b in pairs)

    def _never_meet(self, first: _Use, second: _Use) -> bool:
        apart = any((branch, not taken) in second.site.branches for branch, taken in first.site.branches)
        alike = list(map(text, self._index(first))) == list(map(text, self._index(second)))
        return self._differ(first, second) or (apart and alike and first.site.loops == second.site.loops)


def _factors(node: ast.expr) -> list[tuple[ast.expr, ast.expr]]:
    """A product's two factors, in both orders."""
    is_product = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)
    return [(node.left, node.right), (node.right, node.left)] if is_product else []  # type: ignore[attr-defined]
