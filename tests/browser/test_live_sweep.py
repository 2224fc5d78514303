"""A sweep and a viewer in real JupyterLab."""

import base64
import io
import json
import time

import nbformat
import numpy as np
import pytest
from PIL import Image, ImageColor

from labkit.widgets.figures import colour_of
from tests.browser.jupyterlab import PATIENCE_SECONDS, find_browser
from tests.widgets.notebooks import write_notebook

SETUP = """
import json, pathlib, time, torch, labkit
from labkit.widgets.figures import new_figure
from labkit.widgets.viewer import Viewer

def looped(x):
    return torch.stack([row.sum() for row in x])

def draw_slice(depth):
    figure, axes = new_figure(grid=False)
    axes.imshow(torch.arange(64.0).reshape(8, 8).roll(depth))
    return figure
"""
# The last point is timed for as long as the file "hold" exists, so no click can come too late.
SWEEP = """
from labkit.measuring.timing import Stopwatch
has_enough = Stopwatch.has_enough
sizes = []

def make_inputs(batch, width):
    sizes.append(batch)
    return torch.randn(batch, width)

def held(*args):
    return has_enough(*args) and not (sizes[-1] == 256 and pathlib.Path("hold").exists())

Stopwatch.has_enough = held
variants = {"loop": looped, "vmap": torch.vmap(torch.sum)}
comparison = labkit.sweep(variants, make_inputs, time_limit=float("inf"),
                          over={"batch": [1, 4, 16, 64, 256]}, sliders={"width": [8, 64, 512]})
"""
# Its first step lasts for as long as the file "hold" exists, and a run that is held once goes on for ever.
SLOW_START = """
from labkit.widgets import LivePlot, Progress
state = {}

def steps(width):
    endless = pathlib.Path("hold").exists() or pathlib.Path("endless").exists()
    pathlib.Path(f"began {width}").touch()
    while pathlib.Path("hold").exists():
        time.sleep(0.02)
    state["width"] = width
    yield Progress(0.5)
    while endless:
        yield Progress(0.5, redraw=False)

plot = LivePlot(steps, lambda: new_figure(title=str(state))[0], sliders={"width": [8, 64, 512]})
"""
VIEWER = 'Viewer(draw_slice, {"depth": range(8)})'
LATER = """
if pathlib.Path("endless").exists():
    plot.run().wait()
"""
REPORT = 'print(json.dumps([comparison.state, [[row["batch"], row["width"]] for row in comparison.results]]))'


def coloured_pixels(source, variant):
    image = Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))).convert("RGB")
    distance = np.abs(np.asarray(image, dtype=int) - ImageColor.getrgb(colour_of(variant))).sum(-1)
    return int((distance < 30).sum())


