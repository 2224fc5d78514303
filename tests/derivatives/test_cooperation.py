"""The backward of threads that cooperate: its values, its tapes, and what it is as a kernel."""

import math

import numpy as np
import pytest
import torch
from numba import cuda
from torch.func import grad, hessian, vjp, vmap
from torch.testing import assert_close

import labkit
from labkit.bench import cooperating_ops
from labkit.derivatives import generating, reverse_mode
from labkit.inspecting import compile_report, compiler_available
from labkit.runtime import MAX_SHARED_BYTES
from labkit.wiring import growing
from tests.derivatives import cooperating, random_cooperation
from tests.derivatives.plain_python import Call, require_slopes
from tests.derivatives.test_values import noise

pytestmark = pytest.mark.slow


def call_of(name):
    return Call(cooperating.KERNELS[name], (2, 64, 512), [noise(2, 64)], [noise(2, 64, seed=1)])


def op_of(name):
    return labkit.op(outputs=torch.zeros_like, grid=lambda x: (2, 64, 512))(cooperating.KERNELS[name])


@pytest.mark.parametrize("name", sorted(cooperating.KERNELS.keys() - {"more_than_fits"}))
def test_kernels_as_people_write_them(name):
    require_slopes(call_of(name), [0, 1], order=2)


@pytest.mark.parametrize("seed", [0, 1, 2, 4, 5, 7, 8])
def test_random_kernels(seed):
    random_cooperation.check(seed)


def scratch_of(op, *inputs):
    args = op.backward_kernel(*inputs).plan(*inputs, op.outputs(*inputs)).args
    return [tuple(each.shape) for each in args[2 * len(inputs) + 1 :]]


def test_tiles_are_loaded_again_and_a_tape_is_as_long_as_its_loop():
    assert scratch_of(cooperating_ops.matmul, torch.ones(32, 999), torch.ones(999, 32)) == []
    assert scratch_of(op_of("attention"), noise(2, 64)) == []
    for columns in (10, 10_000):
        *_, tape = scratch_of(cooperating_ops.soft_dtw, torch.ones(2, 8, columns))
        assert tape == (2, 8 + columns - 1, 3, 8)


def test_another_process_would_find_the_derivative_on_disk(monkeypatch):
    costs = torch.ones(2, 8, 10)
    shapes = scratch_of(cooperating_ops.soft_dtw, costs)
    cooperating_ops.soft_dtw.definition().reading.kept.clear()
    monkeypatch.delattr(generating, "flatten")
    assert scratch_of(cooperating_ops.soft_dtw, costs) == shapes


def test_a_loose_bound_does_not_size_a_tape():
    """Each block's range lies somewhere in the whole array, but is only a thousandth of it."""

    @cuda.jit
    def running_products(x, out):
        for k in range(cuda.blockIdx.x * 100 + 1, cuda.blockIdx.x * 100 + 100):
            out[k] = out[k - 1] * x[k]

    x = torch.ones(100_000, dtype=torch.float64)
    assert Call(running_products, (1000, 1), [x], [x]).derivative(reverse_mode, [0])[0].growing


def test_a_tape_grows_when_the_data_asks_for_more_turns(monkeypatch):
    monkeypatch.setattr(growing, "_MOST_TURNS", 2)
    op, xs = op_of("relaxation"), noise(3, 2, 64) * torch.tensor([0.01, 1, 0.1])[:, None, None]
    gradients = vmap(grad(lambda x: op(x).square().sum()))
    launches = []
    for _ in range(2):
        with labkit.count_launches() as counted:
            found = gradients(xs)
        launches.append(counted.count)
    assert launches == [3, 2]
    call = call_of("relaxation")
    for x, gradient in zip(xs, found, strict=True):
        call.inputs = [x]
        assert_close(gradient, call.backward([2 * call.outputs()[0]], [0]).outputs()[0])
    x, step = xs[1], 1e-7 * xs[2]
    along = torch.func.jvp(gradients, (x[None],), (step[None],))[1]
    assert_close(
        along, (gradients((x + step)[None]) - gradients((x - step)[None])) / 2, atol=1e-13, rtol=1e-5
    )


@pytest.mark.parametrize("name", ["tree_with_early_returns", "scan_with_shuffles", "more_than_fits"])
def test_it_is_a_kernel_that_a_gpu_takes_and_that_has_no_race(name):
    op, x, upstream = op_of(name), noise(2, 64), noise(2, 64, seed=1)
    step = 1e-6 * noise(2, 64, seed=2)
    slope = (vjp(op, x)[1](upstream)[0] * step).sum()
    assert_close(slope, ((op(x + step) - op(x - step)) * upstream).sum() / 2, rtol=1e-6, atol=0)
    kernel, blocks, threads, args, shared_bytes = op.backward_kernel(x).plan(x, upstream)
    if name == "tree_with_early_returns":  # The scan repeats a store, and the other is too large to trace.
        assert labkit.trace(kernel, blocks, threads, *args, shared_bytes=shared_bytes, outputs=()).ok
    if compiler_available():
        report = compile_report(kernel, args, (8, 0))
        assert report.cubin_bytes > 0 and report.shared_bytes + shared_bytes <= MAX_SHARED_BYTES


def test_a_hessian_through_dynamic_shared_memory_that_cannot_be_doubled():
    @labkit.op(outputs=torch.empty_like, grid=lambda x: (1, len(x), 40_000))
    @cuda.jit
    def products(x, out):
        values, t = cuda.shared.array(0, np.float64), cuda.threadIdx.x
        values[t] = math.sin(x[t])
        cuda.syncthreads()
        out[t] = values[t] * values[x.size - 1 - t]

    found, expected = (
        hessian(lambda x, f=f: f(x).exp().sum())(noise(3))
        for f in (products, lambda x: x.sin() * x.sin().flip(0))
    )
    assert_close(found, expected)


def test_the_whole_grid_waits():
    @labkit.op(outputs=torch.clone, grid=lambda x: (2, 2))
    @cuda.jit
    def rounds(x, out):
        i, grid = cuda.grid(1), cuda.cg.this_grid()
        for _ in range(2):
            other = out[3 - i]
            grid.sync()
            out[i] = math.sin(other) * x[i]
            grid.sync()

    def in_torch(x):
        return (x.flip(0).sin() * x).flip(0).sin() * x

    assert_close(*(grad(lambda x, f=f: f(x).exp().sum())(noise(4)) for f in (rounds, in_torch)))
