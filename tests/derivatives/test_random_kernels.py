"""Random kernels against torch's autograd in float64. `random_kernels.py` says how to run many more."""

import random

import pytest
import torch
from numba import cuda

import labkit
from labkit.inspecting import compile_report, compiler_available
from tests.derivatives import random_kernels

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", [1, 2, 4, 6, 8])
def test_first_and_second_derivatives_as_plain_python(seed):
    random_kernels.check(seed)


def test_first_derivatives_compiled():
    random_kernels.check(1, compiled=True)


def sixteen_bit_source(seed):
    """Sums of `w`, whose terms and signs are chosen by the last bits of float16 arithmetic."""
    rng, lines = random.Random(seed), []
    for _ in range(4):
        a, b, c = (rng.choice(["u", "v", "x[i]", "x[k]"]) for _ in range(3))
        lines += [f"{rng.choice('uv')} = {a} * {b} {rng.choice('+-')} {c} * x[i - k]"]
        lines += [f"total {rng.choice('+-')}= w[int(abs(u) * 4096) % 8] if u * v / v == u else w[k]"]
    head = "i = cuda.grid(1)\n    u, v, total = x[i], x[0], 0.0\n    for k in range(3):"
    body = "".join(f"\n        {line}" for line in lines)
    return f"from numba import cuda\n@cuda.jit\ndef kernel(x, w, out):\n    {head}{body}\n    out[i] = total"


@pytest.mark.parametrize(("seed", "dtype"), [(0, torch.float16), (1, torch.bfloat16)])
def test_sixteen_bits_are_recomputed_as_they_were_rounded(seed, dtype):
    kernel = random_kernels.defined(sixteen_bit_source(seed))
    op = labkit.op(outputs=lambda x, w: torch.empty_like(x), grid=lambda x, w: (1, 64))(kernel)
    x = (torch.rand(64, generator=torch.Generator().manual_seed(seed)) * 0.8 + 0.1).to(dtype)
    units = torch.eye(8, dtype=dtype)
    slopes = torch.stack([op(x, unit) for unit in units])  # It is linear in `w`, and these sums are exact.
    assert torch.equal(torch.func.jvp(lambda w: op(x, w), (units[0],), (units[3],))[1], slopes[3])
    assert torch.equal(torch.func.grad(lambda w: op(x, w).sum())(units[0]), slopes.float().sum(1).to(dtype))


def test_a_float16_tangent_rounds_as_its_value_and_gradients_add_up_in_float32():
    @labkit.op(outputs=lambda x, gain: x.new_zeros(1), grid=lambda x, gain: (1, 1))
    @cuda.jit
    def total(x, gain, out):
        so_far = x[0]
        for j in range(1, x.size):
            so_far += x[j] * gain[0]
        out[0] = so_far

    x, gain = torch.ones(4097).half(), torch.ones(1).half()
    assert torch.func.jvp(lambda x: total(x, gain), (x,), (x,)) == (2048, 2048)
    assert torch.func.grad(lambda gain: total(x, gain).sum())(gain) == 4096
    if compiler_available():
        for made, changes in ((total.backward_kernel, [gain]), (total.jvp_kernel, [x, gain])):
            plan = made(x, gain).plan(x, gain, *changes)
            assert compile_report(plan.kernel, plan.args, (8, 0)).cubin_bytes > 0
