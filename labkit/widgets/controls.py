"""The widgets above a plot. Only this module imports ipywidgets."""

import html
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import ipywidgets as widgets
from IPython.display import display

from labkit.widgets.sliders import Sliders, label_of

RUN_AGAIN = "Run this cell to get the controls."
# ipywidgets clips a long value beside a slider. And once the kernel is gone, a saved widget is bare text that
# reads "Error displaying widget: model not found"; this output is saved just below it and rewords that.
_DEAD_WIDGET = ".jp-OutputArea-child:has(+ * .labkit-style) .jupyter-widgets:not(:has(*))"
STYLE = f"""<style class="labkit-style">
.labkit-slider .widget-readout {{ flex: none; max-width: none; text-align: left }}
{_DEAD_WIDGET}.jp-OutputArea-output {{ font-size: 0 }}
{_DEAD_WIDGET}.jp-OutputArea-output::after {{
  content: "{RUN_AGAIN}"; font-size: var(--jp-ui-font-size1); color: var(--jp-ui-font-color2)
}}
</style>"""


class Controls:
    """Sliders, an optional row with Run, Stop and progress, and a line of status.

    Callbacks may arrive on another thread: JupyterLab sends widget messages to a subshell.
    """

    def __init__(
        self,
        sliders: Sliders,
        on_move: Callable[[dict[str, Any]], None],
        *,
        on_run: Callable[[], None] | None = None,
        on_stop: Callable[[], None] | None = None,
    ) -> None:
        self._options, self._on_move = sliders.options, on_move
        self._shown = dict(sliders.settings)
        # A slider that restarts a long run waits to be released; one that only redraws follows the mouse.
        self._sliders = {name: self._slider(name, continuous=on_run is None) for name in sliders.options}
        self._run = widgets.Button(description="Run", icon="play", button_style="primary")
        self._stop = widgets.Button(description="Stop", icon="stop")
        self._bar = widgets.FloatProgress(max=1, layout={"width": "180px", "margin": "2px 10px"})
        self._status = widgets.HTML(layout={"flex": "1 1 240px"}).add_class("labkit-status")
        row = [self._status]
        if on_run and on_stop:
            self._run.on_click(lambda _: on_run())
            self._stop.on_click(lambda _: on_stop())
            self._run.layout.width = self._stop.layout.width = "84px"
            row = [self._run, self._stop, self._bar, self._status]
        rows = [list(self._sliders.values()), row] if on_run else [[*self._sliders.values(), *row]]
        lines = [widgets.HBox(each, layout={"flex_flow": "row wrap"}) for each in rows]
        self._box = widgets.VBox(lines, layout={"margin": "0 0 6px 0"})
        display({**self._box._repr_mimebundle_(), "text/plain": RUN_AGAIN}, raw=True)
        display({"text/html": STYLE, "text/plain": ""}, raw=True)

    def _slider(self, name: str, continuous: bool) -> Any:
        labels = [label_of(value) for value in self._options[name]]
        track = min(160, 40 + 25 * len(labels))
        slider = widgets.SelectionSlider(
            options=labels,
            index=self._options[name].index(self._shown[name]),
            description=name.replace("_", " "),
            continuous_update=continuous,
            style={"description_width": "initial"},
            layout={
                "width": f"calc({track}px + {len(name) + max(9, *map(len, labels))}ch)",
                "margin": "2px 24px 2px 2px",
            },
        ).add_class("labkit-slider")
        slider.observe(partial(self._moved, name), names="index")
        return slider

    def _moved(self, name: str, change: Any) -> None:
        value = self._options[name][change["new"]]
        if value != self._shown[name]:
            self._shown[name] = value
            self._on_move({name: value})

    def show_settings(self, settings: Mapping[str, Any]) -> None:
        """Move the sliders without calling back."""
        self._shown.update(settings)
        for name, value in settings.items():
            self._sliders[name].index = self._options[name].index(value)

    def show_status(
        self, text: str, fraction: float = 0, *, busy: bool = False, failed: bool = False
    ) -> None:
        colour = "--jp-error-color1" if failed else "--jp-ui-font-color2"
        self._status.value = f'<span style="color: var({colour})">{html.escape(text)}</span>'
        self._bar.value = fraction
        self._bar.bar_style = "danger" if failed else "success" if fraction >= 1 and not busy else ""
        self._run.disabled, self._stop.disabled = busy, not busy

    def close(self) -> None:
        """Let go of the widgets; ipywidgets keeps each one, and all it refers to, until it is closed."""
        parts = [*self._sliders.values(), self._run, self._stop, self._bar, self._status]
        for widget in [*parts, *self._box.children, self._box]:
            widget.close()
