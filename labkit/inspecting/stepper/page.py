"""A stepper's position as HTML. Backgrounds are translucent, so that both themes read well."""

import inspect
import linecache
import math
import textwrap
from collections.abc import Iterable, Sequence
from html import escape

import numpy as np

from labkit.inspecting.display import counted, shown
from labkit.inspecting.problems import bad_access
from labkit.inspecting.stepper.position import Position

_LINES, _ROWS, _COLUMNS = 25, 12, 16  # The most that are shown of the source, and of an array.
_ARRAYS, _ACCESSES_TOLD, _LOCAL_ELEMENTS = 12, 6, 12
# Inline, since a notebook that is not trusted loses its style sheets.
_COLOURS = {
    "current": "rgba(255, 200, 0, 0.3)",
    "load": "rgba(30, 140, 230, 0.35)",
    "store": "rgba(230, 130, 0, 0.45)",
    "atomic": "rgba(0, 170, 120, 0.4)",
    "bad": "rgba(230, 60, 60, 0.4)",
}


def _tag(name: str, inner: str, *classes: str, **attributes: str) -> str:
    """`inner` is HTML. The attribute `go` is what a click on it asks the widget for."""
    if colour := next((_COLOURS[kind] for kind in reversed(classes) if kind in _COLOURS), None):
        attributes["style"] = f"background-color: {colour}"
    attributes["class"] = " ".join(f"lk-{kind}" for kind in classes if kind)
    text = "".join(
        f' {"data-go" if key == "go" else key}="{escape(value)}"'
        for key, value in attributes.items()
        if value
    )
    return f"<{name}{text}>{inner}</{name}>"


def _table(rows: Iterable[Iterable[str]], *classes: str) -> str:
    return _tag("table", "".join(f"<tr>{''.join(row)}</tr>" for row in rows), *classes)


def _section(title: str, inner: str, *classes: str) -> str:
    return _tag("div", _tag("div", title, "title") + _tag("div", inner, "scroll"), "section", *classes)


def heading(position: Position) -> str:
    passed = sum(index < position.index for index in position.barriers)
    thread = f"{position.recording.kernel}, {position.recording.name(position.thread)}"
    barriers = f", past {counted(passed, 'barrier')}" if passed else ""
    return f"{thread}: after step {position.index + 1} of {len(position.history)}{barriers}"


def page(position: Position) -> str:
    notes = [_tag("div", escape(position.note), "note")] * bool(position.note)
    for problem in position.problems():
        notes.append(_tag("div", escape(str(problem).partition("\n")[0]), "note", "problem"))
    names = list(position.recording.shapes)
    # Of many arrays, those that this thread touches come first.
    touched = {access.array for access in position.recording.accesses_of(position.thread)}
    chosen = sorted(names, key=lambda name: name not in touched)[:_ARRAYS]
    parts = [
        _tag("div", f"<b>{escape(heading(position))}</b>"),
        _tag("div", _source(position) + _variables(position), "row"),
        _tag("div", _accesses(position), "deeds"),
        *notes,
        _warp(position),
        _tag("div", "".join(_array(position, name) for name in names if name in chosen), "row"),
    ]
    return _tag("div", "".join(parts), "page")


