"""Pictures of a trace for the puzzles: who wrote each element, and how values moved between barriers."""

import math
from collections import defaultdict
from typing import Any

from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from labkit.lessons.pictures.canvas import canvas
from labkit.widgets import figures
from labkit.widgets.figures import WIDTH

_BLOCK_COLOURS = ("#bfdcf0", "#fbdca6", "#b5e3d3", "#efcde0", "#d3cdf0", "#e3e3b0")
_IDLE, _WRITTEN = "#f0f0f0", _BLOCK_COLOURS[1]


def _cell(axes: Any, x: float, y: float, colour: str, label: object, height: float = 1) -> None:
    axes.add_patch(Rectangle((x, y), 1, height, facecolor=colour, edgecolor="white", linewidth=1.5))
    axes.text(x + 0.5, y + height / 2, label, ha="center", va="center", color=figures.INK, size=10)


def writers_figure(trace: Any, array: str, block_size: int, wrap: int = 20) -> Figure:
    """The array as a grid. A cell has the colour of the block that wrote it, and the number of the thread."""
    if array not in trace.shapes:
        raise ValueError(f"There is no array called {array}.")
    shape = trace.shapes[array]
    size, width = math.prod(shape), shape[-1] if len(shape) > 1 else min(wrap, shape[0])
    height = math.ceil(size / width)
    writers = {a.element: a.thread for a in trace.accesses if a.array == array and a.kind != "load"}
    title = f"Who wrote each element of {array}: the thread's number within its block"
    figure, axes = canvas((WIDTH, 0.9 + 0.33 * height), title, xlim=(0, width), ylim=(height, 0), aspect=1)
    blocks = {}
    for element in range(size):
        colour, label = _IDLE, ""
        if element in writers:
            block, label = divmod(writers[element], block_size)
            colour = blocks[block] = _BLOCK_COLOURS[block % len(_BLOCK_COLOURS)]
        _cell(axes, element % width, element // width, colour, label)
    legend = [Patch(color=colour, label=f"block {block}") for block, colour in sorted(blocks.items())]
    figure.legend(handles=legend, loc="outside lower center", ncols=6, frameon=False, fontsize=10)
    return figure


def rounds_figure(trace: Any, block_size: int, arrays: tuple[str, ...] = ()) -> Figure:
    """The first block's shared memory (or `arrays`), once for each stretch between barriers that changes it.

    A line joins a cell that a thread read to the cell that it wrote next.
    """
    names = set(arrays or trace.shared)
    writers: dict[int, dict[int, int]] = defaultdict(dict)  # Barriers passed -> cell -> thread.
    links, pending = set(), defaultdict(set)
    for access in trace.accesses:
        if access.thread < block_size and access.array in names:
            # Two buffers that take turns are drawn on top of each other.
            cell = access.element % trace.shapes[access.array][-1]
            if access.kind == "load":
                pending[access.thread].add(cell)
            else:
                writers[access.barriers][cell] = access.thread
                links |= {(access.barriers, source, cell) for source in pending.pop(access.thread, ())}
    if not writers:
        raise ValueError("The first block wrote nothing to draw.")
    if any(passed == min(writers) for passed, _, _ in links):
        writers[-1] = {}  # What the array held before.
    rows = {passed: row for row, passed in enumerate(sorted(writers))}
    width = max(block_size, *(1 + cell for cells in writers.values() for cell in cells))
    what = ", ".join(sorted(names))
    title = f"{what} in block 0: numbers are the threads that wrote, lines are what they read"
    figure, axes = canvas((WIDTH, 0.35 + 0.62 * len(rows)), title)
    for passed, row in rows.items():
        label = {-1: "at the start", 0: "before any barrier"}.get(passed, f"after barrier {passed}")
        axes.text(-0.2, row + 0.22, label, ha="right", va="center", color=figures.INK, size=10)
        for cell in range(width):
            thread = writers[passed].get(cell, "")
            _cell(axes, cell, row, _IDLE if thread == "" else _WRITTEN, thread if width <= 20 else "", 0.44)
    lines = [[(source + 0.5, rows[at] - 0.56), (cell + 0.5, rows[at])] for at, source, cell in links]
    axes.add_collection(LineCollection(lines, colors=figures.BLUE, linewidths=1.1))
    axes.set(xlim=(0, width), ylim=(len(rows) - 0.5, -0.05))
    return figure


def workload_figure(trace: Any) -> Figure:
    """How many values each thread read from global memory."""
    reads = trace.counts(kind="load")
    title = f"One thread makes {reads.most:,} of the launch's {reads.total:,} reads (counted, not timed)"
    figure, axes = figures.new_figure(size=(WIDTH, 2.3), title=title)
    bars = axes.bar(range(len(reads.per_thread)), reads.per_thread, color=figures.BLUE)
    axes.bar_label(
        bars, [f"{count:,}" if count else "" for count in reads.per_thread], size=figures.FONT_SIZE
    )
    axes.set(xlabel="thread", ylabel="global reads", ylim=(0, 1.15 * reads.most))
    return figure


def precision_figure(lines: list[tuple[str, list[str]]]) -> Figure:
    """Source lines, each beside the floating types of what it computes."""
    figure, axes = canvas((WIDTH, 0.5 + 0.26 * len(lines)), "The type that each line computes in")
    for row, (source, types) in enumerate(lines):
        widest = max(types, default="")
        colour = {"": "white", "float64": _WRITTEN}.get(widest, _BLOCK_COLOURS[0])
        axes.add_patch(Rectangle((0, row), 1, 1, facecolor=colour, edgecolor="white"))
        style = {"va": "center", "color": figures.INK, "size": 10, "parse_math": False, "clip_on": True}
        axes.text(0.01, row + 0.5, source, family="monospace", **style)
        axes.text(0.99, row + 0.5, widest, ha="right", **style)
    axes.set(xlim=(0, 1), ylim=(len(lines), 0))
    return figure
