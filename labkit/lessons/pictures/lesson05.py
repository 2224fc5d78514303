"""Pictures for lesson 5: what a function sees, and what stays in memory."""

from collections.abc import Mapping
from typing import Any

from matplotlib.patches import Patch, Rectangle

from labkit.measuring import device_label
from labkit.widgets import figures
from labkit.widgets.figures import GRID, INK, colours_of, new_figure, show

_ROWS, _BLOCK = 10, 4
_LIVE, _KEPT = figures.BLUE, figures.ORANGE


def _draw_pairs(axes: Any, title: str, colours: list[str], seen: range) -> None:
    """The table of all pairs, a colour for each row, with a frame round the rows that the function sees."""
    for row, colour in enumerate(colours):
        for column in range(_ROWS):
            axes.add_patch(Rectangle((column + 0.08, row + 0.08), 0.84, 0.84, facecolor=colour))
    frame = Rectangle((-0.1, seen.start), _ROWS + 0.2, len(seen), fill=False, edgecolor=INK, linewidth=2)
    axes.add_patch(frame)
    axes.set(xlim=(-0.3, _ROWS + 0.3), ylim=(_ROWS + 0.3, -0.3), aspect=1)
    axes.set_title(title)
    axes.set_axis_off()


def _second_block(first: str) -> list[str]:
    return [first] * _BLOCK + [_LIVE] * _BLOCK + [GRID] * (_ROWS - 2 * _BLOCK)


def _draw_panels(panels: Mapping[str, tuple[list[str], range]], description: str) -> None:
    figure, all_axes = new_figure(1, len(panels), size=(8, 3), grid=False)
    for axes, (title, (colours, seen)) in zip(all_axes, panels.items(), strict=True):
        _draw_pairs(axes, title, colours, seen)
    used = {colour for colours, _ in panels.values() for colour in colours}
    meanings = {_LIVE: "in memory now", _KEPT: "kept for backward", GRID: "not in memory"}
    handles = [Patch(facecolor=colour, label=text) for colour, text in meanings.items() if colour in used]
    handles.append(Patch(fill=False, edgecolor=INK, linewidth=2, label="what the function sees"))
    figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False)
    show(figure, description)


def draw_what_it_sees() -> None:
    one_row, block = range(_BLOCK, _BLOCK + 1), range(_BLOCK, 2 * _BLOCK)
    panels = {
        "vmap": ([_LIVE] * _ROWS, one_row),
        f"vmap(chunk_size={_BLOCK})": (_second_block(GRID), one_row),
        f"blocks of {_BLOCK} rows": (_second_block(GRID), block),
    }
    _draw_panels(panels, "What the function sees and what is in memory, in three ways to batch")


def draw_what_backward_keeps() -> None:
    one_row = range(_BLOCK, _BLOCK + 1)
    panels = {
        "chunks, no gradients": (_second_block(GRID), one_row),
        "chunks, with gradients": (_second_block(_KEPT), one_row),
        "with checkpoints too": (_second_block(GRID), one_row),
    }
    _draw_panels(panels, "Autograd keeps finished chunks unless they are checkpointed")


def draw_peaks(peaks: Mapping[str, Mapping[str, int]]) -> None:
    """A panel of bars for each setting, from the peak bytes of each variant."""
    bars = max(map(len, peaks.values()))
    figure, panels = new_figure(
        1,
        len(peaks),
        size=(8, 1.3 + 0.35 * bars),
        title=device_label(),
        sharex=True,
        sharey=True,
        squeeze=False,
    )
    for axes, (title, by_variant) in zip(panels[0], peaks.items(), strict=True):
        megabytes = [size / 1e6 for size in by_variant.values()]
        # The short names are the dashboards' variants, so they choose their colours first.
        colours = colours_of(sorted(by_variant, key=len))
        drawn = axes.barh(
            list(by_variant), megabytes, color=[colours[name] for name in by_variant], height=0.65
        )
        axes.bar_label(drawn, fmt="%.1f", padding=3)
        axes.set(xlabel="peak memory (MB)", ylim=(bars - 0.5, -0.5), xmargin=0.15)
        axes.set_title(title)
    show(figure, "Peak memory of each variant")
