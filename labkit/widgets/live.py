"""A plot that grows while a generator works, with sliders, Run, Stop and progress."""

import contextlib
import contextvars
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, NamedTuple, Self

from matplotlib.figure import Figure

from labkit.base.explaining import explain
from labkit.base.frontend import Frontend
from labkit.widgets.figures import stamp
from labkit.widgets.scheduler import kernel_scheduler
from labkit.widgets.screen import Screen
from labkit.widgets.sliders import Sliders

# Waiting this many times as long as the last drawing took keeps drawing to a quarter of the time.
WORK_PER_DRAWING = 3
_ENDINGS = {"done": "Done", "stopped": "Stopped. Run starts afresh."}
_STAMPS = {"running": "Unfinished:", "stopped": "Stopped at", "failed": "Failed at"}


class Progress(NamedTuple):
    """What a step yields: the share of the work done, a few words, and whether there is more to draw."""

    fraction: float
    message: str = ""
    redraw: bool = True


Steps = Generator[Progress, None, None]


class LivePlot:
    """Run `steps(**settings)`, a generator of `Progress`, and keep `draw()` on show under the cell.

        def steps(learning_rate):
            losses.clear()
            for step in range(200):
                losses.append(train_once(learning_rate))
                yield Progress((step + 1) / 200, f"step {step + 1}")

        training = LivePlot(steps, draw, sliders={"learning_rate": [0.01, 0.1]})

    `steps` resets what `draw` reads before its first `yield`. However a run ends, the generator is closed and
    the picture is then drawn once more, so a `finally` in `steps` can bring the figures up to date.

    In JupyterLab the cell ends once the first picture is up, and the rest runs between cells and clicks. So
    keep steps short, hold no `no_grad` or `autocast` across a `yield`, and call `.wait()` before using what
    the steps compute. Anywhere else the run is over when the constructor returns; under nbval and nbconvert
    only the last picture is shown. `.state` is "running", "done", "stopped" or "failed".
    """

    def __init__(
        self,
        steps: Callable[..., Steps],
        draw: Callable[[], Figure],
        *,
        sliders: Mapping[str, Sequence[Any]] | None = None,
        defaults: Mapping[str, Any] | None = None,
        description: str = "Live plot",
    ) -> None:
        self._make_steps, self._draw = steps, draw
        self._sliders = Sliders(sliders, defaults)
        # Steps see the context variables of this cell, which also send what they print to its output.
        self._context = contextvars.copy_context()
        self._steps: Steps | None = None
        # None until this run's first step is over. Before that, `draw` would show the run before.
        self._progress: Progress | None = None
        self._error: Exception | None = None
        self._has_news, self._next_drawing = False, 0.0
        self._followers: list[Callable[[], None]] = []
        self.state = "stopped"
        self._screen = Screen(
            self._sliders,
            description,
            on_close=self._give_way,
            on_move=lambda changes: kernel_scheduler().post_start(self._restart, changes, dragged=True),
            on_run=lambda: kernel_scheduler().post_start(self._restart, {}),
            on_stop=lambda: kernel_scheduler().post(self.stop),
        )
        self._scheduler = kernel_scheduler() if self._screen.controls else None
        self._start(again=False)
        while self.state == "running" and not self._next_drawing:
            self.advance()
        if self._error:
            raise self._error

    @property
    def settings(self) -> dict[str, Any]:
        """Where the sliders stand."""
        return dict(self._sliders.settings)

    @property
    def is_replaced(self) -> bool:
        """Whether the plot's cell has been run again, or deleted."""
        return self._screen.is_closed

    def run(self, **settings: Any) -> Self:
        """Start afresh, with any of the sliders moved to another of their values."""
        self._sliders.move(settings)
        if self._screen.controls:
            self._screen.controls.show_settings(settings)
        self._start(again=True)
        return self

    def wait(self) -> Self:
        """Finish the run in this cell. Raises what made it fail, if it failed."""
        while self.state == "running":
            self.advance()
        if self._error:
            raise self._error
        return self

    def stop(self) -> None:
        """End the run and keep what it has computed."""
        if self.state == "running":
            self._end("stopped")

    def figure(self) -> Figure:
        """The picture as it stands, as a matplotlib figure. That of an unfinished run says so."""
        figure = self._draw()
        if self._progress is None:
            stamp(figure, "An earlier run")
        elif self.state != "done":
            stamp(figure, f"{_STAMPS[self.state]} {self._progress.fraction:.0%}")
        return figure

    def add_follower(self, follower: Callable[[], None]) -> None:
        """Call `follower` when a run starts or ends, and when the plot is replaced."""
        self._followers.append(follower)

    def advance(self) -> None:
        """Do one step. An error ends the run and becomes its status."""
        assert self._steps is not None
        try:
            progress = self._context.run(next, self._steps, None)
            self._progress = progress or Progress(1)
            if progress is None:
                self._end("done")
                return
            self._has_news = self._has_news or progress.redraw
            self.report(progress.message)
            is_watched = self._screen.frontend is not Frontend.BATCH
            if self._has_news and is_watched and time.monotonic() >= self._next_drawing:
                self._refresh()
        except KeyboardInterrupt:
            self._end("stopped" if self.state == "running" else self.state)
            raise
        except Exception as error:
            self._error = error
            self._end("failed")

    def report(self, message: str) -> None:
        """Set the status."""
        fraction = self._progress.fraction if self._progress else 0
        self._screen.show_status(message, fraction, busy=self.state == "running", failed=bool(self._error))

    def _restart(self, changes: Mapping[str, Any]) -> None:
        if not self.is_replaced:
            self._sliders.move(changes)
            self._start(again=True)

    def _start(self, *, again: bool) -> None:
        with contextlib.suppress(Exception):  # Nothing of the last run is kept, its errors included.
            self._close_steps()
        self._steps = self._steps_at(self.settings)
        self.state, self._error, self._progress = "running", None, None
        # The last run's picture goes as soon as this run has begun.
        self._has_news, self._next_drawing = again, 0.0
        self.report("Starting")
        self._tell_followers()
        if self._scheduler:
            self._scheduler.add(self, first=again)
        else:
            self.wait()

    def _steps_at(self, settings: dict[str, Any]) -> Steps:
        # Calling the user's function inside a step sends its errors the same way as all later ones.
        yield from self._make_steps(**settings)

    def _refresh(self) -> None:
        began = time.monotonic()
        self._context.run(self._screen.show, self.figure, self.settings)
        self._has_news = False
        self._next_drawing = time.monotonic() + WORK_PER_DRAWING * (time.monotonic() - began)

    def _end(self, state: str) -> None:
        self.state = state
        if self._scheduler:
            self._scheduler.remove(self)
        try:
            self._close_steps()
            if self._progress:
                self._refresh()
        except Exception as error:
            # A drawing that fails must not hide an earlier error.
            self.state, self._error = "failed", self._error or error
        self.report(explain(self._error) if self._error else _ENDINGS[self.state])
        self._tell_followers()

    def _give_way(self) -> None:
        self.stop()
        self._scheduler = None
        self._tell_followers()

    def _tell_followers(self) -> None:
        for follower in self._followers:
            follower()

    def _close_steps(self) -> None:
        steps, self._steps = self._steps, None
        if steps is not None:
            self._context.run(steps.close)

    def _ipython_display_(self) -> None:
        self._screen.show_as_cell_result(self.figure)
