"""The CUDA kernels in which a block or a warp shares a segment. The CPU engine runs them too."""

import pytest
import torch
from torch.func import vmap

import labkit
from labkit import ops
from labkit_kernels import pair_energy, segment_reduce
from tests.ops.cases import assert_all_close, gradients, molecule_inputs, pair_energy_reference

pytestmark = pytest.mark.slow
SKEWED = torch.tensor([[0, 0, 1, 4, 37, 37, 300], [0, 257, 258, 258, 290, 299, 300]])


@pytest.fixture(autouse=True)
def _cuda_source():
    with labkit.cpu_backend("source"):
        yield


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
@pytest.mark.parametrize("features", [1, 3, 32, 45])
def test_reductions(device, reduce, features):
    values = torch.randn(300, features, dtype=torch.float64)
    values[2, 0], values[100, -1] = torch.inf, torch.nan
    actual = vmap(lambda offsets: ops.segment_reduce(values.to(device), offsets, reduce))(SKEWED.to(device))
    expected = torch.stack([torch.segment_reduce(values, reduce, offsets=offsets) for offsets in SKEWED])
    torch.testing.assert_close(actual.cpu(), expected, equal_nan=True, rtol=1e-12, atol=1e-12)


def test_energies_and_forces(device):
    positions = molecule_inputs([0, 300])[0].double()
    actual = gradients(vmap(ops.pair_energy, (None, 0)), [positions.to(device), SKEWED.to(device)])
    expected = gradients(lambda p: torch.stack([pair_energy_reference(p, o) for o in SKEWED]), [positions])
    assert_all_close(actual, expected)


def test_a_long_segment_is_read_by_many_threads_in_whole_sectors():
    args = torch.randn(1024, 1), torch.tensor([0, 1024]), segment_reduce.SUM, torch.empty(1, 1)
    alone = labkit.trace(segment_reduce.segment_reduce, 1, 32, *args)
    shared = labkit.trace(segment_reduce.segment_reduce_by_block, 1, (1, 256), *args)
    assert alone.ok and shared.ok
    assert (alone.counts("values").most, shared.counts("values").most) == (1024, 4)
    assert (alone.sectors.total("values").sectors, shared.sectors.total("values").sectors) == (1024, 128)


def test_a_warp_shortens_an_atoms_walk():
    positions, offsets = molecule_inputs([0, 64])
    args = positions, offsets, 1.0, 1.0, torch.zeros(1)
    alone = labkit.trace(pair_energy.pair_energy, 1, 64, *args)
    shared = labkit.trace(pair_energy.pair_energy_by_warp, 8, 256, *args)
    assert alone.ok and shared.ok
    assert (alone.counts("positions").most, shared.counts("positions").most) == (63 * 6, 2 * 6)
