"""A picture that is redrawn when a slider moves."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from labkit.base.explaining import explain
from labkit.widgets.live import LivePlot
from labkit.widgets.scheduler import kernel_scheduler
from labkit.widgets.screen import Screen
from labkit.widgets.sliders import Sliders

_STILL_RUNNING = "Out of date: the run that this shows has moved on. It is drawn again when that run ends."
_REPLACED = "Out of date: the cell whose results this shows has been run again. Run this one again too."
_FAILED = "Out of date: the new picture could not be drawn."


class Viewer:
    """Show `draw(**settings)` under the cell, with a slider for each setting.

    Without widgets, and under nbval and nbconvert, it is the picture at the default settings.

    Args:
        draw: Takes the settings by name, and returns a matplotlib figure.
        sliders: Name to the values that the slider offers.
        defaults: Where sliders start, if not at their first value.
        description: The text that stands for the picture where it cannot be shown.
        follows: A sweep or a live fit whose results `draw` reads. The picture is marked as out of date while
            that runs, and is drawn again when it ends.

    >>> from matplotlib.figure import Figure
    >>> from labkit.widgets import Viewer
    >>> viewer = Viewer(lambda inches: Figure((inches, 2)), {"inches": [3, 4]}, defaults={"inches": 4})
    >>> print(viewer.figure().get_figwidth())
    4.0
    """

    def __init__(
        self,
        draw: Callable[..., Figure],
        sliders: Mapping[str, Sequence[Any]],
        *,
        defaults: Mapping[str, Any] | None = None,
        description: str = "Viewer",
        follows: LivePlot | None = None,
    ) -> None:
        self._draw, self._follows = draw, follows
        self._sliders = Sliders(sliders, defaults)
        self._is_due = False
        self._screen = Screen(self._sliders, description, on_move=self._moved)
        self.refresh()
        if follows:
            follows.add_follower(self._follow)

    def figure(self) -> Figure:
        return self._draw(**self._sliders.settings)

    def refresh(self) -> None:
        """Draw again, for example after the data has changed."""
        settings = self._sliders.settings  # Another thread may move a slider meanwhile.
        self._screen.show(lambda: self._draw(**settings), settings)
        self._screen.show_status("")
        self._warn(self._lag())

    def _lag(self) -> str:
        """Why the picture cannot keep up with the plot that it follows, if it cannot."""
        if self._follows and self._follows.is_replaced:
            return _REPLACED
        return _STILL_RUNNING if self._follows and self._follows.state == "running" else ""

    def _warn(self, warning: str) -> None:
        if self._screen.controls:
            self._screen.controls.show_warning(warning)

    def _follow(self) -> None:
        if lag := self._lag():
            self._warn(lag)
        else:
            self._is_due = True
            self._catch_up()

    def _moved(self, changes: dict[str, Any]) -> None:
        self._sliders.move(changes)
        self._is_due = True
        kernel_scheduler().post(self._catch_up)

    def _catch_up(self) -> None:
        # A drag posts many moves. The first draws the latest position and the rest find nothing to do.
        if self._is_due:
            self._is_due = False
            try:
                self.refresh()
            except Exception as error:
                self._screen.show_status(explain(error), failed=True)
                self._warn(_FAILED)

    def _ipython_display_(self) -> None:
        self._screen.show_as_cell_result(self.figure)
