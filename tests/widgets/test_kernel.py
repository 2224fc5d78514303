"""Live plots in a real kernel, driven by Jupyter's messages with no browser."""

import ast
import subprocess
import sys
import time

import nbclient
import nbformat
import pytest
from jupyter_client import KernelManager

from tests.widgets.notebooks import write_notebook

pytestmark = pytest.mark.slow
PATIENCE_SECONDS = 120

SETUP = """
import itertools, os, time, torch, labkit
from labkit.widgets.figures import new_figure
from labkit.widgets.live import LivePlot, Progress
from labkit.widgets.scheduler import kernel_scheduler
from labkit.widgets.viewer import Viewer

log = []

def draw(**settings):
    return new_figure(size=(1, 1), layout=None)[0]

def plot(name, count=None, then=lambda: None, **options):
    def steps(**settings):
        try:
            for step in itertools.islice(itertools.count(), count):
                log.append(name)
                yield Progress(0.5, redraw=step == 0)
                then()
        finally:
            log.append(name + " closed")
    return LivePlot(steps, draw, **options)

def status(plot):
    return plot._screen.controls._status.value

def veil(plot):
    return plot._screen.controls._notice.value

def drag(plot, name, index):
    plot._screen.controls._sliders[name].index = index

def small_sweep(variant, **options):
    return labkit.sweep({"native": torch.sin, "mine": variant}, lambda n, scale: torch.rand(n) * scale,
                        over={"n": [2, 4]}, sliders={"scale": [1, 2]}, min_seconds=0, **options)
"""


class Kernel:
    def __init__(self, manager, client):
        self.manager, self.client = manager, client

    def run(self, code, cell=None, allow_stdin=True):
        """The messages that running `code` as the given cell sends until it ends, as (type, content)."""
        content = {"code": code, "silent": False, "allow_stdin": allow_stdin, "stop_on_error": False}
        request = self.client.session.msg("execute_request", content, metadata={"cellId": cell})
        self.client.shell_channel.send(request)
        messages = []
        while True:
            message = self.client.get_iopub_msg(timeout=PATIENCE_SECONDS)
            if message["parent_header"].get("msg_id") == request["header"]["msg_id"]:
                if message["content"].get("execution_state") == "idle":
                    return messages
                messages.append((message["msg_type"], message["content"]))

    def value(self, expression):
        return ast.literal_eval(dict(self.run(expression))["execute_result"]["data"]["text/plain"])

    def wait_for(self, expression):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not self.value(expression):
            assert time.monotonic() < deadline, expression
            time.sleep(0.1)  # Plots run only once no cell has come for a moment.


@pytest.fixture(scope="module")
def running_kernel(tmp_path_factory):
    manager = KernelManager(connection_file=str(tmp_path_factory.mktemp("kernel") / "kernel.json"))
    manager.start_kernel()
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(PATIENCE_SECONDS)
        kernel = Kernel(manager, client)
        assert "error" not in dict(kernel.run(SETUP))
        yield kernel
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.fixture
def kernel(running_kernel):
    running_kernel.run("kernel_scheduler().stop_all(); log.clear()")
    return running_kernel


def kinds(messages):
    return [kind for kind, _ in messages if kind not in ("status", "execute_input")]


def test_the_cell_ends_with_controls_and_a_first_picture_and_the_rest_follows(kernel):
    messages = kernel.run("s = small_sweep(torch.sin); seen = len(s.results); s")
    controls, _, _ = [content["data"] for kind, content in messages if kind == "display_data"]
    picture = dict(messages)["update_display_data"]["data"]
    assert "application/vnd.jupyter.widget-view+json" in controls and "image/png" in picture
    assert "execute_result" not in kinds(messages)
    assert kernel.value("seen") == 1
    kernel.wait_for("s.state == 'done'")
    assert kernel.value("len(s.results)") == 4
    assert kinds(kernel.run("s")) == ["display_data"]


