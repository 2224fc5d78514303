"""Finds every tasks module and every notebook, so a new lesson is covered without a line here."""

import re
from pathlib import Path

import nbformat
import pytest

from labkit.lessons.exercises import lessons_with_tasks, tasks_of
from labkit.lessons.solving import stub_cells
from tests.lessons import expectations

NOTEBOOKS = {
    re.sub("^puzzles_", "p", path.name)[:2]: path
    for path in sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))
}
LESSONS = sorted({*NOTEBOOKS, *lessons_with_tasks()} - {"00"})
TASKS = [task for lesson in LESSONS for task in tasks_of(lesson)]

each_task = pytest.mark.parametrize("task", TASKS, ids=lambda task: task.name)


@pytest.mark.slow
@each_task
def test_the_solution_passes(task, capsys):
    expectations.assert_solution_passes(task, capsys)


@pytest.mark.parametrize(
    "task", [pytest.param(task, id=task.name, marks=[pytest.mark.slow] * bool(task.given)) for task in TASKS]
)
def test_the_stub_is_not_attempted(task, capsys):
    expectations.assert_stub_is_not_attempted(task, capsys)


@each_task
def test_it_has_stepped_hints_and_a_wrong_answer(task):
    assert not isinstance(task.hints, str) and len(task.hints) >= 2 and task.wrong


def each_answer(kind):
    answers = [
        pytest.param(task, answer, id=f"{task.name}-{i}")
        for task in TASKS
        for i, answer in enumerate(getattr(task, kind))
    ]
    return pytest.mark.parametrize(("task", kind), answers)


@pytest.mark.slow
@each_answer("right")
def test_another_right_answer_passes(task, right, capsys):
    expectations.assert_solution_passes(task, capsys, right)


@pytest.mark.slow
@each_answer("wrong")
def test_the_wrong_answer_is_rejected(task, wrong):
    expectations.assert_rejected(task, wrong)


@pytest.mark.parametrize("lesson", LESSONS)
def test_the_notebook_holds_its_stubs_and_checks_them(lesson):
    tasks, notebook = tasks_of(lesson), nbformat.read(NOTEBOOKS[lesson], as_version=4)
    assert len(tasks) >= 2
    cells = sorted((name, cell.source) for name, cell in stub_cells(notebook))
    assert cells == sorted((task.name, task.stub_source) for task in tasks)
    assert all(f"{task.name}: not attempted." in expectations.printed(notebook) for task in tasks)


@pytest.mark.slow
@pytest.mark.parametrize("lesson", LESSONS)
def test_the_solved_notebook_runs_and_passes_every_exercise(lesson, tmp_path):
    expectations.assert_solved_notebook_passes(nbformat.read(NOTEBOOKS[lesson], as_version=4), tmp_path)
