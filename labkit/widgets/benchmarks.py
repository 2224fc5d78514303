"""Saved benchmark runs side by side: an instructor's GPU beside a learner's laptop."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from labkit.bench.results import load_run
from labkit.measuring.units import format_count
from labkit.widgets.figures import BLUE, INK, MUTED, PALETTE, literal, new_figure
from labkit.widgets.viewer import Viewer

MAX_RUNS = 8
MAX_BARS = 48


def _legend_labels(runs: list[dict[str, Any]], paths: tuple[str | Path, ...]) -> list[str]:
    """Each run's label, with its file's name where another run has the same label."""
    labels = [run["label"][:90] for run in runs]
    return [
        label if labels.count(label) == 1 else f"{label} ({Path(path).name[-40:]})"
        for label, path in zip(labels, paths, strict=True)
    ]


def _draw(runs: list[dict[str, Any]], labels: list[str], name: str) -> Figure:
    bars = [
        (number, contest, variant)
        for number, run in enumerate(runs)
        for contest in run["contests"]
        if contest["name"] == name
        for variant in contest["variants"]
        if variant["name"] != "simulator"  # Its time says nothing about any hardware.
    ][:MAX_BARS]
    figure, axes = new_figure(size=(9, 1.5 + 0.3 * len(bars) + 0.25 * len(runs)), title=name[:110])
    colours, handles = [BLUE, *PALETTE[2:]], {}
    rates = [contest["items"] / variant["seconds"] for _, contest, variant in bars]
    for row, ((number, _, _), rate) in enumerate(zip(bars, rates, strict=True)):
        handles[number] = axes.barh(row, rate, color=colours[number])
        axes.bar_label(handles[number], [format_count(rate)], padding=3, color=MUTED, fontsize=9)
    axes.set_yticks(range(len(bars)), [literal(variant["name"][:30]) for _, _, variant in bars], color=INK)
    axes.invert_yaxis()
    axes.grid(False, axis="y")
    if bars:
        axes.set(xscale="log", xlim=(min(rates) / 3, max(rates) * 2))
        axes.set_xlabel(literal(f"{bars[0][1]['unit'][:30]} per second"))
    # The space keeps matplotlib from hiding a label that starts with an underscore.
    shown = [" " + literal(labels[number]) for number in handles]
    figure.legend(list(handles.values()), shown, loc="outside lower center", frameon=False)
    return figure


def plot_benchmarks(*paths: str | Path) -> Viewer:
    """Plot files saved by `labkit bench` together, each under its label, with a slider for the contest.

    Outside a notebook, call `.figure()` on the result.
    """
    if not 1 <= len(paths) <= MAX_RUNS:
        raise ValueError(f"plot_benchmarks takes 1 to {MAX_RUNS} files, but got {len(paths)}.")
    runs = [load_run(path) for path in paths]
    names = list(dict.fromkeys(contest["name"] for run in runs for contest in run["contests"]))
    if not names:
        raise ValueError("These files hold no finished contest. Run `labkit bench` again.")
    labels, numbers = _legend_labels(runs, paths), range(1, len(names) + 1)
    return Viewer(
        lambda contest: _draw(runs, labels, names[contest - 1]),
        {"contest": numbers},
        description="Benchmarks",
    )
