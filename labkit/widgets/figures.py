"""The look that every picture in the kit shares: white figures, small PNGs, one colour per variant."""

import base64
import io
import re
import zlib
from collections.abc import Iterable
from typing import Any

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.transforms import ScaledTranslation
from PIL import Image

from labkit.base.frontend import shell

# Pictures are drawn at 1.5 times the size they are shown at, which keeps text sharp on dense screens.
DOTS_PER_INCH = 150
SHOWN_DOTS_PER_INCH = 100
# In inches and points. A 1024-pixel window shrinks a figure to 600 pixels, and this text to just over 10.
WIDTH, FONT_SIZE = 8.0, 10

INK, MUTED, GRID = "#222222", "#666666", "#e6e6e6"
# From the Okabe-Ito and Paul Tol schemes, which stay distinct under colour blindness.
BLUE, VERMILION, GREEN, ORANGE, PINK, SKY = "#0072b2", "#d55e00", "#009e73", "#e69f00", "#cc79a7", "#56b4e9"
INDIGO, WINE, OLIVE, GREY, PURPLE, BLACK = "#332288", "#882255", "#999933", "#777777", "#aa4499", "#000000"
PALETTE = (BLUE, VERMILION, GREEN, ORANGE, PINK, SKY, INDIGO, WINE, OLIVE, GREY, PURPLE, BLACK)

# The first row whose words all occur in a variant's name gives its colour.
COLOUR_BY_WORDS = (
    ("loop(ing|ed)? rule", ORANGE),
    ("loop(s|ed|ing)?|sequential", VERMILION),
    ("native|eager|pytorch bfloat16|bf16", GREY),
    ("native|eager|pytorch float16|fp16|half|amp|autocast", OLIVE),
    ("bfloat16|bf16", INDIGO),
    ("float16|fp16|half|amp|autocast", PINK),
    ("compiled?", WINE),
    ("jax", OLIVE),
    ("pad|padded|padding|where|select", ORANGE),
    ("checkpoint(ed|ing)?|chunked", PURPLE),
    ("group(ed|ing)?|switch|ragged", PINK),
    ("jagged|blocks?|chunks?", SKY),
    ("native|eager|pytorch|gather|searchsorted", GREEN),
    ("vmap|folded|kernel|float32|fp32", BLUE),
    ("yours?|mine|my", BLACK),
)


def _preferences(name: str) -> list[str]:
    words = re.findall(r"[a-z0-9]+", name.lower())
    return [
        colour
        for patterns, colour in COLOUR_BY_WORDS
        if all(any(re.fullmatch(pattern, word) for word in words) for pattern in patterns.split())
    ]


def _fallbacks(name: str) -> list[str]:
    # Blue and vermilion are kept for the batched kernel and the loop.
    others = PALETTE[2:]
    start = zlib.crc32(name.encode(errors="replace")) % len(others)
    return [*others[start:], *others[:start], *PALETTE[:2]]


def colour_of(name: str) -> str:
    """The colour of a variant, the same in every lesson and every process."""
    return (_preferences(name) or _fallbacks(name))[0]


def colours_of(names: Iterable[str]) -> dict[str, str]:
    """`colour_of` for the variants of one plot. Where two would be alike, the later one gets another."""
    names = list(names)
    chosen: dict[str, str] = {}
    for name in sorted(names, key=lambda name: not _preferences(name)):
        if colour_of(name) not in chosen.values():
            chosen[name] = colour_of(name)
    for index, name in enumerate(names):
        options = [*_preferences(name), *_fallbacks(name), to_hex(colormaps["turbo"](index / len(names)))]
        chosen.setdefault(name, next((c for c in options if c not in chosen.values()), options[-1]))
    return {name: chosen[name] for name in names}


def literal(text: object) -> str:
    """`text` with its dollar signs escaped, so that matplotlib never reads it as a formula."""
    return str(text).replace("$", r"\$")


def style_axes(axes: Axes, *, grid: bool = True) -> None:
    axes.set_facecolor("white")
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(MUTED)
    axes.tick_params(which="both", color=MUTED, labelcolor=INK, labelsize=FONT_SIZE)
    for text in (axes.title, axes.xaxis.label, axes.yaxis.label):
        text.set(color=INK, fontsize=FONT_SIZE)
    if grid:
        axes.grid(color=GRID, linewidth=0.8)
        axes.set_axisbelow(True)


def new_figure(
    rows: int = 1,
    columns: int = 1,
    *,
    size: tuple[float, float] | None = None,
    title: str | None = None,
    grid: bool = True,
    layout: str | None = "constrained",
    **subplot_options: Any,
) -> tuple[Figure, Any]:
    """A figure and its axes, as `pyplot.subplots` gives them, in the kit's style and unknown to pyplot.

    `size` is in inches; `WIDTH` fills a notebook's width. Use `grid=False` for images.
    """
    size = size or (min(WIDTH, 1.5 + 3.5 * columns), 0.4 + 2.8 * rows)
    figure = Figure(figsize=size, dpi=DOTS_PER_INCH, facecolor="white", layout=layout)  # type: ignore[arg-type]
    axes = figure.subplots(rows, columns, **subplot_options)
    for each in figure.axes:
        style_axes(each, grid=grid)
    if title:
        figure.suptitle(literal(title), color=INK, fontsize=FONT_SIZE + 1)
    return figure, axes


def stamp(figure: Figure, text: str) -> None:
    """Write a warning in the top right corner, so that it stays with the picture wherever that goes."""
    corner = figure.transFigure + ScaledTranslation(-0.1, -0.1, figure.dpi_scale_trans)
    box = {"boxstyle": "round", "facecolor": "#fff3e0", "edgecolor": ORANGE}
    figure.text(1, 1, text, transform=corner, ha="right", va="top", color=INK, fontsize=FONT_SIZE, bbox=box)


def png_of(figure: Figure) -> bytes:
    """The figure as an opaque PNG with a palette, about a third the size of a true-colour one."""
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    image = Image.frombuffer("RGBA", canvas.get_width_height(), bytes(canvas.buffer_rgba())).convert("RGB")
    file = io.BytesIO()
    image.quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(file, "PNG")
    return file.getvalue()


def mime_bundle(figure: Figure, description: str = "Figure") -> tuple[dict[str, Any], dict[str, Any]]:
    """Data and metadata for IPython's `display(raw=True)`, or for a `_repr_mimebundle_` method to return."""
    width, height = (round(inches * SHOWN_DOTS_PER_INCH) for inches in figure.get_size_inches())
    data = {"image/png": base64.b64encode(png_of(figure)).decode(), "text/plain": f"<{description}>"}
    return data, {"image/png": {"width": width, "height": height}}


def show(figure: Figure, description: str = "Figure") -> None:
    """Put the figure under the running cell as a PNG. Outside IPython, do nothing."""
    if shell() is not None:
        from IPython.display import display

        data, metadata = mime_bundle(figure, description)
        display(data, metadata=metadata, raw=True)
