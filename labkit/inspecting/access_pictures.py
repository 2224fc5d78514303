"""The picture of a whole launch: threads against elements, with a panel for each array."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from labkit.inspecting.picture import COLOURS, FAULT, INK, LABELS, MUTED, WIDTH, add_legend, picture
from labkit.inspecting.problems import Problem
from labkit.inspecting.records import Recording

BANDS = {"race": "#f6c9cd", "never written": "#d9d9d9", "uninitialised": "#ddd0f0"}


def draw_accesses(recording: Recording, problems: list[Problem], arrays: list[str]) -> Figure:
    columns = len(arrays) if len(arrays) <= 4 else 3
    rows = math.ceil(len(arrays) / columns)
    title = f"{recording.kernel}: which thread touched which element (traced on the CPU)"
    figure = picture(title, 0.9 + 2.7 * rows, min(WIDTH, 4.5 + 2 * columns))
    panels = figure.subplots(rows, columns, sharey=True, squeeze=False).ravel()
    touched: dict[tuple[str, str], set[tuple[int, int]]] = defaultdict(set)
    for access in recording.accesses:
        touched[access.array, access.kind].add((access.element, access.thread))
    legend: dict[str, Artist] = {}
    for panel, name in zip(panels, arrays, strict=False):
        by_kind = {kind: touched[name, kind] for kind in COLOURS if touched[name, kind]}
        legend |= _draw_array(panel, recording, name, by_kind, [p for p in problems if p.array == name])
    for panel in panels[len(arrays) :]:
        panel.set_visible(False)
    for panel in panels[::columns]:
        panel.set_ylabel("thread (lines separate blocks)", fontsize=10, color=INK)
    add_legend(figure, legend)
    return figure


def _draw_array(
    panel: Axes, recording: Recording, name: str, by_kind: dict[str, set], problems: list[Problem]
) -> dict[str, Artist]:
    """Draw one panel and return its legend entries."""
    shape, blocks = recording.shapes[name], math.prod(recording.blocks)
    size, threads = math.prod(shape), recording.thread_count
    # A wild index is drawn just outside the array, where it cannot squash the rest.
    margin = max(4, size // 2)
    bad = [
        (min(max(b.element, -margin), size + margin), b.thread)
        for b in recording.log.bad_indices
        if b.memory.name == name
    ]
    faults = {b.fault for b in recording.log.bad_indices if b.memory.name == name}
    low, high = min([0, *(x for x, _ in bad)]), max([size - 1, 0, *(x for x, _ in bad)])
    side = min(9.0, max(2.4, 110 / max(high - low + 1, threads)))  # In points.
    legend: dict[str, Artist] = {}

    for problem in problems:
        label = "race" if problem.kind.endswith("race") else problem.kind
        if colour := BANDS.get(label):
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
        x, y = np.array(sorted(set(bad))).T
        panel.scatter(x, y, s=max(side, 4) ** 2, marker="x", color=FAULT, zorder=4)
        legend["negative index" if faults == {"negative index"} else "bad index"] = Line2D(
            [], [], marker="x", color=FAULT, linestyle="none"
        )
        for edge in (-0.5, size - 0.5):
            panel.axvline(edge, color=MUTED, linewidth=0.8, linestyle="--")
    if blocks <= 32:
        for block in range(1, blocks):
            panel.axhline(block * recording.block_size - 0.5, color="#bbbbbb", linewidth=0.7)

    across, down = 0.5 + 0.02 * (high - low), 0.5 + 0.02 * threads
    panel.set(xlim=(low - across, high + across), ylim=(threads - 1 + down, -down), facecolor="white")
    shared = "\nin shared memory" if name in recording.shared else ""
    panel.set_title(f"{name} {shape}{shared}", fontsize=10, color=INK, parse_math=False)
    panel.set_xlabel("element" if len(shape) < 2 else "element, row by row", fontsize=10, color=INK)
    panel.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
    panel.yaxis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 4, 8], min_n_ticks=1))
    panel.tick_params(color=MUTED, labelcolor=INK, labelsize=10)
    panel.spines[["top", "right"]].set_visible(False)
    panel.spines[["left", "bottom"]].set_color(MUTED)
    return legend


def _runs(elements: Sequence[int]) -> list[tuple[float, int]]:
    """Sorted elements as (left edge, width) of each unbroken run."""
    parts = np.split(np.asarray(elements), np.flatnonzero(np.diff(elements) > 1) + 1)
    return [(part[0] - 0.5, len(part)) for part in parts]
