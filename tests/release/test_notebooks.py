"""A learner who kept a release's notebooks, and follows the changelog, can still work through them."""

import ast
import re
from pathlib import Path

import pytest

from tests.lessons.without_jupyter import code_cells, run_cells, solved_cells

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
NOTEBOOKS = [("0.1", f"{number:02}") for number in range(8)]
NOTEBOOKS += [("0.2", f"{number:02}") for number in range(11)]
NOTEBOOKS += [("0.2", f"puzzles_{number}") for number in range(1, 6)]


def upgraded(text, version, notebook):
    """`text` after the replacements that the changelog lists for that notebook."""
    steps = (ROOT / "CHANGELOG.md").read_text("utf-8").split(f"## From {version}\n")[1].split("\n## ")[0]
    for where, old, new in re.findall(r"^\| (\w+) \| `(.+)` \| `(.+)` \|$", steps, re.MULTILINE):
        if where in ("any", notebook):
            text = text.replace(old, new)
    return text


def released_solution(stub, tasks):
    """The definitions in the release's own module of tasks that have the names of those in the stub."""
    source = tasks.read_text("utf-8")
    lines, names = source.splitlines(), [node.name for node in ast.parse(stub).body]
    definitions = [
        "\n".join(lines[min(each.lineno for each in (node, *node.decorator_list)) - 1 : node.end_lineno])
        for node in ast.parse(source).body
        if getattr(node, "name", None) in names
    ]
    return re.sub(r" *# (begin|end) solution\n?", "", "\n\n\n".join(definitions)).rstrip()


@pytest.mark.parametrize(("version", "notebook"), NOTEBOOKS)
def test_it_runs_and_its_exercises_accept_the_released_answers(version, notebook, released, briefly, capsys):
    (path,) = (released(version) / "notebooks").glob(f"{notebook}_*.ipynb")
    module = notebook.replace("_", "") if "puzzles" in notebook else f"lesson{notebook}"
    tasks = released(version) / "labkit/lessons/tasks" / f"{module}.py"
    cells = list(code_cells(path))
    sources = [released_solution(source, tasks) if name else source for source, name in cells]
    sources = [upgraded(source, version, notebook) for source in sources]
    today = ROOT / "notebooks" / path.name
    if today.exists() and sources == solved_cells(today):
        pytest.skip("its code and answers are today's, which tests/lessons runs")
    run_cells(sources, f"released_{notebook}")
    names = [upgraded(name, version, notebook) for _, name in cells if name]
    printed = capsys.readouterr().out
    assert [name for name in names if f"{name}: passed." not in printed] == []
