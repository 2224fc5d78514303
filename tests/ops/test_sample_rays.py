import pytest
import torch
from torch.func import grad, vmap

import labkit
from labkit import ops

BOX = torch.tensor([-1.0, -0.5, -0.75]), torch.tensor([1.0, 0.5, 0.25])


def rays(count=40, dtype=torch.float64, device="cpu"):
    origins = torch.randn(count, 3)
    directions = (torch.randn(count, 3) / 2 - origins) * 3
    directions[::5, 1] = 0
    return [t.to(device, dtype) for t in (origins, directions, *BOX)]


def marched(origins, directions, box_min, box_max, step):
    """No slabs: the entry is the nearest of the origin and the six face crossings that lies in the box."""

    def inside(points, slack=0.0):
        return ((points >= box_min - slack) & (points <= box_max + slack)).all(-1)

    samples = []
    for origin, unit in zip(origins, torch.nn.functional.normalize(directions), strict=True):
        t = torch.cat([torch.zeros(1), (box_min - origin) / unit, (box_max - origin) / unit])
        t = t[(t >= 0) & inside(origin + t[:, None] * unit, 1e-12)]
        points = (
            origin + (t.min() + (torch.arange(200).double()[:, None] + 0.5) * step) * unit
            if len(t)
            else origins[:0]
        )
        samples.append(points[inside(points)])
    return torch.cat(samples), torch.tensor([0, *map(len, samples)]).cumsum(0)


def assert_matches(args, step=0.07):
    points, offsets = ops.sample_rays(*args, step)
    expected_points, expected_offsets = marched(*(t.cpu().double() for t in args), step)
    assert offsets.tolist() == expected_offsets.tolist() and 0 in offsets.diff() and len(points) > 20
    torch.testing.assert_close(points.cpu(), expected_points.to(args[0].dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_matches_marching(op_device, dtype):
    with labkit.count_launches() as launches:
        assert_matches(rays(dtype=dtype, device=op_device))
    assert launches.count == 2


def test_in_the_simulator():
    with labkit.cpu_backend("simulator"):
        assert_matches(rays(12, torch.float32), step=0.1)


def test_any_strides(op_device):
    assert_matches([torch.stack([t, t], -1)[..., 0] for t in rays(device=op_device)])


def test_a_sample_on_the_exit_is_left_out(op_device):
    box = torch.zeros(3, device=op_device), torch.tensor([1.25, 1, 1], device=op_device)
    origin, direction = torch.tensor([[[-1.0, 0.5, 0.5]], [[1e-30, 0, 0]]], device=op_device)
    assert ops.sample_rays(origin, direction, *box, 0.5)[0][:, 0].tolist() == [0.25, 0.75]


@pytest.mark.slow
def test_float64_samples_stay_evenly_spaced_past_float32s_whole_numbers(op_device):
    origin, direction, *box = (
        torch.tensor([[0.0, 0, 0], [1, 0, 0], [0, 0, 0], [2**23 + 8, 0, 0]]).double().to(op_device)
    )
    points, _ = ops.sample_rays(origin[None], direction[None], *box, 1.0)
    assert points[-2:, 0].tolist() == [2**23 + 6.5, 2**23 + 7.5]


def test_no_rays_and_wild_rays(op_device):
    origins, directions, *box = rays(0, device=op_device)
    points, offsets = ops.sample_rays(origins, directions, *box, 0.1)
    assert points.shape == (0, 3) and offsets.tolist() == [0]
    for wild in (torch.nan, torch.inf, -torch.inf):
        bad = torch.ones(3, 3, dtype=torch.float64, device=op_device).fill_diagonal_(wild)
        for args in [(bad, torch.ones_like(bad)), (torch.zeros_like(bad), bad)]:
            assert ops.sample_rays(*args, *box, 0.1)[1].tolist() == [0] * 4


def test_says_that_it_has_no_gradient_and_no_vmap_rule():
    origins, *rest = rays()
    with pytest.raises(NotImplementedError, match="not differentiable"):
        grad(lambda o: ops.sample_rays(o, *rest, 0.1)[0].sum())(origins)
    with pytest.raises(NotImplementedError, match="Use sample_rays_padded"):
        vmap(lambda o: ops.sample_rays(o, *rest, 0.1))(origins[None])


def test_autocast_runs_in_float32(device):
    origins, *rest = rays(dtype=torch.float32, device=device)
    with torch.autocast(device, torch.bfloat16):
        points, _ = ops.sample_rays(origins.bfloat16(), *rest, 0.1)
    assert torch.equal(points, ops.sample_rays(origins.bfloat16().float(), *rest, 0.1)[0])


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "fullgraph"), [("inductor", True), ("aot_eager", False)])
def test_compile(device, backend, fullgraph):
    torch.compiler.reset()
    compiled = torch.compile(lambda *a: ops.sample_rays(*a), fullgraph=fullgraph, backend=backend)
    for step in (0.1, 0.2):
        args = *rays(device=device), step
        torch.testing.assert_close(compiled(*args), ops.sample_rays(*args))


@pytest.mark.parametrize(
    ("position", "bad", "message"),
    [
        (1, torch.zeros(40, 3), r"directions\[0\] is"),
        (1, torch.ones(39, 3), "directions must have shape"),
        (2, torch.ones(3), "box_min <= box_max"),
        (3, torch.full((3,), torch.inf), "must be finite"),
        (4, 0, "step must be positive"),
        (4, torch.nan, "step must be positive and finite"),
        (4, 1e-12, "Use a larger step"),
        (4, 1e-300, "Use a larger step"),
    ],
)
def test_bad_input(position, bad, message):
    args = [*rays(dtype=torch.float32), 0.1]
    args[position] = bad
    with pytest.raises(ValueError, match=message):
        ops.sample_rays(*args)


@pytest.mark.parametrize("max_samples", [0, 5, 40])
def test_padded_rays_are_the_ragged_ones_cut_or_filled_with_zeros(op_device, max_samples):
    args = rays(device=op_device)
    args[0][3] = torch.nan
    flat, offsets = ops.sample_rays(*args, 0.07)
    points, mask = ops.sample_rays_padded(*args, 0.07, max_samples)
    assert points.shape == (40, max_samples, 3) and not points[~mask].any()
    assert torch.equal(mask, torch.arange(max_samples, device=op_device) < offsets.diff()[:, None])
    kept = [ray[:max_samples] for ray in flat.split(offsets.diff().tolist())]
    torch.testing.assert_close(points[mask], torch.cat(kept))


@pytest.mark.slow
def test_padded_rays_that_miss_or_lie_along_an_axis_have_finite_gradients():
    origins, directions, *box = rays()
    origins[3] = torch.nan
    gradient = grad(lambda *args: ops.sample_rays_padded(*args, 0.1, 9)[0].sum(), (0, 1, 2, 3))
    slopes = gradient(origins, directions, *box)
    assert all(slope.isfinite().all() for slope in slopes) and not any(slope[3].any() for slope in slopes[:2])


def test_bad_input_to_padded_rays():
    origins, directions, *box = rays()
    for max_samples, message in [(2.5, "must be an int"), (-1, "must not be negative")]:
        with pytest.raises((TypeError, ValueError), match=message):
            ops.sample_rays_padded(origins, directions, *box, 0.1, max_samples)
    directions = torch.stack([directions, directions.index_fill(0, torch.tensor(7), 0)])
    with pytest.raises(ValueError, match=r"directions\[7\] is"):
        vmap(lambda d: ops.sample_rays_padded(origins, d, *box, 0.1, 3))(directions)
