"""The capstone's live fits, and the pictures of them."""

import itertools
import math
from types import SimpleNamespace

import pytest
import torch

from labkit.lessons import scoring
from labkit.lessons.pictures.lesson10 import LiveFit, draw_slice, draw_surface, surface_viewer
from labkit.lessons.scoring import Run, Score, accuracy_table, take_turns
from labkit.workloads.loading import load_volume
from labkit.workloads.volumes import sample_scan


class Offset:
    """A training whose two members are off by 0 and `offset` everywhere, and whose nth loss is n."""

    precision, batch_size = torch.float32, 100

    def __init__(self, volume=lambda points: points[:, 0]):
        self.optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
        self.volume, self.offset, self.progress = volume, 0.02, []

    def model(self, points):
        return self.volume(points) + torch.tensor([[0], [self.offset]])

    def backward(self):
        return torch.zeros(1000)

    def step(self, progress):
        self.progress.append(progress)
        return len(self.progress)


@pytest.fixture
def clock(monkeypatch):
    """Each reading is one second after the last, so every step takes a second."""
    monkeypatch.setattr(scoring, "time", SimpleNamespace(perf_counter=itertools.count().__next__))


def legend(fit):
    return [text.get_text() for text in fit.figure().legends[0].get_texts()]


def test_records_hold_the_steps_time_loss_and_score(clock):
    run = Run(Offset())
    list(run.turns(30, math.inf))
    decibels = pytest.approx(40, abs=1e-3)
    assert run.records == [(25, 25, 13, decibels, decibels), (30, 30, 28, decibels, decibels)]
    assert run.training.progress == [step / 30 for step in range(30)]
    assert run.peak_bytes == 4000 and not run.out_of_time


def test_a_slow_run_pauses_after_every_step_and_ends_at_its_time_limit(clock):
    run = Run(Offset())
    assert list(run.turns(1000, 4)) == [False, False, False, True]
    assert run.out_of_time and run.records[-1].step == 4


def test_warming_up_uses_no_batch_so_that_all_runs_see_the_same_points():
    training = Offset()
    training.random = torch.Generator().manual_seed(0)
    training.backward = lambda: torch.rand(5, generator=training.random)
    list(Run(training).turns(1, math.inf))
    assert torch.equal(training.backward(), torch.rand(5, generator=torch.Generator().manual_seed(0)))


def test_runs_take_turns():
    turns = take_turns({"a": Run(Offset()), "b": Run(Offset())}, 50, math.inf)
    assert [name for name, recorded in turns if recorded] == ["a", "b", "a", "b"]


def test_stopping_between_records_scores_the_model_that_is_kept(clock):
    run = Run(Offset())
    turns = take_turns({"a": run}, 100, math.inf)
    list(itertools.islice(turns, 37))
    run.training.offset = 0.002
    turns.close()
    assert [(record.step, round(record.psnr)) for record in run.records] == [(25, 40), (37, 60)]


def test_an_interrupted_fit_plots_the_step_that_it_reached():
    class Interrupted(Offset):
        def step(self, progress):
            if len(self.progress) == 37:
                raise KeyboardInterrupt
            return super().step(progress)

    fit = LiveFit(lambda kind: {"kernel": kind()}, steps=50, sliders={"kind": [Offset, Interrupted]})
    with pytest.raises(KeyboardInterrupt):
        fit.run(kind=Interrupted)
    assert fit.state == "stopped" and legend(fit) == ["kernel: 40.0 dB at step 37"]


def test_the_plot_says_when_a_run_was_cut_short(clock):
    fit = LiveFit(lambda: {"kernel": Offset()}, steps=100, time_limit=3)
    assert legend(fit) == ["kernel: 40.0 dB at step 3 (time limit)"]


def test_accuracy_is_compared_at_the_last_shared_step():
    def run(*scores):
        return SimpleNamespace(records=[Score(step, 1, 1, score, score - 1) for step, score in scores])

    runs = {"full": run((25, 30), (50, 40), (75, 50)), "cut short": run((25, 29), (50, 39.5), (60, 45))}
    heading, _, row = accuracy_table(runs, "full").splitlines()
    assert "step 50" in heading and "39.50 dB (-0.50)" in row and "38.50 dB (-1.50)" in row
    assert "too early" in accuracy_table({**runs, "stopped": run()}, "full")


def test_a_slice_says_its_step_and_shows_its_axes_the_way_it_labels_them():
    run = Run(Offset())
    list(run.turns(3, math.inf))
    figure = draw_slice(run, "y", 0.5)
    volume, _, error, *_ = figure.axes
    assert figure.get_suptitle().startswith("Step 3, y = 0.5")
    assert (volume.get_xlabel(), volume.get_ylabel()) == ("x", "z")
    assert volume.images[0].get_array()[0, [0, -1]].tolist() == [-1, 1]
    assert error.images[0].get_array().mean() == pytest.approx(0.01, rel=1e-3)


@pytest.mark.slow
def test_a_scan_is_rendered_upright_at_a_level_that_shows_its_tissue():
    def widths(figure):
        """How many pixels of each row, bottom first, show the volume."""
        return (figure.axes[0].images[0].get_array().min(-1) < 1).sum(1)

    fit = LiveFit(lambda: {"kernel": Offset(load_volume(sample_scan()))}, steps=1)
    tissue = widths(surface_viewer(fit).figure())
    bone = widths(figure := draw_surface(fit.first, level=0.5, turn=20))
    assert "469.5 in the file" in figure.get_suptitle()
    assert tissue[:80].sum() > 1.3 * tissue[80:].sum() > 0  # A snowman is widest at the bottom.
    assert 0 < bone.sum() < tissue.sum() / 4 and not bone[80:].any()