def eventually(lab, condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        lab.page.wait_for_timeout(50)


def report(lab):
    [output] = lab.run_cell(3)
    return json.loads(output["text"])


@pytest.mark.browser
@pytest.mark.slow
def test_plot_grows_follows_a_slider_stops_and_survives_reopening(lab, folder):
    write_notebook(folder / "live.ipynb", SETUP, SWEEP, VIEWER, REPORT)
    (folder / "hold").touch()
    lab.open("live.ipynb")
    lab.page.evaluate("""() => {
        window.frames_seen = new Set();
        new MutationObserver(() => {
            const image = document.querySelectorAll('.jp-Cell')[1].querySelector('.jp-OutputArea img');
            if (image) window.frames_seen.add(image.src);
        }).observe(document.body, {subtree: true, childList: true, attributeFilter: ['src']});
    }""")
    lab.run_all()

    lab.wait_for_status(1, "batch = 256: timing loop")
    eventually(lab, lambda: lab.page.evaluate("window.frames_seen.size") >= 2)
    frames = lab.page.evaluate("[...window.frames_seen]")
    assert coloured_pixels(frames[-1], "vmap") > coloured_pixels(frames[0], "vmap")

    lab.drag_slider(1, "width", 1)
    eventually(lab, lambda: report(lab) == ["running", [[b, 512] for b in (1, 1, 4, 4, 16, 16, 64, 64)]])

    lab.click(1, "Stop")
    lab.wait_for_status(1, "Stopped")
    (folder / "hold").unlink()
    state, rows = report(lab)
    assert (state, len(rows)) == ("stopped", 8)

    lab.click(1, "Run")
    lab.wait_for_status(1, "Done")
    state, rows = report(lab)
    assert (state, len(rows)) == ("done", 10)

    first_slice = lab.picture(2).get_attribute("src")
    lab.drag_slider(2, "depth", 0.5)
    eventually(lab, lambda: lab.picture(2).get_attribute("src") != first_slice)

    final = lab.picture(1).get_attribute("src")
    lab.save()
    outputs = nbformat.read(folder / "live.ipynb", 4).cells[1].outputs
    assert [output.data["image/png"] for output in outputs if "image/png" in output.data] == [
        final.split(",")[1]
    ]
    lab.shut_down_kernels()
    lab.cell(1).locator(".labkit-status").wait_for(state="hidden")
    lab.open("live.ipynb")
    assert lab.picture(1).get_attribute("src") == final
    dead_widget = lab.cell(1).get_by_text("model not found")
    assert "Run All Above" in dead_widget.evaluate("node => getComputedStyle(node, '::after').content")


@pytest.mark.browser
@pytest.mark.slow
def test_pictures_agree_with_their_controls_whatever_happens_to_the_page(lab, folder):
    write_notebook(folder / "live.ipynb", SETUP, SLOW_START, VIEWER, LATER)
    lab.open("live.ipynb")
    lab.run_all()
    lab.wait_for_status(1, "Done")
    lab.picture(2).wait_for()
    veil = lab.cell(1).locator(".labkit-notice p")
    (folder / "began 8").unlink()

    def drag(fraction, width):
        before = lab.picture(1).get_attribute("src")
        lab.drag_slider(1, "width", fraction)
        eventually(lab, lambda: (folder / f"began {width}").exists())
        (folder / f"began {width}").unlink()
        return before

    def follows(fraction, width):
        before, first_slice = drag(fraction, width), lab.picture(2).get_attribute("src")
        lab.wait_for_status(1, "Done")
        eventually(lab, lambda: lab.picture(1).get_attribute("src") != before and not veil.count())
        lab.drag_slider(2, "depth", fraction)
        eventually(lab, lambda: lab.picture(2).get_attribute("src") != first_slice)

    def saves_what_it_shows():
        lab.save()
        cells = nbformat.read(folder / "live.ipynb", 4).cells
        return all(
            [output.data["image/png"] for output in cells[index].outputs if "image/png" in output.data]
            == [lab.picture(index).get_attribute("src").split(",")[1]]
            for index in (1, 2)
        )

    lab.reload()  # Before the first save, so the file has no outputs.
    follows(1, 512)
    eventually(lab, saves_what_it_shows)  # A viewer may still be catching up with the drag.
    lab.page.evaluate("window.jupyterapp.shell.currentWidget.dispose()")
    lab.command("docmanager:open", path="live.ipynb")
    follows(0.5, 64)
    eventually(lab, saves_what_it_shows)

    # While a later cell waits for the plot, a click would not be heard.
    (folder / "endless").touch()
    lab.start_cell(3)
    eventually(lab, lambda: (folder / "began 64").exists())
    for index in 1, 2:
        lab.cell(index).get_by_text("The controls are off").wait_for()
    assert lab.page.locator(".labkit-controls :is(button, .noUi-target):not([disabled])").count() == 0
    lab.command("notebook:interrupt-kernel")
    lab.wait_for_status(1, "Run starts afresh")
    (folder / "endless").unlink()
    (folder / "began 64").unlink()

    # Stop, and then an interrupt, while the first step after a drag is still going on.
    (folder / "hold").touch()
    before = drag(1, 512)
    veil.get_by_text("this picture is for width = 64").wait_for()
    lab.click(1, "Stop")
    (folder / "hold").unlink()
    lab.wait_for_status(1, "Run starts afresh")
    assert not veil.count() and lab.picture(1).get_attribute("src") != before
    (folder / "hold").touch()
    drag(0, 8)
    lab.command("notebook:interrupt-kernel")
    lab.wait_for_status(1, "Run starts afresh")
    veil.get_by_text("this picture is for width = 512").wait_for()

    drag(0.5, 64)
    lab.restart_kernel()
    lab.cell(1).locator(".labkit-status").wait_for(state="hidden")
    said = (
        lab.cell(1).locator(".labkit-controls").evaluate("node => getComputedStyle(node, '::before').content")
    )
    assert "Run All Above" in said and lab.picture(1).count() == 1


@pytest.mark.parametrize(("required", "outcome"), [("1", pytest.fail.Exception), ("", pytest.skip.Exception)])
def test_a_missing_browser_is_never_a_pass(monkeypatch, tmp_path, required, outcome):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("LABKIT_REQUIRE_BROWSER", required)
    with pytest.raises(outcome, match="no browser on PATH"):
        find_browser()
