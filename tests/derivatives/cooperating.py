"""Kernels whose threads cooperate, as people write them. Each takes `x` and fills `out`, both (2, 64).

A block of 64 threads takes each row.
"""

import math

import numpy as np
from numba import cuda

FULL = 0xFFFFFFFF
KERNELS = {}


def listed(function):
    return KERNELS.setdefault(function.__name__, cuda.jit(function))


@listed
def relaxation(x, out):
    """Two buffers that swap, until no thread's value moves."""
    both = cuda.shared.array((2, 64), np.float64)
    b, t = cuda.blockIdx.x, cuda.threadIdx.x
    old, new = both[0], both[1]
    old[t] = x[b, t]
    cuda.syncthreads()
    while True:
        new[t] = math.tanh(old[t - 1] + old[(t + 1) % 64]) / 8 + x[b, t]
        moving = cuda.syncthreads_count(int(abs(new[t] - old[t]) > 1e-3))
        old, new = new, old
        if moving == 0:
            break
    out[b, t] = old[t]


@listed
def tree_with_early_returns(x, out):
    partial = cuda.shared.array(0, np.float64)
    b, t, half = cuda.blockIdx.x, cuda.threadIdx.x, cuda.blockDim.x // 2
    partial[t] = out[b, t] = math.cos(x[b, t] / 4)
    while half > 0:
        cuda.syncthreads()
        if t >= half:
            return
        partial[t] *= partial[t + half]
        half //= 2
    out[b, 0] = partial[0]


@listed
def leaving_by_the_end(x, out):
    """Threads that have nothing left to do skip the last barriers."""
    tile = cuda.shared.array(64, np.float64)
    b, t = cuda.blockIdx.x, cuda.threadIdx.x
    tile[t] = x[b, t]
    cuda.syncthreads()
    if t < 50:
        for k in range(t, 100, 64):
            value = tile[63 - t] * x[b, k % 64]
            cuda.syncthreads()
            tile[t] = out[b, t] = math.sin(value)
            cuda.syncthreads()


@listed
def attention(x, out):
    """Online softmax over tiles of keys, the last one part full. Each of 15 queries has 4 features."""
    keys = cuda.shared.array((4, 4), np.float64)
    mixed = cuda.local.array(4, np.float64)
    b, t, count = cuda.blockIdx.x, cuda.threadIdx.x, x.shape[1] // 4 - 1
    mixed.fill(0)
    top, total = -math.inf, 0
    for first in range(0, count, 4):
        if t < 16 and first + t // 4 < count:
            keys[t // 4, t % 4] = x[1 - b, 4 * first + t]
        cuda.syncthreads()
        for j in range(min(4, count - first) if t < count else 0):
            score = 0.0
            for d in range(4):
                score += x[b, 4 * t + d] * keys[j, d]
            higher = max(top, score)
            weight, shrink = math.exp(score - higher), math.exp(top - higher)
            for d in range(4):
                mixed[d] = mixed[d] * shrink + weight * keys[j, d]
            top, total = higher, total * shrink + weight
        cuda.syncthreads()
    if t < count:
        for d in range(4):
            out[b, 4 * t + d] = mixed[d] / total


@listed
def scan_with_shuffles(x, out):
    totals = cuda.shared.array(2, np.float64)
    b, t = cuda.blockIdx.x, cuda.threadIdx.x
    value = 1 + x[b, t] / 8
    for distance in (1, 2, 4, 8, 16):
        before = cuda.shfl_up_sync(FULL, value, delta=distance)
        if cuda.laneid >= distance:
            value *= before
    totals[t // 32] = cuda.shfl_sync(FULL, value, 31)  # Every lane stores it.
    cuda.syncthreads()
    out[b, t] = value * totals[0] if t >= 32 else value


@listed
def halo_stored_three_times(x, out):
    tile = cuda.shared.array(66, np.float64)
    b, t = cuda.blockIdx.x, cuda.threadIdx.x
    tile[t], tile[t + 1], tile[t + 2] = x[b, t - 1], x[b, t], x[b, (t + 1) % 64]
    cuda.syncthreads()
    out[b, t] = tile[t] * tile[t + 1] - tile[t + 2] ** 2


@listed
def wavefront(x, out):
    b, t = cuda.blockIdx.x, cuda.threadIdx.x
    table = out[b].reshape(8, 8)
    for diagonal in range(13):
        i, j = t + 1, diagonal - t + 1
        if i < 8 and 1 <= j < 8:
            table[i, j] = math.sin(
                table[i - 1, j] * x[b, 8 * i + j] + min(table[i, j - 1], table[i - 1, j - 1])
            )
        cuda.syncthreads()


@listed
def recurrence_by_rows(x, out):
    """The first step reads an input, and the others the output."""
    b, t = cuda.blockIdx.x, cuda.threadIdx.x
    if t >= 8:
        return
    previous = x[b, :8]
    for step in range(8):
        row = out[b, 8 * step : 8 * step + 8]
        row[t] = math.tanh(previous[t] * x[b, step] + previous[7 - t])
        cuda.syncwarp(0xFF)
        previous = row


@listed
def softmax(x, out):
    sums = cuda.shared.array(1, np.float64)
    b, t, top = cuda.blockIdx.x, cuda.threadIdx.x, -math.inf
    for j in range(x.shape[1]):
        top = max(top, x[b, j])
    if t == 0:
        sums[0] = top * top
    cuda.syncthreads()
    out[b, t] = math.exp(x[b, t] - top)
    cuda.atomic.add(sums, 0, out[b, t])
    cuda.syncthreads()
    out[b, t] /= sums[0]


@listed
def more_than_fits(x, out):
    """Neither twin has room beside its array."""
    wide, deep = cuda.shared.array((64, 64), np.float64), cuda.local.array(10_000, np.float64)
    b, t = cuda.blockIdx.x, cuda.threadIdx.x
    deep[t] = math.sin(x[b, t]) if t == 0 else 0
    wide[t, 5] = x[b, t] ** 2
    cuda.syncthreads()
    out[b, t] = wide[63 - t, 5] * (x[b, t] + deep[t])
