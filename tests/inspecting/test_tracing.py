"""The tracer as an interpreter: it must compute what the kernel computes, and stop at its limits."""

import math
import sys
import threading

import numba
import numpy as np
import pytest
import torch
from numba import cuda, float32, uint32
from numba.cuda import atomic, grid, threadIdx

import labkit
from labkit.inspecting import arrays, records, running


@cuda.jit(device=True)
def lerp(row, u):
    k = min(max(int(math.floor(u)), 0), len(row) - 2)
    return row[k] + (u - float32(k)) * (row[k + 1] - row[k])


@cuda.jit
def lookup(tables, x, out):
    i, b = cuda.grid(2)
    if b < x.shape[0] and i < x.shape[1]:
        out[b][i] = lerp(tables[b], x[b, i])


@cuda.jit
def block_sums(x, out):
    tile = cuda.shared.array(8, float32)
    t = cuda.threadIdx.x
    tile[t] = x[cuda.grid(1)]
    width = 4
    while width:
        cuda.syncthreads()
        if t < width:
            tile[t] += tile[t + width]
        width //= 2
    if t == 0:
        out[cuda.blockIdx.x] = tile[0]


def test_values_match_numpy_on_strided_and_broadcast_views_and_inputs_are_untouched():
    torch.manual_seed(0)
    tables, x, out = torch.randn(6).expand(3, 6), (torch.rand(7, 3) * 5).T, torch.zeros(3, 14)[:, ::2]
    result = labkit.trace(lookup, (2, 2), (4, 2), tables.requires_grad_(), x, out)
    assert result.ok and not out.any()
    np.testing.assert_allclose(result.arrays["out"], np.interp(x, range(6), tables[0].detach()), atol=1e-6)
    assert {access.element // 6 for access in result.accesses if access.array == "tables"} == {0, 1, 2}


def test_shared_memory_and_barriers():
    x, before = torch.arange(24.0), threading.active_count()
    result = labkit.trace(block_sums, 3, 8, x, torch.empty(3))
    assert result.ok and result.arrays["out"].tolist() == x.view(3, 8).sum(1).tolist()
    assert threading.active_count() == before


def test_barrier_votes():
    @cuda.jit
    def vote(out):
        t = cuda.threadIdx.x
        out[t, :] = (cuda.syncthreads_count(t < 3), cuda.syncthreads_and(t < 3), cuda.syncthreads_or(t < 3))

    assert labkit.trace(vote, 1, 4, np.zeros((4, 3), int)).arrays["out"].tolist() == [[3, 0, 1]] * 4


def test_imported_names_module_attributes_local_arrays_and_atomics():
    @cuda.jit
    def histogram(x, counts, largest):
        private = numba.cuda.local.array(2, numba.int32)
        private[1] = x[grid(1)]
        atomic.add(counts, (private[1], threadIdx.x % 2), 1)
        cuda.atomic.max(largest, 0, private[1])

    x = np.random.default_rng(0).integers(0, 5, 40)
    result = labkit.trace(histogram, 4, 10, x, np.zeros((6, 2), np.int32), np.zeros(1, np.int64))
    assert result.ok and result.arrays["largest"] == x.max()
    assert result.arrays["counts"][:, 1].tolist() == np.bincount(x[1::2], minlength=6).tolist()


def test_a_kernel_with_no_source_file():
    namespace = {"cuda": cuda, "__name__": "__main__"}
    exec("@cuda.jit\ndef fill(out):\n    out[cuda.grid(1)] = 1", namespace)
    assert str(labkit.trace(namespace["fill"], 1, 3, torch.empty(2)).problems[0]).endswith("\nfill, line 3")


def test_scalars_behave_as_on_a_device():
    @cuda.jit
    def kernel(x, wide, out, whole):
        out[0] = (x[0] + x[1]) - x[0]
        out[1] = (x[0] + wide) - x[0]
        out[2] = math.sqrt(-x[1])
        out[3] = x[1] / x[2]
        whole[0] = uint32(cuda.grid(1) - 1)
        whole[1] = int(out[2])
        whole[2] = np.int16(40_000 + cuda.grid(1))

    result = labkit.trace(kernel, 1, 1, np.float32([1e8, 1, 0]), 1.0, np.zeros(4), np.zeros(3, np.int64))
    np.testing.assert_array_equal(result.arrays["out"], [0, 1, np.nan, np.inf])
    assert result.arrays["whole"].tolist() == [2**32 - 1, 0, 40_000 - 2**16]


def test_plain_helpers_slices_and_views():
    def widen(bits):
        return np.float32(np.uint16(bits).view(np.float16))

    @cuda.jit
    def kernel(bits, out):
        word = bits.ravel().view(np.uint32)[1]
        a, b = bits.T[1:, 1][0], bits[1][::-1][1]
        out[:] = (widen(word & 0xFFFF), widen(word >> 16), widen(a), widen(b))

    result = labkit.trace(kernel, 1, 1, np.float16([[1, 2], [3, 4]]).view(np.uint16), torch.empty(4))
    assert result.ok and result.arrays["out"].tolist() == [3, 4, 4, 3]
    assert [(a.element, a.size) for a in result.accesses if a.array == "bits"] == [(2, 4), (3, 2), (2, 2)]


def test_empty_and_zero_dimensional_arrays():
    @cuda.jit
    def kernel(empty, scalar):
        scalar[()] = empty.size + 2

    assert labkit.trace(kernel, 1, 1, torch.empty(0, 3), torch.tensor(0.0)).arrays["scalar"] == 2


@pytest.mark.parametrize("barrier", [False, True])
def test_a_runaway_loop_is_refused(monkeypatch, barrier):
    monkeypatch.setattr(running, "MAX_LINES", 2_000)
    monkeypatch.setattr(records, "MAX_ACCESSES", 100)

    @cuda.jit
    def spin(x, touch):
        while True:
            if touch:
                x[0] = 1
            if barrier:
                cuda.syncthreads()

    tracer, before = sys.gettrace(), threading.active_count()
    with pytest.raises(ValueError, match="at most 2,000 lines"):
        labkit.trace(spin, 1, 2, torch.empty(1), False)
    monkeypatch.setattr(running, "MAX_LINES", 100_000)
    with pytest.raises(ValueError, match="at most 100 array accesses"):
        labkit.trace(spin, 1, 2, torch.empty(1), True)
    assert sys.gettrace() is tracer and threading.active_count() == before


def test_bad_calls_are_refused(monkeypatch):
    x = torch.zeros(8)
    for error, message, call in [
        (TypeError, "decorated with @cuda.jit", lambda: labkit.trace(print, 1, 1)),
        (TypeError, r"block_sums\(x, out\) takes 2", lambda: labkit.trace(block_sums, 1, 8, x)),
        (TypeError, "is a list", lambda: labkit.trace(block_sums, 1, 8, x, [0])),
        (TypeError, "out must hold numbers", lambda: labkit.trace(block_sums, 1, 8, x, np.array(["a"]))),
        (ValueError, "at most 65,536 threads", lambda: labkit.trace(block_sums, 10**6, 8, x, x)),
        (ValueError, "at most 1,024", lambda: labkit.trace(block_sums, 1, 2000, x, x)),
        (ValueError, "outputs must", lambda: labkit.trace(block_sums, 1, 8, x, x, outputs=[x])),
    ]:
        with pytest.raises(error, match=message):
            call()
    monkeypatch.setattr(arrays, "MAX_BYTES", 16)
    with pytest.raises(ValueError, match="copies at most"):
        labkit.trace(block_sums, 1, 8, x, x)


def test_an_unsupported_feature_is_named():
    @cuda.jit
    def kernel(x):
        x[0] = cuda.shfl_sync(0xFFFFFFFF, x[0], 0)

    with pytest.raises(NotImplementedError, match="cuda.shfl_sync"):
        labkit.trace(kernel, 1, 1, torch.zeros(1))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_tensors_keep_their_strides():
    x = torch.arange(16.0, device="cuda")[::2]
    result = labkit.trace(block_sums, 1, 8, x, torch.empty(1, device="cuda"))
    assert result.arrays["out"] == 56 and result.sectors.total("x").sectors == 2
