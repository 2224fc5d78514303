"""Ops with no registered derivative, under each of torch's ways to differentiate."""

import inspect
import math

import numpy as np
import pytest
import torch
from numba import cuda
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close

import labkit
from labkit.measuring import peak_bytes
from labkit.wiring import op

pytestmark = pytest.mark.slow


@op(
    outputs=lambda table, x, gain: (torch.empty_like(x), x.new_empty(x.shape, dtype=torch.int64)),
    autocast=["table"],
)
@cuda.jit
def wave(table, x, gain, out, cells):
    i = cuda.grid(1)
    if i < cells.size:
        cell = min(int(x[i] * table.size), table.size - 1)
        out[i] = math.sin(np.float32(gain) * table[cell] * x[i])
        cells[i] = cell


def wave_values(table, x):
    return wave(table, x, 2)[0]


def wave_reference(table, x):
    return torch.sin(2 * table.gather(0, (x.detach() * len(table)).long()) * x)


@op(outputs=torch.empty_like, grid=lambda x: (1, 8, 8 * x.element_size()))
@cuda.jit
def softmax(x, out):
    weights = cuda.shared.array(0, x.dtype)
    i = cuda.threadIdx.x
    weights[i] = math.exp(x[i]) if i < x.size else 0
    cuda.syncthreads()
    if i < x.size:
        total = weights[0]
        for weight in weights[1:]:
            total += weight
        out[i] = weights[i] / total


@op(outputs=lambda y, grad: torch.empty_like(y), grid=lambda y, grad: (1, 32))
@cuda.jit
def softmax_backward(y, grad, out):
    i = cuda.threadIdx.x
    total = y[i] * grad[i] if i < y.size else 0.0
    for distance in (4, 2, 1):
        total += cuda.shfl_xor_sync(0xFFFFFFFF, total, distance)
    if i < y.size:
        out[i] = y[i] * (grad[i] - total)


softmax.register_backward(lambda inputs, outputs, grads: softmax_backward(*outputs, *grads))


def sample(dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.rand(size, dtype=dtype, generator=generator) for size in (3, 5)]


def by_autograd_twice(function, vectorize=False):
    return lambda *inputs: torch.autograd.functional.hessian(function, inputs, vectorize=vectorize)


BOTH = (0, 1)
TRANSFORMS = {
    "grad": lambda f: grad(f, BOTH),
    "jacfwd": lambda f: jacfwd(f, BOTH),
    "hessian": lambda f: hessian(f, BOTH),
    "jacrev(jacrev)": lambda f: jacrev(jacrev(f, BOTH), BOTH),
    "jacfwd(jacfwd)": lambda f: jacfwd(jacfwd(f, BOTH), BOTH),
    "jacrev(jacfwd)": lambda f: jacrev(jacfwd(f, BOTH), BOTH),
    "create_graph": by_autograd_twice,
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (wave_values, wave_reference),
        (lambda table, x: softmax(x * table[0]), lambda table, x: torch.softmax(x * table[0], 0)),
    ],
    ids=["generated", "registered, with threads that cooperate"],
)
def test_first_and_second_derivatives(name, function, reference):
    def result(f):
        return TRANSFORMS[name](lambda *inputs: f(*inputs).pow(3).sum())(*sample())

    assert_close(result(function), result(reference))


def test_a_hessian_where_the_gradient_is_zero():
    table, x = sample()
    target = wave_reference(table, x)

    def curvature(f):
        return hessian(lambda *inputs: (f(*inputs) - target).square().sum(), BOTH)(table, x)

    assert curvature(wave_values)[0][0].abs().sum() > 1
    assert_close(curvature(wave_values), curvature(wave_reference))


def test_third_derivatives():
    def third(f):
        return grad(grad(grad(lambda t: f(sample()[0], t[None]).sum())))(torch.tensor(0.4).double())

    assert_close(third(wave_values), third(wave_reference))


