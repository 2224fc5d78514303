"""Pictures for lesson 7: sectors, the ladder's counts and a roofline."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from matplotlib.patches import Rectangle

from labkit.inspecting import SECTOR_BYTES
from labkit.lessons.ladder import RUNGS, Inputs, SectorCount
from labkit.measuring import device_label, measure, memory_bandwidth
from labkit.widgets.figures import BLUE, GREY, INK, MUTED, ORANGE, SKY, colours_of, new_figure, show


def _sector_row(axes: Any, row: int, values: list[list[tuple[int, int, str]]]) -> None:
    """One outlined sector for each list of (first byte, bytes, colour)."""
    for column, used in enumerate(values):
        left = column * (SECTOR_BYTES + 3)
        axes.add_patch(Rectangle((left, row - 0.3), SECTOR_BYTES, 0.6, facecolor="#f2f2f2", edgecolor=MUTED))
        for first, size, colour in used:
            axes.add_patch(Rectangle((left + first, row - 0.3), size, 0.6, facecolor=colour, edgecolor=MUTED))


def one_corner() -> None:
    figure, axes = new_figure(
        size=(8, 2.3), grid=False, title="Reading both channels of one corner. Each box is a 32-byte sector"
    )
    layouts = {
        "float32, a plane for each channel": [[(12, 4, BLUE)], [(12, 4, ORANGE)]],
        "float16, a plane for each channel": [[(6, 2, BLUE)], [(6, 2, ORANGE)]],
        "float16, channels last": [[(12, 2, BLUE), (14, 2, ORANGE)]],
    }
    for row, sectors in enumerate(layouts.values()):
        _sector_row(axes, row, sectors)
        used = sum(size for sector in sectors for _, size, _ in sector)
        axes.text(70, row, f"uses {used} bytes, moves {SECTOR_BYTES * len(sectors)}", va="center", color=INK)
    axes.text(14, -0.42, "channel 0", ha="center", color=BLUE)
    axes.text(49, -0.42, "channel 1", ha="center", color="#a36f00")
    axes.set(xlim=(-1, 104), ylim=(2.5, -0.7), xticks=[], yticks=range(3), yticklabels=list(layouts))
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0, labelsize=10)
    show(figure, "Sectors moved for one corner")


def sector_bars(counts: Mapping[str, SectorCount]) -> None:
    figure, axes = new_figure(size=(8, 3.3), title="Counted from a trace, not measured on a GPU")
    names, left = list(counts), np.zeros(len(counts))
    for part, colour in (("grid_loads", SKY), ("stores", ORANGE), ("other_loads", "#bbbbbb")):
        widths = np.array([getattr(count, part) for count in counts.values()])
        axes.barh(names, widths, 0.65, left, color=colour, label=part.replace("_", " "))
        left += widths
    distinct = [count.distinct for count in counts.values()]
    axes.plot(distinct, names, "D", color=INK, markersize=5, label="distinct in a warp")
    for name, total in zip(names, left, strict=True):
        axes.text(total + 0.2, name, f"{total:.1f}", va="center", color=INK)
    axes.set(xlabel="32-byte sectors for one point in one grid", xlim=(0, 1.08 * left.max()))
    axes.invert_yaxis()
    axes.grid(False, axis="y")
    figure.legend(loc="outside right center", frameon=False)
    show(figure, "Sectors of each rung")


def _matmul_flops(device: torch.device, size: int = 768) -> float:
    matrix = torch.ones(size, size, device=device)
    return 2 * size**3 / min(measure(torch.mm, matrix, matrix).samples)


def roofline(inputs: Inputs, seconds: Mapping[str, float], counts: Mapping[str, SectorCount]) -> None:
    """Each rung's measured rate, between two models of its traffic, under this machine's two limits."""
    points, grids = inputs.points, inputs.parameters[-1]
    lookups, channels = len(points) * len(grids), grids.shape[1]
    # The affine map, three cell positions, eight weights, and a multiply and an add for each value read.
    flops = 18 + 9 + 19 + 16 * channels
    bandwidth, peak = memory_bandwidth(points.device), _matmul_flops(points.device)
    figure, axes = new_figure(size=(8, 4.4), title=f"Roofline\n{device_label(points.device)}")
    for place, rung in enumerate(rung for rung in RUNGS if rung.name in seconds):
        once = points.nbytes + (grids.numel() + lookups * channels) * rung.storage.itemsize
        left, right = flops / (counts[rung.name].total * SECTOR_BYTES), flops * lookups / once
        rate = flops * lookups / seconds[rung.name] / 1e9
        colour = colours_of(seconds)[rung.name]
        axes.plot([left, right], [rate, rate], color=colour, linewidth=0.8, alpha=0.6)
        # Rungs can coincide, so each marker is smaller than the one under it.
        style = {"color": colour, "markersize": 13 - 9 * place / max(len(seconds) - 1, 1)}
        axes.plot(left, rate, "o", label=rung.name, **style)
        axes.plot(right, rate, "o", markerfacecolor="none", **style)
    intensity = np.geomspace(0.05, 100, 200)
    limits = (
        f"modelled bound, from a measured\ncopy ({bandwidth / 1e9:.0f} GB/s) and\n"
        f"matmul ({peak / 1e9:.0f} GFLOP/s)"
    )
    axes.plot(intensity, np.minimum(intensity * bandwidth, peak) / 1e9, color=INK, label=limits)
    axes.plot([], [], "o", color=GREY, label="filled: if every sector\ncame from memory")
    axes.plot(
        [], [], "o", color=GREY, markerfacecolor="white", label="hollow: if every byte\nmoved only once"
    )
    axes.set(xscale="log", yscale="log", xlabel="FLOP per byte (modelled)", ylabel="GFLOP/s (measured time)")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
    figure.legend(loc="outside right center", frameon=False)
    show(figure, "Roofline")
