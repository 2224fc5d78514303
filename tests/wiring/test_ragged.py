"""`ragged_vmap(op)` against a loop over the op, or over the same maths in torch."""

import cProfile
import math
import pstats
from functools import partial

import numpy as np
import pytest
import torch
from numba import cuda, float64
from torch.func import grad, jvp, vmap
from torch.testing import assert_close

import labkit
from labkit import count_launches, ragged_vmap
from labkit.inspecting import compile_report, compiler_available
from labkit.measuring import peak_bytes
from labkit.runtime import observe_launches

pytestmark = pytest.mark.filterwarnings("error::labkit.runtime.InvalidKernelWarning")
LENGTHS = [2, 40, 3, 0, 7, 70, 3]
OFFSETS = labkit.offsets_from_lengths(torch.tensor(LENGTHS))


def rand(*shape):
    return torch.rand(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape)))


def looped(fn, in_dims=(), ragged_output=False):
    def loop(values, offsets, *others, **keywords):
        results = [
            fn(
                rows,
                *(t if dim is None else t[b] for t, dim in zip(others, in_dims, strict=True)),
                **keywords,
            )
            for b, rows in enumerate(values.split(offsets.diff().tolist()))
        ]
        if isinstance(ragged_output, tuple):
            columns = zip(zip(*results, strict=True), ragged_output, strict=True)
            return tuple((torch.cat if ragged else torch.stack)(column) for column, ragged in columns)
        return (torch.cat if ragged_output else torch.stack)(results)

    return loop


@labkit.op(outputs=lambda x, w, charge, power: (x.new_empty(len(x)), x.new_zeros(1)))
@cuda.jit
def field(x, w, charge, power, each, total):
    i = cuda.grid(1)
    if i < x.shape[0]:
        value = math.sin(x[i, 0] * w[0] + x[i, 1] * x[0, 1] * w[1]) * charge[()] ** power
        each[i] = value
        cuda.atomic.add(total, 0, value * value)


def field_in_torch(x, w, charge, power):
    each = (x[:, 0] * w[0] + x[:, 1] * x[:1, 1].sum() * w[1]).sin() * charge**power
    return each, each.square().sum()[None]


def field_loss(mapper, fn):
    def loss(x, w, charges):
        each, totals = mapper(fn, (None, 0, None), ragged_output=(True, False))(x, OFFSETS, w, charges, 2)
        return each.cos().sum() + totals.sin().sum()

    return loss


