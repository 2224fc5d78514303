"""Run a notebook's code as a script, with its exercises solved. A GPU machine may have no Jupyter.

python -m tests.lessons.without_jupyter notebooks/00_tour.ipynb
"""

import contextlib
import json
import linecache
import sys
import tempfile
import types
import warnings
from pathlib import Path

from labkit.lessons import exercise
from labkit.lessons.solving import TAG_PREFIX

SKIPPED = 77  # The exit status that `.ci/gpu` reads as such.


def code_cells(path):
    """Each code cell's source, and the name of its exercise if it is a stub."""
    for cell in json.loads(path.read_bytes())["cells"]:
        if cell["cell_type"] == "code":
            tags = cell["metadata"].get("tags", ())
            names = (tag.removeprefix(TAG_PREFIX) for tag in tags if tag.startswith(TAG_PREFIX))
            yield "".join(cell["source"]), next(names, None)


def solved_cells(path):
    return [exercise(name).task.solution_source if name else source for source, name in code_cells(path)]


def run_cells(sources, title):
    notebook = types.ModuleType(title)
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        warnings.catch_warnings(),
    ):
        sys.modules[title] = notebook
        # In a script, a sweep only warns of a variant that crashes or is wrong.
        warnings.filterwarnings("error", "Variant ", RuntimeWarning)
        for number, source in enumerate(sources, start=1):
            name = f"<{title}, code cell {number}>"
            linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
            exec(compile(source, name, "exec"), vars(notebook))


def main(path):
    try:
        run_cells(solved_cells(path), path.stem)
    except ModuleNotFoundError as error:
        if error.name.partition(".")[0] != "ase":
            raise
        print("Stopped at a cell that needs ASE. It is pure Python: put a copy on PYTHONPATH.")
        return SKIPPED
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
