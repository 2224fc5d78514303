"""A learner who kept the released notebooks can still work through them."""

import json
import os
import subprocess
import sys

import nbformat
import pytest
from nbclient import NotebookClient

pytestmark = pytest.mark.slow

_PRINT_SOLUTIONS = """
import json
from labkit.lessons.exercises import lessons_with_tasks, tasks_of
print(json.dumps({task.name: task.solution_source for n in lessons_with_tasks() for task in tasks_of(n)}))
"""


@pytest.fixture(scope="module")
def solutions(released):
    """The answers that the release itself gave."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(released), str(released / "kernels")])}
    command = [sys.executable, "-c", _PRINT_SOLUTIONS]
    return json.loads(subprocess.check_output(command, cwd=released, env=environment))


def worked_through(cells, solutions, met):
    """Each exercise is checked as a stub first, and then solved."""
    for position, cell in enumerate(cells):
        yield cell
        for tag in cell.metadata.get("tags", ()):
            if tag.startswith("exercise:"):
                met.append(name := tag.removeprefix("exercise:"))
                check = next(c for c in cells[position + 1 :] if c.cell_type == "code" and name in c.source)
                yield from map(nbformat.v4.new_code_cell, [check.source, solutions[name]])


@pytest.mark.parametrize("number", range(8))
def test_it_runs_and_its_exercises_accept_the_released_answers(number, released, solutions, tmp_path):
    (path,) = (released / "notebooks").glob(f"{number:02}_*.ipynb")
    notebook, met = nbformat.read(path, as_version=4), []
    notebook.cells = list(worked_through(notebook.cells, solutions, met))
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}}).execute()
    text = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", ()))
    assert met == [name for name in met if f"{name}: not attempted." in text and f"{name}: passed." in text]
    assert set(met) == {name for name in solutions if name.startswith(f"{number:02}-")}
