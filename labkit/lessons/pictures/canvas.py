"""A blank sheet for a diagram."""

from typing import Any

from matplotlib.figure import Figure

from labkit.widgets.figures import new_figure


def canvas(size: tuple[float, float], title: str | None = None, **settings: Any) -> tuple[Figure, Any]:
    figure, axes = new_figure(size=size, title=title, grid=False, subplot_kw=settings)
    axes.set_axis_off()
    return figure, axes
