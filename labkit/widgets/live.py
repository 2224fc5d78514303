"""A plot that grows while a generator works, with sliders, Run, Stop and progress."""

import contextlib
import contextvars
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, NamedTuple, Self

from matplotlib.figure import Figure

from labkit.widgets.figures import show
from labkit.widgets.frontend import Frontend, Picture, choose_frontend
from labkit.widgets.scheduler import Scheduler, kernel_scheduler
from labkit.widgets.sliders import Sliders

# Waiting this many times as long as the last drawing took keeps drawing to a quarter of the time.
WORK_PER_DRAWING = 3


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
        self._frontend = choose_frontend()
        self._picture = Picture(description)
        # Steps see the context variables of this cell, which also send what they print to its output.
        self._context = contextvars.copy_context()
        self._steps: Steps | None = None
        self._progress = Progress(0)
        self._error: Exception | None = None
        self._stale, self._next_drawing = False, 0.0
        self._scheduler: Scheduler | None = None
        self._controls: Any = None
        self.state = "stopped"
        if self._frontend is Frontend.LIVE:
            self._attach_controls()
        self._start(first=False)
        while self.state == "running" and not self._next_drawing:
            self._step()
        if self.state == "running" and self._scheduler and not self._scheduler.is_next(self):
            self._report("Waiting for another plot to finish")

    @property
    def settings(self) -> dict[str, Any]:
        """Where the sliders stand."""
        return dict(self._sliders.settings)

    def run(self, **settings: Any) -> Self:
        """Start again, with any of the sliders moved to another of their values."""
        self._sliders.move(settings)
        if self._controls:
            self._controls.show_settings(settings)
        self._start(first=True)
        return self

    def wait(self) -> Self:
        """Finish the run in this cell. Raises what made it fail, if it failed."""
        while self.state == "running":
            self._step()
        if self._error:
            raise self._error
        return self

    def stop(self) -> None:
        """End the run and keep what it has drawn."""
        if self.state == "running":
            self._end("stopped")

    def figure(self) -> Figure:
        """The picture as it stands, as a matplotlib figure."""
        return self._draw()

    def advance(self) -> None:
        """One step in the background, where an error has no cell to go to and is shown as the status."""
        with contextlib.suppress(Exception):
            self._step()

    def _attach_controls(self) -> None:
        from labkit.widgets.controls import Controls

        scheduler = self._scheduler = kernel_scheduler()
        self._controls = Controls(
            self._sliders,
            on_move=lambda changes: scheduler.post(self._restart, changes),
            on_run=lambda: scheduler.post(self._restart, {}),
            on_stop=lambda: scheduler.post(self.stop),
        )
        scheduler.when_cell_is_replaced(self._detach_controls)

    def _detach_controls(self) -> None:
        self._stale = False
        self.stop()
        self._controls.close()
        self._controls = self._scheduler = None

    def _restart(self, changes: Mapping[str, Any]) -> None:
        self._sliders.move(changes)
        if self._scheduler:
            self._start(first=True)

    def _start(self, *, first: bool) -> None:
        self._close_steps()
        self._steps = self._steps_at(self.settings)
        self.state, self._error, self._progress = "running", None, Progress(0)
        self._stale, self._next_drawing = False, 0.0
        self._report("Starting")
        if self._scheduler:
            self._scheduler.add(self, first=first)
        else:
            self.wait()

    def _steps_at(self, settings: dict[str, Any]) -> Steps:
        # Calling the user's function inside a step sends its errors the same way as all later ones.
        yield from self._make_steps(**settings)

    def _step(self) -> None:
        assert self._steps is not None
        try:
            progress = self._context.run(next, self._steps, None)
            if progress is None:
                self._progress = Progress(1)
                self._stale = self._stale or not self._next_drawing
                self._refresh()
                self._end("done")
                return
            self._progress = progress
            self._stale = self._stale or progress.redraw
            self._report(progress.message)
            if self._frontend is not Frontend.BATCH and time.monotonic() >= self._next_drawing:
                self._refresh()
        except KeyboardInterrupt:
            self.stop()
            raise
        except Exception as error:
            self._error = error
            self._end("failed")
            raise

    def _refresh(self) -> None:
        if self._stale and self._frontend is not Frontend.SCRIPT:
            self._stale = False
            began = time.monotonic()
            self._context.run(lambda: self._picture.show(self._draw()))
            self._next_drawing = time.monotonic() + WORK_PER_DRAWING * (time.monotonic() - began)

    def _end(self, state: str) -> None:
        self.state = state
        self._close_steps()
        if self._scheduler:
            self._scheduler.remove(self)
        # What was computed is worth showing, but a drawing that fails must not hide why the run ended.
        with contextlib.suppress(Exception):
            self._refresh()
        self._report(f"{type(self._error).__name__}: {self._error}" if self._error else state.capitalize())

    def _close_steps(self) -> None:
        steps, self._steps = self._steps, None
        if steps is not None:
            self._context.run(steps.close)

    def _report(self, message: str) -> None:
        if self._controls:
            busy, failed = self.state == "running", self.state == "failed"
            self._controls.show_status(message, self._progress.fraction, busy=busy, failed=failed)

    def _ipython_display_(self) -> None:
        if not self._picture.is_under_this_cell:
            show(self.figure(), self._picture.description)
