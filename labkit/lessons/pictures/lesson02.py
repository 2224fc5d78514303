"""Diagrams for lesson 2. A colour is one item of the batch."""

from typing import Any

from matplotlib.patches import Rectangle

from labkit.lessons.pictures.canvas import canvas
from labkit.widgets.figures import GREEN, GRID, INK, MUTED, PINK, SKY, show

_ITEMS = (SKY, PINK, GREEN)
_SHARED = "#bbbbbb"
_CENTRED: dict[str, Any] = {"ha": "center", "va": "center", "color": INK}


def _cells(axes: Any, x: float, y: float, rows: list[list[str]]) -> None:
    """A matrix of coloured squares, centred on (x, y)."""
    for r, row in enumerate(rows):
        for c, colour in enumerate(row):
            corner = x + c - len(row) / 2, y + r - len(rows) / 2
            axes.add_patch(Rectangle(corner, 1, 1, facecolor=colour, edgecolor="white", linewidth=1.5))


def draw_in_dims() -> None:
    """Three ways in which a table of five entries can reach a rule, and what `batch_first` makes of each."""
    figure, axes = canvas((8, 3.5), xlim=(0, 35), ylim=(14, 0), aspect="equal")
    stacked = [[colour] * 5 for colour in _ITEMS]
    cases = [
        ("in_dim = 0", stacked, "as it is", stacked),
        ("in_dim = 1", [list(_ITEMS)] * 5, "movedim(1, 0)", stacked),
        ("in_dim = None", [[_SHARED] * 5], "expand(3, 5)", [[_SHARED] * 5, [GRID] * 5, [GRID] * 5]),
    ]
    for column, (title, given, step, result) in enumerate(cases):
        x = 11 + 9 * column
        axes.text(x, 0.6, title, **_CENTRED, weight="bold")
        _cells(axes, x, 4, given)
        axes.annotate("", (x, 9.2), (x, 6.9), arrowprops={"arrowstyle": "->", "color": MUTED})
        axes.text(x + 0.4, 8, step, va="center", color=INK)
        _cells(axes, x, 11, result)
    axes.text(29, 13.3, "one row in memory, stride 0", **_CENTRED | {"color": MUTED})
    axes.text(0, 4, "the rule gets", va="center", color=MUTED)
    axes.text(0, 11, "batch first: (B, K)", va="center", color=MUTED)
    show(figure, "A table with in_dim 0, 1 and None")


def draw_folding() -> None:
    """Three items of five positions, in blocks of four threads: as three launches, and as one."""
    figure, axes = canvas((8, 2.3), xlim=(0, 32), ylim=(8.6, 0), aspect="equal")
    count, threads = 5, 4

    def launch(left: float, y: float, items: range, label: str) -> None:
        owners = [(b, i) for b in items for i in range(count)]
        slots = -(-len(owners) // threads) * threads
        for t in range(slots):
            x = left + t + 0.5
            _cells(axes, x, y, [[_ITEMS[owners[t][0]] if t < len(owners) else GRID]])
            if t < len(owners):
                axes.text(x, y, str(t), **_CENTRED)
                if len(items) > 1:
                    axes.text(x, y + 1.2, str(owners[t][0]), **_CENTRED)
                    axes.text(x, y + 2, str(owners[t][1]), **_CENTRED)
        axes.add_patch(Rectangle((left - 0.1, y - 0.6), slots + 0.2, 1.2, fill=False, edgecolor=INK))
        axes.text(left, y - 0.9, label, color=MUTED)

    for b in range(len(_ITEMS)):
        launch(5.5 + 8.8 * b, 1.8, range(b, b + 1), f"launch {b + 1}")
    launch(5.5, 5.4, range(len(_ITEMS)), "one launch")
    for y, label, weight in (
        (1.8, "looping rule", "bold"),
        (5.4, "folded rule", "bold"),
        (6.6, "b = t // N", "normal"),
        (7.4, "i = t % N", "normal"),
    ):
        axes.text(4.8, y, label, **_CENTRED | {"ha": "right"}, weight=weight)
    key = "a square is thread t\na colour is an item\ngrey threads are spare"
    axes.text(23, 6, key, va="center", color=MUTED)
    show(figure, "Three launches folded into one")
