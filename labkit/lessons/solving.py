"""Finding the exercise cells of a notebook, and filling them in."""

import copy
import os
from collections.abc import Iterator
from typing import Any

from labkit.lessons.exercises import exercise

TAG_PREFIX = "exercise:"


def stub_cells(notebook: Any) -> Iterator[tuple[str, Any]]:
    """Each exercise's name and cell."""
    for cell in notebook.cells:
        for tag in cell.metadata.get("tags", ()):
            if tag.startswith(TAG_PREFIX):
                yield tag.removeprefix(TAG_PREFIX), cell


def solved(notebook: Any) -> Any:
    """A copy of a notebook (a path or an nbformat node), with solutions for its stubs and no outputs."""
    import nbformat

    is_path = isinstance(notebook, str | os.PathLike)
    notebook = nbformat.read(notebook, as_version=4) if is_path else copy.deepcopy(notebook)
    for name, cell in stub_cells(notebook):
        cell.source = exercise(name).task.solution_source
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs, cell.execution_count = [], None
    return notebook
