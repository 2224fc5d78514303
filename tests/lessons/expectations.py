"""What every exercise and every lesson must satisfy. The samples and the real lessons share these."""

import re

import pytest
from nbclient import NotebookClient

from labkit.lessons.exercises import Exercise
from labkit.lessons.task import WrongAnswer


def assert_solution_passes(task, capsys, right=None):
    source = right.apply(task.solution_source) if right else task.solution_source
    Exercise(task).check(task.answer_from(source))
    assert capsys.readouterr().out.endswith(f"{task.name}: passed.\n")


def assert_stub_is_not_attempted(task, capsys):
    Exercise(task).check(task.answer_from(task.stub_source))
    assert capsys.readouterr().out.startswith(f"{task.name}: not attempted.")


def assert_rejected(task, wrong):
    answer = task.answer_from(wrong.apply(task.solution_source))
    assert wrong.complaint
    with pytest.raises(WrongAnswer, match=re.escape(wrong.complaint)):
        Exercise(task).check(answer)


def printed(notebook):
    return "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", ()))


def executed(notebook, folder, **options):
    return NotebookClient(
        notebook, timeout=600, resources={"metadata": {"path": folder}}, **options
    ).execute()
