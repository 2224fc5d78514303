"""The widgets of a plot."""

import atexit
import html
import threading
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from labkit.widgets.sliders import Sliders, describe, label_of

RUN_AGAIN = "For the controls, select this cell, choose Run > Run All Above Selected Cell, and then run it."
BLOCKED = "The controls are off while cells run. To stop those, choose Kernel > Interrupt Kernel."
LIVE_STYLE = Path(__file__).with_suffix(".css").read_text().replace("RUN_AGAIN", RUN_AGAIN)
# Once the kernel is gone, a saved widget is bare text that reads "Error displaying widget: model not found".
# This output is saved just below it, and rewords that.
_DEAD_WIDGET = ".jp-OutputArea-child:has(+ * .labkit-style) .jupyter-widgets:not(:has(*))"
SAVED_STYLE = f"""<style class="labkit-style">
{_DEAD_WIDGET}.jp-OutputArea-output {{ font-size: 0 }}
{_DEAD_WIDGET}.jp-OutputArea-output::after {{
  content: "{RUN_AGAIN}"; font-size: var(--jp-ui-font-size1); color: var(--jp-ui-font-color2)
}}
</style>"""
# Values with longer labels are chosen from a menu.
LONGEST_SLIDER_LABEL = 24


class Controls:
    """Sliders, an optional row with Run, Stop and progress, a status, and the picture.

    The picture is veiled, with the reason, whenever it was not drawn for where the sliders stand.
    Callbacks may arrive on another thread: JupyterLab can send widget messages to a subshell.
    """

    def __init__(
        self,
        sliders: Sliders,
        on_move: Callable[[dict[str, Any]], None],
        on_run: Callable[[], None] | None = None,
        on_stop: Callable[[], None] | None = None,
    ) -> None:
        self._options, self._on_move = sliders.options, on_move
        self._chosen, self._pictured = dict(sliders.settings), dict(sliders.settings)
        self._warning, self._lock = "", threading.Lock()
        self._has_controls = bool(sliders.options or on_run)
        self._is_busy = self._is_blocked = False
        # A slider that restarts a long run waits to be released; one that only redraws follows the mouse.
        self._sliders = {name: self._slider(name, continuous=on_run is None) for name in sliders.options}
        self._run = widgets.Button(description="Run", icon="play", button_style="primary")
        self._stop = widgets.Button(description="Stop", icon="stop")
        self._bar = widgets.FloatProgress(max=1, layout={"width": "120px", "margin": "2px 10px"})
        self._status = widgets.HTML(layout={"flex": "1 1 240px"}).add_class("labkit-status")
        self._why_blocked = widgets.HTML().add_class("labkit-blocked")
        self._notice = widgets.HTML().add_class("labkit-notice")
        self._picture = widgets.HTML().add_class("labkit-picture")
        rows = [[*self._sliders.values(), self._status]]
        if on_run and on_stop:
            self._run.on_click(lambda _: on_run())
            self._stop.on_click(lambda _: on_stop())
            self._run.layout.width = self._stop.layout.width = "84px"
            rows = [list(self._sliders.values()), [self._run, self._stop, self._bar, self._status]]
        lines = [widgets.HBox(each, layout={"flex_flow": "row wrap"}) for each in rows]
        style = widgets.HTML(f"<style>{LIVE_STYLE}</style>", layout={"display": "none"})
        self._box = widgets.VBox([style, *lines, self._why_blocked, self._notice, self._picture]).add_class(
            "labkit-controls"
        )
        atexit.register(self._retire)

    @property
    def bundles(self) -> list[dict]:
        """The outputs that show the controls."""
        view = {**self._box._repr_mimebundle_(), "text/plain": RUN_AGAIN}
        return [view, {"text/html": SAVED_STYLE, "text/plain": ""}]

    def _slider(self, name: str, continuous: bool) -> widgets.DOMWidget:
        labels = [label_of(value) for value in self._options[name]]
        longest, track = max(map(len, labels)), min(160, 40 + 25 * len(labels))
        if longest > LONGEST_SLIDER_LABEL:
            slider = widgets.Dropdown(options=labels, layout={"width": "auto", "max_width": "98%"})
        else:
            width = f"calc({track}px + {len(name) + max(9, longest)}ch)"
            layout = {"width": width, "margin": "2px 24px 2px 2px"}
            slider = widgets.SelectionSlider(options=labels, continuous_update=continuous, layout=layout)
        slider.index = self._options[name].index(self._chosen[name])
        slider.description, slider.style.description_width = name.replace("_", " "), "initial"
        slider.observe(partial(self._moved, name), names="index")
        return slider.add_class("labkit-slider")

    def _moved(self, name: str, change: Mapping[str, int]) -> None:
        value = self._options[name][change["new"]]
        if value != self._chosen[name]:
            self._chosen[name] = value
            self._on_move({name: value})
            self._update_veil()

    def show_settings(self, settings: Mapping[str, Any]) -> None:
        """Move the sliders without calling back."""
        self._chosen.update(settings)
        for name, value in settings.items():
            self._sliders[name].index = self._options[name].index(value)
        self._update_veil()

    def show_picture(self, png: str, size: Mapping[str, int], text: str, settings: dict[str, Any]) -> None:
        """`png` is in base64, and was drawn for `settings`."""
        self._picture.value = (
            f'<img src="data:image/png;base64,{png}" alt="{html.escape(text)}" '
            f'width="{size["width"]}" height="{size["height"]}">'
        )
        self._pictured = settings
        self._update_veil()

    def show_warning(self, warning: str) -> None:
        """Veil the picture with this reason, until it is replaced by ""."""
        self._warning = warning
        self._update_veil()

    def _update_veil(self) -> None:
        with self._lock:
            moved = {name: value for name, value in self._pictured.items() if value != self._chosen[name]}
            reason = f"Out of date: this picture is for {describe(moved)}." if moved else self._warning
            self._notice.value = reason and f"<p>{html.escape(reason)}</p>"
            (self._picture.add_class if reason else self._picture.remove_class)("labkit-stale")

    def show_status(self, text: str, fraction: float, *, busy: bool, failed: bool) -> None:
        look = 'class="labkit-failure"' if failed else ""
        self._status.value, self._is_busy = f"<div {look}>{html.escape(text)}</div>", busy
        self._status.layout.flex = "1 1 100%" if failed else "1 1 240px"
        self._bar.value = fraction
        self._bar.bar_style = "danger" if failed else "success" if fraction >= 1 and not busy else ""
        self._update_controls()

    def show_blocked(self, is_blocked: bool) -> None:
        """Disable the controls, with the reason, while the kernel could not obey them."""
        self._is_blocked = is_blocked and self._has_controls
        self._why_blocked.value = f"<p>{BLOCKED}</p>" * self._is_blocked
        self._update_controls()

    def _update_controls(self) -> None:
        with self._lock:
            blocked, busy = self._is_blocked, self._is_busy
            self._run.disabled, self._stop.disabled = blocked or busy, blocked or not busy
            for slider in self._sliders.values():
                slider.disabled = blocked

    def _retire(self) -> None:
        # JupyterLab marks widgets like this after a restart, but not after a shutdown.
        self._box.add_class("jupyter-widgets-disconnected")

    def close(self) -> None:
        """Let go of the widgets; ipywidgets keeps each one, and all it refers to, until it is closed."""
        atexit.unregister(self._retire)
        parts = [*self._sliders.values(), self._run, self._stop, self._bar, self._status]
        for widget in [*parts, *self._box.children, self._box]:
            widget.close()
