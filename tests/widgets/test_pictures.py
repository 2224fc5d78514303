import io
import itertools
import json
import math

import numpy as np
import pytest
import torch
from matplotlib.collections import PathCollection
from matplotlib.text import Text
from PIL import Image
from scipy.spatial.distance import pdist

import labkit
from labkit.widgets import sweep_steps
from labkit.widgets.figures import PALETTE, colour_of, colours_of, new_figure, png_of
from labkit.widgets.live import LivePlot, Progress
from labkit.widgets.sweep_panels import MARKER_POINTS
from labkit.widgets.sweep_plan import PANELS
from labkit.widgets.viewer import Viewer


def sweep(variants, **options):
    options = {"make_inputs": lambda n: torch.ones(n), "over": {"n": [100, 400, 1600]}, **options}
    return labkit.sweep(variants, min_seconds=0, time_limit=math.inf, **options)


def test_a_name_keeps_its_colour_and_one_plot_never_repeats_one():
    assert colour_of("Python loop") == colour_of("loop") != colour_of("vmap") == colour_of("folded rule")
    for names in (
        ["loop", "looping rule", "native", "folded rule"],
        ["loop", "padded", "grouped", "jagged", "offsets kernel"],
        ["native float32", "native float16", "kernel float32", "kernel float16", "kernel bfloat16"],
    ):
        assert colours_of(names) == {name: colour_of(name) for name in names}
    for names in ([f"kernel {i}" for i in range(12)], list("abcdefghijkl")):
        assert sorted(colours_of(names).values()) == sorted(PALETTE)
    unknown = next(name for name in map(str, range(99)) if colour_of(name) == colour_of("native"))
    assert colours_of([unknown, "native"])["native"] == colour_of("native")


def test_png_is_opaque_white_and_small():
    figure, axes = new_figure(1, 2, title="Title")
    axes[0].plot([1, 2])
    png = png_of(figure)
    assert Image.open(io.BytesIO(png)).convert("RGBA").getpixel((0, 0)) == (255, 255, 255, 255)
    assert len(png) < 30_000


def test_panels_draw_the_results_the_budget_and_an_overlay():
    earlier = json.loads(json.dumps(sweep({"native": torch.sin}).results))
    other_setting = [{**row, "budget": 1} for row in earlier]
    result = sweep(
        {"native": torch.sin},
        sliders={"budget": [1, 5]},
        defaults={"budget": 5},
        memory_budget=lambda budget: budget * 1000,
        overlay={"GPU": earlier, "elsewhere": other_setting},
    )
    figure = result.figure()
    throughput, memory, _ = figure.axes
    own, overlaid = throughput.lines
    assert list(own.get_ydata()) == [row["throughput"] for row in result.results]
    assert list(overlaid.get_ydata()) == [row["throughput"] for row in earlier]
    assert memory.lines[0].get_xydata().tolist() == [[100, 400], [400, 1600], [1600, 6400]]
    assert list(memory.lines[-1].get_ydata()) == [5000, 5000]
    assert [text.get_text() for text in figure.legends[0].texts] == ["native", "native (GPU)"]
    assert f"{result.results[0]['device']}   |   budget = 5" in [text.get_text() for text in figure.texts]


