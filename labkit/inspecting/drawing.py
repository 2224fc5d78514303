"""Pictures of a trace: threads against elements, and one warp's request over its sectors."""

import base64
import io
import math
from collections import defaultdict
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import MaxNLocator

from labkit.inspecting.display import counted
from labkit.inspecting.problems import Problem
from labkit.inspecting.records import WARP_SIZE, Recording
from labkit.inspecting.sectors import SECTOR_BYTES, Request

COLOURS = {"load": "#0072b2", "store": "#e69f00", "atomic": "#009e73"}
LABELS = {"load": "read", "store": "written", "atomic": "atomic"}
FAULT, RACE, UNWRITTEN, UNUSED, INK, MUTED = "#c1121f", "#f6c9cd", "#d9d9d9", "#f0f0f0", "#222222", "#666666"
DOTS_PER_INCH, SHOWN_DOTS_PER_INCH = 135, 90
PANELS_PER_ROW = 4


class Picture(Figure):
    """A figure that shows itself in a notebook without pyplot."""

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        file = io.BytesIO()
        self.savefig(file, format="png", dpi=DOTS_PER_INCH, facecolor="white")
        data = {"image/png": base64.b64encode(file.getvalue()).decode(), "text/plain": repr(self)}
        return data, {"image/png": {"width": round(self.get_figwidth() * SHOWN_DOTS_PER_INCH)}}


def _picture(title: str, width: float, height: float) -> Picture:
    figure = Picture(figsize=(width, height), dpi=DOTS_PER_INCH, facecolor="white", layout="constrained")
    figure.suptitle(title, color=INK, fontsize=11, parse_math=False)
    return figure


def draw_accesses(kernel: str, recording: Recording, problems: list[Problem], arrays: list[str]) -> Figure:
    columns = min(len(arrays), PANELS_PER_ROW)
    rows = math.ceil(len(arrays) / columns)
    title = f"{kernel}: which thread touched which element (traced in Python)"
    figure = _picture(title, min(10, 4.5 + 2 * columns), 0.9 + 2.7 * rows)
    panels = figure.subplots(rows, columns, sharey=True, squeeze=False).ravel()
    touched: dict[tuple[str, str], set[tuple[int, int]]] = defaultdict(set)
    for access in recording.accesses:
        touched[access.array, access.kind].add((access.element, access.thread))
    legend: dict[str, Any] = {}
    for panel, name in zip(panels, arrays, strict=False):
        by_kind = {kind: touched[name, kind] for kind in COLOURS if touched[name, kind]}
        legend |= _draw_array(panel, recording, name, by_kind, [p for p in problems if p.array == name])
    for panel in panels[len(arrays) :]:
        panel.set_visible(False)
    for panel in panels[::columns]:
        panel.set_ylabel("thread (lines separate blocks)", fontsize=9, color=INK)
    if legend:
        figure.legend(
            list(legend.values()),
            list(legend),
            loc="outside lower center",
            ncols=6,
            frameon=False,
            fontsize=9,
        )
    return figure


