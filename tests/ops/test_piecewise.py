import numpy as np
import pytest
import torch
from scipy.interpolate import make_interp_spline
from torch.func import vmap

import labkit
from labkit import ops
from tests.ops.cases import assert_all_close, gradients, piecewise_inputs, piecewise_reference


def inputs(device, **sizes):
    return [t.to(device, torch.float64 if t.is_floating_point() else None) for t in piecewise_inputs(**sizes)]


@pytest.mark.parametrize("knots", [2, 3, 8, 9, 257])
def test_matches_scipy_between_on_and_beyond_the_knots(op_device, knots):
    _, _, table, values = inputs(op_device, knots=knots)
    x = torch.cat([table, table + 0.1, table * 3 - 1], 1)
    labels = torch.arange(4, device=op_device)[:, None].expand_as(x)
    rows = zip(*(t.cpu().numpy() for t in (x, table, values)), strict=True)
    expected = np.stack([make_interp_spline(k, v, k=1)(points) for points, k, v in rows])
    assert_all_close([ops.piecewise(x, labels, table, values)], [torch.from_numpy(expected)])


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (60_001,)])
def test_any_shape(op_device, shape):
    args = inputs(op_device, shape=shape)
    assert_all_close(gradients(ops.piecewise, args), gradients(piecewise_reference, args))


def test_zero_dimensional_samples_under_vmap_share_the_tables(op_device):
    args = inputs(op_device, shape=(70_000,), knots=64)
    mapped = vmap(ops.piecewise, (0, 0, None, None))
    assert_all_close(gradients(mapped, args), gradients(ops.piecewise, args))
    assert labkit.measure(mapped, *args).peak_bytes < 8 * args[0].nbytes


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("length", [2, 3, 40])
@pytest.mark.parametrize("spacing", ["even", "geometric", "far apart", "huge", "tiny"])
def test_many_elements_for_each_knot_find_the_same_pieces_as_few(dtype, length, spacing):
    """The CPU's kernel then starts each search from a guide."""
    ramp = torch.linspace(-1, 1, length, dtype=dtype).expand(3, length)
    knots = {
        "even": ramp,
        "geometric": (30 * ramp).exp(),
        "far apart": ramp + torch.tensor([[0], [100], [-1000]]),
        "huge": ramp * (torch.finfo(dtype).max / 2.1),
        "tiny": ramp * (torch.finfo(dtype).tiny * length),
    }[spacing]
    wild = torch.tensor([torch.nan, torch.inf, -torch.inf, 0], dtype=dtype).expand(3, 4)
    x = torch.cat([knots, knots.nextafter(wild[:, 1:2]), knots.nextafter(wild[:, 2:3]), wild], 1).repeat(1, 3)
    labels, values = torch.arange(3)[:, None].expand_as(x), torch.randn(3, length, dtype=dtype)

    def values_and_slopes(x, labels):
        y = ops.piecewise(x := x.clone().requires_grad_(), labels, knots, values)
        return torch.stack([y, *torch.autograd.grad(y.sum(), x)])

    few = torch.cat(
        [values_and_slopes(*part) for part in zip(x.split(4, 1), labels.split(4, 1), strict=True)], 2
    )
    torch.testing.assert_close(values_and_slopes(x, labels), few, equal_nan=True)


def test_wild_x(op_device):
    x = torch.tensor([torch.nan, torch.inf, -torch.inf], dtype=torch.float64, device=op_device)
    line = torch.tensor([[0.0, 1, 2]], dtype=torch.float64, device=op_device)
    out = ops.piecewise(x, torch.zeros(3, dtype=torch.long, device=op_device), line, line)
    torch.testing.assert_close(out, x, equal_nan=True)


@pytest.mark.parametrize(
    ("position", "bad", "message"),
    [
        (1, torch.tensor([0, 2]), r"from 0 to len\(knots\) - 1 = 1, but one is 2"),
        (1, torch.tensor([-1, 0]), "one is -1"),
        (1, torch.tensor([0.0, 1]), "labels must be int32 or int64"),
        (1, torch.tensor([0]), "labels must have the shape of x"),
        (2, torch.tensor([[0.0, 1, 2], [0, 1, 1]]), r"knots\[1, 1\] is 1 and knots\[1, 2\] is 1"),
        (2, torch.tensor([[0.0, torch.nan, 2], [0, 1, 2]]), "finite and rise"),
        (2, torch.tensor([[0.0, 1, torch.inf], [0, 1, 2]]), "finite and rise"),
        (3, torch.zeros(2, 4), r"values must have shape \(L, K\)"),
        (3, torch.zeros(2, 3).double(), "values is torch.float64"),
    ],
)
@pytest.mark.parametrize("mapped", [False, True])
def test_bad_input(position, bad, message, mapped):
    args = [torch.zeros(2), torch.tensor([0, 1]), torch.tensor([[0.0, 1, 2]] * 2), torch.zeros(2, 3)]
    args[position] = bad
    with labkit.count_launches() as launches, pytest.raises((TypeError, ValueError), match=message):
        vmap(ops.piecewise)(*(torch.stack([t, t]) for t in args)) if mapped else ops.piecewise(*args)
    assert launches.count == 0


def test_one_knot_is_refused():
    with pytest.raises(ValueError, match="at least 2 knots"):
        ops.piecewise(torch.zeros(1), torch.tensor([0]), torch.zeros(1, 1), torch.zeros(1, 1))
