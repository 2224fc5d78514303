"""`ragged_vmap` against a loop over slices, and against ASE."""

import numpy as np
import pytest
import torch
from ase.calculators.lj import LennardJones
from ase.collections import g2
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck
from torch.func import grad, grad_and_value
from torch.testing import assert_close

from labkit import measure, offsets_from_lengths, ragged_vmap, to_jagged


def batch(lengths):
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(sum(lengths), 3, dtype=torch.float64, generator=generator)
    return values.requires_grad_(), torch.tensor([0, *np.cumsum(lengths).tolist()])


def lennard_jones(positions):
    i, j = torch.triu_indices(len(positions), len(positions), 1)
    inverse6 = (positions[i] - positions[j]).square().sum(-1) ** -3
    return 4 * (inverse6 * inverse6 - inverse6).sum()


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_small_example(dtype):
    values, offsets = torch.tensor([1, 2, 2, 3, 3, 3]), torch.tensor([0, 1, 3, 6], dtype=dtype)
    assert ragged_vmap(torch.sum)(values, offsets).tolist() == [1, 4, 9]
    assert ragged_vmap(lambda x: x.cumsum(0), ragged_output=True)(values, offsets).tolist() == [
        1,
        2,
        4,
        3,
        6,
        9,
    ]


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 5), min_size=1, max_size=9), st.booleans())
def test_matches_a_loop(lengths, ragged_output):
    def fn(x):
        if ragged_output:
            return {"rows": x.cumsum(0), "pairs": (x @ x.T).flatten()}
        return {"rows": x.cumsum(0).sin().sum(0), "pairs": (x @ x.T).sum()}

    values, offsets = batch(lengths)
    got = ragged_vmap(fn, ragged_output=ragged_output)(values, offsets)
    each = [fn(segment) for segment in values.split(lengths)]
    expected = {key: (torch.cat if ragged_output else torch.stack)([r[key] for r in each]) for key in got}
    assert_close(got, expected)
    assert_close(
        *(torch.autograd.grad(sum(t.cos().sum() for t in r.values()), values) for r in (got, expected))
    )


def test_one_call_per_length_and_no_padding():
    shapes = []
    ragged_vmap(lambda x: shapes.append(torch.func.debug_unwrap(x).shape) or x.sum())(
        *batch([2, 0, 5, 2, 2, 0])
    )
    assert shapes == [(2, 0, 3), (3, 2, 3), (1, 5, 3)]


def test_one_very_long_segment_costs_only_its_own_rows():
    lengths = [1] * 500 + [100_000] + [2] * 500
    values, offsets = batch(lengths)
    totals = ragged_vmap(lambda x: x.sum(0))
    assert_close(totals(values, offsets), torch.stack([segment.sum(0) for segment in values.split(lengths)]))
    assert measure(totals, values, offsets).peak_bytes < 3 * values.nbytes


@pytest.mark.parametrize(
    ("fn", "ragged_output", "shape"),
    [
        (lambda x: x.amax(0), False, (0, 3)),
        (lambda x: x.reshape(-1).sum(), False, (0,)),
        (lennard_jones, False, (0,)),
        (torch.sum, False, (0,)),
        (grad(lennard_jones), True, (0, 3)),
    ],
)
def test_zero_segments(fn, ragged_output, shape):
    values, offsets = batch([])
    out = ragged_vmap(fn, ragged_output=ragged_output)(values, offsets)
    assert out.shape == shape
    assert torch.autograd.grad(out.sum(), values)[0].shape == (0, 3)


def test_energies_and_forces_match_ase_on_g2():
    molecules = list(g2)
    for molecule in molecules:
        molecule.calc = LennardJones(rc=1e3)
    positions = torch.tensor(np.concatenate([m.positions for m in molecules]))
    offsets = offsets_from_lengths(torch.tensor([len(m) for m in molecules]))
    energies = ragged_vmap(lennard_jones)(positions, offsets)
    forces = -ragged_vmap(grad(lennard_jones), ragged_output=True)(positions, offsets)
    np.testing.assert_allclose(
        energies, [m.get_potential_energy() for m in molecules], rtol=1e-10, atol=1e-12
    )
    np.testing.assert_allclose(
        forces, np.concatenate([m.get_forces() for m in molecules]), rtol=1e-9, atol=1e-10
    )


def test_first_and_second_derivatives_with_a_closure():
    values, offsets = batch([2, 0, 3, 2])

    def energy(values, scale):
        return ragged_vmap(lambda x: (scale * x @ x.T).sin().sum())(values, offsets)

    args = values, torch.tensor(0.7, dtype=torch.float64, requires_grad=True)
    assert gradcheck(energy, args, check_forward_ad=True)
    assert gradgradcheck(energy, args)


