"""A picture that is redrawn when a slider moves."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from labkit.widgets.figures import show
from labkit.widgets.frontend import Frontend, Picture, choose_frontend
from labkit.widgets.scheduler import kernel_scheduler
from labkit.widgets.sliders import Sliders


class Viewer:
    """Show `draw(**settings)` under the cell, with a slider for each setting.

        Viewer(draw_slice, {"depth": range(64), "axis": ["x", "y", "z"]}, defaults={"depth": 32})

    Without widgets, and under nbval and nbconvert, it is the picture at the default settings.
    """

    def __init__(
        self,
        draw: Callable[..., Figure],
        sliders: Mapping[str, Sequence[Any]],
        *,
        defaults: Mapping[str, Any] | None = None,
        description: str = "Viewer",
    ) -> None:
        self._draw = draw
        self._sliders = Sliders(sliders, defaults)
        self._frontend = choose_frontend()
        self._picture = Picture(description)
        self._controls: Any = None
        self._stale = False
        if self._frontend is Frontend.LIVE:
            from labkit.widgets.controls import Controls

            self._controls = Controls(self._sliders, self._moved)
            kernel_scheduler().when_cell_is_replaced(self._controls.close)
        self.refresh()

    def figure(self) -> Figure:
        return self._draw(**self._sliders.settings)

    def refresh(self) -> None:
        """Draw again, for example after the data has changed."""
        figure = self.figure()
        if self._frontend is not Frontend.SCRIPT:
            self._picture.show(figure)

    def _moved(self, changes: dict[str, Any]) -> None:
        self._sliders.move(changes)
        self._stale = True
        kernel_scheduler().post(self._catch_up)

    def _catch_up(self) -> None:
        # A drag posts many moves. The first draws the latest position and the rest find nothing to do.
        if self._stale:
            self._stale = False
            try:
                self.refresh()
                self._controls.show_status("")
            except Exception as error:
                self._controls.show_status(f"{type(error).__name__}: {error}", failed=True)

    def _ipython_display_(self) -> None:
        if not self._picture.is_under_this_cell:
            show(self.figure(), self._picture.description)
