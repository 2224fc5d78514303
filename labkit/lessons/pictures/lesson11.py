"""Pictures for lesson 11."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter
from torch import Tensor

from labkit.inspecting import Trace
from labkit.lessons.recall import spelled
from labkit.widgets.figures import BLUE, FONT_SIZE, GREY, INK, ORANGE, VERMILION, WIDTH, new_figure, show


def draw_stream(scores: Tensor) -> None:
    """The online softmax at three moments: the weights of the scores so far, relative to the largest."""
    figure, panels = new_figure(1, 3, size=(WIDTH, 2.4), sharey=True)
    for axes, seen in zip(panels, np.linspace(0, len(scores), 4, dtype=int)[1:], strict=True):
        top = scores[:seen].max()
        weights = (scores[:seen] - top).exp().numpy()
        axes.bar(range(seen), weights, color=[ORANGE if weight == 1 else BLUE for weight in weights])
        axes.set_xticks(range(len(scores)), [f"{score:.0f}" for score in scores], rotation=90)
        title = f"after {seen} keys\ntop = {top:.0f}, total = {weights.sum():.2f}"
        axes.set(title=title, xlabel="score", xlim=(-0.7, len(scores) - 0.3))
        axes.xaxis.grid(visible=False)
    panels[0].set_ylabel("exp(score - top)")
    show(figure, "Each new top shrinks all the earlier weights by one factor")


def scores_figure(trace: Trace) -> Figure:
    """Which keys each thread read, and from which memory. A key is known by its first value."""
    rows = {float(first): row for row, first in enumerate(trace.arrays["k"][:, 0])}
    size = trace.threads[0]
    threads = trace.blocks[0] * size
    used, fetched = np.zeros((2, threads, len(rows)), bool)
    for access in trace.accesses:
        if access.kind == "load" and access.value in rows:
            (used if access.array in trace.shared else fetched)[access.thread, rows[access.value]] = True
    figure, axes = new_figure(size=(5.8, 3.5), grid=False, title="The keys that each thread read")
    light = (0.75, 0.86, 0.94)
    axes.pcolormesh(np.where(used[..., None], light, 0.95), edgecolor="white", linewidth=1)
    axes.scatter(*(np.argwhere(fetched)[:, ::-1].T + 0.5), color=VERMILION, s=22)
    axes.hlines(range(size, threads, size), 0, len(rows), color=INK, linewidth=1)
    axes.vlines(range(size, len(rows), size), 0, threads, color=INK, linewidth=1)
    axes.set_yticks(np.arange(size / 2, threads, size), [f"block {b}" for b in range(trace.blocks[0])])
    axes.set_xticks(np.arange(0, len(rows), size) + 0.5, map(str, range(0, len(rows), size)))
    axes.set(xlabel="key", ylabel="a thread for each query", ylim=(threads, 0))
    handles = [
        Line2D([], [], color=VERMILION, marker="o", linestyle="", label="from global memory"),
        Patch(color=light, label="from shared memory"),
    ]
    figure.legend(handles=handles, loc="outside right center", frameon=False, fontsize=FONT_SIZE)
    return figure


def draw_training(accuracies: Mapping[str, Sequence[float]], ids: Tensor, weights: Tensor) -> None:
    """Each model's accuracy, and the attention that the first one pays within one sequence."""
    figure, (curves, grid) = new_figure(1, 2, size=(WIDTH, 3.6), grid=False)
    for (name, values), colour in zip(accuracies.items(), (BLUE, GREY), strict=True):
        curves.plot(values, color=colour, label=name)
    curves.set(title="Right answers, on new sequences", xlabel="training step", ylim=(0, 1.03))
    curves.yaxis.set_major_formatter(PercentFormatter(1))
    curves.legend(frameon=False, labelcolor=INK, loc="center right")
    holds, asks = zip(*spelled(ids), strict=True)
    image = grid.imshow(weights.detach().numpy(), vmin=0, vmax=1, cmap="Blues")
    grid.set_xticks(range(len(ids)), holds, rotation=90)
    grid.set_yticks(range(len(ids)), asks)
    grid.set(title="Where each token looks", xlabel="what the key's token holds", ylabel="what it asks")
    figure.colorbar(image, ax=grid, label="weight", shrink=0.8)
    show(figure, "Attention learns to look each name up, and an average cannot")
