"""Run a notebook's code as a script, with its exercises solved, for a GPU machine that has no Jupyter.

python -m tests.lessons.without_jupyter notebooks/00_tour.ipynb
"""

import json
import linecache
import os
import sys
import tempfile
import types
from pathlib import Path

from labkit.lessons import exercise
from labkit.lessons.solving import TAG_PREFIX

SKIPPED = 77  # The exit status that `.ci/gpu` reads as such.


def solved_cells(path):
    for cell in json.loads(path.read_bytes())["cells"]:
        if cell["cell_type"] == "code":
            tags = cell["metadata"].get("tags", ())
            names = [tag.removeprefix(TAG_PREFIX) for tag in tags if tag.startswith(TAG_PREFIX)]
            yield exercise(names[0]).task.solution_source if names else "".join(cell["source"])


def main(path):
    sources = list(solved_cells(path))
    sys.modules["__main__"] = notebook = types.ModuleType("__main__")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for number, source in enumerate(sources, start=1):
            name = f"<{path.stem}, code cell {number}>"
            linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
            try:
                exec(compile(source, name, "exec"), vars(notebook))
            except ModuleNotFoundError as error:
                if error.name.partition(".")[0] != "ase":
                    raise
                print(f"Stopped at {name}, which needs ASE. It is pure Python: put a copy on PYTHONPATH.")
                return SKIPPED
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