ALL = (0, 1, 2)
FIELD_ARGUMENTS = rand(125, 2), rand(2), rand(7)
TRANSFORMS = {
    "value": (lambda f: f, 1),
    "grad": (lambda f: grad(f, ALL), 2),
    "jvp": (lambda f: lambda *args: jvp(f, args, args), 2),
    "vmap(grad)": (
        lambda f: lambda x, w, q: vmap(grad(f, ALL), (2, None, None))(torch.stack([x, 2 * x], 2), w, q),
        2,
    ),
    "grad(vmap)": (
        lambda f: grad(lambda x, w, q: vmap(f, (None, 0, None))(x, torch.stack([w, -w]), q).sum(), ALL),
        2,
    ),
    "jvp(grad)": (lambda f: lambda *args: jvp(grad(f, ALL), args, args), 4),
    "forces": (lambda f: grad(lambda *args: sum(g.square().sum() for g in grad(f, ALL)(*args)), ALL), 5),
    "grad(jvp)": (lambda f: grad(lambda *args: jvp(f, args, args)[1], ALL), 5),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_shared_and_per_segment_arguments_under_transforms(name):
    transform, most_launches = TRANSFORMS[name]
    with count_launches() as launches:
        got = transform(field_loss(ragged_vmap, field))(*FIELD_ARGUMENTS)
    assert_close(got, transform(field_loss(looped, field_in_torch))(*FIELD_ARGUMENTS))
    assert launches.count <= most_launches


@cuda.jit(device=True)
def describe_thread(out):
    block, thread, blocks, threads = cuda.blockIdx, cuda.threadIdx, cuda.gridDim, cuda.blockDim
    x, y, z = cuda.grid(3)
    width, height, _ = cuda.gridsize(3)
    cuda.atomic.add(out, 0, 1)
    cuda.atomic.add(out, 1, x + width * (y + height * z))
    cuda.atomic.add(out, 2, (block.x + 3 * block.y + 7 * block.z) * (thread.x + 5 * thread.y + 11 * thread.z))
    cuda.atomic.max(out, 3, blocks.x + 10 * blocks.y + 100 * blocks.z + 1000 * (threads.x + 200 * threads.y))
    cuda.atomic.add(out, 4, cuda.laneid)


@cuda.jit
def census(x, out):
    describe_thread(out)


@cuda.jit
def census_of_shared_memory(x, out):
    staged = cuda.shared.array(0, float64)
    staged[cuda.threadIdx.x] = cuda.threadIdx.x
    cuda.syncthreads()
    describe_thread(out)
    cuda.atomic.add(out, 5, staged.size + int(staged[cuda.blockDim.x - 1 - cuda.threadIdx.x]))


@pytest.mark.parametrize(
    ("kernel", "grid"),
    [
        (census, lambda x: ((len(x) % 4, 2, len(x) % 3 + 1), (len(x) % 5 + 1, len(x) + 1, 2))),
        (census_of_shared_memory, lambda x: (len(x) % 3, len(x) + 1, 8 * len(x) + 16)),
    ],
)
def test_each_segment_gets_the_grid_that_it_would_get_alone(kernel, grid):
    op = labkit.op(outputs=lambda x: torch.zeros(6, dtype=torch.int64), grid=grid)(kernel)
    x = rand(125)
    with count_launches() as launches:
        got = ragged_vmap(op)(x, OFFSETS)
    assert_close(got, looped(op)(x, OFFSETS))
    assert launches.count == 1


def test_no_thread_is_spent_on_padding_and_no_python_on_a_segment():
    threads = []

    def calls_for(repeats):
        lengths = torch.tensor([1, 33, 600] * repeats)
        arguments = (
            rand(634 * repeats, 2),
            labkit.offsets_from_lengths(lengths),
            rand(2),
            rand(len(lengths)),
            2,
        )
        mapped = ragged_vmap(field, (None, 0, None), ragged_output=(True, False))
        with observe_launches(
            lambda kernel, grid, block, *args, **_: threads.append(math.prod(grid + block))
        ):
            mapped(*arguments)
        with cProfile.Profile() as profile:
            mapped(*arguments)
        return pstats.Stats(profile).total_calls

    assert calls_for(300) < calls_for(30) + 200
    assert threads[-1] == 30 * (32 + 64 + 768)


@pytest.mark.slow
@pytest.mark.skipif(not compiler_available(), reason="needs the CUDA compiler")
def test_it_compiles_for_a_gpu_with_one_place_in_shared_memory():
    op = labkit.op(
        outputs=lambda x: torch.zeros(6, dtype=torch.int64), grid=lambda x: (1, len(x) + 1, 8 * len(x) + 16)
    )(census_of_shared_memory)
    reports = []
    with observe_launches(
        lambda kernel, grid, block, *args, **_: reports.append(compile_report(kernel, args))
    ):
        ragged_vmap(op)(rand(125), OFFSETS)
        vmap(ragged_vmap(op), (0, None))(rand(2, 125), OFFSETS)
    assert [report.shared_bytes for report in reports] == [48, 48]


@labkit.op(
    outputs=lambda x, scale=None, tile=32: torch.empty_like(x),
    grid=lambda x, scale, tile: (1, tile),
    constants=["tile"],
)
@cuda.jit
def centre(x, scale, tile, out):
    partial_sums, t = cuda.shared.array(tile, float64), cuda.threadIdx.x
    own = 0.0
    for i in range(t, x.size, tile):
        own += x[i]
    partial_sums[t] = own
    cuda.syncthreads()
    total = 0.0
    for k in range(tile):
        total += partial_sums[k]
    for i in range(t, x.size, tile):
        if scale is None:
            out[i] = x[i] - total / x.size
        else:
            out[i] = (x[i] - total / x.size) * scale


@pytest.mark.parametrize("rule", ["ops", "torch", "lengths"])
def test_a_kernel_that_cooperates_with_keywords_and_registered_derivatives(rule):
    op = labkit.op(outputs=centre.outputs, grid=centre.grid, constants=["tile"])(centre.kernel)
    backward = {
        "ops": lambda g: op(2 * g.contiguous(), tile=16) / 2,
        "torch": lambda g: op(g.flip(0), tile=16).flip(0),
        "lengths": lambda g: g - g.sum() / max(len(g), 1),
    }[rule]
    op.register_backward(lambda inputs, outputs, grads: (backward(grads[0]), None, None))
    op.register_jvp(lambda inputs, outputs, tangents: backward(tangents[0]))

    def loss(x):
        return ragged_vmap(partial(op, tile=16), ragged_output=True)(x, OFFSETS).sin().sum()

    def expected(x):
        return looped(lambda rows: rows - rows.mean(), (), True)(x, OFFSETS).sin().sum()

    with count_launches() as launches:
        assert_close(grad(loss)(rand(125)), grad(expected)(rand(125)))
        assert_close(*(jvp(f, (rand(125),), (rand(125).cos(),)) for f in (loss, expected)))
    assert launches.count == (2 if rule == "lengths" else 4)
    assert_close(*(grad(lambda x, f=f: grad(f)(x).square().sum())(rand(125)) for f in (loss, expected)))


def test_the_generated_backward_of_a_kernel_that_cooperates():
    def loss(mapped):
        return lambda x: mapped(x, OFFSETS, scale=2.0).sin().sum()

    with count_launches() as launches:
        got = grad(loss(ragged_vmap(centre, ragged_output=True)))(rand(125))
    assert_close(got, grad(loss(looped(lambda x, scale: scale * (x - x.mean()), (), True)))(rand(125)))
    assert launches.count == 2


def test_a_backward_whose_tape_grows_with_the_data():
    @labkit.op(outputs=torch.empty_like)
    @cuda.jit
    def shrink(x, out):
        i = cuda.grid(1)
        if i < x.size:
            out[i] = x[i]
            while out[i] > 0.02:
                out[i] = math.sin(out[i])

    x = rand(125).requires_grad_()
    expected = np.ones(125)
    values = x.detach().numpy()
    while (going := values > 0.02).any():
        values, expected = (
            np.where(going, np.sin(values), values),
            np.where(going, np.cos(values), 1) * expected,
        )
    for most in (3, 2):  # The first guess at the tape's length is too short, and the next is remembered.
        with count_launches() as launches:
            got = torch.autograd.grad(ragged_vmap(shrink, ragged_output=True)(x, OFFSETS).sum(), x)
        assert_close(got[0], torch.from_numpy(expected))
        assert launches.count == most


@cuda.jit
def add_pairs(x, out):
    i = cuda.grid(1)
    if i < x.size:
        out[i] += x[i] * x[0]


@pytest.mark.parametrize(
    "outputs", [torch.clone, lambda x: x.cumsum(0), lambda x: torch.full_like(x, len(x))]
)
def test_starting_values(outputs):
    op = labkit.op(outputs=outputs)(add_pairs)
    mapped, reference = (
        ragged_vmap(op, ragged_output=True),
        looped(lambda x: outputs(x) + x * x[:1].sum(), (), True),
    )

    def derivatives(f):
        x = rand(125)
        return jvp(lambda x: f(x, OFFSETS), (x,), (x,)), grad(lambda x: f(x, OFFSETS).sin().sum())(x)

    with count_launches() as launches:
        assert_close(derivatives(mapped), derivatives(reference))
    assert launches.count == 4


def test_a_start_that_is_filled_through_numpy():
    def sevens(x):
        start = torch.zeros(len(x), dtype=x.dtype)
        start.numpy()[:] = 7
        return start

    x, offsets = torch.ones(3, dtype=torch.float64), torch.tensor([0, 1, 3])
    assert (
        ragged_vmap(labkit.op(outputs=sevens)(add_pairs), ragged_output=True)(x, offsets).tolist() == [8] * 3
    )


def test_random_starting_values_follow_randomness():
    op = labkit.op(outputs=torch.rand_like)(add_pairs)
    x, offsets = torch.zeros(5, dtype=torch.float64), torch.tensor([0, 2, 4, 5])
    assert len(ragged_vmap(op, ragged_output=True, randomness="different")(x, offsets).unique()) == 5
    assert len(ragged_vmap(op, ragged_output=True, randomness="same")(x, offsets).unique()) == 2
    with pytest.raises(RuntimeError, match="random"):
        ragged_vmap(op, ragged_output=True)(x, offsets)


def test_two_ragged_arguments_a_square_output_and_a_large_shared_table():
    @labkit.op(
        outputs=lambda graph, table: table.new_empty(len(graph[0]) * len(graph[1])),
        grid=lambda graph, table: (len(graph[0]), 32),
    )
    @cuda.jit
    def outer(graph, table, out):
        ids, weights = graph
        for j in range(cuda.threadIdx.x, weights.size, 32):
            out[cuda.blockIdx.x * weights.size + j] = table[ids[cuda.blockIdx.x]] * weights[j]

    other = torch.tensor([0, 3, 3, 4, 6, 9, 10, 12])
    ids, weights, table = torch.arange(125) * 7, rand(12), rand(100_000).requires_grad_()

    def step():
        got = ragged_vmap(outer, (None,), ragged_output=True)((ids, weights), (OFFSETS, other), table)
        return got, torch.autograd.grad(got.sin().sum(), table)

    pairs = zip(ids.split(LENGTHS), weights.split(other.diff().tolist()), strict=True)
    expected = torch.cat([table[i].outer(w).flatten() for i, w in pairs])
    assert_close(step(), (expected, torch.autograd.grad(expected.sin().sum(), table)))
    assert peak_bytes(step, device="cpu") < 3 * table.nbytes


def test_a_tuple_of_values_fills_the_inputs_that_the_op_needs():
    x, weights, charges = FIELD_ARGUMENTS
    both, offsets = (x, weights.repeat(7)), (OFFSETS, torch.arange(8) * 2)
    got = ragged_vmap(field, ragged_output=(True, False))(both, offsets, charges, power=2)
    assert_close(got, looped(field_in_torch, (None, 0, None), (True, False))(x, OFFSETS, weights, charges, 2))


def test_segments_that_sync_their_grids_a_different_number_of_times():
    @labkit.op(outputs=lambda x: x.new_zeros(1), grid=lambda x: (2, 2))
    @cuda.jit
    def count(x, out):
        for _ in range(x.size):
            cuda.cg.this_grid().sync()
            cuda.atomic.add(out, 0, 1)

    assert ragged_vmap(count)(rand(4), torch.tensor([0, 1, 4])).tolist() == [[4], [12]]
    with count_launches() as launches:
        assert ragged_vmap(count)(rand(4), torch.tensor([0, 2, 4])).tolist() == [[8], [8]]
    assert launches.count == 1


def test_bad_input_raises_before_any_launch():
    op = labkit.op(outputs=torch.zeros_like)(add_pairs)

    @op.register_validation
    def positive(x):
        if (x < 0).any():
            raise ValueError("negative")

    with count_launches() as launches:
        with pytest.raises(ValueError, match="length 0 returned.*length 2 returned.*ragged_output=True"):
            ragged_vmap(op)(rand(125), OFFSETS)
        with pytest.raises(ValueError, match="negative"):
            ragged_vmap(op, ragged_output=True)(rand(125) - 0.01, OFFSETS)
        with pytest.raises(TypeError, match="takes 2 arguments|positional"):
            ragged_vmap(op, (None,), ragged_output=True)(rand(125), OFFSETS, 1.0)
    assert launches.count == 0
    assert ragged_vmap(op, ragged_output=True)(rand(0), torch.tensor([0, 0, 0])).shape == (0,)
    assert ragged_vmap(op, ragged_output=True)(rand(0), torch.tensor([0])).shape == (0,)


def test_jagged_tensors_chunks_and_the_profiler():
    op, x = labkit.op(outputs=torch.zeros_like)(add_pairs), rand(4, 125).requires_grad_()
    mapped, reference = ragged_vmap(op, ragged_output=True), looped(lambda x: x * x[:1].sum(), (), True)
    expected = torch.stack([reference(row, OFFSETS) for row in x])
    jagged = labkit.to_jagged(x[0], OFFSETS)
    with torch.profiler.profile() as profile:
        assert_close(mapped(jagged), expected[0])
    assert any("add_pairs" in event.name for event in profile.events())
    with pytest.raises(TypeError, match="ragged_vmap"):
        vmap(op)(jagged)
    got = labkit.chunked_vmap(lambda row: mapped(row, OFFSETS), chunk_size=3)(x)
    assert_close(*((y, torch.autograd.grad(y.sum(), x)) for y in (got, expected)))
