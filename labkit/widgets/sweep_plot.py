"""Drawing a sweep's rows: a panel per quantity, a legend, and a note for each variant that was marked."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from labkit.measuring.units import format_bytes, format_count, format_seconds
from labkit.widgets.figures import INK, MUTED, colours_of, literal, new_figure
from labkit.widgets.sliders import describe
from labkit.widgets.sweep_panels import Panel, Series, draw_bars, draw_lines, draw_marks
from labkit.widgets.sweep_plan import Plan, Row, evaluate

MARKERS = "osD^vPh<>p*d"
# In inches. Fixed margins keep the panels still as points arrive, and draw faster than a layout engine.
WIDTH, PANEL_HEIGHT, HEADER, LINE, PANEL_TITLE, X_AXIS, Y_AXIS = 10.0, 2.35, 0.42, 0.2, 0.36, 0.56, 0.72


def draw_sweep(plan: Plan, rows: Sequence[Row], sliders: Mapping[str, Any], device: str) -> Figure:
    panels, series = _panels(plan), _series(plan, rows, sliders)
    notes = _notes(plan, series[: len(plan.variants)])
    subtitle = textwrap.wrap("   |   ".join(filter(None, [device, describe(sliders)])), 140)
    legend_columns = max(1, min(len(series), 125 // (max(len(each.label) for each in series) + 9)))
    legend_lines = math.ceil(len(series) / legend_columns) if plan.swept else 0
    header = HEADER + LINE * (len(subtitle) + 1.2 * legend_lines)
    footer = LINE * len(notes) + 0.08 * bool(notes)
    figure, all_axes = _grid(plan, series, len(panels), header, footer)

    def write(text: str, inches_down: float, **style: Any) -> None:
        y = 1 - inches_down / figure.get_figheight()
        figure.text(0.15 / WIDTH, y, literal(text), va="top", **style)

    write(plan.title or _default_title(plan), 0.13, fontsize=12, fontweight="bold", color=INK)
    write("\n".join(subtitle), 0.38, fontsize=9, color=MUTED)
    for index, (text, colour) in enumerate(notes):
        inches_down = figure.get_figheight() - footer + LINE * index
        write("    " + text, inches_down, fontsize=8.5, color=INK)
        write("\N{MULTIPLICATION SIGN}", inches_down - 0.02, fontsize=11, fontweight="bold", color=colour)
    if plan.swept:
        corner = (0.15 / WIDTH, 1 - (HEADER + LINE * len(subtitle)) / figure.get_figheight())
        _legend(figure, series, legend_columns, corner)

    budget = evaluate(plan.memory_budget, sliders)
    for panel, axes in zip(panels, all_axes, strict=True):
        axes.set_title(literal(panel.title), loc="left", fontsize=10, color=INK)
        level = budget if panel.column == "peak_bytes" else None
        (draw_lines if plan.swept else draw_bars)(axes, plan, panel, series, level)
    if plan.swept:
        draw_marks(all_axes[0], plan, series[: len(plan.variants)])
    return figure


def _default_title(plan: Plan) -> str:
    return f"Variants by {plan.swept.replace('_', ' ')}" if plan.swept else "Variants"


def _format_error(error: float) -> str:
    return f"{error:.1e}".replace(".0e", "e").replace("e-0", "e-").replace("e+00", "")


def _panels(plan: Plan) -> list[Panel]:
    known = {
        "throughput": Panel("throughput", f"Throughput ({plan.unit}/s)", format_count),
        "time": Panel("seconds", "Time per call", format_seconds),
        "memory": Panel("peak_bytes", "Peak memory", format_bytes),
        "launches": Panel("launches", "Custom kernel launches", format_count),
        "error": Panel("error", textwrap.shorten(f"Relative error vs {plan.baseline}", 36), _format_error),
    }
    return [known[name] for name in plan.panels] + [Panel(name, name, format_count) for name in plan.extra]


def _series(plan: Plan, rows: Sequence[Row], sliders: Mapping[str, Any]) -> list[Series]:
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
            # Each marker is smaller than the one under it, so variants with equal values all stay visible.
            size = 7.5 - 3.5 * index / max(2, len(plan.variants) - 1)
            style = {"color": colours[name], "marker": MARKERS[index], "markersize": size, "linewidth": 1.7}
            if not label:
                series.append(Series(name, own, style))
            elif own:
                dashes = ["--", ":", "-."][list(plan.overlay).index(label) % 3]
                series.append(
                    Series(f"{name} ({label})", own, {**style, "linestyle": dashes, "mfc": "white"})
                )
    return series


def _notes(plan: Plan, series: Sequence[Series]) -> list[tuple[str, str]]:
    notes = []
    for each in series:
        for status in dict.fromkeys(
            row["status"] for row in each.rows if row["status"] not in ("ok", "skipped")
        ):
            first, *later = [row for row in each.rows if row["status"] == status]
            where = f" at {describe({plan.swept: first[plan.swept]})}" if plan.swept else ""
            text = f"{each.label}: {status}{where}{f' and {len(later)} more' * bool(later)} ({first['note']})"
            notes.append((text if len(text) <= 150 else text[:147] + "...", each.style["color"]))
    return notes


def _grid(
    plan: Plan, series: Sequence[Series], count: int, header: float, footer: float
) -> tuple[Figure, list[Any]]:
    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)
    if plan.swept:
        left, gap, below, panel_height = Y_AXIS + 0.05, Y_AXIS + 0.12, X_AXIS, PANEL_HEIGHT - 0.4 * (rows > 1)
    else:
        left = 0.35 + 0.075 * min(36, max(len(each.label) for each in series))
        gap, below, panel_height = 0.3, 0.4, 0.2 + 0.34 * len(series)
    height = header + rows * (PANEL_TITLE + panel_height + below) + footer
    panel_width = (WIDTH - left - 0.3 - gap * (columns - 1)) / columns
    margins = {
        "left": left / WIDTH,
        "right": 1 - 0.3 / WIDTH,
        "top": 1 - (header + PANEL_TITLE) / height,
        "bottom": (footer + below) / height,
        "wspace": gap / panel_width,
        "hspace": (PANEL_TITLE + below) / panel_height,
    }
    figure, grid = new_figure(
        rows, columns, size=(WIDTH, height), layout=None, squeeze=False, gridspec_kw=margins
    )
    for unused in grid.flat[count:]:
        unused.remove()
    return figure, list(grid.flat[:count])


def _legend(figure: Figure, series: Sequence[Series], columns: int, corner: tuple[float, float]) -> None:
    handles = [Line2D([], [], **each.style) for each in series]
    # A zero-width space in front, because matplotlib drops a label that starts with an underscore.
    labels = ["\N{ZERO WIDTH SPACE}" * each.label.startswith("_") + literal(each.label) for each in series]
    style: dict[str, Any] = {"frameon": False, "fontsize": 9.5, "labelcolor": INK, "borderaxespad": 0}
    figure.legend(handles, labels, loc="upper left", bbox_to_anchor=corner, ncols=columns, **style)
