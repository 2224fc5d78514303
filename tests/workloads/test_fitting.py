import copy
import io
import math

import pytest
import torch

from labkit.workloads.encoders import native_encode
from labkit.workloads.fitting import Ensemble, Training, psnr, unseen_points
from labkit.workloads.loading import Volume
from labkit.workloads.volumes import hydrogen_orbital, marschner_lobb

pytestmark = pytest.mark.slow
FLAT_BOX = Volume(torch.linspace(0, 1, 60).view(3, 4, 5), 0, 1, extent=(1, 0.5, 0.2))


def test_the_ensemble_passes_45_decibels_on_unseen_points():
    training = Training(marschner_lobb, device="cpu").fit(300)
    points = 2 * torch.rand(100_000, 3, generator=torch.Generator().manual_seed(7)) - 1
    error = (training.model(points).mean(0) - marschner_lobb(points.double())).square().mean().item()
    assert error < 10**-4.5
    assert training.score() == pytest.approx(-10 * math.log10(error), abs=0.5)


def test_coarse_grids_gain_from_learning_their_poses(monkeypatch):
    monkeypatch.setattr(Training, "batch_size", 2**12)
    fixed, moving = (Training(hydrogen_orbital, size=8, pose_rate=rate).fit(150) for rate in (0, 0.02))
    start = Training(hydrogen_orbital, size=8).model
    for name in ("turns", "scales", "shifts"):
        assert torch.equal(getattr(fixed.model, name), getattr(start, name))
        assert (getattr(moving.model, name) - getattr(start, name)).abs().max() > 0.05
    assert moving.score() > fixed.score() + 6


@pytest.mark.parametrize(
    "options", [{"encode": native_encode}, {"precision": torch.float16}], ids=["native", "float16"]
)
def test_the_other_variants_learn_what_the_float32_kernel_learns(options, monkeypatch):
    monkeypatch.setattr(Training, "batch_size", 2**12)
    points = unseen_points(marschner_lobb, 4096)
    trainings = [Training(marschner_lobb, size=8, device="cpu", **each) for each in ({}, options)]
    untrained = trainings[0].model(points)
    kernel, other = (training.fit(10).model(points) for training in trainings)
    assert psnr(other, kernel) > 50 and psnr(untrained, kernel) < 25


def test_training_and_scoring_keep_to_the_volumes_box():
    for points in (Training(FLAT_BOX, size=2).batch(), unseen_points(FLAT_BOX)):
        assert points.abs().amax(0).tolist() == pytest.approx(FLAT_BOX.extent, rel=1e-2)


def test_a_fit_is_saved_and_loaded_again():
    model, file = Training(FLAT_BOX, size=6, members=3, device="cpu").fit(3).model, io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    loaded, points = Ensemble(members=3, size=6), unseen_points(FLAT_BOX, 100)
    loaded.load_state_dict(torch.load(file))
    assert torch.equal(loaded(points), model(points))
    assert torch.equal(copy.deepcopy(model)(points), model(points))


def test_a_training_leaves_the_callers_random_numbers_alone():
    state = torch.get_rng_state()
    Training(marschner_lobb, size=2).fit(1)
    assert torch.equal(torch.get_rng_state(), state)
