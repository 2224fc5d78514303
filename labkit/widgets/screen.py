"""What a plot or a viewer puts under its cell: a picture, and controls where there can be any."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from matplotlib.figure import Figure

from labkit.base.frontend import Frontend, choose_frontend, shell
from labkit.widgets.figures import mime_bundle, show
from labkit.widgets.scheduler import kernel_scheduler
from labkit.widgets.sliders import Sliders

if TYPE_CHECKING:
    from IPython.display import DisplayHandle

    from labkit.widgets.controls import Controls


class Screen:
    """Sends each picture to a plain output, which is saved, and to the controls, which hide it."""

    def __init__(
        self,
        sliders: Sliders,
        description: str,
        on_close: Callable[[], None] = lambda: None,
        **callbacks: Any,
    ) -> None:
        self.description, self.frontend = description, choose_frontend()
        self.controls: Controls | None = None
        self.is_closed = False
        self._on_close = on_close
        self._output: DisplayHandle | None = None
        self._execution = getattr(shell(), "execution_count", None)
        if self.frontend is Frontend.LIVE:
            self._add_controls(sliders, callbacks)

    def _add_controls(self, sliders: Sliders, callbacks: dict[str, Any]) -> None:
        from IPython.display import display

        from labkit.widgets.controls import Controls
        from labkit.widgets.saving import SavedOutputs

        self.controls = Controls(sliders, **callbacks)
        # The style sheet finds the picture's output by its place, so nothing printed may come between.
        display(*self.controls.bundles, raw=True)
        self._send(blank := {"text/plain": ""}, {})
        self._saved = SavedOutputs([*self.controls.bundles, blank])
        kernel_scheduler().when_cell_is_replaced(self._close)
        kernel_scheduler().when_blocked(self.controls.show_blocked)

    def show(self, draw: Callable[[], Figure], settings: dict[str, Any]) -> None:
        """Show `draw()`, which is the picture for `settings`, if there is anywhere to show it."""
        if self.frontend is Frontend.SCRIPT or self.is_closed:
            return
        data, metadata = mime_bundle(draw(), self.description)
        self._send(data, metadata)
        if self.controls:
            self._saved.show_picture(data, metadata)
            self.controls.show_picture(data["image/png"], metadata["image/png"], self.description, settings)

    def show_status(
        self, text: str, fraction: float = 0, *, busy: bool = False, failed: bool = False
    ) -> None:
        if self.controls:
            self.controls.show_status(text, fraction, busy=busy, failed=failed)

    def show_as_cell_result(self, draw: Callable[[], Figure]) -> None:
        """For a plot that is named on a cell's last line. The cell that made it has its picture already."""
        if self._output is None or self._execution != shell().execution_count:
            show(draw(), self.description)

    def _send(self, data: dict[str, Any], metadata: dict[str, Any]) -> None:
        from IPython.display import display

        if self._output is None:
            self._output = display(data, metadata=metadata, raw=True, display_id=True)
        else:
            self._output.update(data, metadata=metadata, raw=True)

    def _close(self) -> None:
        if self.controls:
            self.controls.close()
            self._saved.close()
        self.controls, self.is_closed = None, True
        self._on_close()
