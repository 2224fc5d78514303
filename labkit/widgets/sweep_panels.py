"""One panel of a sweep's picture: lines over the swept value, or a bar for each variant."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from labkit.measuring import format_bytes, format_count
from labkit.widgets.figures import FONT_SIZE, INK, MUTED, literal
from labkit.widgets.sliders import label_of
from labkit.widgets.sweep_plan import Row, SweepPlan

# Values that span more than this ratio get a logarithmic axis.
LOG_RATIO = 12
MARKER_POINTS, LONGEST_BAR_LABEL = 5.5, 36
# Room for a bar's number, and the width of a character.
NUMBER_INCHES, CHARACTER_INCHES = 0.65, 0.09
WHOLE_NUMBERS = ("launches", "peak_bytes")
BUDGET_STYLE: dict[str, Any] = {"color": INK, "linestyle": (0, (4, 3)), "linewidth": 1}


@dataclass(frozen=True)
class Panel:
    column: str
    title: str
    format: Callable[[float], str]
    baseline: str | None = None  # What errors are measured against.


@dataclass(frozen=True)
class Series:
    label: str
    rows: Sequence[Row]
    style: dict[str, Any]


def _value(panel: Panel, row: Row) -> float:
    """NaN where there is nothing to draw."""
    value = row.get(panel.column)
    # An error against a stand-in for the baseline is a different quantity.
    if value is None or (panel.baseline and row.get("compared_with") != panel.baseline):
        return math.nan
    return value if math.isfinite(value) else math.nan


def _band(panel: Panel, row: Row) -> tuple[float, float]:
    """The quartiles of a timed quantity."""
    if panel.column not in ("seconds", "throughput") or not (row.get("quartiles") and row.get(panel.column)):
        return math.nan, math.nan
    quick, slow = row["quartiles"]
    if panel.column == "seconds":
        return quick, slow
    items = row["throughput"] * row["seconds"]
    return items / slow, items / quick


def _position(plan: SweepPlan, row: Row) -> float:
    value = row[plan.swept or ""]
    return value if plan.is_numeric else plan.values.index(value)


def _scale_values(
    axes: Axes, direction: str, panel: Panel, values: Sequence[float], log_ratio: float
) -> None:
    axis, set_scale, set_limits = (
        getattr(axes, n.format(direction)) for n in ("{}axis", "set_{}scale", "set_{}lim")
    )
    values = [value for value in values if not math.isnan(value)]
    positive = [value for value in values if value > 0]
    lowest, highest = min(positive, default=1), max(positive, default=1)
    if highest <= log_ratio * lowest or min(values) < 0:
        axis.set_major_locator(
            MaxNLocator(
                6 if direction == "y" else 4, steps=[1, 2, 5, 10], integer=panel.column in WHOLE_NUMBERS
            )
        )
        bottom = min([0, *values])
        set_limits(bottom - 0.04 * (highest - bottom) * (direction == "y"), 1.12 * highest)
    elif len(positive) == len(values):
        set_scale("log")
        axis.set_major_locator(LogLocator(subs=(1, 3) if highest < 100 * lowest else (1,), numticks=8))
        margin = (highest / lowest) ** 0.08
        set_limits(lowest / margin, highest * margin)
    else:
        # Logarithmic, with a place for zero below the smallest decade.
        first, last = math.floor(math.log10(lowest)), math.ceil(math.log10(highest))
        set_scale("symlog", linthresh=10.0**first, linscale=max(0.4, (last - first) / 8))
        axis.set_ticks([0, *(10.0**power for power in range(first, last + 1, 1 + (last - first) // 6))])
        set_limits(-0.3 * 10.0**first * (direction == "y"), highest * (highest / lowest) ** 0.08)
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: panel.format(value) if value else "0"))
    if not values:
        axis.set_ticks([])


def _inches_across(axes: Axes) -> float:
    return axes.bbox.width / axes.figure.dpi


def _scale_swept(axes: Axes, plan: SweepPlan) -> None:
    """The whole range from the start, so that lines grow into a frame that stands still."""
    values = plan.values
    positions = values if plan.is_numeric else list(range(len(values)))
    labels = [format_count(v) if plan.is_numeric and abs(v) >= 1e4 else label_of(v) for v in values]
    low, high = positions[0], positions[-1]
    steps = [after - before for before, after in itertools.pairwise(positions)]
    if low > 0 and steps and steps[-1] > 1.5 * steps[0]:
        axes.set_xscale("log")
        axes.set_xlim(low / (high / low) ** 0.06, high * (high / low) ** 0.06)
    else:
        margin = (0.06 if plan.is_numeric else 0.15) * (high - low) or 1
        axes.set_xlim(low - margin, high + margin)
    # About eleven digits fit in an inch.
    room = 11 * _inches_across(axes)
    widest = max(((len(a) + len(b)) / 2 for a, b in itertools.pairwise(labels)), default=0)
    crowding = len(labels) * (widest + 0.5) / room
    stride = math.ceil(crowding) if plan.is_numeric else 1
    axes.set_xticks(positions[::stride], map(literal, labels[::stride]))
    if crowding > stride:
        axes.tick_params(axis="x", labelrotation=20, pad=1)
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlabel(literal((plan.swept or "").replace("_", " ")), fontsize=FONT_SIZE, color=MUTED)


def draw_lines(
    axes: Axes, plan: SweepPlan, panel: Panel, series: Sequence[Series], budget: float | None
) -> None:
    drawn = [] if budget is None else [budget]
    for each in series:
        x, y = [_position(plan, row) for row in each.rows], [_value(panel, row) for row in each.rows]
        axes.plot(x, y, linewidth=1.5, **{**each.style, "marker": ""})
        drawn += y
        if each.rows and panel.column in ("seconds", "throughput"):
            low, high = zip(*(_band(panel, row) for row in each.rows), strict=True)
            axes.fill_between(x, low, high, color=each.style["color"], alpha=0.18, linewidth=0)
            axes.vlines(x, low, high, color=each.style["color"], linewidth=1)
    _scale_swept(axes, plan)
    _scale_values(axes, "y", panel, drawn, LOG_RATIO)
    if budget is not None:
        axes.axhline(budget, **BUDGET_STYLE)
        text, place = f"budget {format_bytes(budget)}", ("axes fraction", "data")
        axes.annotate(text, (0.02, budget), (0, 3), place, "offset points", fontsize=FONT_SIZE, color=INK)


def draw_markers(axes: Axes, plan: SweepPlan, panel: Panel, series: Sequence[Series]) -> None:
    """A marker on each point, once the scales are final. Those that would overlap stand side by side."""
    spots = [
        (*axes.transData.transform((_position(plan, row), value)), index)
        for index, each in enumerate(series)
        for row in each.rows
        if not math.isnan(value := _value(panel, row))
    ]
    width = 1.2 * MARKER_POINTS * axes.figure.dpi / 72
    piles: list[list[tuple[float, float, int]]] = []
    for x, y, index in sorted(spots):
        if not piles or x != piles[-1][-1][0] or y - piles[-1][-1][1] >= width:
            piles.append([])
        piles[-1].append((x, y, index))
    room = min((b - a for a, b in itertools.pairwise(sorted({x for x, _, _ in spots}))), default=math.inf)
    places: dict[int, list[tuple[float, float]]] = {}
    for pile in piles:
        step = max(width / 2, min(width, room / len(pile)))
        for rank, (x, y, index) in enumerate(sorted(pile, key=lambda spot: spot[2])):
            places.setdefault(index, []).append((x + step * (rank - (len(pile) - 1) / 2), y))
    for index, pixels in sorted(places.items()):
        style = series[index].style
        colours = {"facecolors": style.get("mfc", style["color"]), "edgecolors": style["color"]}
        x, y = axes.transData.inverted().transform(pixels).T
        axes.scatter(x, y, MARKER_POINTS**2, marker=style["marker"], zorder=3, clip_on=False, **colours)


def draw_marks(axes: Axes, plan: SweepPlan, series: Sequence[Series]) -> None:
    """A cross along the bottom edge wherever a variant has no measurement."""
    marked = [(each, rows) for each in series if (rows := [r for r in each.rows if r["status"] != "ok"])]
    if not marked:
        return
    # The crosses get a strip of their own under the data, where they cannot be read as values.
    strip = min(0.4, 0.02 + 0.06 * len(marked))
    ticks = [tick for tick in axes.get_yticks() if axes.get_ylim()[0] <= tick <= axes.get_ylim()[1]]
    axes.set_yticks(ticks)
    axes.set_ylim(
        bottom=(axes.transScale + axes.transLimits).inverted().transform((0, strip / (strip - 1)))[1]
    )
    axes.fill_between([0, 1], 0, strip, transform=axes.transAxes, color="#f3f3f3", linewidth=0, zorder=3)
    for level, (each, rows) in enumerate(marked):
        x, height = [_position(plan, row) for row in rows], strip * (level + 0.6) / (len(marked) + 0.2)
        style = {"color": each.style["color"], "markeredgewidth": 1.8, "scalex": False, "scaley": False}
        axes.plot(x, [height] * len(x), "x", transform=axes.get_xaxis_transform(), zorder=4, **style)


def draw_bars(axes: Axes, panel: Panel, series: Sequence[Series], budget: float | None) -> None:
    rows = [each.rows[0] if each.rows else {} for each in series]
    values = [_value(panel, row) for row in rows]
    # A bar's number stands after its whisker.
    reaches = [max(value, _band(panel, row)[1]) for value, row in zip(values, rows, strict=True)]
    # Bars compare lengths, so they stay linear unless the quantity spans many decades, as errors do.
    _scale_values(axes, "x", panel, values + reaches + ([] if budget is None else [budget]), 1000)
    start, end = axes.get_xlim()
    if axes.get_xscale() == "log":
        start /= 5  # Or the shortest bar would have no length.
    scale = axes.xaxis.get_transform()
    first, last = scale.transform(np.array([start, end]))
    share = max(0.3, 1 - NUMBER_INCHES / _inches_across(axes))
    axes.set_xlim(start, scale.inverted().transform(np.array([first + (last - first) / share]))[0])
    for index, (each, row, value) in enumerate(zip(series, rows, values, strict=True)):
        text, reach = "" if row.get("status", "ok") == "ok" else row["status"], axes.get_xlim()[0]
        if not math.isnan(value):
            axes.barh(index, value, 0.64, color=each.style["color"], alpha=0.5 if "mfc" in each.style else 1)
            axes.hlines(index, *_band(panel, row), color=INK, linewidth=1.2)
            text, reach = panel.format(value), reaches[index]
        axes.annotate(
            text, (reach, index), (4, 0), "data", "offset points", va="center", fontsize=FONT_SIZE, color=INK
        )
    if budget is not None:
        axes.axvline(budget, **BUDGET_STYLE)
        axes.set_xlabel(f"dashed: budget {format_bytes(budget)}", labelpad=1, color=MUTED)
    names = [
        literal(each.label[:LONGEST_BAR_LABEL]) if axes.bbox.x0 == axes.figure.axes[0].bbox.x0 else ""
        for each in series
    ]
    axes.set_yticks(range(len(series)), names)
    axes.set_ylim(len(series) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.grid(False, axis="y")
    axes.set_xticks(_ticks_that_fit(axes, panel))


def _ticks_that_fit(axes: Axes, panel: Panel) -> list[float]:
    """Evenly thinned until no labels touch, less any whose label would reach towards the next panel's."""

    def span(tick: float) -> tuple[float, float]:
        middle = (axes.transData.transform((tick, 0))[0] - axes.bbox.x0) / axes.figure.dpi
        half = CHARACTER_INCHES * (len(panel.format(tick) if tick else "0") + 1) / 2
        return middle - half, middle + half

    start, end = axes.get_xlim()
    ticks = [tick for tick in axes.get_xticks() if start <= tick <= end]
    ticks = [tick for tick in ticks if span(tick)[0] >= -0.15 and span(tick)[1] <= _inches_across(axes) + 0.1]
    for stride in range(1, len(ticks)):
        if all(span(left)[1] <= span(right)[0] for left, right in itertools.pairwise(ticks[::stride])):
            return ticks[::stride]
    return ticks[:1]