def _draw_array(
    panel: Any, recording: Recording, name: str, by_kind: dict[str, set], problems: list[Problem]
) -> dict[str, Any]:
    """Draw one panel and return its legend entries."""
    shape, blocks = recording.shapes[name], math.prod(recording.blocks)
    size, threads = math.prod(shape), blocks * recording.block_size
    # A wild index is drawn just outside the array, where it cannot squash the rest.
    margin = max(4, size // 2)
    bad = [
        (min(max(b.element, -margin), size + margin), b.thread)
        for b in recording.bad_indices
        if b.array == name
    ]
    low, high = min([0, *(x for x, _ in bad)]), max([size - 1, 0, *(x for x, _ in bad)])
    side = min(9.0, max(1.6, 130 / max(high - low + 1, threads)))  # In points.
    legend: dict[str, Any] = {}

    for problem in problems:
        if problem.kind == "never written" or problem.kind.endswith("race"):
            label, colour = (
                ("never written", UNWRITTEN) if problem.kind == "never written" else ("race", RACE)
            )
            panel.broken_barh(_runs(problem.elements), (-0.5, threads), color=colour, linewidth=0.5)
            legend[label] = Patch(color=colour)
    for layer, (kind, points) in enumerate(by_kind.items()):
        # Later kinds are smaller, so an element both read and written shows both colours.
        x, y = np.array(sorted(points)).T
        panel.scatter(
            x, y, s=(side * 0.6**layer) ** 2, marker="s", color=COLOURS[kind], linewidths=0, zorder=3
        )
        legend[LABELS[kind]] = Patch(color=COLOURS[kind])
    if bad:
        panel.scatter(*np.array(sorted(set(bad))).T, s=max(side, 4) ** 2, marker="x", color=FAULT, zorder=4)
        legend["bad index"] = Line2D([], [], marker="x", color=FAULT, linestyle="none")
        for edge in (-0.5, size - 0.5):
            panel.axvline(edge, color=MUTED, linewidth=0.8, linestyle="--")
    if blocks <= 32:
        for block in range(1, blocks):
            panel.axhline(block * recording.block_size - 0.5, color="#bbbbbb", linewidth=0.7)

    across, down = 0.5 + 0.02 * (high - low), 0.5 + 0.02 * threads
    panel.set(xlim=(low - across, high + across), ylim=(threads - 1 + down, -down), facecolor="white")
    shared = ", shared" if name in recording.shared else ""
    panel.set_title(f"{name} {shape}{shared}", fontsize=10, color=INK, parse_math=False)
    panel.set_xlabel("element" if len(shape) < 2 else "element, row by row", fontsize=9, color=INK)
    panel.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    panel.yaxis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 4, 8], min_n_ticks=1))
    panel.tick_params(color=MUTED, labelcolor=INK, labelsize=9)
    panel.spines[["top", "right"]].set_visible(False)
    panel.spines[["left", "bottom"]].set_color(MUTED)
    return legend


def _runs(elements: Any) -> list[tuple[float, int]]:
    """Sorted elements as (left edge, width) of each unbroken run."""
    parts = np.split(np.asarray(elements), np.flatnonzero(np.diff(elements) > 1) + 1)
    return [(part[0] - 0.5, len(part)) for part in parts]


def draw_request(request: Request, block_size: int) -> Figure:
    first, sectors = request.accesses[0], request.sectors
    colour, touched = COLOURS[first.kind], len(sectors) * SECTOR_BYTES
    title = (
        f"One warp's {first.kind} on {first.array}: {counted(len(sectors), 'sector')} touched, "
        f"{request.used:,} of their {touched:,} bytes used (counted, not measured)"
    )
    figure = _picture(title, 10, 2.7)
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
        lanes, np.ones(WARP_SIZE), s=170, facecolors="white", edgecolors=MUTED, linewidths=0.8, zorder=3
    )
    for lane, x in enumerate(lanes):
        panel.text(x, 1, str(lane), ha="center", va="center", fontsize=7, color=INK, zorder=4)
    for access in request.accesses:
        x = start + left[access.address // SECTOR_BYTES] + access.address % SECTOR_BYTES
        panel.add_patch(Rectangle((x, 0), access.size, 0.25, facecolor=colour, zorder=2))
        lane = access.thread % block_size % WARP_SIZE
        panel.plot([lanes[lane], x + access.size / 2], [1, 0.25], color=colour, linewidth=0.8)

    caption: dict[str, Any] = {"ha": "center", "fontsize": 9, "color": MUTED, "parse_math": False}
    panel.text(width / 2, 1.13, f"threads of warp {request.warp}, at {first.site}"[:130], **caption)
    panel.text(width / 2, -0.13, "32-byte sectors; the coloured bytes are the ones asked for", **caption)
    panel.set(xlim=(-0.01 * width, 1.01 * width), ylim=(-0.18, 1.25))
    return figure