def test_controls_stay_disabled_from_the_first_queued_cell_to_the_last(kernel):
    kernel.run("a = plot('a'); kernel_scheduler().when_blocked(lambda is_blocked: log.append(is_blocked))")
    kernel.client.execute("time.sleep(0.2); log.clear()")
    for _ in range(5):
        kernel.client.execute("pass")
    assert kernel.value("log, a._screen.controls._stop.disabled") == ([], True)
    kernel.wait_for("False in log and 'a' in log")
    kernel.run("kernel_scheduler()._on_blocked.pop()")


def test_plots_take_turns_and_a_restarted_one_goes_first(kernel):
    kernel.run("a = plot('a')")
    kernel.run("b = plot('b', 3)")
    kernel.run("log.clear()")
    kernel.wait_for("len(log) > 5")
    assert kernel.value("set(log)") == {"a"}
    kernel.run("b.run(); log.clear()")
    kernel.wait_for("'a' in log")
    assert kernel.value("log[:5]") == ["b", "b", "b", "b closed", "a"]


def test_a_plot_that_has_lost_its_turn_says_what_it_waits_for(kernel):
    kernel.run("a, b = plot('a'), plot('b')")
    assert "Waiting for a cell" in kernel.value("status(a)")
    kernel.run("b.run(); seen = []; b._screen.show_status = lambda *_, **__: seen.append(status(a))")
    kernel.wait_for("any('Waiting for another plot' in each for each in seen)")


@pytest.mark.parametrize("between", ["", "kernel_scheduler()._interrupt()"], ids=["Stop", "interrupt"])
def test_a_run_that_ends_before_it_begins_veils_the_old_picture(kernel, between):
    kernel.run("s = small_sweep(torch.sin).wait()")
    kernel.run(f"drag(s, 'scale', 1); {between or 'kernel_scheduler().post(s.stop)'}")
    kernel.wait_for("s.state == 'stopped'")
    assert kernel.value("s.settings, s.results") == ({"scale": 2}, [])
    assert "this picture is for scale = 1" in kernel.value("veil(s)")
    assert "Run starts afresh" in kernel.value("status(s)")
    assert kernel.value("veil(s.run().wait())") == ""


def test_an_interrupt_that_overtakes_a_drag_still_stops_it(kernel):
    kernel.run("a = plot('a', sliders={'n': [1, 2]}); a.stop()")
    kernel.run(
        "scheduler = kernel_scheduler()\n"
        "scheduler.post(lambda: (scheduler._obey_interrupt(), drag(a, 'n', 1)))"
    )
    kernel.wait_for("a.settings == {'n': 2}")
    assert kernel.value("a.state") == "stopped"


def test_a_viewer_follows_a_run_or_says_why_not(kernel):
    kernel.run("a = plot('a'); drawn = []", cell="fit")
    kernel.run("v = Viewer(lambda: drawn.append(log[-1]) or draw(), {}, follows=a)")
    assert "has moved on" in kernel.value("veil(v)")
    assert kernel.value("a.stop() or (veil(v), drawn)") == ("", ["a", "a closed"])
    assert "has moved on" in kernel.value("veil(a.run() and v)")
    kernel.run("pass", cell="fit")
    assert "has been run again" in kernel.value("veil(v)")


def test_running_a_cell_again_stops_its_plots_only(kernel):
    kernel.run("other = plot('other')", cell="one")
    kernel.run("a, b = plot('a'), plot('b')", cell="two")
    kernel.run("pass", cell="two")
    assert kernel.value("[other.state, a.state, b.state]") == ["running", "stopped", "stopped"]
    assert kernel.value("log.count('a closed')") == 1


