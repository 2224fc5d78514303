"""What the first release's capstone finds in `labkit.lessons.pictures.lesson07`."""

from collections.abc import Mapping

from torch import Tensor

from labkit.lessons.pictures.lesson10 import LiveFit, draw_surfaces, show_model, slice_viewer
from labkit.measuring import format_bytes
from labkit.widgets.figures import new_figure, show
from labkit.workloads.rendering import camera

__all__ = ["LiveFit", "camera", "show_model", "show_render", "slice_viewer"]


def show_render(rays: Tensor, depths: Mapping[str, Tensor], peak: int, budget: float) -> None:
    title = f"{len(rays):,} rays, peak memory {format_bytes(peak)} of {format_bytes(budget)}"
    figure, axes = new_figure(1, len(depths), size=(8, 4.3), grid=False, title=title, squeeze=False)
    draw_surfaces(axes[0], rays, depths)
    show(figure, "The rendered surface")
