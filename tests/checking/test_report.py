import copy
import math
import os
from types import SimpleNamespace as Namespace

import pytest
import torch
from numba import cuda

from labkit import check, launch
from labkit.checking import progress
from labkit.checking.causes import CAUSES
from tests.checking.right_ops import scale_arguments
from tests.checking.wrong_ops import leaves_the_last_row
from tests.checking.wrong_rules import AssumesAxisZero, NoRule


def test_a_failure_names_the_smallest_call_the_cause_and_the_lesson():
    report = check(AssumesAxisZero, *scale_arguments())
    finding = report["batch axes"]
    assert not report and not report.ok
    assert report.failures == (finding,)
    assert (
        finding.call
        == "vmap(AssumesAxisZero.apply, in_dims=(1, None))(x: float32[5, 2, 4], weight: float32[4])"
    )
    assert "movedim" in finding.message
    for text in (str(report), repr(report), report._repr_html_()):
        assert "ignores-in-dims" in text and finding.call in text and "See lesson 02" in text


def test_no_row_passes_in_dims_beside_one_that_blames_them():
    report = check(AssumesAxisZero, *scale_arguments(), only=["batch on axis 0", "batch axes"])
    assert report["in_dims"] is report["batch on axis 0"] and report["in_dims"].status == "pass"
    passes = str(report).splitlines()[-1]
    assert "batch on axis 0" in passes and "in_dims" not in passes


def test_a_passing_report_is_true_and_an_unknown_name_lists_the_real_ones():
    report = check(torch.sin, torch.randn(3), only="values")
    assert report and str(report).startswith("OK: 5 passed, 1 skipped")
    assert copy.copy(report).findings == report.findings
    with pytest.raises(KeyError, match="input strides"):
        report["strides"]


def test_no_vmap_support_is_one_failure():
    report = check(NoRule, *scale_arguments())
    assert [finding.name for finding in report.failures] == ["in_dims"]
    assert (report["vmap(grad)"].status, report["vmap(grad)"].message) == (
        "skipped",
        'Needs "batch on axis 0".',
    )


@pytest.mark.parametrize("fn", [AssumesAxisZero, leaves_the_last_row, lambda x, weight: x * weight])
def test_equal_examples_give_equal_reports(fn):
    arguments = scale_arguments()
    first, second = (check(fn, *arguments, reference=torch.mul, only=["values", "vmap"]) for _ in range(2))
    assert str(first) == str(second)
    assert first._repr_html_() == second._repr_html_()


def test_reports_hold_no_addresses_and_html_is_escaped():
    def hostile(x, option, label):
        raise ValueError(f"<script>{option}</script>")

    report = check(hostile, torch.ones(2), object(), "<img>")
    assert "<object object at 0x...>" in report["call"].message
    assert report.call == "hostile(x: float32[2], option=<object>, label='<img>')"
    assert "<script>" not in report._repr_html_() and "<img>" not in report._repr_html_()
    assert isinstance(report["call"].error, ValueError)


def test_an_error_is_shown_whole_with_the_users_line():
    def wordy(x):
        raise ValueError("First this. " * 30 + "\nThen the cause.")

    report = check(wordy, torch.ones(2))
    for text in (str(report), report._repr_html_()):
        assert "Then the cause." in text and "In wordy, line" in text and "raise ValueError(" in text


def test_a_kernel_that_does_not_compile_says_why():
    @cuda.jit
    def misspelt(x, out):
        out[0] = xx[0]  # noqa: F821

    report = check(lambda x: launch(misspelt, 1, 1, x, torch.empty(1)), torch.ones(2))
    assert "'xx' is not defined" in report["call"].message and "out[0] = xx[0]" in str(report)


def test_a_long_audit_shows_progress_and_a_short_one_none(monkeypatch, capsys):
    monkeypatch.setattr(progress, "QUIET_SECONDS", math.inf)
    check(torch.sin, torch.ones(2), only="mutation")
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    check(torch.sin, torch.ones(2), only="mutation", progress=False)
    assert capsys.readouterr() == ("", "")
    check(torch.sin, torch.ones(2), only="mutation")
    assert capsys.readouterr().err.splitlines()[1] == "Checking sin: repeatable (2 of 3)"


@pytest.mark.parametrize("watched", [True, False])
def test_progress_in_a_watched_notebook_is_one_line_that_goes(monkeypatch, watched):
    import IPython.display

    shown = []
    handle = Namespace(
        display=lambda data, raw: shown.append("new"), update=lambda data, raw: shown.append(data)
    )
    kernel = Namespace(get_parent=lambda: {"content": {"allow_stdin": watched}})
    monkeypatch.setattr(IPython, "get_ipython", lambda: Namespace(kernel=kernel))
    monkeypatch.setattr(IPython.display, "DisplayHandle", lambda: handle)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    check(torch.sin, torch.ones(2), only="repeatable")
    assert shown == ["new", {"text/plain": "Checking sin: repeatable (2 of 2)"}, {"text/plain": ""}] * watched


def test_pytest_shows_the_whole_failure(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "test_mine.py").write_text(
        "import torch, labkit\n"
        "def test_op():\n"
        "    report = labkit.check(torch.relu_, -torch.ones(3))\n"
        "    assert report.ok, report\n"
    )
    options = ["-q", "-c", os.devnull, "--rootdir", str(tmp_path), "--import-mode=importlib"]
    pytest.main(
        [str(tmp_path), *options, "-p", "no:unraisableexception"]
    )  # It would scan the heap five times.
    shown = capsys.readouterr().out
    assert "The call changed arg0. Write to a new tensor" in shown
    assert "Call: relu_(arg0: float32[3])" in shown


def test_the_manual_lists_every_cause(pytestconfig):
    manual = (pytestconfig.rootpath / "docs" / "checking.md").read_text(encoding="utf-8")
    assert [cause for cause in CAUSES if f"`{cause}`" not in manual] == []
