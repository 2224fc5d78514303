"""Pictures for lesson 4: ragged layouts, padding waste, count-scan-fill and a rendered volume."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor

from labkit.batching import batch_index_from
from labkit.lessons.pictures.canvas import canvas
from labkit.widgets import figures
from labkit.widgets.figures import INK, MUTED, new_figure, show

SEGMENT_COLOURS = (figures.INDIGO, figures.WINE, figures.GREEN, figures.OLIVE)
PADDING = "#d0d0d0"


def _draw_row(axes: Any, row: float, name: str, numbers: Tensor, segments: Tensor | None = None) -> None:
    """One array as a row of boxes. Without `segments` the boxes are white, as for offsets."""
    axes.text(-0.3, row + 0.4, name, ha="right", va="center", color=INK)
    for column, number in enumerate(numbers.tolist()):
        fill = "white" if segments is None else SEGMENT_COLOURS[int(segments[column]) % len(SEGMENT_COLOURS)]
        axes.add_patch(Rectangle((column, row), 0.94, 0.8, facecolor=fill, edgecolor=MUTED))
        ink = INK if segments is None else "white"
        axes.text(column + 0.47, row + 0.4, f"{number:g}", ha="center", va="center", color=ink)


def _draw_pointers(axes: Any, row: float, offsets: Tensor) -> None:
    """Arrows from the offsets in `row` to the edges that they mark, two rows down."""
    for column, offset in enumerate(offsets.tolist()):
        arrow = {"arrowstyle": "->", "color": MUTED}
        axes.annotate("", (offset - 0.03, row + 2), (column + 0.47, row + 0.8), arrowprops=arrow)


def _canvas(columns: int, rows: int) -> tuple[Figure, Any]:
    return canvas((0.5 * columns + 2.8, 0.45 * rows + 0.2), xlim=(-4.5, columns + 0.5), ylim=(rows, -0.2))


def draw_layout(values: Tensor, offsets: Tensor) -> None:
    figure, axes = _canvas(len(values), 5)
    ids = batch_index_from(offsets)
    _draw_row(axes, 0, "lengths", offsets.diff(), torch.arange(len(offsets) - 1))
    _draw_row(axes, 1, "offsets", offsets)
    _draw_pointers(axes, 1, offsets)
    _draw_row(axes, 3, "values", values, ids)
    _draw_row(axes, 4, "batch index", ids, ids)
    show(figure, "Lengths, offsets and a batch index describe the same segments")


def draw_count_scan_fill(offsets: Tensor, filled: Tensor) -> None:
    figure, axes = _canvas(len(filled), 4)
    _draw_row(axes, 0, "1. count", offsets.diff(), torch.arange(len(offsets) - 1))
    _draw_row(axes, 1, "2. scan", offsets)
    _draw_pointers(axes, 1, offsets)
    _draw_row(axes, 3, "3. fill", filled, batch_index_from(offsets))
    show(figure, "Counts become offsets, which tell each thread where to write")


def padding_figure(lengths: Tensor) -> Figure:
    """The padded batch, longest molecule first: its atoms, then its pairs, against the padding."""
    lengths = lengths.cpu().sort(descending=True).values
    title = f"{len(lengths)} molecules of {lengths[-1]} to {lengths[0]} atoms, padded to the longest"
    figure, panels = new_figure(1, 2, size=(8, 3), title=title, grid=False)
    edges = torch.arange(len(lengths) + 1)
    for axes, name, sizes in zip(
        panels, ("atom", "pair"), (lengths, lengths * (lengths - 1) // 2), strict=True
    ):
        longest = int(sizes[0])
        axes.add_patch(Rectangle((0, 0), len(sizes), longest, color=PADDING, label="padding"))
        axes.stairs(sizes, edges, fill=True, color=figures.BLUE, label="real")
        waste = 1 - int(sizes.sum()) / (len(sizes) * longest)
        axes.set(xlim=(0, len(sizes)), ylim=(0, longest), xlabel="molecule, longest first", ylabel=f"{name}s")
        axes.set_title(f"{waste:.1%} of {name} slots are padding")
    panels[1].legend(loc="upper right", framealpha=1)
    return figure


def pinhole_rays(size: int, degrees: float) -> tuple[Tensor, Tensor]:
    """`(size * size, 3)` origins and directions, top row first. The camera looks down by `degrees`."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    backward, right = torch.tensor([0.8 * cos, 0.6 * cos, sin]), torch.tensor([-0.6, 0.8, 0])
    up = torch.linalg.cross(backward, right)
    across = torch.linspace(-0.35, 0.35, size)
    directions = (across[:, None] * right - across[:, None, None] * up - backward).flatten(0, 1)
    return (5 * backward).expand_as(directions), directions


def images_figure(images: Mapping[str, Tensor]) -> Figure:
    """Square images from one number for each ray. A square-root colour scale keeps faint parts visible."""
    figure, panels = new_figure(1, len(images), size=(8, 2.3), grid=False)
    for axes, (title, pixels) in zip(panels, images.items(), strict=True):
        side = math.isqrt(len(pixels))
        style = {"cmap": "inferno", "norm": PowerNorm(0.5, vmin=0)} if pixels.is_floating_point() else {}
        figure.colorbar(axes.imshow(pixels.view(side, side), **style), shrink=0.9)
        axes.set_title(title)
        axes.set_axis_off()
    return figure
