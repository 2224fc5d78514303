"""Finding a planted bug with the stepper, in real JupyterLab."""

import nbformat
import pytest

from tests.widgets.notebooks import write_notebook

# The barrier after the first store is missing.
KERNEL = """
import labkit, torch
from numba import cuda, float32

@cuda.jit
def reverse(x, out):
    tile = cuda.shared.array(8, float32)
    t = cuda.threadIdx.x
    tile[t] = x[t]
    if t < out.size:
        value = tile[7 - t]
        out[t] = value
    cuda.syncthreads()
"""
STEP = 'labkit.trace(reverse, 1, 8, torch.arange(10.0, 18), torch.zeros(6)).stepper(array="out", index=1)'


@pytest.mark.browser
@pytest.mark.slow
def test_a_missing_barrier_is_found_across_a_reload_and_leaves_a_still_picture(lab, folder):
    write_notebook(folder / "stepper.ipynb", KERNEL, STEP)
    lab.open("stepper.ipynb")
    lab.run_all()
    page = lab.cell(1).locator(".lk-stepper .lk-page")

    def shows(*texts):
        for text in texts:
            page.get_by_text(text).wait_for()
        # The still picture is hidden once both the widget and its style sheet have come.
        lab.cell(1).locator(".lk-page:not(.lk-stepper *)").wait_for(state="hidden")

    shows("thread 1 of block 0", "out[1] was last written here", "wrote out[1] = nan")
    assert page.locator(".lk-grid .lk-inactive").count() == 2
    lab.click(1, "◀ line")
    shows("read tile[6] = nan")
    lab.save()
    lab.reload()
    page.get_by_title("tile[6] is not set").click()
    shows("thread 6 of block 0", "tile[6] had not been written yet", "wrote tile[6] = 16.0")
    assert "tile[t] = x[t]" in page.locator(".lk-line.lk-current").inner_text()
    lab.click(1, "barrier ▶▶")
    page.get_by_title("tile[7] is 17.0, written by thread 7").wait_for()

    # On a slow machine, a notice about compiling comes before the three.
    _, still, _ = nbformat.read(folder / "stepper.ipynb", 4).cells[1].outputs[-3:]
    assert "read tile[6] = nan" in still.data["text/html"]
