"""The kernels of `launch_contests`, each beside the loop that one would write by hand for a CPU."""

import math

import numba
from numba import cuda, float32

from labkit_kernels.annotations import Floats

TILE, BLOCK = 16, 256
ZERO = float32(0)


@cuda.jit
def multiply_add(x: Floats, y: Floats, out: Floats) -> None:
    i = cuda.grid(1)
    if i < out.size:
        out[i] = x[i] * y[i] + x[i]


@numba.njit(parallel=True)
def multiply_add_by_hand(x: Floats, y: Floats, out: Floats) -> Floats:
    for i in numba.prange(out.size):
        out[i] = x[i] * y[i] + x[i]
    return out


@cuda.jit
def plain_matmul(a: Floats, b: Floats, out: Floats) -> None:
    x, y = cuda.grid(2)
    total = ZERO
    for k in range(a.shape[1]):
        total += a[y, k] * b[k, x]
    out[y, x] = total


@cuda.jit
def tiled_matmul(a: Floats, b: Floats, out: Floats) -> None:
    a_tile = cuda.shared.array((TILE, TILE), float32)
    b_tile = cuda.shared.array((TILE, TILE), float32)
    x, y = cuda.grid(2)
    tx, ty, total = cuda.threadIdx.x, cuda.threadIdx.y, ZERO
    for start in range(0, a.shape[1], TILE):
        a_tile[ty, tx], b_tile[ty, tx] = a[y, start + tx], b[start + ty, x]
        cuda.syncthreads()
        for k in range(TILE):
            total += a_tile[ty, k] * b_tile[k, tx]
        cuda.syncthreads()
    out[y, x] = total


@cuda.jit
def block_sums(rows: Floats, out: Floats) -> None:
    """A block for each row: a strided sum for each thread, then a tree in shared memory."""
    partial, t, total = cuda.shared.array(BLOCK, float32), cuda.threadIdx.x, ZERO
    for i in range(t, rows.shape[1], BLOCK):
        total += rows[cuda.blockIdx.x, i]
    partial[t] = total
    distance = BLOCK // 2
    while distance:
        cuda.syncthreads()
        if t < distance:
            partial[t] += partial[t + distance]
        distance //= 2
    if t == 0:
        out[cuda.blockIdx.x] = partial[0]


@cuda.jit
def warp_sums(rows: Floats, out: Floats) -> None:
    """A warp for each row: a strided sum for each lane, then shuffles."""
    row, total = cuda.grid(1) // 32, ZERO
    for i in range(cuda.laneid, rows.shape[1], 32):
        total += rows[row, i]
    for distance in (16, 8, 4, 2, 1):
        total += cuda.shfl_down_sync(0xFFFFFFFF, total, distance)
    if cuda.laneid == 0:
        out[row] = total


@numba.njit(parallel=True)
def sums_by_hand(rows: Floats, out: Floats) -> Floats:
    for row in numba.prange(rows.shape[0]):
        total = ZERO
        for i in range(rows.shape[1]):
            total += rows[row, i]
        out[row] = total
    return out


@numba.njit
def _soft_minimum(a: float, b: float, c: float) -> float:
    least = min(min(a, b), c)
    return least - math.log(math.exp(least - a) + math.exp(least - b) + math.exp(least - c))


@numba.njit(parallel=True)
def soft_dtw_by_hand(costs: Floats, table: Floats) -> Floats:
    for pair in numba.prange(costs.shape[0]):
        for i in range(costs.shape[1]):
            for j in range(costs.shape[2]):
                before = _soft_minimum(table[pair, i, j], table[pair, i, j + 1], table[pair, i + 1, j])
                table[pair, i + 1, j + 1] = costs[pair, i, j] + before
    return table
