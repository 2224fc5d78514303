import pytest
import torch

from labkit import ops
from labkit.workloads.encoders import encoder_parameters, native_encode
from labkit.workloads.molecules import clusters, compare_with_ase, g2_molecules
from labkit.workloads.volumes import hydrogen_orbital, lattice, marschner_lobb, orbital_points


def test_volumes_at_known_points():
    assert marschner_lobb(torch.tensor([[0.0, 0, -1], [0, 0, 0], [1, 0, 1]])).tolist() == pytest.approx(
        [1, 0.6, 0.2]
    )
    assert hydrogen_orbital(torch.tensor([[0, 0, 0.3], [0.3, 0, 0]])).tolist() == pytest.approx([1, 0.25])
    assert hydrogen_orbital(lattice(41)).max() == pytest.approx(1)


def test_orbital_points_favour_the_dense_parts():
    assert hydrogen_orbital(orbital_points(2000)).mean() > 10 * hydrogen_orbital(lattice(20)).mean()


def test_the_native_encoder_agrees_with_the_op():
    inputs = lattice(6).view(-1, 3), *encoder_parameters(3, 2, 5)
    torch.testing.assert_close(ops.encode(*inputs), native_encode(*inputs))


@pytest.mark.slow
def test_molecules():
    assert g2_molecules(200)[1].diff()[:162].aminmax() == (1, 14)
    assert clusters(10, 0)[1].diff().tolist() == [20] * 10
    positions, offsets = clusters(2000, 1.0)
    assert offsets.diff().float().mean() == pytest.approx(20, rel=0.1) and offsets.diff().max() > 200
    assert (ops.pair_energy(positions, offsets) <= 0).float().mean() > 0.99


@pytest.mark.slow
def test_the_comparison_with_ase_tells_right_from_wrong(capsys):
    positions, offsets = g2_molecules(dtype=torch.float64)
    energies = ops.pair_energy(positions.requires_grad_(), offsets)
    (slopes,) = torch.autograd.grad(energies.sum(), positions)
    compare_with_ase(energies, -slopes)
    compare_with_ase(energies * torch.nan, slopes)
    assert (
        capsys.readouterr().out == "energies match ASE, forces match ASE\nenergies have NaN, forces differ\n"
    )
