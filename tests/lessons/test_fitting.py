"""The capstone's fits. The model and its step come from the notebook's cells tagged "training"."""

import itertools
import math
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pytest
import torch

from labkit.lessons import fitting
from labkit.lessons.fitting import Record, Run, accuracy_table, psnr, take_turns
from labkit.lessons.pictures.lesson07 import LiveFit, camera, draw_slice, plane
from labkit.workloads.volumes import marschner_lobb

NOTEBOOK = Path(__file__).parents[2] / "notebooks" / "07_capstone.ipynb"


@pytest.fixture(scope="module")
def lesson():
    namespace = {}
    for cell in nbformat.read(NOTEBOOK, as_version=4).cells:
        if "training" in cell.metadata.get("tags", ()):
            exec(cell.source, namespace)
    return SimpleNamespace(**namespace)


class Offset:
    """A training whose two members are off by 0 and 0.02 everywhere, and whose nth loss is n."""

    precision, batch_size = torch.float32, 100

    def __init__(self):
        self.optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
        self.progress = []

    def volume(self, points):
        return points[:, 0]

    def model(self, points):
        return points[:, 0] + torch.tensor([[0], [0.02]])

    def backward(self):
        return torch.zeros(1000)

    def step(self, progress):
        self.progress.append(progress)
        return len(self.progress)


@pytest.fixture
def clock(monkeypatch):
    """Each reading is one second after the last, so every step takes a second."""
    monkeypatch.setattr(fitting, "time", SimpleNamespace(perf_counter=itertools.count().__next__))


def test_records_hold_the_steps_time_loss_score_and_memory(clock):
    run = Run(Offset())
    list(run.turns(30, math.inf))
    decibels = pytest.approx(40, abs=1e-3)
    assert run.records == [
        (25, 25, 13, decibels, decibels, 100, 4000),
        (30, 30, 28, decibels, decibels, 100, 4000),
    ]
    assert run.training.progress == [step / 30 for step in range(30)] and not run.out_of_time


def test_a_slow_run_pauses_after_every_step_and_ends_at_its_time_limit(clock):
    run = Run(Offset())
    assert list(run.turns(1000, 4)) == [False, False, False, True]
    assert run.out_of_time and run.records[-1].step == 4


def test_runs_take_turns():
    turns = take_turns({"a": Run(Offset()), "b": Run(Offset())}, 50, math.inf)
    assert [name for name, recorded in turns if recorded] == ["a", "b", "a", "b"]


def test_accuracy_is_compared_at_the_last_shared_step():
    def run(*scores):
        return Run(Offset(), [Record(step, 1, 1, score, score - 1, 1, 1) for step, score in scores])

    runs = {"full": run((25, 30), (50, 40), (75, 50)), "cut short": run((25, 29), (50, 39.5), (60, 45))}
    heading, _, row = accuracy_table(runs, "full").splitlines()
    assert "step 50" in heading and "39.50 dB (-0.50)" in row and "38.50 dB (-1.50)" in row
    assert "too early" in accuracy_table({**runs, "stopped": run()}, "full")


def test_the_plot_says_when_a_run_was_cut_short(clock):
    fit = LiveFit(lambda: {"kernel": Offset()}, steps=100, time_limit=3)
    (label,) = fit.figure().legends[0].get_texts()
    assert label.get_text() == "kernel: 40.0 dB in 3.0 s (time limit, step 3)"


def test_a_slice_shows_its_axes_the_way_it_labels_them():
    assert plane("y", 0.5, 3)[0, 2].tolist() == [1, 0.5, -1]
    volume, _, error, *_ = draw_slice(Run(Offset()), "y", 0.5).axes
    assert (volume.get_xlabel(), volume.get_ylabel()) == ("x", "z")
    assert volume.images[0].get_array()[0, [0, -1]].tolist() == [-1, 1]
    assert error.images[0].get_array().mean() == pytest.approx(0.01, rel=1e-3)


def test_the_camera_starts_outside_the_cube_and_its_middle_ray_meets_the_centre():
    origins, directions = camera(9).split(3, dim=1)
    assert (origins.abs().amax(1) > 1).all()
    torch.testing.assert_close(origins[40] + 2 * directions[40], torch.zeros(3))


@pytest.mark.slow
def test_the_notebooks_ensemble_passes_45_decibels_on_unseen_points(lesson):
    run = Run(lesson.Training(marschner_lobb, torch.bfloat16))
    list(run.turns(400, math.inf))
    points = 2 * torch.rand(100_000, 3, generator=torch.Generator().manual_seed(7)) - 1
    error = run.predict(points).mean(0) - marschner_lobb(points.double())
    assert error.square().mean() < 10**-4.5
    assert run.records[-1].psnr == pytest.approx(-10 * math.log10(error.square().mean()), abs=0.5)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["native", "float16"])
def test_the_other_variants_learn_what_the_float32_kernel_learns(lesson, variant):
    options = {"native": {"encode": lesson.native_encode}, "float16": {"precision": torch.float16}}[variant]
    runs = [Run(lesson.Training(marschner_lobb, **each)) for each in ({}, options)]
    points = plane("y", 0.3, 64).flatten(0, 1)
    untrained = runs[0].predict(points)
    for run, step in itertools.product(runs, range(10)):
        run.training.step(step / 10)
    kernel, other = (run.predict(points) for run in runs)
    assert psnr(other, kernel) > 50 and psnr(untrained, kernel) < 25
