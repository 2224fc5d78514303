import importlib

import pytest
import torch
import torch.nn.functional as F

import labkit
from labkit.inspecting.compiling import compile_report, compiler_available
from labkit.lessons import ladder
from labkit.lessons.fake_cuda import fake_cuda_autocast
from labkit.runtime import observe_launches
from labkit_kernels import encode
from tests.kernels.cubins import cubins_for_each_architecture
from tests.ops.cases import encode_inputs, encode_reference

each_rung = pytest.mark.parametrize("rung", ladder.RUNGS, ids=lambda rung: rung.name)


def awkward_inputs(device="cpu", **sizes):
    points, *parameters = (tensor.to(device) for tensor in encode_inputs(**sizes))
    return ladder.Inputs(points, tuple(parameters), ladder.PREPARED.prepare(*parameters))


def assert_matches_float64(rung, inputs):
    expected = encode_reference(inputs.points.double(), *(tensor.double() for tensor in inputs.parameters))
    got = rung(*inputs)
    assert (got.dtype, got.shape) == (rung.storage, expected.shape)
    assert (got - expected).norm() < (1e-3 if rung.storage == torch.float16 else 1e-5) * expected.norm()


@pytest.mark.slow
@each_rung
@pytest.mark.parametrize("channels", [2, 6])
def test_compiled_values(rung, channels, device):
    assert_matches_float64(rung, awkward_inputs(device, n=301, c=channels))


@each_rung
def test_simulated_values(rung, monkeypatch):
    monkeypatch.setattr(ladder, "THREADS", 4)
    with labkit.cpu_backend("simulator"):
        assert_matches_float64(rung, awkward_inputs(n=7, g=2, c=4))


@each_rung
def test_no_race_gap_or_bad_index(rung):
    assert labkit.trace(*rung.arguments(*awkward_inputs(c=4))).ok


def test_pairs_need_an_even_channel_count():
    with pytest.raises(ValueError, match="even number of channels"):
        ladder.make_inputs(4, channels=3, size=2)


def test_only_the_last_rung_allocates_nothing_but_its_result():
    inputs = ladder.make_inputs(5, grids=3, size=4)
    fresh = [ladder.fresh_buffers(rung, inputs) for rung in ladder.RUNGS]
    assert fresh[0] == {"affines": 3 * 12 * 4, "out": 5 * 6 * 4}
    assert fresh[1:5] == 4 * [{"affines": 3 * 12 * 4, "grids": 6 * 4**3 * 2, "out": 5 * 6 * 2}]
    assert fresh[5] == {"out": 5 * 6 * 2}


@pytest.mark.parametrize(("position", "changed"), [(1, 0), (2, 1), (3, 1), (5, 0)])
def test_rungs_differ_by_at_most_a_line(position, changed):
    lines = ladder.changes(*ladder.RUNGS[position - 1 : position + 1]).splitlines()
    assert [line[0] for line in lines if line[0] != " "] == ["-", "+"] * changed


def test_sector_counts_match_a_count_by_hand():
    inputs = ladder.make_inputs(32, reach=0.6)
    # A warp reads 3 coordinates from 12 sectors each, and 12 affine entries from one sector each.
    other = (3 * 12 + 12) / 32
    by_hand = {
        ladder.FORUM: (16, 2, other),
        ladder.HALF: (16, 2, other),
        ladder.COALESCED: (16, 2 * 2 / 32, other),
        ladder.PAIRED: (8, 2 * 2 / 32, other),
    }
    for rung, expected in by_hand.items():
        # Now and then two random points share a sector.
        assert ladder.count_sectors(rung, inputs)[:3] == pytest.approx(expected, rel=0.01)


def library_launch(inputs, monkeypatch):
    """What `ops.encode` launches on a GPU under float16 autocast."""
    launches = []
    observing = observe_launches(lambda *arguments, **_: launches.append(arguments))
    # A trace is too short for the op to think repacking worthwhile.
    monkeypatch.setattr(importlib.import_module("labkit.ops.encode"), "_WORTH_REPACKING", 2**30)
    with labkit.cpu_backend("source"), torch.autocast("cpu", torch.float16), observing:
        labkit.ops.encode(inputs.points, *inputs.parameters)
    (arguments,) = launches
    assert arguments[0].py_func.__name__ == encode.encode_paired.py_func.__name__
    return arguments


@pytest.mark.parametrize("reach", [0.6, 1.0], ids=["inside every grid", "some outside"])
def test_the_tuned_kernels_touch_at_most_half_the_sectors(reach, monkeypatch):
    inputs = ladder.make_inputs(32, grids=8, channels=2, size=64, reach=reach)
    forum, paired = (ladder.sectors_of(rung, inputs).total().sectors for rung in (ladder.HALF, ladder.PAIRED))
    library = labkit.trace(*library_launch(inputs, monkeypatch)).sectors.total().sectors
    assert paired <= forum / 2
    assert library <= forum / 2


@pytest.fixture
def compiler():
    if not compiler_available():
        pytest.skip("NVIDIA's compiler is not installed")


@pytest.mark.slow
@pytest.mark.parametrize("rung", ladder.RUNGS[:5], ids=lambda rung: rung.name)  # Rung 6 has rung 5's kernel.
def test_cubins(compiler, rung):
    kernel, _, _, *arrays = rung.arguments(*awkward_inputs())
    report = cubins_for_each_architecture(kernel, arrays)
    assert bool(report.float64) == (rung in (ladder.FORUM, ladder.HALF))
    assert (2 in report.loads) == (rung in (ladder.HALF, ladder.NO_FLOAT64, ladder.COALESCED))
    assert report.loads[4] >= 15 + 8 * (2 not in report.loads)  # A point, an affine and eight corners.
    assert set(report.stores) == {rung.storage.itemsize}


@pytest.mark.slow
def test_the_library_loads_two_halves_at_once(compiler, monkeypatch):
    kernel, _, _, *arrays = library_launch(awkward_inputs(), monkeypatch)
    report = compile_report(kernel, arrays)
    assert min(report.loads) == 4 and report.loads[4] >= 13 + 8  # A point, a pose and eight corners.
    assert set(report.stores) == {2} and not report.float64


def test_fake_cuda_autocast_follows_cudas_rules_and_ends():
    with fake_cuda_autocast():
        matrix = torch.empty(3, 3, device="cuda")
        assert (matrix @ matrix).dtype == torch.float16
        grids, u = torch.empty(1, 2, 3, 3, 3, device="cuda"), torch.empty(1, 1, 1, 5, 3, device="cuda")
        assert F.grid_sample(grids, u.half(), align_corners=True).dtype == torch.float32
        # CPU autocast would give float32 here too.
        assert F.grid_sample(grids.half(), u.half(), align_corners=True).dtype == torch.float16
    assert not torch.is_autocast_enabled("cuda")
    x = torch.ones(2, requires_grad=True)
    x.sum().backward()
    assert x.grad.tolist() == [1, 1]
