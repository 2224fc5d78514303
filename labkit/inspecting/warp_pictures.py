"""Pictures of one warp: a request over its sectors or its banks, and the ways that its lanes went."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import MaxNLocator

from labkit.inspecting.display import counted
from labkit.inspecting.picture import COLOURS, FAULT, INK, MUTED, UNUSED, add_legend, picture
from labkit.inspecting.records import WARP_SIZE
from labkit.inspecting.requests import BANKS, SECTOR_BYTES, WarpRequest
from labkit.runtime import Site

_CAPTION: dict[str, Any] = {"ha": "center", "fontsize": 10, "color": MUTED, "parse_math": False}
_WAYS = {"did not come to this test": UNUSED, "went the other": "#cc79a7", "went one way": "#56b4e9"}


def draw_sectors(request: WarpRequest) -> Figure:
    first, sectors = request.accesses[0], request.sectors
    colour, touched = COLOURS[first.kind], len(sectors) * SECTOR_BYTES
    title = (
        f"One warp's {first.kind} on {first.array}: {counted(len(sectors), 'sector')} touched, "
        f"{request.used:,} of their {touched:,} bytes used"
    )
    figure = picture(title, 2.6)
    panel = figure.subplots()
    panel.set_axis_off()

    gap = SECTOR_BYTES // 2
    left = {sectors[0]: 0.0}
    for before, sector in zip(sectors, sectors[1:], strict=False):
        left[sector] = left[before] + SECTOR_BYTES + (gap if sector > before + 1 else 0)
    extent = left[sectors[-1]] + SECTOR_BYTES
    width = max(extent, 8 * SECTOR_BYTES)
    start = (width - extent) / 2
    for sector in sectors[1:]:
        if sector - 1 not in left:
            panel.text(
                start + left[sector] - gap / 2, 0.14, "..", ha="center", va="center", fontsize=8, color=MUTED
            )
    for x in left.values():
        panel.add_patch(Rectangle((start + x, 0), SECTOR_BYTES, 0.25, facecolor=UNUSED))
        panel.add_patch(
            Rectangle((start + x, 0), SECTOR_BYTES, 0.25, fill=False, color=INK, linewidth=0.8, zorder=3)
        )

    lanes = (np.arange(WARP_SIZE) + 0.5) * width / WARP_SIZE
    panel.scatter(
        lanes, np.ones(WARP_SIZE), s=190, facecolors="white", edgecolors=MUTED, linewidths=0.8, zorder=3
    )
    for lane, x in enumerate(lanes):
        panel.text(x, 1, str(lane), ha="center", va="center", fontsize=8, color=INK, zorder=4)
    for lane, access in zip(request.lanes, request.accesses, strict=True):
        x = start + left[access.address // SECTOR_BYTES] + access.address % SECTOR_BYTES
        panel.add_patch(Rectangle((x, 0), access.size, 0.25, facecolor=colour, zorder=2))
        panel.plot([lanes[lane], x + access.size / 2], [1, 0.25], color=colour, linewidth=0.8)

    panel.text(width / 2, 1.15, _caption(request), **_CAPTION)
    below = "32-byte sectors, with the bytes asked for in colour (counted, not measured)"
    panel.text(width / 2, -0.16, below, **_CAPTION)
    panel.set(xlim=(-0.01 * width, 1.01 * width), ylim=(-0.2, 1.3))
    return figure


def draw_banks(request: WarpRequest) -> Figure:
    first, passes = request.accesses[0], sum(request.passes)
    cost = counted(request.conflicts, "conflict") if request.conflicts else "no conflict"
    title = f"One warp's {first.kind} on {first.array}: {passes} pass{'es' * (passes > 1)}, {cost} (counted)"
    figure = picture(title, 1.6 + 0.25 * min(passes, 4) + 0.14 * max(passes - 4, 0))
    panel = figure.subplots()
    top = 0
    for part, height in zip(request.bank_queues, request.passes, strict=True):
        for bank, queue in part.items():
            for depth, lanes in enumerate(queue):
                colour = FAULT if depth else COLOURS["load"]
                panel.add_patch(Rectangle((bank - 0.5, top + depth + 0.5), 1, 1, fc=colour, ec="white"))
                label = str(lanes[0]) if len(lanes) == 1 else "*"
                panel.text(bank, top + depth + 1, label, ha="center", va="center", fontsize=8, color="white")
        top += height
    panel.set(xlim=(-0.5, BANKS - 0.5), ylim=(passes + 0.5, 0.5), xticks=range(0, BANKS, 4), facecolor=UNUSED)
    panel.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    panel.set_title(_caption(request), **_CAPTION)
    _label(panel, "bank. Each cell names its lane; * is several lanes that share a word", "pass")
    waiting = {"waits for its bank": Patch(color=FAULT)} if request.conflicts else {}
    add_legend(figure, {"served at once": Patch(color=COLOURS["load"])} | waiting)
    return figure


def draw_branches(title: str, ways: np.ndarray, sites: Sequence[Site]) -> Figure:
    """`ways` has a row for each test and a column for each lane: 0 or 1, or -1 if the lane was not there."""
    figure = picture(title, 1.3 + 0.23 * len(ways))
    panel = figure.subplots()
    edges = np.arange(WARP_SIZE + 1) - 0.5, np.arange(len(ways) + 1) - 0.5
    colours = ListedColormap(list(_WAYS.values()))
    panel.pcolormesh(*edges, ways, cmap=colours, vmin=-1, vmax=1, edgecolors="white", linewidth=1)
    labels = [f"{site.line}: {textwrap.shorten(site.source, 36, placeholder=' ...')}" for site in sites]
    panel.set_yticks(range(len(ways)), labels, parse_math=False)
    panel.set(ylim=(len(ways) - 0.5, -0.5), xticks=range(0, WARP_SIZE, 4))
    _label(panel, "lane. Tests run downwards, and red ones diverge", "")
    for label, row in zip(panel.get_yticklabels(), ways, strict=True):
        label.set_color(FAULT if {0, 1} <= set(row) else INK)
    add_legend(figure, {name: Patch(color=colour) for name, colour in reversed(_WAYS.items())})
    return figure


def _caption(request: WarpRequest) -> str:
    return textwrap.shorten(f"warp {request.warp}, at {request.accesses[0].site}", 96, placeholder=" ...")


def _label(panel: Axes, across: str, down: str) -> None:
    panel.set_xlabel(across, fontsize=10, color=INK)
    panel.set_ylabel(down, fontsize=10, color=INK)
    panel.tick_params(length=0, labelcolor=INK, labelsize=10)
    panel.spines[:].set_visible(False)
