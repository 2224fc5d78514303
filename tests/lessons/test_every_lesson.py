"""Finds every tasks module and every notebook, so a new lesson is covered without a line here."""

import ast
import re
from pathlib import Path

import nbformat
import pytest

from labkit.lessons.exercises import lessons_with_tasks, tasks_of
from labkit.lessons.solving import stub_cells
from labkit.lessons.task import Right, Wrong
from tests.lessons import expectations
from tests.lessons.answers import answers_to
from tests.lessons.without_jupyter import run_cells, solved_cells

NOTEBOOKS = {
    re.sub("^puzzles_", "p", path.name)[:2]: path
    for path in sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))
}
LESSONS = sorted({*NOTEBOOKS, *lessons_with_tasks()} - {"00", "bl"})
TASKS = [task for lesson in LESSONS for task in tasks_of(lesson)]

each_task = pytest.mark.parametrize("task", TASKS, ids=lambda task: task.name)


def test_the_course_has_at_least_fifty_exercises_with_names_of_their_own():
    assert len({task.name for task in TASKS}) == len(TASKS) >= 50


@pytest.mark.parametrize("task", [task for task in TASKS if not task.given], ids=lambda task: task.name)
def test_the_stub_is_not_attempted(task, capsys):
    expectations.assert_stub_is_not_attempted(task, capsys)


@each_task
def test_it_has_stepped_hints(task):
    assert not isinstance(task.hints, str) and len(task.hints) >= 2


@pytest.mark.slow
@each_task
def test_other_right_answers_pass_and_a_wrong_one_breaks_each_rule(task, capsys):
    """The solution itself runs in the solved notebook."""
    limits, *_ = [expectations.assert_solution_passes(task, capsys, each) for each in answers_to(task, Right)]
    complaints = [expectations.assert_rejected(task, each) for each in answers_to(task, Wrong)]
    assert complaints and [limit for limit in limits if f"{limit}: " not in "".join(complaints)] == []


@pytest.mark.parametrize("lesson", LESSONS)
def test_the_notebook_holds_its_stubs_and_checks_them(lesson):
    tasks, notebook = tasks_of(lesson), nbformat.read(NOTEBOOKS[lesson], as_version=4)
    assert len(tasks) >= 2
    cells = sorted((name, cell.source) for name, cell in stub_cells(notebook))
    assert cells == sorted((task.name, task.stub_source) for task in tasks)
    # nbval holds the saved output to what the cells print today.
    printed = " ".join(expectations.printed(notebook).split())
    for task in tasks:
        said = printed.partition(f"{task.name}: not attempted.")[2].partition(": not attempted.")[0]
        assert (task.given.complaint if task.given else "raise") in said, task.name


@pytest.mark.slow
@pytest.mark.parametrize("lesson", LESSONS)
def test_the_solved_notebook_runs_and_passes_every_exercise(lesson, briefly, pictures, capsys):
    """It stops after the last use of an exercise. No later cell names an answer: nbval runs those."""
    cells = solved_cells(NOTEBOOKS[lesson])
    end = 1 + max(position for position, source in enumerate(cells) if "exercise(" in source)
    defined = {node.name for task in tasks_of(lesson) for node in ast.parse(task.stub_source).body}
    later = {getattr(node, "id", None) for source in cells[end:] for node in ast.walk(ast.parse(source))}
    assert not defined & later
    run_cells(cells[:end], f"solved_{lesson}")
    printed, names = capsys.readouterr().out, [task.name for task in tasks_of(lesson)]
    assert [name for name in names if f"{name}: passed." not in printed] == []
    assert not lesson.startswith("p") or len(pictures) == len(names)


@pytest.mark.parametrize("lesson", [lesson for lesson in LESSONS if lesson.startswith("p")])
def test_each_puzzle_is_short_and_states_its_budget_and_the_last_cell_keeps_score(lesson):
    notebook = nbformat.read(NOTEBOOKS[lesson], as_version=4)
    for name, stub in stub_cells(notebook):
        words = notebook.cells[notebook.cells.index(stub) - 1].source.split()
        assert len(words) < 80 and "**Budget:**" in words, name
    assert notebook.cells[-1].source == f'progress("{lesson}")'
