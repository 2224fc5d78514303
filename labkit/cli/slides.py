"""A lesson as reveal.js slides."""

import copy
import re
from pathlib import Path
from typing import Any

import nbformat
from nbconvert import SlidesExporter

_FENCE = re.compile(r" {0,3}(`{3,}|~{3,})")
_HEIGHT = 960
# nbconvert's own scrolling ignores the slides' scale, and hides plots on a small screen.
_SCROLLING = f"<style>.reveal section > section {{ max-height: {_HEIGHT}px; overflow-y: auto; }}</style>"


def _sections(markdown: str) -> list[str]:
    """The text, cut before each `##` heading that is outside a code block."""
    sections, fence = [""], ""
    for line in markdown.splitlines(keepends=True):
        if match := _FENCE.match(line):
            fence = match[1] if not fence else "" if match[1].startswith(fence) else fence
        elif not fence and line.startswith("## "):
            sections.append("")
        sections[-1] += line
    return [section for section in sections if section.strip()]


def cut_into_slides(notebook: Any) -> Any:
    """A copy with a slide at each `##` heading, and a sub-slide for each step within it.

    A step is a piece of prose and the code cell after it, which is about what a screen holds.
    """
    deck = copy.deepcopy(notebook)
    cells, deck.cells = deck.cells, []
    for cell in cells:
        pieces = [cell]
        if cell.cell_type == "markdown":
            extras = {"attachments": cell.attachments} if "attachments" in cell else {}
            pieces = [nbformat.v4.new_markdown_cell(text, **extras) for text in _sections(cell.source)]
        for index, piece in enumerate(pieces):
            if not deck.cells or (piece.cell_type == "markdown" and piece.source.startswith("## ")):
                kind = "slide"
            else:
                kind = "subslide" if deck.cells[-1].cell_type == "code" else "-"
            piece.metadata["slideshow"] = {"slide_type": kind}
            # A random id would make every export differ from the last.
            piece["id"] = f"cell-{len(deck.cells)}-{index}"
            deck.cells.append(piece)
    deck.nbformat_minor = max(deck.nbformat_minor, 5)  # The first version with cell ids.
    return deck


def slides_html(path: Path) -> str:
    """The lesson with its saved outputs and its exercises unsolved. Pictures are embedded."""
    exporter = SlidesExporter(
        reveal_width="1280",  # Room for 110 columns of code.
        reveal_height=str(_HEIGHT),
        reveal_number="c/t",
        reveal_transition="none",
        embed_images=True,
        exclude_input_prompt=True,
        exclude_output_prompt=True,
    )
    deck = cut_into_slides(nbformat.read(path, as_version=4))
    resources = {"metadata": {"name": path.stem, "path": str(path.parent)}}
    return exporter.from_notebook_node(deck, resources)[0].replace("</head>", f"{_SCROLLING}</head>", 1)
