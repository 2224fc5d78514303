"""Pictures for lesson 3: who evaluates what, the loss lattices, and the training runs."""

from collections.abc import Mapping, Sequence

import torch
from matplotlib.patches import Rectangle
from torch import Tensor

from labkit.measuring import device_label
from labkit.widgets import figures
from labkit.widgets.figures import GRID, INK, new_figure, show
from labkit.workloads.lattices import LOSS_NAMES, features_of

LABEL_COLOURS = (figures.INDIGO, figures.WINE, figures.GREEN, figures.OLIVE)


def draw_dispatch(labels: Tensor, names: Sequence[str]) -> None:
    """A box for each call of a branch, and a square for each sample that the call evaluates."""
    own = labels.tolist()
    samples, branches = range(len(own)), range(len(names))
    order = sorted(samples, key=own.__getitem__)
    # A call is a branch and the columns that it covers.
    ways = {
        "Loop": (list(samples), [(own[i], [i]) for i in samples]),
        "Evaluate all, select": (list(samples), [(b, list(samples)) for b in branches]),
        "Group by label": (order, [(b, [c for c in samples if own[order[c]] == b]) for b in set(own)]),
    }
    figure, panels = new_figure(1, 3, size=(8, 2.3), grid=False, sharey=True)
    for axes, (title, (columns, calls)) in zip(panels, ways.items(), strict=True):
        for branch, covered in calls:
            for column in covered:
                colour = LABEL_COLOURS[branch % 4] if own[columns[column]] == branch else GRID
                axes.add_patch(Rectangle((column - 0.3, branch - 0.3), 0.6, 0.6, color=colour))
            corner = (covered[0] - 0.43, branch - 0.43)
            axes.add_patch(Rectangle(corner, len(covered) - 0.14, 0.86, fill=False, edgecolor=INK))
        evaluations = sum(len(covered) for _, covered in calls)
        axes.set_title(f"{title}\n{len(calls)} calls, {evaluations} evaluations")
        axes.set(xlim=(-0.6, len(own) - 0.4), ylim=(len(names) - 0.4, -0.6), xlabel="sample", aspect=1)
        axes.set_xticks(samples, map(str, columns))
        axes.set_yticks(branches, names)
    show(figure, "Calls and evaluations in three ways to dispatch")


def draw_lattices(knots: Tensor, values: Tensor) -> None:
    figure, panels = new_figure(1, 4, size=(8, 2.5), sharey=True)
    for label, (axes, name) in enumerate(zip(panels, LOSS_NAMES, strict=True)):
        axes.plot(knots[label], values[label], "o-", color=LABEL_COLOURS[label], markersize=3.5, linewidth=1)
        axes.set_title(f"label {label}\n{name}")
        axes.set_xlabel("prediction - target")
    panels[0].set_ylabel("loss")
    show(figure, "Four losses, each known on its own lattice")


def draw_training(
    histories: Mapping[str, Tensor], model: torch.nn.Module, features: Tensor, targets: Tensor
) -> None:
    """Each history has a row of (step, seconds, loss) for each evaluation."""
    figure, ((by_step, by_time), lower) = new_figure(
        2, 2, size=(8, 5.4), title=f"Training on {device_label()}"
    )
    fit, key = lower
    styles = ((figures.GREY, 1.5), (figures.VERMILION, 4), (figures.BLUE, 1.5))
    for (name, history), (colour, width) in zip(histories.items(), styles, strict=True):
        for axes, column in ((by_step, 0), (by_time, 1)):
            axes.plot(history[:, column], history[:, 2], color=colour, linewidth=width, label=name)
        by_time.plot(
            *history[-1, 1:], "o", color=colour, markersize=5 + 2 * width, markeredgecolor="white", zorder=3
        )
    by_step.set(xlabel="step", ylabel="lattice loss", ylim=(0, None))
    by_time.set(xlabel="training time (s)", ylim=by_step.get_ylim())
    by_step.legend(frameon=False)

    fit.plot(features[:1500, 0], targets[:1500], ".", color="#cccccc", markersize=2)
    position = torch.linspace(-2, 2, 100)
    for label, name in enumerate(LOSS_NAMES):
        prediction = model(features_of(position, torch.full((100,), label))).detach()
        fit.plot(position, prediction, "--" if label == 3 else "-", color=LABEL_COLOURS[label], label=name)
    fit.set(xlabel="position", ylabel="target and prediction", ylim=(-2, 2))
    key.legend(*fit.get_legend_handles_labels(), frameon=False, loc="center left")
    key.set_axis_off()
    show(figure, "Loss against steps and seconds, and the fitted curves")
