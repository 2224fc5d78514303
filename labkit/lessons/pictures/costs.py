"""The picture of what torch code did: each operation with the size of its result, and the memory held."""

from collections import defaultdict
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from labkit.measuring import format_bytes
from labkit.widgets import figures

_MOST_ROWS = 18


def _rows(steps: list[Any]) -> list[tuple[str, Any]]:
    """A label and a step for each row. In a long run, the largest step of a name stands for them all."""
    if len(steps) <= _MOST_ROWS:
        return [(step.name, step) for step in steps]
    by_name = defaultdict(list)
    for step in steps:
        by_name[step.name].append(step)
    rows = [
        (f"{name} × {len(alike):,}" if alike[1:] else name, max(alike, key=lambda s: (s.has_nan, s.nbytes)))
        for name, alike in by_name.items()
    ]
    largest = sorted(rows, key=lambda row: row[1].nbytes, reverse=True)[:_MOST_ROWS]
    return [row for row in rows if row in largest]


def work_figure(work: Any) -> Figure:
    rows = _rows(work.steps)
    size = figures.WIDTH, max(2.3, 1.0 + 0.24 * len(rows))
    figure, (steps, memory) = figures.new_figure(1, 2, size=size, grid=False, width_ratios=(3, 2))
    largest = max([1, *(step.nbytes for _, step in rows)])
    for place, (_, step) in enumerate(rows):
        steps.barh(place, step.nbytes, color=figures.PINK if step.has_nan else figures.SKY, alpha=0.6)
        note = "the kernel" if step.is_launch else step.result + ", with NaN" * step.has_nan
        steps.text(0.02 * largest, place, note, va="center", color=figures.INK, size=figures.FONT_SIZE)
    steps.set_yticks(range(len(rows)), [label for label, _ in rows])
    steps.set(xlim=(0, largest), ylim=(max(len(rows), 5) - 0.4, -0.6), xlabel="size of the result")
    steps.set_title("What torch ran, from the top", size=figures.FONT_SIZE + 1)
    steps.locator_params("x", nbins=4, integer=True)

    memory.stairs(work.held, fill=True, color=figures.BLUE)
    memory.set(xticks=[], xlabel="from the call to its return", ylim=(0, 1.05 * max(1, *work.held)))
    memory.set_title("Memory held", size=figures.FONT_SIZE + 1)
    for axis in (steps.xaxis, memory.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda count, _: format_bytes(count)))
    return figure
