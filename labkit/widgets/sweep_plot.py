"""Drawing a sweep's rows: a panel per quantity, a legend, and a note for each variant that was marked."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from labkit.measuring import format_bytes, format_count, format_seconds
from labkit.widgets.figures import FONT_SIZE, INK, MUTED, WIDTH, colours_of, literal, new_figure
from labkit.widgets.sliders import describe
from labkit.widgets.sweep_panels import (
    LONGEST_BAR_LABEL,
    MARKER_POINTS,
    Panel,
    Series,
    draw_bars,
    draw_lines,
    draw_markers,
    draw_marks,
)
from labkit.widgets.sweep_plan import Row, SweepPlan, evaluate

MARKERS = "osD^vPh<>p*d"
# In inches. Fixed margins keep the panels still as points arrive, and draw faster than a layout engine.
PANEL_HEIGHT, HEADER, LINE, PANEL_TITLE, X_AXIS, Y_AXIS, EDGE = 2.1, 0.42, 0.2, 0.34, 0.56, 0.72, 0.15
# Characters in a line across the figure, in the title beside a stamp, and in a panel's title for each inch.
LINE_LENGTH, TITLE_LENGTH, TITLE_LENGTH_PER_INCH = 100, 56, 13
MAX_NOTE_LINES = 16


def draw_sweep(plan: SweepPlan, rows: Sequence[Row], sliders: Mapping[str, Any], device: str) -> Figure:
    panels, series = _panels(plan, rows), _series(plan, rows, sliders)
    notes = _notes(plan, series[: len(plan.variants)])
    title = textwrap.wrap(plan.title or _default_title(plan), TITLE_LENGTH)
    subtitle = textwrap.wrap("   |   ".join(filter(None, [device, describe(sliders)])), LINE_LENGTH)
    legend_columns = max(1, min(len(series), LINE_LENGTH // (max(len(each.label) for each in series) + 8)))
    legend_lines = math.ceil(len(series) / legend_columns) if plan.swept else 0
    subtitle_top = HEADER + LINE * (len(title) - 1)
    legend_top = subtitle_top + LINE * len(subtitle) + 0.03
    footer = LINE * len(notes) + 0.08 * bool(notes)
    figure, all_axes = _grid(plan, series, panels, legend_top + 1.15 * LINE * legend_lines, footer)

    def write(text: str, inches_down: float, **style: Any) -> None:
        y = 1 - inches_down / figure.get_figheight()
        figure.text(EDGE / WIDTH, y, literal(text), va="top", **{"fontsize": FONT_SIZE, **style})

    write("\n".join(title), 0.13, fontsize=12, fontweight="bold", color=INK)
    write("\n".join(subtitle), subtitle_top, color=MUTED)
    for index, (text, colour) in enumerate(notes):
        inches_down = figure.get_figheight() - footer + LINE * index
        write("    " + text, inches_down, color=INK)
        if colour:
            write("\N{BLACK SQUARE}", inches_down, color=colour)
    if plan.swept:
        _legend(figure, series, legend_columns, (EDGE / WIDTH, 1 - legend_top / figure.get_figheight()))

    budget = evaluate(plan.memory_budget, sliders)
    for panel, axes in zip(panels, all_axes, strict=True):
        level = budget if panel.column == "peak_bytes" else None
        if plan.swept:
            draw_lines(axes, plan, panel, series, level)
            if panel is panels[0]:
                draw_marks(axes, plan, series[: len(plan.variants)])
            draw_markers(axes, plan, panel, series)
        else:
            draw_bars(axes, panel, series, level)
    return figure


def _default_title(plan: SweepPlan) -> str:
    return f"Variants by {plan.swept.replace('_', ' ')}" if plan.swept else "Variants"


def _format_error(error: float) -> str:
    return f"{error:.1e}".replace(".0e", "e").replace("e-0", "e-").replace("e+00", "")


def _panels(plan: SweepPlan, rows: Sequence[Row]) -> list[Panel]:
    compared_with = (row["compared_with"] for row in rows if row["compared_with"])
    baseline = "reference" if plan.reference else next(compared_with, next(iter(plan.variants)))
    known = {
        "throughput": Panel("throughput", f"Throughput ({plan.unit}/s)", format_count),
        "time": Panel("seconds", "Time per call", format_seconds),
        "memory": Panel("peak_bytes", "Peak memory", format_bytes),
        "launches": Panel("launches", "Custom kernel launches", format_count),
        "error": Panel("error", f"Relative error vs {baseline}", _format_error, baseline),
    }
    panels = [known[name] for name in plan.panels] + [Panel(name, name, format_count) for name in plan.extra]
    if {"throughput", "time"} & {*plan.panels} and any(row["host_seconds"] for row in rows):
        panels += [
            Panel("kernel_seconds", "Kernel time on the GPU", format_seconds),
            Panel("host_seconds", "Host time per call", format_seconds),
        ]
    return panels


def _series(plan: SweepPlan, rows: Sequence[Row], sliders: Mapping[str, Any]) -> list[Series]:
    """This run's variants, then those of each overlay that has rows at the same settings."""
    colours, series = colours_of(plan.variants), []
    for label, source in [("", rows), *plan.overlay.items()]:
        source = [
            row for row in source if all(row.get(name, value) == value for name, value in sliders.items())
        ]
        for index, name in enumerate(plan.variants):
            own = [
                row for row in source if row["variant"] == name and row.get(plan.swept or "") in plan.values
            ]
            style = {"color": colours[name], "marker": MARKERS[index], "markersize": MARKER_POINTS}
            if not label:
                series.append(Series(name, own, style))
            elif own:
                dashes = ["--", ":", "-."][list(plan.overlay).index(label) % 3]
                series.append(
                    Series(f"{name} ({label})", own, {**style, "linestyle": dashes, "mfc": "white"})
                )
    return series


