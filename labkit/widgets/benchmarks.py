"""Saved benchmark runs side by side: an instructor's GPU beside a learner's laptop."""

import collections
import re
import textwrap
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from labkit.bench import load_run
from labkit.measuring import format_count
from labkit.widgets.figures import BLUE, FONT_SIZE, INK, MUTED, PALETTE, WIDTH, literal, new_figure
from labkit.widgets.viewer import Viewer

MAX_RUNS = 8
MAX_BARS = 48
LINE_LENGTH = 88
# What `--quick` and the device change in a contest's name: "65,536 points", or the rows of a shape.
_SIZE = re.compile(r"(?<![\w^=.,])\d[\d,]*(?= [a-z]+s\b)|(?<=\()\d+(?=,)")

Contest = dict[str, Any]


def _numbered(labels: list[str]) -> list[str]:
    """The labels, with a number after each that occurs more than once."""
    return [
        label if labels.count(label) == 1 else f"{label} #{labels[: index + 1].count(label)}"
        for index, label in enumerate(labels)
    ]


def _run_labels(runs: list[dict[str, Any]], paths: list[Path]) -> list[str]:
    """Each run's label and, where another has the same, as much of its path as tells them apart."""
    labels = []
    for run, path in zip(runs, paths, strict=True):
        twins = [each for other, each in zip(runs, paths, strict=True) if other["label"] == run["label"]]
        depth = 1
        while any(each != path and each.parts[-depth:] == path.parts[-depth:] for each in twins):
            depth += 1
        labels.append(run["label"][:200] + f" ({Path(*path.parts[-depth:])})" * (len(twins) > 1))
    return _numbered(labels)


def _pair_up(runs: list[dict[str, Any]]) -> dict[str, dict[int, Contest]]:
    """Each contest's name, and what each run has for it. Runs may have done it at different sizes."""
    paired: dict[tuple[str, str, int], dict[int, Contest]] = {}
    for number, run in enumerate(runs):
        seen: collections.Counter[tuple[str, str]] = collections.Counter()
        for contest in run["contests"]:
            work = contest["group"], _SIZE.sub("N", contest["name"])
            seen[work] += 1
            paired.setdefault((*work, seen[work]), {})[number] = contest
    names = [
        contest["name"] if all(each["name"] == contest["name"] for each in by_run.values()) else sizeless
        for (_, sizeless, _), by_run in paired.items()
        for contest in [next(iter(by_run.values()))]
    ]
    return dict(zip(_numbered(names), paired.values(), strict=True))


def _draw(name: str, by_run: dict[int, Contest], labels: list[str]) -> Figure:
    bars = [
        (number, contest["items"] / variant["seconds"], variant["name"])
        for number, contest in by_run.items()
        for variant in contest["variants"]
        if variant["name"] != "simulator"  # Its time says nothing about any hardware.
    ][:MAX_BARS]
    title = textwrap.wrap(name[:240], LINE_LENGTH)
    is_one_size = len({contest["name"] for contest in by_run.values()}) == 1
    if not is_one_size:
        title.append("The runs differ in size, which changes a rate too.")
    legend = []
    for number, label in enumerate(labels):
        if number not in by_run:
            label += ": not in this run"
        elif not is_one_size:
            label += f": {by_run[number]['items']:,} {by_run[number]['unit'][:30]}"
        # The space keeps matplotlib from hiding a label that starts with an underscore.
        legend.append(" " + literal(textwrap.fill(label, LINE_LENGTH)))
    lines = len(title) + sum(1 + label.count("\n") for label in legend)
    figure, axes = new_figure(size=(WIDTH, 1.1 + 0.3 * len(bars) + 0.25 * lines), title="\n".join(title))
    colours = [BLUE, *PALETTE[2:]]
    for row, (number, rate, _) in enumerate(bars):
        bar = axes.barh(row, rate, color=colours[number])
        axes.bar_label(bar, [format_count(rate)], padding=3, color=MUTED, fontsize=FONT_SIZE)
    axes.set_yticks(range(len(bars)), [literal(variant[:30]) for _, _, variant in bars], color=INK)
    axes.invert_yaxis()
    axes.grid(False, axis="y")
    if rates := [rate for _, rate, _ in bars]:
        axes.set(xscale="log", xlim=(min(rates) / 3, max(rates) * 2))
        axes.set_xlabel(literal(f"{by_run[bars[0][0]]['unit'][:30]} per second"))
    handles = [Patch(color=colour) for colour in colours[: len(labels)]]
    figure.legend(handles, legend, loc="outside lower center", frameon=False, fontsize=FONT_SIZE)
    return figure


def plot_benchmarks(*paths: str | Path, contest: str = "") -> Viewer:
    """Plot files saved by `labkit bench` together, each under its label, with a menu of the contests.

    A contest that runs did at different sizes, as a `--quick` run and a full one do, is still one plot, whose
    legend gives the sizes. Outside a notebook, call `.figure()` on the result.

    Args:
        paths: One to eight files.
        contest: Words from the name of the contest to start at. By default it is the first.

    >>> import json, pathlib, tempfile, labkit
    >>> work = {"group": "mine", "name": "add", "items": 8, "unit": "rows"}
    >>> work["variants"] = [{"name": "labkit", "seconds": 0.5}]
    >>> run = {"format": "labkit-bench", "version": 1, "label": "made up", "contests": [work]}
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = (path := pathlib.Path(folder, "run.json")).write_text(json.dumps(run))
    ...     labkit.plot_benchmarks(path, contest="add").figure().get_suptitle()
    'add'
    """
    if not 1 <= len(paths) <= MAX_RUNS:
        raise ValueError(f"plot_benchmarks takes 1 to {MAX_RUNS} files, but got {len(paths)}.")
    runs = [load_run(path) for path in paths]
    if not (contests := _pair_up(runs)):
        raise ValueError("These files hold no finished contest. Run `labkit bench` again.")
    if not (matches := [name for name in contests if contest in name]):
        raise ValueError(f"No contest's name contains {contest!r}. They are:\n" + "\n".join(contests))
    labels = _run_labels(runs, [Path(path).expanduser().absolute() for path in paths])
    return Viewer(
        lambda contest: _draw(contest, contests[contest], labels),
        {"contest": list(contests)},
        defaults={"contest": matches[0]},
        description="Benchmarks",
    )