def test_inside_vmap_and_grad():
    values, offsets = batch([2, 0, 3, 2])
    frames = torch.stack([values, 2 * values], 2)
    got = torch.vmap(grad(lambda v: ragged_vmap(lennard_jones)(v, offsets).sum()), 2, 2)(frames)
    looped = grad(lambda v: sum(lennard_jones(s) for s in v.split([2, 0, 3, 2])))
    assert_close(got, torch.stack([looped(values), looped(2 * values)], 2))


def test_jagged_input_and_several_columns():
    values, offsets = batch([2, 0, 3, 0])
    expected = torch.stack([s.sum(0) for s in values.split([2, 0, 3, 0])])
    assert_close(ragged_vmap(lambda x: x.sum(0))(to_jagged(values, offsets)), expected)
    weighted = ragged_vmap(lambda s: s["w"] @ s["x"])({"x": values, "w": values.new_full((5,), 2)}, offsets)
    assert_close(weighted, 2 * expected)


def test_randomness():
    noisy = ragged_vmap(lambda x: torch.rand(()), randomness="different")
    assert len(noisy(*batch([1, 1, 2])).unique()) == 3


def test_results_that_do_not_line_up():
    with pytest.raises(ValueError, match="length 1 returned.*length 2 returned.*ragged_output=True"):
        ragged_vmap(torch.sin)(*batch([1, 2]))
    with pytest.raises(ValueError, match="0-d"):
        ragged_vmap(torch.sum, ragged_output=True)(*batch([1, 2]))
    with pytest.raises(ValueError, match="only in their first axis"):
        ragged_vmap(lambda x: x @ x.T, ragged_output=True)(*batch([1, 2]))
    with pytest.raises(TypeError, match="fn must return tensors"):
        ragged_vmap(len)(*batch([1, 2]))


def test_an_error_in_fn_names_the_length():
    with pytest.raises(IndexError, match="segments of length 0"):
        ragged_vmap(lambda x: x[0])(*batch([1, 0]))


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((torch.ones(3),), TypeError, "offsets is missing"),
        ((torch.ones(3), torch.tensor([0, 4])), ValueError, r"end at len\(values\) = 3"),
        ((torch.ones(3), torch.tensor([0, 2, 1, 3])), ValueError, "never fall"),
        (
            ((torch.ones(3), torch.ones(2)), torch.tensor([0, 3])),
            ValueError,
            r"end at len\(values\[1\]\) = 2",
        ),
        ((torch.ones(()), torch.tensor([0])), ValueError, "0-d"),
        (([1, 2], torch.tensor([0, 2])), TypeError, r"values\[0\] must be a tensor"),
        (((), torch.tensor([0])), ValueError, "at least one tensor"),
        ((torch.ones(3, device="meta"), torch.tensor([0, 3])), ValueError, "device"),
    ],
)
def test_bad_arguments(args, error, message):
    with pytest.raises(error, match=message):
        ragged_vmap(torch.sum)(*args)


def test_offsets_cannot_be_batched():
    with pytest.raises(ValueError, match="offsets cannot be batched"):
        torch.vmap(ragged_vmap(torch.sum))(torch.ones(2, 3), torch.tensor([[0, 1, 3], [0, 2, 3]]))


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2)), min_size=1, max_size=9), st.booleans())
def test_several_ragged_inputs_extra_arguments_and_mixed_results(lengths, jagged):
    atom_counts, bond_counts = map(list, zip(*lengths, strict=True))
    (atoms, atom_offsets), (bonds, bond_offsets) = batch(atom_counts), batch(bond_counts)
    charges, cells = (
        torch.randn(len(lengths)).double().requires_grad_(),
        torch.randn(len(lengths), 3, 3).double(),
    )
    seen = []

    def fn(graph, charge, box):
        seen.append((len(graph["atoms"]), len(graph["bonds"])))
        moved = graph["atoms"] @ box["cell"] + graph["bonds"].sum()
        return moved, {"energy": charge * moved.sin().sum(), "bonds": graph["bonds"] * charge}

    mapped = ragged_vmap(fn, ragged_output=[True, {"bonds": True, "energy": False}])
    if jagged:
        ragged = [{"atoms": to_jagged(atoms, atom_offsets), "bonds": to_jagged(bonds, bond_offsets)}]
    else:
        ragged = [{"atoms": atoms, "bonds": bonds}, {"bonds": bond_offsets.int(), "atoms": atom_offsets}]
    moved, rest = mapped(*ragged, charges, {"cell": cells})
    assert seen == sorted(set(lengths))
    each = [
        fn({"atoms": a, "bonds": b}, q, {"cell": c})
        for a, b, q, c in zip(atoms.split(atom_counts), bonds.split(bond_counts), charges, cells, strict=True)
    ]
    energies = torch.stack([r["energy"] for _, r in each])
    assert_close(moved, torch.cat([m for m, _ in each]))
    assert_close(rest, {"energy": energies, "bonds": torch.cat([r["bonds"] for _, r in each])})
    assert_close(*(torch.autograd.grad(e.sum(), (atoms, bonds, charges)) for e in (rest["energy"], energies)))


