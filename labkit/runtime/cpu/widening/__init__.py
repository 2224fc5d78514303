"""Widening: one thread's LLVM code in, and out comes code that runs a warp as one vector.

`reading` and `preparing` give a graph whose bounds checks are guards. `flow` orders its blocks, and `shapes`
finds which values are uniform or affine. `control` then writes the warp's function, with `arithmetic`,
`memory`, `atomics` and `waits` for the instructions.
"""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from labkit.runtime.cpu.warps import LANES, WarpLayout
from labkit.runtime.cpu.widening.control import Widener
from labkit.runtime.cpu.widening.costs import refuse_if_slower
from labkit.runtime.cpu.widening.graph import Refusal, Value
from labkit.runtime.cpu.widening.invariants import Invariants
from labkit.runtime.cpu.widening.local_arrays import place_local_arrays
from labkit.runtime.cpu.widening.narrowing import defer_long_checks, narrow_addresses
from labkit.runtime.cpu.widening.preparing import drop_unused, prepare
from labkit.runtime.cpu.widening.reading import read
from labkit.runtime.cpu.widening.shapes import Affine, Shapes, trailing_zeros
from labkit.runtime.cpu.widening.warp import Abilities, Spread

__all__ = ["Abilities", "Refusal", "Spread", "Widened", "widen"]
_GLOBAL = r'@(?:"[^"]*"|[-\w.$]+)'


class Widened(NamedTuple):
    """`imports` are the globals that its `modules` name. A line is a site's number, if known."""

    modules: list[str]
    imports: set[str]
    invariant_words: int
    suspends: bool
    may_split: bool
    counts_votes: bool
    frame_bytes: int
    local_bytes: int
    lane_by_lane: list[tuple[int | None, str]]
    accesses: list[tuple[int | None, str, Spread]]


def _positions(layout: WarpLayout) -> dict[Value | str, Affine]:
    shapes: dict[Value | str, Affine] = {"rank": Affine(tuple(range(LANES)), zeros=trailing_zeros(LANES))}
    inner = 1
    for axis, extent in zip("xyz", layout.tile or (), strict=False):
        offsets = tuple(lane // inner % extent for lane in range(LANES))
        inner *= extent
        # A warp that goes on along a later axis holds whole rows.
        shapes[axis] = Affine(offsets, zeros=64 if inner < LANES else trailing_zeros(extent))
    return shapes


def _with_variables_declared(text: str) -> str:
    declared = re.findall(rf"^(?:de(?:clare|fine) [^@]*)?({_GLOBAL})", text, re.MULTILINE)
    unknown = set(re.findall(_GLOBAL, text)).difference(declared)
    return "".join(f"{name} = external global i8\n" for name in sorted(unknown)) + text


def widen(
    function: str,
    layout: WarpLayout,
    abilities: Abilities,
    pure: Collection[str],
    lines: Mapping[str, int],
    pause: int,
) -> Widened:
    """`function` is optimised, with its loops in LLVM's simplified and LCSSA forms. May raise `Refusal`."""
    flow = prepare(read(function, pure, lines))
    places, local_bytes = place_local_arrays(flow.order)
    given = _positions(layout)
    for array, place in places.items():
        given[array] = Affine(tuple(lane * place.step for lane in range(LANES)))
    shapes = Shapes(flow, given)
    refuse_if_slower(flow, shapes)
    if layout.has_small_arrays and narrow_addresses(flow.order, shapes):
        drop_unused(flow.order)
        shapes = Shapes(flow, given)
        defer_long_checks(flow.order, shapes)
    invariants = Invariants(flow.order)
    widener = Widener(flow, shapes, places, invariants, abilities, layout.all_full, pause)
    functions, code = [widener.assembly(), invariants.finish()], widener.code
    names = set(re.findall(_GLOBAL, "".join(functions)))
    return Widened(
        [_with_variables_declared(text) for text in functions],
        names,
        len(invariants.words),
        bool(widener.suspending),
        widener.may_split,
        widener.counts_votes,
        code.frame_bytes + -code.frame_bytes % 64,
        local_bytes,
        code.serial,
        code.accesses,
    )