@pytest.mark.parametrize(
    "step", ["None", "stuck.touch() or time.sleep(600) if stuck.parent.exists() else None"]
)
def test_an_interrupt_stops_every_plot_and_spares_the_kernel(kernel, tmp_path, step):
    stuck = tmp_path / "later" / "stuck"
    kernel.run(f"import pathlib; stuck = pathlib.Path({str(stuck)!r}); a = plot('a', then=lambda: {step})")
    kernel.run("b = plot('b')")
    kernel.wait_for("log.count('a') > 3")
    stuck.parent.mkdir()
    deadline = time.monotonic() + PATIENCE_SECONDS
    while step != "None" and not stuck.exists():
        assert time.monotonic() < deadline
        time.sleep(0.02)
    kernel.manager.interrupt_kernel()
    kernel.wait_for("a.state == b.state == 'stopped'")
    assert kernel.value("plot('c', 2).wait().state") == "done"


def test_a_background_error_is_shown_as_text_and_the_queue_goes_on(kernel):
    kernel.run("def fail(): raise ValueError('<b>')\na = plot('a', then=fail); b = plot('b', 3)")
    kernel.wait_for("b.state == 'done'")
    assert kernel.value("a.state") == "failed"
    assert "ValueError: &lt;b&gt;" in kernel.value("status(a)")
    assert "In fail, line 1 of its cell:\n    def fail()" in kernel.value("status(a)")
    assert dict(kernel.run("a.wait()"))["error"]["ename"] == "ValueError"


def test_background_steps_keep_the_back_end_that_their_cell_chose(kernel):
    kernel.run("from labkit.runtime import chosen_backend as backend")
    kernel.run("with labkit.cpu_backend('source'): a = plot('a', 3, then=lambda: log.append(backend.get()))")
    kernel.wait_for("a.state == 'done'")
    assert kernel.value("log.count('source'), backend.get()") == (3, "tuned")


@pytest.mark.parametrize(
    ("disable", "restore", "reason"),
    [
        ("os.environ['LABKIT_WIDGETS'] = '0'", "del os.environ['LABKIT_WIDGETS']", "LABKIT_WIDGETS"),
        ("sys.modules['google.colab'] = sys", "del sys.modules['google.colab']", "Colab"),
        ("import ipywidgets as w; sys.modules['ipywidgets'] = None", "sys.modules['ipywidgets'] = w", "pip"),
    ],
)
def test_without_widgets_there_is_one_sentence_and_a_finished_plot(kernel, disable, restore, reason):
    messages = kernel.run(f"import sys; {disable}\ntry: state = plot('a', 3).state\nfinally: {restore}")
    assert "comm_open" not in kinds(messages) and kinds(messages).count("display_data") == 1
    sentence = "".join(content["text"] for kind, content in messages if kind == "stream")
    assert reason in sentence and sentence.count("\n") == 1
    assert kernel.value("state") == "done"


@pytest.mark.parametrize(
    ("variant", "words"), [("torch.cos", "differs"), ("lambda x: 1 / 0", "ZeroDivision")]
)
def test_an_unwatched_notebook_raises_unless_the_failure_is_expected(kernel, variant, words):
    error = dict(kernel.run(f"small_sweep({variant})", allow_stdin=False))["error"]
    assert words in error["evalue"] and "may_fail=['mine']" in error["evalue"]
    assert kinds(kernel.run(f"small_sweep({variant}, may_fail=['mine'])", allow_stdin=False)) == [
        "display_data"
    ]


def test_an_executed_notebook_holds_one_png_a_plot_and_passes_strict_nbval(tmp_path):
    path = tmp_path / "lesson.ipynb"
    notebook = write_notebook(path, SETUP, "small_sweep(torch.sin)", "Viewer(draw, {'depth': range(4)})")
    nbclient.execute(notebook, cwd=str(tmp_path))
    for cell in notebook.cells[1:]:
        assert [sorted(output.data) for output in cell.outputs] == [["image/png", "text/plain"]]
    assert "widgets" not in notebook.metadata
    nbformat.write(notebook, path)
    command = [sys.executable, "-m", "pytest", "--nbval", "--nbval-current-env", path.name]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0 and "3 passed" in result.stdout, result.stdout
