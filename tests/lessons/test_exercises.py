import dataclasses
import re
import shutil
import sys
import warnings
from pathlib import Path

import nbformat
import pytest
import torch
from nbformat.v4 import new_code_cell, new_notebook

from labkit.lessons import exercise, progress, solved, tasks
from labkit.lessons.checks import function_check
from labkit.lessons.exercises import Exercise
from labkit.lessons.task import GAP, Wrong, WrongAnswer
from labkit.runtime import InvalidKernelWarning
from tests.lessons import expectations, sample_tasks
from tests.lessons.sample_tasks import TASKS
from tests.lessons.without_jupyter import run_cells

SQUARE, TOTALS, FUNCTION = TASKS
each_task = pytest.mark.parametrize("task", TASKS, ids=lambda task: task.name)


@pytest.fixture
def lesson_99(tmp_path, monkeypatch):
    shutil.copy(sample_tasks.__file__, tmp_path / "lesson99.py")
    monkeypatch.setattr(tasks, "__path__", [str(tmp_path)])
    yield tmp_path
    sys.modules.pop("labkit.lessons.tasks.lesson99", None)
    exercise.cache_clear()


@pytest.mark.slow
@each_task
def test_the_solution_passes_and_leaves_the_random_state_alone(task, capsys):
    before = torch.get_rng_state()
    expectations.assert_solution_passes(task, capsys)
    assert torch.equal(before, torch.get_rng_state())


@each_task
def test_the_stub_is_not_attempted(task, capsys):
    expectations.assert_stub_is_not_attempted(task, capsys)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "wrong"), [pytest.param(t, w, id=w.complaint[:24]) for t in TASKS for w in t.wrong]
)
def test_the_wrong_answer_is_rejected(task, wrong):
    expectations.assert_rejected(task, wrong)


@pytest.mark.slow
def test_another_right_answer_passes(capsys):
    expectations.assert_solution_passes(TOTALS, capsys, *TOTALS.right)


def test_stub_and_solution_come_from_one_source():
    head = "@cuda.jit\ndef totals_kernel(labels, x, totals, count):\n    i = cuda.grid(1)\n"
    assert TOTALS.stub_source == f"{head}    {GAP}"
    assert TOTALS.solution_source.startswith(f"{head}    if i < x.size:\n")
    assert FUNCTION.stub_source.count(GAP) == 2 and "solution" not in FUNCTION.solution_source


def test_a_half_finished_answer_names_the_gap_but_one_after_a_return_is_harmless(capsys):
    source = FUNCTION.stub_source.replace(GAP, f"return 2 * x * grad\n        {GAP}", 1)
    Exercise(FUNCTION).check(FUNCTION.answer_from(source).apply)
    assert "not attempted. Replace the `raise` in Square.vmap" in capsys.readouterr().out


def test_an_earlier_stub_that_the_answer_calls_is_not_attempted_either(capsys):
    def earlier(x):
        raise NotImplementedError("your code here")

    Exercise(FUNCTION).check(lambda x: earlier(x))
    assert "not attempted. Replace the `raise` in earlier" in capsys.readouterr().out


def test_a_complaint_is_the_same_every_time_and_has_no_chained_traceback():
    errors = [pytest.raises(WrongAnswer, Exercise(FUNCTION).check, torch.abs).value for _ in range(2)]
    assert str(errors[0]) == str(errors[1]) and errors[0].__context__ is None
    with pytest.raises(WrongAnswer, match="itself, but got a Tensor"):
        Exercise(FUNCTION).check(torch.ones(1))


def test_hints_step_and_the_specification_shows_and_runs(lesson_99, capsys):
    exercise("99-square").hint()
    assert "By itself" not in capsys.readouterr().out
    for _ in range(2):
        exercise("99-square").hint()
        assert "Hint 2 of 2: By itself." in capsys.readouterr().out
    specification = exercise("99-square").specification()
    assert specification(3) == 9 and repr(specification) == "def square(x):\n    return x**2"
    assert "value * value" in exercise("99-square").solution()._repr_markdown_()
    for name in ("99-typo", "98-square", 7):
        with pytest.raises(ValueError, match="Choose from.*99-totals"):
            exercise(name)


def test_the_helpers_can_take_the_place_of_check_with_the_answer_left_in(lesson_99, capsys):
    square = exercise("99-square")
    square.hint(sample_tasks.square_kernel)
    assert "Hint 1 of 2" in capsys.readouterr().out
    assert square.specification(sample_tasks.square_kernel)(3) == 9
    assert square.solution(sample_tasks.square_kernel).source == SQUARE.solution_source


def plain_task(**changes):
    check = function_check(sample_tasks.matrices)
    return dataclasses.replace(FUNCTION, **{"solution": sample_tasks.square, "check": check, **changes})


def test_faulty_code_counts_as_attempted_only_once_it_has_changed(capsys):
    task = plain_task(given=Wrong("**2", "**3", "Wrong values"))
    assert task.stub_source == "def square(x):\n    return x**3"
    Exercise(task).check(task.answer_from(task.stub_source + "  # Hmm."))
    assert "not attempted. As given, it fails like this.\nWrong values" in capsys.readouterr().out
    expectations.assert_rejected(task, Wrong("**2", "**4", "not yet. Wrong values"))
    expectations.assert_solution_passes(task, capsys)


