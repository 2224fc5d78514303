"""A notebook as slides: one HTML file that needs no network.

This module turns the cells into a flat run of blocks. slides.html deals them onto slides in the browser,
which is the only place where their heights are known.
"""

import base64
import html
import io
import mimetypes
import re
from collections.abc import Iterator
from pathlib import Path
from string import Template
from urllib.parse import unquote, urlsplit

import mistune
import nbformat
from matplotlib.mathtext import math_to_image
from nbconvert.filters import strip_ansi
from PIL import Image
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

SUFFIX = ".slides.html"
# A longer cell is cut between its definitions, so that it need not shrink to fit one slide.
CODE_LINES = 24
# Slides are wider than a notebook's column, and are read from further away.
PICTURE_SCALE = 1.4
# Formulas are drawn at 10 points, so an em is 40 pixels.
FORMULA_DOTS_PER_INCH = 288


def _image(kind: str, content: str, attributes: str) -> str:
    return f'<img src="data:{kind};base64,{content}" {attributes}>'


def _code(source: str) -> str:
    return highlight(source, PythonLexer(), HtmlFormatter(cssclass="code"))


def _formula(tex: str) -> str:
    file = io.BytesIO()
    try:
        depth = math_to_image(f"${' '.join(tex.split())}$", file, dpi=FORMULA_DOTS_PER_INCH, format="png")
    except ValueError:  # matplotlib knows only part of TeX.
        return f"<code>{html.escape(tex)}</code>"
    style = f"height: {Image.open(file).height / 40}em; vertical-align: {-depth / 10}em"
    return _image(
        "image/png", base64.b64encode(file.getvalue()).decode(), f'alt="{html.escape(tex)}" style="{style}"'
    )


class _Prose(mistune.HTMLRenderer):
    def __init__(self, folder: Path) -> None:
        super().__init__(escape=False)
        self._folder = folder

    def link(self, text: str, url: str, title: str | None = None) -> str:
        """Other notebooks become their slides. Other files are not exported, so only the text stays."""
        parts = urlsplit(url)
        if parts.scheme:
            return super().link(text, url, title)
        if parts.path.endswith(".ipynb") and (self._folder / unquote(parts.path)).is_file():
            return super().link(text, parts.path.removesuffix(".ipynb") + SUFFIX, title)
        return text

    def image(self, text: str, url: str, title: str | None = None) -> str:
        if not (file := self._folder / unquote(url)).is_file():
            return super().image(text, url, title)
        kind, content = mimetypes.guess_type(file)[0] or "", base64.b64encode(file.read_bytes()).decode()
        return _image(kind, content, f'alt="{html.escape(text)}"')

    def block_code(self, code: str, info: str | None = None) -> str:
        return _code(code) if info == "python" else super().block_code(code, info)

    def inline_math(self, text: str) -> str:
        return _formula(text)

    def block_math(self, text: str) -> str:
        return f'<p style="text-align: center">{_formula(text)}</p>'


def _output(output: nbformat.NotebookNode, prose: mistune.Markdown) -> str:
    data = output.get("data", {})
    if "image/png" in data:
        width = output.metadata.get("image/png", {}).get("width")
        size = f' width="{round(width * PICTURE_SCALE)}"' if width else ""
        return _image(
            "image/png", data["image/png"], f'alt="{html.escape(data.get("text/plain", ""))}"{size}'
        )
    if "text/markdown" in data:
        return str(prose(data["text/markdown"]))
    if markup := data.get("text/html") or data.get("image/svg+xml"):
        return markup
    text = output.get("text") or data.get("text/plain") or "\n".join(output.get("traceback", ()))
    return f"<pre>{html.escape(strip_ansi(text).rstrip())}</pre>" if text.strip() else ""


def _blocks(notebook: nbformat.NotebookNode, prose: mistune.Markdown) -> Iterator[str]:
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            yield str(prose(cell.source))
        elif cell.cell_type == "code" and cell.source.strip():
            is_long = cell.source.count("\n") >= CODE_LINES
            yield from map(_code, re.split(r"\n\n\n(?=\S)", cell.source) if is_long else [cell.source])
            outputs = (_output(output, prose) for output in cell.outputs)
            yield from (f'<div class="output">{each}</div>' for each in outputs if each)


def slides_html(path: Path) -> str:
    """The notebook with its saved outputs and its exercises unsolved."""
    prose = mistune.create_markdown(renderer=_Prose(path.parent), plugins=["table", "math", "strikethrough"])
    return Template(Path(__file__).with_suffix(".html").read_text(encoding="utf-8")).substitute(
        title=html.escape(path.stem),
        code_style=HtmlFormatter().get_style_defs(".code"),
        blocks="\n".join(_blocks(nbformat.read(path, as_version=4), prose)),
    )