def test_zero_segments_with_an_argument_for_each():
    both = ragged_vmap(grad_and_value(lambda x, q: q * lennard_jones(x)), ragged_output=(True, False))
    assert [t.shape for t in both(*batch([]), torch.ones(0))] == [(0, 3), (0,)]


THREE, CUT = torch.ones(3), torch.tensor([0, 1, 3])


@pytest.mark.parametrize(
    ("args", "ragged_output", "error", "message"),
    [
        ((THREE, CUT, THREE), False, ValueError, r"per_segment\[0\] .* 2 segments, but has shape \(3,\)"),
        ((THREE, CUT, CUT[1:], {"q": 2.0}), False, TypeError, r"per_segment\[1\]\['q'\] must be a tensor"),
        (((THREE, THREE), (CUT, CUT[::2])), False, ValueError, r"values\[1\] cut 1 .* values\[0\] cut 2"),
        (((THREE, THREE), (CUT,) * 3), False, ValueError, "offsets has 3 parts and values has 2"),
        (({"a": THREE}, {"b": CUT}), False, ValueError, r"keys \['b'\] and values has the keys \['a'\]"),
        ((THREE, [0, 1, 3]), False, TypeError, "offsets must be a tensor"),
        ((THREE, CUT), (True, False), ValueError, "ragged_output has 2 parts and fn's result is one tensor"),
    ],
)
def test_mismatches_name_the_argument(args, ragged_output, error, message):
    with pytest.raises(error, match=message):
        ragged_vmap(lambda *_: torch.ones(1), ragged_output=ragged_output)(*args)


@pytest.mark.slow
def test_training_on_g2_energies_and_forces_with_a_charge_for_each_matches_a_loop():
    molecules = list(g2)
    for molecule in molecules:
        molecule.calc = LennardJones(rc=1e3, sigma=0.6)
    counts = [len(m) for m in molecules]
    positions = torch.tensor(np.concatenate([m.positions for m in molecules]))
    charges = torch.arange(len(molecules)).double() % 3 - 1
    energies = torch.tensor([m.get_potential_energy() for m in molecules]) + charges
    forces = torch.tensor(np.concatenate([m.get_forces() for m in molecules]))

    def grouped(energy):
        both = ragged_vmap(grad_and_value(energy), ragged_output=(True, False))
        return both(positions, offsets_from_lengths(torch.tensor(counts)), charges)

    def looped(energy):
        atoms = positions.clone().requires_grad_()
        each = torch.stack([energy(x, q) for x, q in zip(atoms.split(counts), charges, strict=True)])
        return torch.autograd.grad(each.sum(), atoms, create_graph=True)[0], each

    def train(predict):
        torch.manual_seed(0)
        net = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)).double()
        optimiser, losses = torch.optim.Adam(net.parameters(), 0.03), []

        def energy(atoms, charge):
            density = (atoms[:, None] - atoms).square().sum(-1).neg().exp().sum(1)
            return net(torch.stack([density, charge.expand_as(density)], 1)).sum()

        for _ in range(8):
            slopes, predicted = predict(energy)
            loss = (predicted - energies).square().mean() + (slopes + forces).square().mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
        return losses, list(net.parameters())

    result = train(grouped)
    assert_close(result, train(looped))
    assert result[0][-1] < result[0][0] / 2


def test_shared_arguments():
    values, offsets = batch([2, 0, 3])
    w, charges = torch.ones(3, dtype=torch.float64, requires_grad=True), torch.arange(3.0)

    def fn(x, w, charge, power, *, shift):
        return (x @ w).pow(power).sum() * charge + shift

    got = ragged_vmap(fn, in_dims=(None, 0, None))(values, offsets, w, charges, 2, shift=1)
    expected = torch.stack(
        [fn(x, w, q, 2, shift=1) for x, q in zip(values.split([2, 0, 3]), charges, strict=True)]
    )
    assert_close(*((y, torch.autograd.grad(y.sum(), (values, w))) for y in (got, expected)))
    with pytest.raises(ValueError, match="one entry for each of the 3 arguments after offsets"):
        ragged_vmap(fn, in_dims=(0, None, 0, None))(values, offsets, w, charges, 2)
    with pytest.raises(ValueError, match=r"holds 1 for per_segment\[0\]"):
        ragged_vmap(fn, in_dims=1)(values, offsets, w)
