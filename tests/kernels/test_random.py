"""`labkit_kernels.random`: Philox's published vectors, the distributions, and a dropout op."""

import numpy as np
import pytest
import torch
from numba import cuda, float32
from scipy import stats

import labkit
from labkit.inspecting import compile_report, compiler_available
from labkit_kernels.random import normal, philox, uniform

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::labkit.runtime.InvalidKernelWarning")]

# Random123's known answers for Philox4x32-10: four words of counter, two of key, and four of result.
KNOWN = """
    00000000 00000000 00000000 00000000  00000000 00000000  6627e8d5 e169c58d bc57ac4c 9b00dbd8
    ffffffff ffffffff ffffffff ffffffff  ffffffff ffffffff  408f276d 41c83b0e a20bc7c6 6d5451fd
    243f6a88 85a308d3 13198a2e 03707344  a4093822 299f31d0  d16cfe09 94fdcceb 5001e420 24126ea1
"""


@cuda.jit
def draw(keys, indices, streams, words, out):
    i = cuda.grid(1)
    if i < keys.size:
        words[i, 0], words[i, 1], words[i, 2], words[i, 3] = philox(keys[i], indices[i], streams[i])
        out[0, i], out[1, i] = uniform(keys[i], indices[i]), normal(keys[i], indices[i])


def arguments(keys, indices, streams=0, device="cpu"):
    given = [torch.tensor(each, device=device) for each in np.broadcast_arrays(keys, indices, streams)]
    return *given, given[0].new_empty(len(given[0]), 4), torch.empty(2, len(given[0]), device=device)


def drawn(*given, **options):
    *_, words, out = args = arguments(*given, **options)
    labkit.launch(draw, len(words) // 32 + 1, 32, *args)
    return words.cpu().numpy(), out.cpu().double().numpy()


def test_the_published_vectors(device):
    known = np.array([int(word, 16) for word in KNOWN.split()], "<u4").reshape(3, 10)
    indices, streams, keys = known[:, :6].copy().view("<i8").T
    words, out = drawn(keys, indices, streams, device=device)
    np.testing.assert_array_equal(words, known[:, 6:])
    assert out[0, 0] == (0x6627E8D5 >> 8) / 2**24
    with labkit.cpu_backend("simulator"):
        np.testing.assert_allclose(drawn(keys, indices, streams)[1], out, rtol=1e-6)


@pytest.mark.parametrize("counted", ["keys", "indices"])
def test_the_distributions(device, counted):
    counts = np.arange(-(2**16), 2**16)
    words, (uniforms, normals) = drawn(*((counts, 7) if counted == "keys" else (7, counts)), device=device)
    assert uniforms.min() >= 0 and uniforms.max() < 1
    assert stats.kstest(uniforms, "uniform").pvalue > 0.01 and stats.kstest(normals, "norm").pvalue > 0.01
    related = np.corrcoef([uniforms[1:], uniforms[:-1], normals[1:], normals[:-1], normals[1:] ** 2])
    assert abs(related - np.eye(5)).max() < 4 * len(counts) ** -0.5
    radius = np.sqrt(-2 * np.log(((words[:, 2] >> 1) + 0.5) / 2**31))
    expected = -radius * np.cos(np.pi * ((words[:, 3] >> 9) + 0.5) / 2**23)
    np.testing.assert_allclose(normals[radius > 0.1], expected[radius > 0.1], atol=2e-6)


def test_a_gpu_gets_no_float64():
    if not compiler_available():
        pytest.skip("needs NVIDIA's compiler")
    report = compile_report(draw, arguments([0, 1], 0), (8, 0))
    assert report.cubin_bytes > 0 and report.float64_instructions == 0 and report.spill_bytes == 0


@labkit.op(outputs=lambda x, key: torch.empty_like(x))
@cuda.jit
def noisy_dropout(x, key, out):
    i = cuda.grid(1)
    if i < x.size:
        out[i] = x[i] * normal(key[0], i) if uniform(key[0], i) < float32(0.75) else float32(0)


def test_derivatives_see_the_same_draws_and_vmap_follows_its_randomness(device):
    def call(x):
        return noisy_dropout(x, torch.randint(2**62, (1,), device=device))

    torch.manual_seed(0)
    x = torch.ones(2, 4096, device=device, requires_grad=True)
    out = torch.vmap(call, randomness="different")(x)
    assert (out == 0).float().mean().item() == pytest.approx(0.25, abs=0.02) and not torch.equal(*out)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), x)[0], out)
    torch.testing.assert_close(*torch.func.jvp(call, (x[0],), (x[0],)))
    assert torch.equal(*torch.vmap(call, randomness="same")(x))
