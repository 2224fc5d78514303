"""Diagrams for lesson 1 and the tour."""

import math

import numpy as np
from matplotlib.patches import Rectangle
from torch import Tensor

from labkit.lessons.pictures.canvas import canvas
from labkit.widgets.figures import BLUE, GREY, GRID, INK, MUTED, ORANGE, VERMILION, new_figure, show


def draw_lookup(table: Tensor, x: Tensor, values: Tensor) -> None:
    """The table as a broken line, and the looked-up values on it."""
    figure, axes = new_figure(size=(7.5, 2.6))
    knots, entries = np.linspace(0, 1, len(table)), table.tolist()
    reach = [min(-0.1, *x.tolist()), *knots, max(1.1, *x.tolist())]
    axes.plot(reach, [entries[0], *entries, entries[-1]], color=GREY, linewidth=1)
    axes.plot(knots, entries, "s", color=GREY, markersize=7, label="table entries")
    axes.plot(x.tolist(), values.tolist(), "o", color=BLUE, markersize=5, label="lookup(table, x)")
    axes.set(xlabel="position x", ylabel="value")
    figure.legend(loc="outside right center", frameon=False)
    show(figure, "A table and the values looked up in it")


def draw_threads(count: int, threads: int) -> None:
    """The blocks that cover `count` elements, with an arrow from each thread to its element."""
    blocks, gap = math.ceil(count / threads), 0.5
    figure, axes = canvas((8, 2.3), xlim=(-2.4, blocks * (threads + gap) - 0.8), ylim=(-0.1, 3.1))
    centred = {"ha": "center", "va": "center"}
    for block in range(blocks):
        left = block * (threads + gap)
        axes.add_patch(Rectangle((left - 0.55, 1.5), threads + 0.1, 1.5, color=GRID))
        axes.text(left + (threads - 1) / 2, 2.72, f"block {block}", color=INK, **centred)
    for i in range(blocks * threads):
        x, spare = i + gap * (i // threads), i >= count
        colour = VERMILION if spare else BLUE
        axes.scatter(x, 2, s=420, color=colour, zorder=2)
        axes.text(x, 2, str(i), color="white", **centred)
        axes.annotate("", (x, 0.75), (x, 1.7), arrowprops={"arrowstyle": "->", "color": colour})
        if spare:
            axes.text(x, 0.35, "?", color=VERMILION, **centred)
        else:
            axes.add_patch(Rectangle((x - 0.45, 0), 0.9, 0.7, color=ORANGE, alpha=0.35, linewidth=0))
            axes.text(x, 0.35, f"out[{i}]", color=INK, **centred)
    for y, label in ((2, "cuda.grid(1)"), (0.35, "writes")):
        axes.text(-0.8, y, label, ha="right", va="center", color=MUTED)
    show(figure, "Blocks of threads over an array")


def draw_loop_cost() -> None:
    """A sketch of where a loop's time goes, for small items and large ones."""
    figure, axes = new_figure(
        size=(8, 1.9), grid=False, title="Four calls in a loop (a sketch, not a measurement)"
    )
    for row, work in enumerate((4.0, 0.12)):
        starts = [call * (1.05 + work) for call in range(4)]
        fixed = axes.barh(row, 1, left=starts, height=0.6, color=VERMILION)
        useful = axes.barh(row, work, left=[start + 1 for start in starts], height=0.6, color=BLUE)
    axes.set(yticks=[0, 1], yticklabels=["large items", "small items"], xticks=[], xlabel="time")
    labels = ["fixed cost of a call", "the kernel's work"]
    axes.legend([fixed, useful], labels, loc="upper right", ncols=2, frameon=False)
    show(figure, "Fixed cost and work in a loop")
