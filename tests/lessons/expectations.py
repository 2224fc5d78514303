"""What every exercise and every lesson must satisfy. The samples and the real lessons share these."""

import re
import textwrap

import pytest
from nbclient import NotebookClient

from labkit.lessons.exercises import Exercise
from labkit.lessons.task import GAP, WrongAnswer


def source_with(task, edit):
    """The solution after an edit. If its `old` is `GAP`, then the stub with `new` in the gap."""
    if edit.old != GAP:
        return edit.apply(task.solution_source)
    body = textwrap.dedent(edit.new).strip("\n")
    return re.sub(rf"( *){re.escape(GAP)}", lambda gap: textwrap.indent(body, gap[1]), task.stub_source)


def assert_solution_passes(task, capsys, right=None):
    """Returns the names of the limits in its budget."""
    capsys.readouterr()
    Exercise(task).check(task.answer_from(source_with(task, right) if right else task.solution_source))
    *table, verdict = capsys.readouterr().out.splitlines()
    assert verdict == f"{task.name}: passed."
    return [row[:36].strip() for row in table[1:]]


def assert_stub_is_not_attempted(task, capsys):
    Exercise(task).check(task.answer_from(task.stub_source))
    assert capsys.readouterr().out.startswith(f"{task.name}: not attempted.")


def assert_rejected(task, wrong):
    """Returns the complaint."""
    answer = task.answer_from(source_with(task, wrong))
    assert wrong.complaint
    with pytest.raises(WrongAnswer, match=re.escape(wrong.complaint)) as raised:
        Exercise(task).check(answer)
    return str(raised.value)


def printed(notebook):
    return "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", ()))


def executed(notebook, folder, **options):
    return NotebookClient(
        notebook, timeout=600, resources={"metadata": {"path": folder}}, **options
    ).execute()
