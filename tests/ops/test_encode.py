import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import map_coordinates
from scipy.spatial.transform import Rotation
from torch.func import grad, vmap

import labkit
from labkit import ops
from tests.ops.cases import assert_all_close, encode_inputs, encode_reference, gradients

HALF_TOLERANCES = {torch.float16: 1e-3, torch.bfloat16: 8e-3}
both_halves = pytest.mark.parametrize("dtype", HALF_TOLERANCES, ids=["float16", "bfloat16"])


def inputs(device, dtype=torch.float64, **sizes):
    return [t.to(device, dtype) for t in encode_inputs(**sizes)]


def expected_gradients(args, upstream=None):
    return gradients(encode_reference, [t.cpu().double() for t in args], upstream)


def identity_pose(device):
    return [torch.tensor([row], device=device) for row in ([0.0, 0, 0, 1], [1.0, 1, 1], [0.0, 0, 0])]


def test_matches_scipy(op_device):
    args = inputs(op_device, n=300)
    points, rotations, scales, translations, grids = (t.cpu().numpy() for t in args)
    columns = []
    for q, s, t, grid in zip(rotations, scales, translations, grids, strict=True):
        u = Rotation.from_quat(q).apply(s * points) + t
        index = (u[:, ::-1] + 1) / 2 * (np.array(grid.shape[1:]) - 1)
        columns += [map_coordinates(channel, index.T, order=1, mode="grid-constant") for channel in grid]
    assert_all_close([ops.encode(*args)], [torch.from_numpy(np.stack(columns, 1))])


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["tuned", "source"])
@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(
    n=st.sampled_from([1, 2, 255, 256, 257, 700]),
    g=st.integers(1, 9),
    c=st.integers(1, 5),
    shape=st.tuples(*[st.integers(1, 12)] * 3),
)
def test_any_shape(backend, n, g, c, shape):
    args = inputs("cpu", n=n, g=g, c=c, shape=shape)
    with labkit.cpu_backend(backend):
        for actual, expected in zip(gradients(ops.encode, args), expected_gradients(args), strict=True):
            torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-10)


def test_few_points_in_large_grids(op_device):
    args = inputs(op_device, n=9, shape=(20, 21, 22))
    assert_all_close(gradients(ops.encode, args), expected_gradients(args))


@pytest.mark.parametrize("c", [2, 3])
def test_a_row_major_gradient_taken_a_few_grids_at_a_time(monkeypatch, c):
    monkeypatch.setattr("labkit.ops.encode_cpu._WHOLE_COPY_BYTES", 0)
    monkeypatch.setattr("labkit.ops.encode_cpu.worker_count", lambda: 2)
    points, *parameters = inputs("cpu", n=600, g=19, c=c)
    with labkit.count_launches() as launches:
        out, *grads = gradients(
            vmap(ops.encode, (0, None, None, None, None)), [points.view(2, 300, 3), *parameters]
        )
    assert launches.count == 3
    assert_all_close(
        [out.flatten(0, 1), grads[0].flatten(0, 1), *grads[1:]], expected_gradients([points, *parameters])
    )


def test_one_grid_split_over_threads(op_device):
    args = inputs(op_device, n=100_001, g=1, c=1)
    assert_all_close(gradients(ops.encode, args), expected_gradients(args))


@pytest.mark.parametrize("empty", ["n", "g", "c"])
def test_size_zero(op_device, empty):
    sizes = {"n": 5, "g": 2, "c": 3, empty: 0}
    out, *grads = gradients(ops.encode, inputs(op_device, **sizes))
    assert out.shape == (sizes["n"], sizes["g"] * sizes["c"]) and not any(g.any() for g in grads)


def test_wild_coordinates_give_zeros_and_spoil_no_gradient(op_device):
    args = inputs(op_device, n=40)
    wild = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30, -1e300, 2.0**31], dtype=torch.float64)
    extended = [torch.cat([args[0], wild[:, None].expand(6, 3).to(op_device)]), *args[1:]]
    out, by_point, *others = gradients(ops.encode, extended, torch.ones(46, 6))
    assert not out[40:].any() and not by_point[40:].any()
    assert_all_close([out[:40], by_point[:40], *others], expected_gradients(args, torch.ones(40, 6)))


def test_a_shared_grid_is_not_copied_per_item(op_device):
    points, *parameters = inputs(op_device, n=4, shape=(16, 16, 16))
    mapped = vmap(ops.encode, (0, None, None, None, None))
    peak = labkit.measure(mapped, points.repeat(200, 1, 1), *parameters).peak_bytes
    assert peak < 3 * parameters[-1].nbytes


def test_only_needed_gradients_are_computed(op_device):
    counts = []
    for wanted in ([4], [0], [1, 3], [0, 4]):
        with labkit.count_launches() as launches:
            gradients(ops.encode, inputs(op_device), wanted=wanted)
        counts.append(launches.count)
    assert counts == [2, 2, 2, 3]


@pytest.mark.slow
@both_halves
@pytest.mark.parametrize(
    "sizes", [{"c": 2, "shape": (4, 3, 512)}, {"c": 3, "shape": (8, 8, 8)}], ids=["512", "odd"]
)
@pytest.mark.parametrize("stored", [False, True], ids=["autocast", "stored"])
def test_sixteen_bit_accuracy(op_device, dtype, sizes, stored):
    args = inputs(op_device, torch.float32, n=3000, **sizes)
    upstream = torch.randn(3000, 3 * sizes["c"])
    with torch.autocast(op_device, dtype, enabled=not stored):
        actual = gradients(ops.encode, [*args[:4], args[4].to(dtype if stored else torch.float32)], upstream)
    expected = expected_gradients(args, upstream)
    assert [t.dtype for t in actual] == [dtype, *[torch.float32] * 4, dtype if stored else torch.float32]
    assert_all_close([actual[0], actual[5]], [expected[0], expected[5]], HALF_TOLERANCES[dtype])
    # The slope jumps between cells, so compare it where float32 picks the same cell: against the float32 op.
    rounded = gradients(ops.encode, [*args[:4], args[4].to(dtype).float()], upstream.to(dtype))
    assert_all_close(actual[1:5], rounded[1:5], 1e-4)