def test_torchs_own_checks():
    inputs = [each.requires_grad_() for each in sample()]
    assert gradcheck(wave_values, inputs, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(wave_values, inputs, check_fwd_over_rev=True)


def test_dual_tensors():
    table, x = sample()
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(wave_values(table, forward_ad.make_dual(x, x))).tangent
    assert_close(tangent, jvp(lambda x: wave_reference(table, x), (x,), (x,))[1])


def test_per_sample_gradients_take_one_launch_each_way():
    table, xs = sample()[0], torch.rand(4, 5, dtype=torch.float64)

    def per_sample(f):
        return vmap(grad(lambda table, x: f(table, x).sum()), in_dims=(None, 0))(table, xs)

    with labkit.count_launches() as launches:
        found = per_sample(wave_values)
    assert launches.count == 2
    assert_close(found, per_sample(wave_reference))


def test_a_large_shared_table_gets_one_gradient():
    table, xs = torch.rand(2**14, dtype=torch.float64), torch.rand(64, 5, dtype=torch.float64)

    def gradient(f):
        return grad(lambda table: vmap(f, in_dims=(None, 0))(table, xs).sum())(table)

    assert_close(gradient(wave_values), gradient(wave_reference))
    assert peak_bytes(lambda: gradient(wave_values)) < 8 * table.nbytes


def test_compile_and_autocast():
    table, x = (each.requires_grad_() for each in sample(torch.float32))
    expected = torch.autograd.grad(wave_reference(table, x).sum(), (table, x))
    compiled = torch.compile(wave_values, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(torch.autograd.grad(compiled(table, x).sum(), (table, x)), expected)
    with torch.autocast("cpu", torch.bfloat16):
        total = wave_values(table, x).sum()
    assert_close(torch.autograd.grad(total, (table, x)), expected, atol=0.03, rtol=0.02)


def test_zero_dimensional_tensors_and_threads_that_repeat_a_store():
    @op(outputs=lambda a, b: torch.empty_like(a), grid=lambda a, b: (1, 32))
    @cuda.jit
    def product(a, b, out):
        out[()] = a[()] * b[()] * a[()]

    a, b = torch.tensor(3.0), torch.tensor(5.0)
    assert grad(product, BOTH)(a, b) == (30, 9)
    assert vmap(grad(product))(torch.stack([a, b]), torch.stack([b, a])).tolist() == [30, 30]
    with labkit.cpu_backend("simulator"):
        assert vmap(vmap(product), (0, None))(torch.tensor([[1.0, 2]]), torch.stack([a, b])).tolist() == [
            [3, 20]
        ]


def test_a_grid_axis_that_the_kernel_ignores():
    """Threads along it repeat each other's stores, so the backward for a flat grid would count them twice."""
    repeated = op(outputs=wave.outputs, grid=lambda table, x, gain: (1, (8, gain)))(wave.kernel)
    table, x = sample()
    for gain in (1, 2):
        found = grad(lambda table, gain=gain: repeated(table, x * 0.5, gain)[0].sum())(table)
        assert_close(found, grad(lambda table, gain=gain: wave(table, x * 0.5, gain)[0].sum())(table))


def test_a_learner_reads_and_traces_the_kernels():
    table, x = sample()
    kernel = wave.backward_kernel(table, x, 2, wrt=["table"])
    assert "def wave_backward(table, x, gain, grad_out, cells, grad_table):" in kernel.source
    assert "cuda.atomic.add(grad_table, cell, " in inspect.getsource(kernel.py_func)
    result = labkit.trace(
        kernel, 1, 8, table, x, 2, torch.ones_like(x), x.long(), torch.zeros_like(table), outputs=()
    )
    assert result.ok and result.accesses
    assert (
        "def wave_jvp(table, x, gain, d_table, d_x, out, cells, d_out):"
        in wave.jvp_kernel(table, x, 2).source
    )
    with pytest.raises(ValueError, match=r"\(table, x\), but is \['gain'\]"):
        wave.backward_kernel(table, x, 2, wrt=["gain"])