def _source(position: Position) -> str:
    site = position.step.site
    run = {step.line for step in position.history if step.callers == position.step.callers}
    lines, first = linecache.getlines(site.filename), min(run)
    while 1 < first <= len(lines) and not lines[first - 1].lstrip().startswith("def "):
        first -= 1
    length = len(inspect.getblock(lines[first - 1 :])) if first <= len(lines) else 0
    numbers = range(first, max(first + length, max(run) + 1))
    start = max(0, min(site.line - first - _LINES // 2, len(numbers) - _LINES))
    texts = textwrap.dedent(
        "".join(linecache.getline(site.filename, n) or "\n" for n in numbers)
    ).splitlines()
    rows = [
        _tag(
            "div",
            _tag("span", f"{'▶' if number == site.line else ' '}{number:4} ", "number") + escape(text),
            "line",
            "current" * (number == site.line),
            "inactive" * (number not in run),
        )
        for number, text in list(zip(numbers, texts, strict=False))[start : start + _LINES]
    ]
    callers = f", called from line {position.step.callers[-1]}" if position.step.callers else ""
    return _section(escape(site.function + callers), _tag("pre", "".join(rows)), "source")


def _variables(position: Position) -> str:
    watched = position.warp_variable()
    rows = [
        [
            _tag("th", escape(name), "marked" * (name == watched), go=f"variable {name}"),
            _tag(
                "td", escape(shown(value)), "current" * (name in position.step.values), go=f"variable {name}"
            ),
        ]
        for name, value in position.variables().items()
    ]
    for name, value in sorted(list(position.local_elements().items())[-_LOCAL_ELEMENTS:]):
        rows.append([_tag("th", escape(name)), _tag("td", escape(shown(value)))])
    return _section("variables", _table(rows) if rows else "none yet", "variables")


def _accesses(position: Position) -> str:
    accesses = position.step.accesses
    told = [_tag("span", escape(position.recording.describe(a)), a.kind) for a in accesses[:_ACCESSES_TOLD]]
    told += [f"and {len(accesses) - len(told):,} more"] * (len(accesses) > len(told))
    told += [
        _tag("span", escape(f"{bad_access(bad)}: {bad.fault}"), "bad") for bad in position.bad_indices()[:2]
    ]
    return f"This line {' '.join(told)}" if told else "This line touched no shared or global memory."


def _warp(position: Position) -> str:
    if (name := position.warp_variable()) is None:
        return ""
    lanes, size = position.warp(name), position.recording.block_size
    cells = [
        _tag(
            "td",
            "·" if lane.value is None else escape(shown(lane.value, 4)),
            "inactive" * (not lane.is_active),
            "current" * (lane.thread == position.thread),
            go=f"thread {lane.thread}",
            title=f"{position.recording.name(lane.thread)}: {shown(lane.value)}",
        )
        for lane in lanes
    ]
    width = _width(lane.value for lane in lanes)
    rows = [(lanes[n].thread % size, cells[n : n + width]) for n in range(0, len(cells), width)]
    grey = ". Grey threads do not run this line" * (not all(lane.is_active for lane in lanes))
    return _section(
        f"<b>{escape(name)}</b> in each thread of the warp{grey}",
        _grid(rows, "+{}" if size > width else "{}", 0),
    )


def _width(values: Iterable[object]) -> int:
    """How many cells to put in a row, so that it fits a narrow notebook."""
    return _COLUMNS // (1 + any(len(shown(value, 4)) > 4 for value in values if value is not None))


def _grid(rows: Sequence[tuple[object, list[str]]], label: str, first_column: int) -> str:
    columns = range(first_column, first_column + max(len(cells) for _, cells in rows))
    top = ["<th></th>", *(f"<th>{label.format(column)}</th>" for column in columns)]
    return _table([top, *([f"<th>{start}</th>", *cells] for start, cells in rows)], "grid")


def _focus(position: Position, name: str) -> int:
    """The element to keep in view: this line's, the marked one, or the thread's nearest in time."""
    if bad := [bad.element for bad in position.bad_indices() if bad.memory.name == name]:
        # The last element that is inside, since a row that is overrun goes on into the next.
        return min(max(bad[0] - 1, 0), math.prod(position.recording.shapes[name]) - 1)
    own = [a for a in position.recording.accesses_of(position.thread) if a.array == name]
    is_touched_now = any(access.array == name for access in position.step.accesses)
    if position.marked and position.marked[0] == name and not is_touched_now:
        return position.marked[1]
    return min(own, key=lambda access: abs(access.moment.time - position.step.end)).element if own else 0


def _window(focus: int, length: int, most: int) -> range:
    start = max(0, min(focus - most // 2, length - most))
    return range(start, min(length, start + most))


def _array(position: Position, name: str) -> str:
    recording, shape = position.recording, position.recording.shapes[name]
    size, focus = math.prod(shape), _focus(position, name)
    title = f"<b>{escape(name)}</b> {shape}"
    if name in recording.shared:
        title += f", shared by block {position.block}"
    if not size:
        return _section(title, "empty")
    # By the values at both ends of the run, so that the layout holds still.
    near = _window(focus, size, 2 * _COLUMNS)
    ends = [position.replay.cells(name, near, position.block, time) for time in (-1, math.inf)]
    fitting = _width(cell.value for cells in ends for cell in cells)
    width = shape[-1] if len(shape) > 1 else fitting
    columns = _window(focus % width, width, fitting)
    starts = [
        row * width
        for row in _window(focus // width, -(-size // width), _ROWS if len(shape) > 1 else 64 // width)
    ]
    elements = [start + column for start in starts for column in columns if start + column < size]
    now = {access.element: access.kind for access in position.step.accesses if access.array == name}
    number, cells = list(recording.shapes).index(name), {}
    for element, (value, writer) in zip(
        elements, position.replay.cells(name, elements, position.block, position.time), strict=True
    ):
        source = f", written by {recording.name(writer.thread)} at line {writer.site.line}" if writer else ""
        held = "not set" if value is None else shown(value)
        cells[element] = _tag(
            "td",
            "·" if value is None else escape(shown(value, 4)),
            "written" * bool(writer),
            "marked" * ((name, element) == position.marked),
            now.get(element, ""),
            go=f"cell {number} {element}",
            title=f"{recording.element_name(name, element)} is {held}{source}",
        )
    rows = []
    for start in starts:
        leading = np.unravel_index(start, shape)[:-1] if len(shape) > 1 else [start]
        row = [cells[start + column] for column in columns if start + column in cells]
        rows.append((", ".join(map(str, leading)), row))
    title += f", {len(elements)} of {size:,} elements" * (len(elements) < size)
    return _section(title, _grid(rows, "{}" if len(shape) > 1 or size <= width else "+{}", columns[0]))
