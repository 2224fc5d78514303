"""Counting the branches at which the threads of one warp go different ways."""

from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from labkit.inspecting.display import TextReport, counted, table
from labkit.inspecting.records import WARP_SIZE, Recording

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LINES_SHOWN, _DECISIONS_DRAWN = 8, 16


class Branches(NamedTuple):
    branches: int  # How often a warp came to the test of an `if` or a loop.
    divergent: int  # How often its threads then disagreed.

    @property
    def efficiency(self) -> float:
        """The share of branches on which the warp agreed, which NVIDIA's profiler calls branch efficiency."""
        return 1 - self.divergent / max(self.branches, 1)


class Divergence(TextReport):
    """Warp divergence, counted from a trace. A warp whose threads disagree runs both ways, in turn."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        threads, sites, taken, turns = recording.log.branches.T
        warps = recording.warp(threads)
        # A decision is one test, made by those lanes of one warp that come to it in the same turn.
        order = np.lexsort((turns, sites, warps))
        keys = np.stack((warps, sites, turns))[:, order]
        is_first = np.ones(len(order), bool)
        is_first[1:] = (keys[:, 1:] != keys[:, :-1]).any(0)
        self._decisions = np.empty_like(order)  # One for each row of `recording.log.branches`.
        self._decisions[order] = is_first.cumsum() - 1
        self._warps, self._sites, _ = keys[:, is_first]
        agreeing = np.bincount(self._decisions, taken)
        self._divergent = (agreeing > 0) & (agreeing < np.bincount(self._decisions))

    def total(self) -> Branches:
        return Branches(len(self._divergent), int(self._divergent.sum()))

    def figure(self) -> "Figure":
        """A picture of the ways that each lane went, in the warp that diverged most often."""
        from labkit.inspecting.warp_pictures import draw_branches

        if not len(self._divergent):
            raise ValueError(f"{self._recording.kernel} has no branch to draw.")
        recording = self._recording
        counts = np.bincount(self._warps, self._divergent * len(self._warps) + 1)  # Ties go to the busiest.
        warp = int(counts.argmax())
        own = self._warps[self._decisions] == warp
        decisions, (threads, _, taken, _) = self._decisions[own], recording.log.branches[own].T
        lanes = recording.lane(threads)
        order = np.array(_program_order(lanes.tolist(), decisions.tolist()))
        first = max(0, min(int(self._divergent[order].argmax()) - 2, len(order) - _DECISIONS_DRAWN))
        drawn = order[first : first + _DECISIONS_DRAWN]
        ways = np.full((len(drawn), WARP_SIZE), -1)
        for row, decision in zip(ways, drawn, strict=True):
            row[lanes[decisions == decision]] = taken[decisions == decision]
        title = f"{self._recording.kernel}: warp {warp} diverges at {self._divergent[order].sum():,} of its "
        title += counted(len(order), "test")
        if len(drawn) < len(order):
            title += f" (tests {first + 1} to {first + len(drawn)} shown)"
        return draw_branches(title, ways, [recording.log.sites[site] for site in self._sites[drawn]])

    def __repr__(self) -> str:
        total, sites = self.total(), self._recording.log.sites
        title = (
            f"{self._recording.kernel}: {total.divergent:,} of {total.branches:,} branches diverge "
            "(counted from a trace)"
        )
        made: Counter[str] = Counter()
        divergent: Counter[str] = Counter()
        for number in np.unique(self._sites):
            here = self._sites == number
            made[str(sites[number])] += int(here.sum())
            divergent[str(sites[number])] += int(self._divergent[here].sum())
        rows = [(f"{n:,}", f"{made[line]:,}", line) for line, n in divergent.most_common(_LINES_SHOWN) if n]
        if not rows:
            return title
        counts = table([("divergent", "of"), *(row[:2] for row in rows)], text_columns=0).splitlines()
        return "\n".join(
            [title, *map("  ".join, zip(counts, ["at", *(row[2] for row in rows)], strict=True))]
        )


def _program_order(lanes: list[int], decisions: list[int]) -> list[int]:
    """One warp's decisions in an order that agrees with every lane's own."""
    following: dict[int, int | None] = {-1: None}  # A linked list, from -1.
    latest: dict[int, int] = {}
    for lane, decision in zip(lanes, decisions, strict=True):
        if decision not in following:
            before = latest.get(lane, -1)
            following[decision], following[before] = following[before], decision
        latest[lane] = decision
    order = [-1]
    while (decision_after := following[order[-1]]) is not None:
        order.append(decision_after)
    return order[1:]
