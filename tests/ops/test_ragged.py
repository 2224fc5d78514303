"""segment_reduce and pair_energy, beyond what every op promises."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.func import grad, vmap

import labkit
from labkit import ops
from labkit.workloads.molecules import g2_molecules
from tests.ops.cases import OFFSETS, assert_all_close, gradients, molecule_inputs, pair_energy_reference

REDUCTIONS = ["sum", "mean", "max"]
both_ops = pytest.mark.parametrize("op", [ops.segment_reduce, ops.pair_energy])


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("features", [(), (3,), (2, 9), (0,)])
def test_empty_segments_match_torch_and_leave_gradients_finite(op_device, reduce, features):
    values, offsets = torch.randn(25, *features).double(), torch.tensor([0, *OFFSETS])
    out, gradient = gradients(
        lambda *a: ops.segment_reduce(*a, reduce), [values.to(op_device), offsets.to(op_device)]
    )
    expected = gradients(lambda v, o: torch.segment_reduce(v, reduce, offsets=o), [values, offsets])
    torch.testing.assert_close((out.cpu(), gradient.cpu()), expected, equal_nan=True)
    assert gradient.isfinite().all()


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_infinities_nan_and_ties(op_device, reduce):
    values = torch.tensor(
        [[torch.inf, 1, 2], [1, torch.nan, 2], [2, 2, 1], [-torch.inf, 0, torch.inf]]
    ).double()
    args = [values.flatten().to(op_device), torch.arange(0, 13, 3, device=op_device)]
    out, gradient = gradients(lambda *a: ops.segment_reduce(*a, reduce), args, torch.ones(4))
    expected = gradients(lambda v: getattr(v, reduce.replace("max", "amax"))(1), [values], torch.ones(4))
    torch.testing.assert_close(out.cpu(), expected[0], equal_nan=True)
    assert gradient[6:9].tolist() == expected[1][2].tolist()


@both_ops
@pytest.mark.parametrize("offsets", [[0], [0, 0, 0]])
def test_no_rows(op_device, op, offsets):
    args = [torch.zeros(0, 3, dtype=torch.float64, device=op_device), torch.tensor(offsets, device=op_device)]
    out, gradient = gradients(op, args)
    assert len(out) == len(offsets) - 1 and not out.any() and gradient.shape == (0, 3)


@pytest.mark.slow
def test_one_very_long_segment(op_device):
    values, offsets = (
        torch.full((3_000_000,), 0.1, device=op_device),
        torch.tensor([0, 1, 3_000_000], device=op_device),
    )
    assert_all_close([ops.segment_reduce(values, offsets)], [torch.tensor([0.1, 299_999.9])], 1e-6)
    positions, offsets = molecule_inputs([0, 2, 1503])
    expected = gradients(pair_energy_reference, [positions.double(), offsets])
    assert_all_close(
        gradients(ops.pair_energy, [positions.to(op_device), offsets.to(op_device)]), expected, 2e-5
    )


def test_energies_and_forces_match_ase_on_all_of_g2(op_device):
    pytest.importorskip("ase")
    from ase.calculators.lj import LennardJones
    from ase.collections import g2

    energies, forces = [], []
    for atoms in g2:
        atoms.calc = LennardJones(sigma=0.9, epsilon=0.3, rc=1e3)
        energies.append(atoms.get_potential_energy())
        forces.append(atoms.get_forces())
    args = [t.to(op_device) for t in g2_molecules(dtype=torch.float64)]
    energy, gradient = gradients(lambda *a: ops.pair_energy(*a, 0.9, 0.3), args, torch.ones(162))
    np.testing.assert_allclose(energy.detach().cpu(), energies, rtol=1e-11, atol=1e-12)
    np.testing.assert_allclose(-gradient.cpu(), np.concatenate(forces), rtol=1e-10, atol=1e-11)


def test_training_sigma_and_epsilon_on_forces(op_device):
    positions, offsets = molecule_inputs()

    def force_loss(energy, device):
        def loss(sigma, epsilon):
            atoms = positions.double().to(device).requires_grad_()
            total = energy(atoms, offsets.to(device), sigma, epsilon).sum()
            return torch.autograd.grad(total, atoms, create_graph=True)[0].square().sum()

        return gradients(loss, list(torch.tensor([1.05, 0.8], dtype=torch.float64, device=device)))

    assert_all_close(force_loss(ops.pair_energy, op_device), force_loss(pair_energy_reference, "cpu"))


def test_vmap_over_sigma(op_device):
    positions, offsets = molecule_inputs()
    sigmas = torch.tensor([0.9, 1.0, 1.1], dtype=torch.float64)
    with labkit.count_launches() as launches:
        args = positions.double().to(op_device), offsets.to(op_device)
        actual = vmap(lambda sigma: ops.pair_energy(*args, sigma))(sigmas.to(op_device))
    assert launches.count == 1
    assert_all_close(
        [actual], [torch.stack([pair_energy_reference(positions.double(), offsets, s) for s in sigmas])]
    )


@pytest.mark.slow
def test_a_third_derivative():
    positions, offsets = molecule_inputs([0, 2, 6])

    def third(energy):
        slope = grad(lambda p: energy(p, offsets).sum())
        return grad(lambda q: grad(lambda p: slope(p).square().sum())(q).square().sum())(positions.double())

    assert_all_close([third(ops.pair_energy)], [third(pair_energy_reference)])


def test_a_nan_molecule_spoils_no_neighbour(op_device):
    positions, offsets = (t.to(op_device) for t in molecule_inputs([0, 3, 6, 30]))
    clean = gradients(ops.pair_energy, [positions.double(), offsets])
    positions[3:6] = torch.nan
    energy, gradient = gradients(ops.pair_energy, [positions.double(), offsets])
    assert_all_close([energy[::2], gradient[:3], gradient[6:]], [clean[0][::2], clean[1][:3], clean[1][6:]])


def test_pair_energy_allocates_for_atoms_not_pairs(op_device, request):
    # On the CPU engine, each core holds one block's threads, whatever the number of atoms.
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    args = [t.to(op_device) for t in molecule_inputs([0, 3000])]
    args[0] = args[0].double()
    assert labkit.measure(lambda: gradients(ops.pair_energy, args)).peak_bytes < 6 * args[0].nbytes


@both_ops
@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        (torch.tensor([0, 4, 2, 6]), "never fall"),
        (torch.tensor([0, 3, 7]), r"must end at len\((values|positions)\) = 6"),
        (torch.tensor([1, 6]), "start at 0"),
        (torch.tensor([0.0, 6]), "int32 or int64"),
        (torch.tensor([[0, 6]]), "1-D"),
        (torch.zeros(0, dtype=torch.long), "empty"),
        (torch.tensor([0, 6], device="meta"), "offsets is on meta"),
        ([0, 6], "must be a tensor"),
    ],
)
def test_bad_offsets(op, offsets, message):
    with labkit.count_launches() as launches, pytest.raises((TypeError, ValueError), match=message):
        op(torch.randn(6, 3), offsets)
    assert launches.count == 0


@both_ops
def test_each_samples_offsets_are_checked(op):
    with pytest.raises(ValueError, match=r"offsets\[2\] is 2 after 4"):
        vmap(op)(torch.randn(2, 6, 3), torch.tensor([[0, 2, 4, 6], [0, 4, 2, 6]]))


@both_ops
def test_offsets_that_change_before_backward(op_device, op):
    positions, offsets = (t.to(op_device) for t in molecule_inputs())
    expected = gradients(op, [positions, offsets])[1]
    out = op(positions.requires_grad_(), offsets)
    offsets.data.mul_(100_000)
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    assert_all_close(torch.autograd.grad(out, positions, upstream), [expected])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda v, o: ops.segment_reduce(v, o, "min"), "reduce must be"),
        (lambda v, o: ops.segment_reduce(v[0, 0], o), "0-d"),
        (lambda v, o: ops.segment_reduce(v.long(), o), "values must be float32"),
        (lambda v, o: ops.segment_reduce(labkit.to_jagged(v, o), o), "from_jagged"),
        (lambda v, o: ops.pair_energy(v[:, :2], o), r"positions must have shape \(T, 3\)"),
        (lambda v, o: ops.pair_energy(v, o, sigma=0), "sigma must be positive"),
        (lambda v, o: ops.pair_energy(v, o, epsilon="1"), "epsilon must be a number"),
        (lambda v, o: ops.pair_energy(v, o, sigma=torch.ones(6)), r"sigma must have shape \(\)"),
    ],
)
def test_other_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(torch.randn(6, 3), torch.tensor([0, 6]))
