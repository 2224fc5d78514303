"""Proving that each element of an output is written once.

Only the last store to an element deserves its gradient. Where this proof fails, the backward finds that
store as it runs, which costs an atomic for each.
"""

import ast
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from labkit.derivatives.analysis import Analysis
from labkit.derivatives.program import Store, store_in
from labkit.derivatives.syntax import Block, expression, indices, names_in, rewrite, statements_in, text

_POSITIONS = {
    **{f"cuda.grid({count})[{axis}]": axis for count in (2, 3) for axis in range(count)},
    **{
        sum_.format(product.format(f"cuda.blockIdx.{x}", f"cuda.blockDim.{x}"), f"cuda.threadIdx.{x}"): axis
        for axis, x in enumerate("xyz")
        for product in ("{0} * {1}", "{1} * {0}")
        for sum_ in ("{0} + {1}", "{1} + {0}")
    },
    "cuda.grid(1)": 0,
}
_ASKS_ABOUT = {1: "", 2: r"cuda\.(grid\(2\)|\w+\.y)", 3: r"cuda\.(grid\(3\)|\w+\.z)"}


class _Site(NamedTuple):
    store: Store
    loops: tuple[Any, ...]
    branches: frozenset[tuple[ast.If, bool]]


def written_more_than_once(analysis: Analysis, outputs: list[str]) -> tuple[set[str], int]:
    """The outputs where one store may overwrite another, and the most axes that the grid may have."""
    proof, doubtful, axes = _Proof(analysis), set(), 3
    sites = list(_sites(analysis.program.body, (), frozenset()))
    for output in outputs:
        own = [site for site in sites if output in analysis.roots_of(site.store.array)]
        if not any(site.store.how == "set" for site in own):
            continue
        apart = all(itertools.starmap(proof.never_meet, itertools.combinations(own, 2)))
        if apart and all(text(site.store.array) == output and proof.has_own_elements(site) for site in own):
            axes = proof.axes
        else:
            doubtful.add(output)
    for roots in list(analysis.roots.values()) * len(outputs):  # One view may show any of several outputs.
        doubtful |= roots & set(outputs) if roots & doubtful else set()
    return doubtful, axes


def with_threads_reversed(body: Block) -> Block:
    """The last thread does the first one's work, and so on.

    Where threads race to store to one element, the last to run wins. On one CPU core that is the last thread,
    which this makes the first to claim the element's gradient.
    """

    def mirrored(node: Any) -> Any:
        path = text(node) if isinstance(node, ast.Attribute | ast.Call | ast.Subscript) else ""
        if re.fullmatch(r"cuda\.(grid\(1\)|grid\(.\)\[.\]|(thread|block)Idx\..)", path):
            size = (
                path.replace("grid", "gridsize")
                .replace("blockIdx", "gridDim")
                .replace("threadIdx", "blockDim")
            )
            return expression(f"{size} - 1 - {path}")
        return None

    return body if any("cuda.lane" in text(statement) for statement in body) else rewrite(body, mirrored)


def _sites(block: Block, loops: tuple[Any, ...], branches: frozenset[tuple[ast.If, bool]]) -> Iterator[_Site]:
    for statement in block:
        if isinstance(statement, ast.If):
            yield from _sites(statement.body, loops, branches | {(statement, True)})
            yield from _sites(statement.orelse, loops, branches | {(statement, False)})
        elif isinstance(statement, ast.For | ast.While):
            yield from _sites(statement.body, (*loops, statement), branches)
        elif store := store_in(statement):
            yield _Site(store, loops, branches)


class _Proof:
    def __init__(self, analysis: Analysis) -> None:
        self.program = analysis.program
        source = "\n".join(map(text, self.program.body))
        # The axes that the kernel asks about. Threads along any other would repeat each other's stores.
        self.axes = max(count for count in (1, 2, 3) if re.search(_ASKS_ABOUT[count], source))
        counts = Counter(name for name, _ in analysis.assignments)
        # The variables that depend only on the thread's position and the arguments' sizes.
        self.definitions: dict[str, ast.expr] = {}
        for name, value in analysis.assignments:
            value = self._expanded(value)
            if counts[name] == 1 and names_in(value) <= {
                "cuda",
                *self.program.parameters,
                *self.program.globals,
            }:
                self.definitions[name] = value

    def _expanded(self, node: ast.expr) -> ast.expr:
        return rewrite(
            node, lambda part: self.definitions.get(part.id) if isinstance(part, ast.Name) else None
        )

    def has_own_elements(self, site: _Site) -> bool:
        """Whether the index tells which thread stored, and in which turn of each loop."""
        told = self._told(site)
        axes = {_POSITIONS[part] for part in told if part in _POSITIONS}
        for loop in site.loops:
            counters = [text(each.target) for each in statements_in([loop]) if isinstance(each, ast.For)]
            if isinstance(loop, ast.While) or counters[0] not in told or counters[0] in counters[1:]:
                return False
            start, step = self._start_and_step(loop)
            if (
                start in _POSITIONS
                and _POSITIONS.get(step.replace("gridsize", "grid", 1)) == _POSITIONS[start]
            ):
                if "gridsize" in step:  # A grid-stride loop.
                    axes.add(_POSITIONS[start])
            elif not (start.isdigit() and step.isdigit()):  # A negative index would wrap around.
                return False
        return axes >= set(range(self.axes))

    def _start_and_step(self, loop: Any) -> tuple[str, str]:
        bounds = [text(self._expanded(bound)) for bound in loop.iter.args]
        return bounds[0] if len(bounds) > 1 else "0", bounds[2] if len(bounds) > 2 else "1"

    def _told(self, site: _Site) -> set[str]:
        """The expressions whose values can be worked out from the index."""
        parts = [self._expanded(part) for part in indices(site.store.index)]
        counts = {
            text(loop.target): text(self._expanded(loop.iter.args[0]))
            for loop in site.loops
            if hasattr(loop, "iter") and len(loop.iter.args) == 1
        }
        for part in parts:  # Grows as it goes.
            match part:
                case ast.BinOp(ast.BinOp(a, ast.Mult(), b), ast.Add(), ast.Name(low) as c) if low in counts:
                    for high, size in [(a, b), (b, a)]:  # high * size + c, with c in range(size)
                        parts += [high, c] if text(size) == counts[low] and self._is_uniform(size) else []
                case ast.BinOp(whole, ast.FloorDiv(), size) if self._is_uniform(size):
                    if text(ast.BinOp(whole, ast.Mod(), size)) in map(text, parts):
                        parts.append(whole)
        return set(map(text, parts))

    def _is_uniform(self, node: ast.expr) -> bool:
        return names_in(node) <= {*self.program.parameters, *self.program.globals}

    def never_meet(self, first: _Site, second: _Site) -> bool:
        one, other = (
            [text(self._expanded(part)) for part in indices(site.store.index)] for site in (first, second)
        )
        if any(a.isdigit() and b.isdigit() and a != b for a, b in zip(one, other, strict=False)):
            return True
        apart = any((branch, not taken) in second.branches for branch, taken in first.branches)
        return apart and one == other and first.loops == second.loops