def _notes(plan: SweepPlan, series: Sequence[Series]) -> list[tuple[str, str]]:
    """Lines of text, and the variant's colour for each line that starts a note."""
    notes = []
    for each in series:
        noted = [row for row in each.rows if row["note"] and row["status"] != "skipped"]
        for status in dict.fromkeys(row["status"] for row in noted):
            first, *later = [row for row in noted if row["status"] == status]
            where = f" at {describe({plan.swept: first[plan.swept]})}" if plan.swept else ""
            verdict = "" if status == "ok" else f" {status}{where}{f' and {len(later)} more' * bool(later)}"
            text = f"{each.label}{verdict}: {first['note']}"
            lines = [part for line in text.splitlines() for part in textwrap.wrap(line, LINE_LENGTH - 6)]
            if len(lines) > MAX_NOTE_LINES:  # The reason comes first, and the user's own line last.
                lines[MAX_NOTE_LINES - 5 : -4] = ["... (the whole note is in .results)"]
            notes += [(line, "" if index else each.style["color"]) for index, line in enumerate(lines)]
    return notes


def _grid(
    plan: SweepPlan, series: Sequence[Series], panels: Sequence[Panel], header: float, footer: float
) -> tuple[Figure, list[Axes]]:
    count = len(panels)
    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)
    if plan.swept:
        left, gap, below, panel_height = Y_AXIS + 0.05, Y_AXIS + 0.05, X_AXIS, PANEL_HEIGHT - 0.3 * (rows > 1)
    else:
        left = 0.25 + 0.078 * min(LONGEST_BAR_LABEL, max(len(each.label) for each in series))
        gap, below, panel_height = 0.25, 0.5, 0.2 + 0.3 * len(series)
    panel_width = (WIDTH - left - EDGE - gap * (columns - 1)) / columns
    titles = [
        textwrap.wrap(each.title, round(TITLE_LENGTH_PER_INCH * (panel_width + EDGE))) for each in panels
    ]
    above = PANEL_TITLE + LINE * (max(map(len, titles)) - 1)
    height = header + rows * (above + panel_height + below) + footer
    margins = {
        "left": left / WIDTH,
        "right": 1 - EDGE / WIDTH,
        "top": 1 - (header + above) / height,
        "bottom": (footer + below) / height,
        "wspace": gap / panel_width,
        "hspace": (above + below) / panel_height,
    }
    figure, grid = new_figure(
        rows, columns, size=(WIDTH, height), layout=None, squeeze=False, gridspec_kw=margins
    )
    for axes, title in zip(grid.flat, titles, strict=False):
        axes.set_title(literal("\n".join(title)), loc="left", fontsize=FONT_SIZE, color=INK)
    for unused in grid.flat[count:]:
        unused.remove()
    return figure, list(grid.flat[:count])


def _legend(figure: Figure, series: Sequence[Series], columns: int, corner: tuple[float, float]) -> None:
    handles = [Line2D([], [], **each.style) for each in series]
    # A zero-width space in front, because matplotlib drops a label that starts with an underscore.
    labels = ["\N{ZERO WIDTH SPACE}" * each.label.startswith("_") + literal(each.label) for each in series]
    style: dict[str, Any] = {"frameon": False, "fontsize": FONT_SIZE, "labelcolor": INK, "borderaxespad": 0}
    figure.legend(
        handles, labels, loc="upper left", bbox_to_anchor=corner, ncols=columns, columnspacing=1.4, **style
    )