@pytest.mark.slow
@pytest.mark.parametrize("over", [{"n": [4, 32, 256, 2048, 8192]}, None])
def test_text_is_readable_in_a_narrow_window_and_no_marker_hides_another(over):
    variants = {f"variant number {i}": torch.sin for i in range(5)}
    make_inputs = (lambda n: torch.ones(n)) if over else (lambda: torch.ones(9))
    figure = sweep(variants, make_inputs=make_inputs, over=over, unit="molecules").figure()
    png_of(figure)
    for text in figure.findobj(
        lambda each: isinstance(each, Text) and each.get_visible() and each.get_text()
    ):
        # A window of 1024 pixels leaves an output 592.
        assert text.get_fontsize() / 72 * 592 / figure.get_figwidth() >= 10, text
    for axes in figure.axes if over else ():
        spots = [each.get_offsets() for each in axes.collections if isinstance(each, PathCollection)]
        pixels = axes.transData.transform(np.concatenate(spots))
        assert len(pixels) == 25 and pdist(pixels).min() >= MARKER_POINTS / 2 * figure.dpi / 72


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_every_bar_keeps_its_number_and_no_two_ticks_touch(seed):
    random = np.random.default_rng(seed)
    variants = {"a" * random.integers(3, 30) + str(n): torch.sin for n in range(3)}
    result = sweep(variants, make_inputs=lambda: torch.ones(9), over=None, panels=PANELS[: 3 + seed % 3])
    for row in result._runner.rows:
        seconds = 1e-5 * 10 ** random.uniform(0, seed)
        row.update(seconds=seconds, throughput=1 / seconds, quartiles=[seconds / 4, seconds * 3])
        row.update(peak_bytes=int(1.23e5 * 10 ** random.uniform(0, seed)), launches=random.integers(2) * 4096)
    png_of(figure := result.figure())
    for axes in figure.axes:
        boxes = [text.get_window_extent() for text in axes.texts if text.get_text()]
        assert all(axes.bbox.x0 <= box.x0 < box.x1 <= axes.bbox.x1 + 1 for box in boxes)
        assert len(boxes) == 3 or axes is figure.axes[-1]
    ticks = [text.get_window_extent().padded(2) for axes in figure.axes for text in axes.get_xticklabels()]
    assert not any(one.overlaps(other) for one, other in itertools.combinations(ticks, 2))


def test_a_stopped_run_says_so_in_its_picture():
    counts = []

    def steps():
        try:
            yield Progress(0.4)
            raise KeyboardInterrupt
        finally:
            counts.append("last record")

    plot = LivePlot.__new__(LivePlot)
    with pytest.raises(KeyboardInterrupt):
        plot.__init__(steps, lambda: new_figure(title=str(counts))[0])
    assert [text.get_text() for text in plot.figure().texts] == ["['last record']", "Stopped at 40%"]


def test_a_gpus_kernel_time_and_host_time_get_panels(monkeypatch):
    monkeypatch.setattr(sweep_steps, "kernel_seconds", lambda call, device: 2e-6)
    monkeypatch.setattr(sweep_steps, "host_seconds", lambda call, device: 5e-5)
    *_, kernel, host = sweep({"a": torch.sin}, panels=["time"]).figure().axes
    assert [list(axes.lines[0].get_ydata()) for axes in (kernel, host)] == [[2e-6] * 3, [5e-5] * 3]


def test_bars_have_the_results_lengths():
    result = sweep(
        {"a": torch.sin, "b": lambda x: x.clone().sin()}, make_inputs=lambda: torch.ones(9), over=None
    )
    assert [bar.get_width() for bar in result.figure().axes[1].patches] == [36, 72]


@pytest.mark.parametrize("over", [{"n": [0, 1, 2]}, {"n": [7]}, {"n": ["$^$", True, None]}, None])
def test_marks_and_awkward_text_are_drawn_on_every_kind_of_axis(over):
    def fail(x):
        raise ValueError("$\\nonsense$")

    variants = {"_a $^$": torch.sin, "same": torch.sin, "$^$": fail}
    make_inputs = (lambda n: torch.ones(3)) if over else (lambda: torch.ones(3))
    options = {"panels": PANELS, "extra": {"$^$": lambda x: -1}, "title": "$^$", "may_fail": ["$^$"]}
    figure = sweep(variants, make_inputs=make_inputs, over=over, **options).figure()
    assert png_of(figure)
    assert sum("failed" in text.get_text() and "nonsense" in text.get_text() for text in figure.texts) == 1
    if over:
        assert len(figure.legends[0].texts) == 3
        [crosses] = [line for line in figure.axes[0].lines if line.get_marker() == "x"]
        assert len(crosses.get_xdata()) == len(over["n"])


def test_outside_a_notebook_plots_finish_at_once_and_draw_on_request():
    done = []

    def steps(count):
        for step in range(count):
            done.append(step)
            yield Progress(step / count)

    plot = LivePlot(steps, lambda: pytest.fail("nobody is looking"), sliders={"count": [2, 3]})
    assert (plot.run(count=3).state, done) == ("done", [0, 1, 0, 1, 2])
    viewer = Viewer(lambda z: new_figure(title=f"z {z}")[0], {"z": range(9)}, defaults={"z": 4})
    assert viewer.figure().get_suptitle() == "z 4"