def test_the_parts_of_a_result_go_by_their_names():
    check = function_check(sample_tasks.matrices, names=["the value", "the gradient of x"])
    task = plain_task(check=check, specification=lambda x: (x, 2 * x))
    with pytest.raises(WrongAnswer, match="Wrong values in the gradient of x: 4 of 4"):
        Exercise(task).check(lambda x: (x, 3 * x))


def test_wrong_values_are_shown_on_the_smallest_case_in_short_numbers_and_can_be_stepped():
    square = Exercise(SQUARE)
    with pytest.raises(ValueError, match="No launch failed"):
        square.stepper()
    wrong = Wrong("squared(x[i])", "squared(x[i]) + (i == 2)", "").apply(SQUARE.solution_source)
    complaint = str(pytest.raises(WrongAnswer, square.check, SQUARE.answer_from(wrong)).value)
    got, expected, x = map(
        float, re.search(r"got (.+) and expected (.+)\.\n.*x\[2\] = (.+)\.", complaint).groups()
    )
    assert (
        "1 of 13 elements differ; at [2]" in complaint and "last written by thread 2 of block 0" in complaint
    )
    assert (got, expected) == pytest.approx((x**2 + 1, x**2), rel=1e-3) and x == round(x, 2)
    assert 'exercise("99-square").stepper()' in complaint and "out[2] was last written here" in repr(
        square.stepper()
    )


@pytest.mark.parametrize("kernel", ["x[0, 9]", "x[0] + 1"], ids=["crashes", "is wrong"])
def test_a_lesson_run_as_a_script_fails_with_a_variant_of_its_sweep(kernel):
    variants = f"{{'reference': lambda x: x[0], 'kernel': lambda x: {kernel}}}"
    with pytest.raises(RuntimeWarning, match="Variant 'kernel'"):
        run_cells(["import labkit, torch", f"labkit.sweep({variants}, lambda: torch.ones(2, 2))"], "lesson")


def test_what_a_gpu_would_reject_is_not_a_pass():
    def answer(x):
        warnings.warn("A GPU rejects np.exp.", InvalidKernelWarning, stacklevel=1)
        return x**2

    with pytest.raises(WrongAnswer, match="A GPU rejects np.exp"):
        Exercise(plain_task()).check(answer)


def test_progress_shows_the_last_verdict_of_each(lesson_99, capsys):
    exercise("99-square").task = plain_task()
    exercise("99-square").check(torch.square)
    pytest.raises(WrongAnswer, exercise("99-function").check, torch.abs)
    progress("99")
    assert capsys.readouterr().out.splitlines()[1:] == [
        "Solved 1 of 3 since the kernel started.",
        "[x] 99-square    passed",
        "[ ] 99-totals    not attempted",
        "[ ] 99-function  not yet",
    ]
    with pytest.raises(ValueError, match="prefix must be one of"):
        progress("p99")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "old", "new", "title"),
    [
        ("p1-distances", "abs(", "(", "Who wrote each element"),
        ("p1-distances", "column, row =", "row, column =", "which thread touched"),  # It marks the gaps.
        ("p3-sideways", "1 - image[row, column]", "1", "which thread touched"),  # There is no read to draw.
        ("p4-lengths", " + 1", "", "What torch ran"),
    ],
)
def test_a_wrong_answer_is_drawn_too(name, old, new, title, pictures):
    expectations.assert_rejected(exercise(name).task, Wrong(old, new, "not yet"))
    (figure,) = pictures
    assert title in figure.get_suptitle() + figure.axes[0].get_title()


def test_an_authors_mistakes_are_caught():
    with pytest.raises(ValueError, match="occurs 0 times"):
        Wrong("absent", "", "").apply(SQUARE.solution_source)
    with pytest.raises(ValueError, match="needs pairs"):
        _ = dataclasses.replace(SQUARE, solution=sample_tasks.square).stub_source
    with pytest.raises(ValueError, match="name must look like"):
        dataclasses.replace(SQUARE, name="square")


def sample_notebook(folder):
    return new_notebook(
        cells=[
            new_code_cell(
                "from numba import cuda\nfrom labkit.lessons import exercise, tasks\n"
                f"tasks.__path__.append({str(folder)!r})"
            ),
            new_code_cell(TOTALS.stub_source, metadata={"tags": ["exercise:99-totals"]}),
            new_code_cell('exercise("99-totals").check(totals_kernel)'),
        ]
    )


def test_solved_fills_a_copy(lesson_99):
    notebook, path = sample_notebook(lesson_99), Path(lesson_99, "lesson.ipynb")
    nbformat.write(notebook, path)
    assert solved(notebook).cells[1].source == solved(path).cells[1].source == TOTALS.solution_source
    assert notebook.cells[1].source == TOTALS.stub_source


@pytest.mark.slow
def test_in_a_notebook_a_stub_goes_on_a_wrong_answer_shows_only_the_complaint_and_a_right_one_passes(
    lesson_99,
):
    notebook = sample_notebook(lesson_99)
    notebook.cells += [
        new_code_cell(TOTALS.wrong[0].apply(TOTALS.solution_source)),
        new_code_cell(notebook.cells[2].source),
        *(new_code_cell(cell.source) for cell in solved(notebook).cells[1:]),
    ]
    notebook = expectations.executed(notebook, lesson_99, allow_errors=True)
    assert "not attempted" in notebook.cells[2].outputs[0].text
    (shown,) = notebook.cells[4].outputs[0].traceback
    assert shown.startswith("99-totals: not yet.") and "line 5: totals[labels[i]] += x[i]" in shown
    assert notebook.cells[6].outputs[0].text == "99-totals: passed.\n"
