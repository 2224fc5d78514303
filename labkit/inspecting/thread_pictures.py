"""The picture of a few threads: each array as a grid, coloured where they read and wrote."""

import math
from collections import defaultdict
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from labkit.inspecting.picture import COLOURS, INK, LABELS, UNUSED, WIDTH, add_legend, picture
from labkit.inspecting.records import KINDS, Recording

_MOST_CELLS = 32  # Along each side. Of a larger array, the part where the threads began is shown.
# All in inches.
_CELL, _GAP, _HEADING, _LETTER, _TALLEST, _ROOM = 0.26, 0.35, 0.28, 0.08, 2.2, WIDTH - 0.3


class _Grid:
    """One array as rows and columns. A 1-D array is wrapped, and leading axes are stacked."""

    def __init__(self, name: str, recording: Recording, threads: Sequence[int]) -> None:
        shape = recording.shapes[name]
        size = math.prod(shape)
        width = max(1, shape[-1] if len(shape) > 1 else min(size, _MOST_CELLS))
        height = -(-size // width)
        touched: dict[tuple[int, int], set[tuple[str, int]]] = defaultdict(set)
        for access in recording.accesses:
            if access.array == name and access.thread in threads:
                touched[divmod(access.element, width)].add((access.kind, access.thread))
        row, column = next(iter(touched), (0, 0))
        self.rows, self.columns = _window(row, height), _window(column, width)
        self.lengths = [min(len(self.columns), size - row * width) for row in self.rows]
        self.cells = {
            (row - self.rows.start, column - self.columns.start): who
            for (row, column), who in touched.items()
            if row in self.rows and column in self.columns
        }
        self.heading = f"{name} {shape}" + ", shared" * (name in recording.shared)
        if len(shape) == 1 and len(self.rows) < height:
            self.heading += f", from element {self.rows.start * width}"
        elif (len(self.rows), len(self.columns)) != (height, width):
            self.heading += f", from row {self.rows.start} and column {self.columns.start}"
        if hidden := len(touched) - len(self.cells):
            self.heading += f" ({hidden:,} more touched)"

    def draw(self, panel: Axes, left: float, top: float, side: float, numbered: bool) -> None:
        panel.text(left, top - 0.07, self.heading, fontsize=10, color=INK, parse_math=False)
        lines = []
        for row, length in enumerate(self.lengths):
            upper, lower, right = top + row * side, top + (row + 1) * side, left + length * side
            panel.add_patch(Rectangle((left, upper), right - left, side, facecolor=UNUSED))
            lines += [[(left, y), (right, y)] for y in (upper, lower)]
            lines += [[(left + i * side, upper), (left + i * side, lower)] for i in range(length + 1)]
        for (row, column), who in self.cells.items():
            x, y = left + column * side, top + row * side
            kinds = [kind for kind in KINDS if any(done == kind for done, _ in who)]
            for stripe, kind in enumerate(kinds):
                corner = x + stripe * side / len(kinds), y
                panel.add_patch(Rectangle(corner, side / len(kinds), side, facecolor=COLOURS[kind]))
            if numbered:
                threads = {thread for _, thread in who}
                label = str(threads.pop()) if len(threads) == 1 else "*"
                size = min(9, 100 * side / len(label))
                panel.text(x + side / 2, y + side / 2, label, ha="center", va="center", size=size, c="white")
        panel.add_collection(LineCollection(lines, colors="#bbbbbb", linewidths=0.6))


def _window(position: int, length: int) -> range:
    start = position - position % _MOST_CELLS
    return range(start, min(length, start + _MOST_CELLS))


def draw_threads(recording: Recording, threads: Sequence[int], arrays: list[str]) -> Figure:
    grids = [_Grid(name, recording, threads) for name in arrays]
    several = len(threads) > 1
    side = min(_CELL, _ROOM / max(len(grid.columns) for grid in grids))
    if not several:  # With no numbers in them, cells may be small.
        side = min(side, _TALLEST / max(1, *(len(grid.rows) for grid in grids)))
    # Laid out like words on a page.
    places, left, top, bottom = [], 0.0, _HEADING, 0.0
    for grid in grids:
        width = max(len(grid.columns) * side, len(grid.heading) * _LETTER)
        if left and left + width > _ROOM:
            left, top = 0.0, bottom + _HEADING + 0.1
        places.append((left, top))
        left, bottom = left + width + _GAP, max(bottom, top + len(grid.rows) * side)

    who = f"threads {', '.join(map(str, threads))}" if several else recording.name(threads[0])
    who = f"{len(threads)} threads" if len(threads) > 6 else who
    figure = picture(f"{recording.kernel}: what {who} touched", bottom + 0.9)
    panel = figure.subplots()
    panel.set_axis_off()
    for grid, place in zip(grids, places, strict=True):
        grid.draw(panel, *place, side, numbered=several)
    panel.set(xlim=(-0.02, _ROOM + 0.02), ylim=(bottom + 0.02, 0), aspect="equal")
    done = {kind for grid in grids for who_did in grid.cells.values() for kind, _ in who_did}
    legend = {LABELS[kind]: Patch(color=COLOURS[kind]) for kind in KINDS if kind in done}
    add_legend(
        figure, legend | ({"numbers are threads; * is several": Patch(color="none")} if several else {})
    )
    return figure