@pytest.mark.slow
@both_halves
def test_sixteen_bit_in_the_simulator(dtype):
    for c in (1, 2):
        args = inputs("cpu", torch.float32, n=20, c=c)
        with torch.autocast("cpu", dtype):
            compiled = gradients(ops.encode, args)
            with labkit.cpu_backend("simulator"):
                simulated = gradients(ops.encode, args)
        assert_all_close(simulated[:1], expected_gradients(args)[:1], HALF_TOLERANCES[dtype])
        assert_all_close(simulated[1:], compiled[1:], 2e-5)


@pytest.mark.slow
@both_halves
def test_thousands_of_hits_on_one_cell_sum_exactly(op_device, dtype):
    grids = torch.zeros(1, 2, 3, 3, 3, device=op_device, requires_grad=True)
    with torch.autocast(op_device, dtype):
        out = ops.encode(torch.zeros(5001, 3, device=op_device), *identity_pose(op_device), grids)
    out.float().sum().backward()
    assert grids.grad[0, :, 1, 1, 1].tolist() == [5001, 5001] and grids.grad.sum() == 10_002


@pytest.mark.slow
@both_halves
def test_sixteen_bit_grids_are_never_widened_into_a_copy(op_device, dtype):
    args = inputs(op_device, torch.float32, n=2048, g=16, shape=(32, 32, 32))
    args[4] = args[4].to(dtype)
    out = ops.encode(*args)
    assert out.element_size() == 2
    assert labkit.measure(ops.encode, *args).peak_bytes < out.nbytes + 1.5 * args[4].nbytes


@pytest.mark.slow
def test_autocast_with_per_sample_gradients(op_device):
    dtype = torch.float16
    points, *pose, grids = inputs(op_device, torch.float32, n=200)
    batch = points.view(4, 50, 3)
    with torch.autocast(op_device, dtype):
        actual = vmap(grad(lambda g, p: ops.encode(p, *pose, g).float().square().sum()), (None, 0))(
            grids, batch
        )
    pose = [t.cpu().double() for t in pose]
    exact = grad(lambda g, p: encode_reference(p, *pose, g).square().sum())
    expected = torch.stack([exact(grids.cpu().double(), p.cpu().double()) for p in batch])
    assert actual.dtype == torch.float32
    assert_all_close([actual], [expected], HALF_TOLERANCES[dtype])


@pytest.mark.slow
def test_grad_scaler_rescues_small_gradients_and_skips_overflow(op_device):
    points, *pose, start = inputs(op_device, torch.float32, n=100)

    def step(loss_weight, enabled):
        grids = start.clone().requires_grad_()
        optimiser, scaler = torch.optim.SGD([grids], 1.0), torch.amp.GradScaler(op_device, enabled=enabled)
        with torch.autocast(op_device, torch.float16):
            loss = loss_weight * ops.encode(points, *pose, grids).float().sum()
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        return grids

    assert not step(1e-8, enabled=False).grad.any()
    exact = expected_gradients([points, *pose, start], torch.full((100, 6), 1e-8))[5]
    assert_all_close([step(1e-8, enabled=True).grad], [exact], HALF_TOLERANCES[torch.float16])
    assert torch.equal(step(10.0, enabled=True), start)


@pytest.mark.slow
def test_compile_under_autocast(device):
    torch.compiler.reset()
    args = inputs(device, torch.float32, n=50)
    compiled = torch.compile(
        lambda *a: labkit.ops.encode(*a), fullgraph=True, backend="aot_eager", dynamic=True
    )
    assert compiled(*args).dtype == torch.float32
    with torch.autocast(device, torch.bfloat16):
        assert_all_close(gradients(compiled, args), gradients(ops.encode, args), 1e-5)


@pytest.mark.parametrize(
    ("position", "bad", "message"),
    [
        (0, torch.zeros(5, 2), r"points must have shape \(N, 3\), but has \(5, 2\)"),
        (0, torch.zeros(2, 5, 3), "use torch.vmap"),
        (0, [[0.0, 0.0, 0.0]], "points must be a tensor, but is a list"),
        (0, torch.zeros(5, 3).long(), "points must be float32 or float64, but is torch.int64"),
        (1, torch.zeros(2, 4), r"rotations must have shape \(G, 4\) with G = 3"),
        (2, torch.zeros(3, 3).double(), "scales is torch.float64, but points is torch.float32"),
        (3, torch.zeros(3, 3, device="meta"), "translations is on meta, but points is on cpu"),
        (4, torch.zeros(3, 2, 4, 4), "grids must have shape"),
        (4, torch.zeros(3, 2, 0, 4, 4), "1 to 4,194,304 cells"),
        (4, torch.zeros(3, 2, 4, 4, 4).double(), "grids is torch.float64"),
    ],
)
def test_bad_input(position, bad, message):
    args = list(encode_inputs())
    args[position] = bad
    with labkit.count_launches() as launches, pytest.raises((TypeError, ValueError), match=message):
        ops.encode(*args)
    assert launches.count == 0
