"""The stepper as a notebook shows it: controls and a page, with a still copy that is saved."""

import collections
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from labkit.base.frontend import Frontend, current_frontend
from labkit.inspecting.display import shown
from labkit.inspecting.records import TraceTooLong
from labkit.inspecting.stepper.page import heading, page
from labkit.inspecting.stepper.position import Position

_RUN_AGAIN = "This is a still picture. To step through the kernel, run the cell again."
_STYLE = f"<style>{Path(__file__).with_name('page.css').read_text().replace('RUN_AGAIN', _RUN_AGAIN)}</style>"
_HELP = "Click a cell to go to the step that wrote it, a variable to watch it, or a thread to follow it."
# An HTML widget reports no clicks, so a click on the page types its `data-go` into a hidden text box.
_ON_CLICK = """
    const go = event.target.closest('[data-go]')?.dataset.go;
    const box = this.closest('.lk-stepper').querySelector('.lk-clicked input');
    if (go) { box.value = Date.now() + ' ' + go; box.dispatchEvent(new Event('input', {bubbles: true})) }
"""
# A widget keeps its trace alive until it is closed. Older ones are, which leaves their still copies.
_MOST_LIVE = 16
_live: collections.deque["_Controls"] = collections.deque()


class Stepper:
    """A place in a trace. As the last line of a notebook's cell, it shows controls that move it."""

    def __init__(self, position: Position) -> None:
        self.position = position

    def __repr__(self) -> str:
        position = self.position
        variables = ", ".join(f"{name} = {shown(value)}" for name, value in position.variables().items())
        accesses = ", ".join(map(position.recording.describe, position.step.accesses[:6]))
        return "\n".join(
            filter(None, [heading(position), str(position.step.site), accesses, variables, position.note])
        )

    def _repr_html_(self) -> str:
        return _STYLE + page(self.position)

    def _still(self) -> dict[str, str]:
        return {"text/html": page(self.position), "text/plain": repr(self)}

    def _ipython_display_(self) -> None:
        from IPython.display import display

        if current_frontend() is not Frontend.LIVE:
            return display({**self._still(), "text/html": self._repr_html_()}, raw=True)
        _live.append(controls := _Controls(self.position, lambda: still.update(self._still(), raw=True)))
        display({**controls.box._repr_mimebundle_(), "text/plain": _RUN_AGAIN}, raw=True)
        still = display(self._still(), raw=True, display_id=True)
        # Apart from what changes, since each new style sheet makes the browser restyle the whole notebook.
        display({"text/html": _STYLE, "text/plain": ""}, raw=True)
        if len(_live) > _MOST_LIVE:
            _live.popleft().close()


class _Controls:
    def __init__(self, position: Position, on_move: Callable[[], None]) -> None:
        import ipywidgets as widgets

        self._position, self._on_move = position, on_move
        self._lock, self._is_showing = threading.RLock(), False
        size, fit = position.recording.block_size, {"description_width": "initial"}
        counts = {"thread": size, "block": position.recording.thread_count // size}
        self._thread, self._block = (
            widgets.BoundedIntText(max=count - 1, description=name, style=fit, layout={"width": "120px"})
            for name, count in counts.items()
        )
        self._slider = widgets.IntSlider(readout=False, layout={"flex": "1 1 120px", "width": "auto"})
        self._page, clicked = widgets.HTML(), widgets.Text().add_class("lk-clicked")
        moves: dict[str, Callable[[], None]] = {
            "◀◀ barrier": lambda: position.go_to_barrier(-1),
            "◀ line": lambda: position.go(position.thread, position.index - 1),
            "line ▶": lambda: position.go(position.thread, position.index + 1),
            "barrier ▶▶": lambda: position.go_to_barrier(1),
        }
        buttons = [widgets.Button(description=label, layout={"width": "auto"}) for label in moves]
        for button in buttons:
            button.on_click(lambda button: self._move(moves[button.description]))
        self._watch(self._slider, lambda index: position.go(position.thread, index))
        self._watch(self._thread, lambda thread: position.go_to_thread(position.block * size + thread))
        self._watch(self._block, lambda block: position.go_to_thread(block * size + position.thread % size))
        self._watch(clicked, lambda text: self._click(*text.split()[1:]))
        row = widgets.HBox(
            [self._thread, self._block, *buttons, self._slider], layout={"flex_flow": "row wrap"}
        )
        children = [
            row.add_class("lk-controls"),
            self._page,
            widgets.HTML(_HELP).add_class("lk-controls"),
            clicked,
        ]
        self.box = widgets.VBox(children).add_class("lk-stepper")
        self._parts = [*row.children, *children, self.box]
        self._show()

    def _watch(self, widget: Any, move: Callable[[Any], None]) -> None:
        widget.observe(lambda change: self._move(lambda: move(change.new)), "value")

    def _click(self, kind: str, target: str, element: str = "") -> None:
        position = self._position
        if kind == "cell":
            position.go_to_writer(list(position.recording.shapes)[int(target)], int(element), position.time)
        elif kind == "thread":
            position.go_to_thread(int(target))
        else:
            position.watched = target

    def _move(self, move: Callable[[], None]) -> None:
        with self._lock:  # JupyterLab may send a widget's messages to another thread.
            if not self._is_showing:
                try:
                    move()
                except TraceTooLong as limit:
                    self._position.note = str(limit)
                self._show()
                self._on_move()

    def _show(self) -> None:
        position, self._is_showing = self._position, True
        try:
            self._page.value = f'<div onclick="{_ON_CLICK}">{page(position)}</div>'
            self._block.value, self._thread.value = divmod(position.thread, position.recording.block_size)
            self._slider.max, self._slider.value = len(position.history) - 1, position.index
        finally:
            self._is_showing = False

    def close(self) -> None:
        for widget in self._parts:
            widget.close()
