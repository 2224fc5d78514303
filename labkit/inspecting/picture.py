"""What the pictures of a trace have in common."""

import base64
import io
from collections.abc import Mapping
from typing import Any

from matplotlib.artist import Artist
from matplotlib.figure import Figure

COLOURS = {"load": "#0072b2", "store": "#e69f00", "atomic": "#009e73"}
LABELS = {"load": "read", "store": "written", "atomic": "atomic"}
FAULT, UNUSED, INK, MUTED = "#c1121f", "#f0f0f0", "#222222", "#666666"
DOTS_PER_INCH, SHOWN_DOTS_PER_INCH = 135, 90
WIDTH = 7.5  # In inches. A notebook in a small window shrinks anything wider, and its text with it.


class Picture(Figure):
    """A figure that shows itself in a notebook without pyplot."""

    def _repr_mimebundle_(self, **_: object) -> tuple[dict[str, str], dict[str, dict[str, int]]]:
        file = io.BytesIO()
        self.savefig(file, format="png", dpi=DOTS_PER_INCH, facecolor="white")
        data = {"image/png": base64.b64encode(file.getvalue()).decode(), "text/plain": repr(self)}
        return data, {"image/png": {"width": round(self.get_figwidth() * SHOWN_DOTS_PER_INCH)}}


def picture(title: str, height: float, width: float = WIDTH) -> Picture:
    figure = Picture(figsize=(width, height), dpi=DOTS_PER_INCH, facecolor="white", layout="constrained")
    figure.suptitle(title, color=INK, fontsize=11, parse_math=False)
    return figure


def add_legend(figure: Figure, entries: Mapping[str, Artist]) -> None:
    if entries:
        place: dict[str, Any] = {"loc": "outside lower center", "ncols": 6, "columnspacing": 1.2}
        figure.legend(
            list(entries.values()), list(entries), frameon=False, fontsize=10, labelcolor=INK, **place
        )
