# mypy: allow-untyped-defs
"""Four ops whose threads cooperate, each with a backward written by hand to race the generated one.

The hand-written ones use all that a person knows: they start from the saved output, gather where the
generated ones scatter, and choose a grid of their own.
"""

import math

import numpy as np
import torch
from numba import cuda

from labkit.runtime import launch, use_huge_pages
from labkit.wiring import op

FULL, THREADS, TILE, ROWS_A_BLOCK = 0xFFFFFFFF, 64, 16, 32
ZERO, ONE, LOWEST = np.float32(0), np.float32(1), np.float32(-np.inf)
EPSILON, BORDER = np.float32(1e-6), 1e4


def _fresh(like):
    """An empty tensor with the pages that an op would give it."""
    use_huge_pages([tensor := torch.empty_like(like)])
    return tensor


@cuda.jit(device=True)
def warp_sum(value):
    distance = 16
    while distance > 0:
        value += cuda.shfl_xor_sync(FULL, value, distance)
        distance //= 2
    return value


@cuda.jit(device=True)
def block_sum(value, sums):
    value = warp_sum(value)
    if cuda.laneid == 0:
        sums[cuda.threadIdx.x // 32] = value
    cuda.syncthreads()
    value = warp_sum(sums[cuda.laneid] if cuda.laneid < cuda.blockDim.x // 32 else ZERO)
    cuda.syncthreads()
    return value


@op(outputs=torch.empty_like, grid=lambda x: (len(x), THREADS))
@cuda.jit
def softmax(x, out):
    """Two trees in shared memory, and an output that is read back."""
    partial = cuda.shared.array(THREADS, x.dtype)
    row, t, size = cuda.blockIdx.x, cuda.threadIdx.x, x.shape[1]
    top = LOWEST
    for j in range(t, size, THREADS):
        top = max(top, x[row, j])
    partial[t] = top
    half = THREADS // 2
    while half > 0:
        cuda.syncthreads()
        if t < half:
            partial[t] = max(partial[t], partial[t + half])
        half //= 2
    cuda.syncthreads()
    top, total = partial[0], ZERO
    cuda.syncthreads()
    for j in range(t, size, THREADS):
        weight = math.exp(x[row, j] - top)
        out[row, j] = weight
        total += weight
    partial[t] = total
    half = THREADS // 2
    while half > 0:
        cuda.syncthreads()
        if t < half:
            partial[t] += partial[t + half]
        half //= 2
    cuda.syncthreads()
    for j in range(t, size, THREADS):
        out[row, j] /= partial[0]


@cuda.jit
def _softmax_backward(out, grad, grad_x):
    sums = cuda.shared.array(32, out.dtype)
    row, dot = cuda.blockIdx.x, ZERO
    for j in range(cuda.threadIdx.x, out.shape[1], THREADS):
        dot += out[row, j] * grad[row, j]
    dot = block_sum(dot, sums)
    for j in range(cuda.threadIdx.x, out.shape[1], THREADS):
        grad_x[row, j] = out[row, j] * (grad[row, j] - dot)


def softmax_by_hand(x, out, grad):
    launch(_softmax_backward, len(x), THREADS, out, grad, grad_x := _fresh(x))
    return (grad_x,)


@op(outputs=lambda x, weight: torch.empty_like(x), grid=lambda x, weight: (len(x), THREADS))
@cuda.jit
def rms_norm(x, weight, out):
    sums = cuda.shared.array(32, x.dtype)
    row, size, squares = cuda.blockIdx.x, x.shape[1], ZERO
    for j in range(cuda.threadIdx.x, size, cuda.blockDim.x):
        squares += x[row, j] * x[row, j]
    scale = ONE / math.sqrt(block_sum(squares, sums) / np.float32(size) + EPSILON)
    for j in range(cuda.threadIdx.x, size, cuda.blockDim.x):
        out[row, j] = x[row, j] * scale * weight[j]


@cuda.jit
def _rms_norm_backward(x, weight, grad, grad_x, grad_weight):
    """A block takes several rows, so the weight's gradient needs one atomic for all of them."""
    sums, own = cuda.shared.array(32, x.dtype), cuda.shared.array(0, x.dtype)
    t, size, first = cuda.threadIdx.x, x.shape[1], cuda.blockIdx.x * ROWS_A_BLOCK
    for j in range(t, size, THREADS):
        own[j] = 0
    for row in range(first, min(first + ROWS_A_BLOCK, len(x))):
        squares = dot = ZERO
        for j in range(t, size, THREADS):
            squares += x[row, j] * x[row, j]
            dot += x[row, j] * weight[j] * grad[row, j]
        scale = ONE / math.sqrt(block_sum(squares, sums) / np.float32(size) + EPSILON)
        pull = block_sum(dot, sums) * scale * scale / np.float32(size)
        for j in range(t, size, THREADS):
            grad_x[row, j] = scale * (grad[row, j] * weight[j] - x[row, j] * pull)
            own[j] += grad[row, j] * x[row, j] * scale
    for j in range(t, size, THREADS):
        cuda.atomic.add(grad_weight, j, own[j])


def rms_norm_by_hand(x, weight, out, grad):
    gradients, blocks = (_fresh(x), torch.zeros_like(weight)), math.ceil(len(x) / ROWS_A_BLOCK)
    launch(_rms_norm_backward, blocks, THREADS, x, weight, grad, *gradients, shared_bytes=weight.nbytes)
    return gradients


def _tiles(rows, columns):
    return (math.ceil(columns / TILE), math.ceil(rows / TILE)), (TILE, TILE)


@op(outputs=lambda a, b: a.new_empty(len(a), b.shape[1]), grid=lambda a, b: _tiles(len(a), b.shape[1]))
@cuda.jit
def matmul(a, b, out):
    a_tile, b_tile = cuda.shared.array((TILE, TILE), a.dtype), cuda.shared.array((TILE, TILE), a.dtype)
    column, row = cuda.grid(2)
    tx, ty, depth, total = cuda.threadIdx.x, cuda.threadIdx.y, a.shape[1], ZERO
    for start in range(0, depth, TILE):
        a_tile[ty, tx] = a[row, start + tx] if row < len(a) and start + tx < depth else ZERO
        b_tile[ty, tx] = b[start + ty, column] if column < b.shape[1] and start + ty < depth else ZERO
        cuda.syncthreads()
        for k in range(TILE):
            total += a_tile[ty, k] * b_tile[k, tx]
        cuda.syncthreads()
    if row < len(a) and column < b.shape[1]:
        out[row, column] = total


def matmul_by_hand(a, b, out, grad):
    """The same kernel twice, on transposed copies."""
    return matmul(grad, b.T.contiguous()), matmul(a.T.contiguous(), grad)


def _bordered(costs):
    table = costs.new_full((len(costs), costs.shape[1] + 1, costs.shape[2] + 1), BORDER)
    table[:, 0, 0] = 0
    return table


@op(outputs=_bordered, grid=lambda costs: costs.shape[:2])
@cuda.jit
def soft_dtw(costs, table):
    """A block for each pair of sequences and a thread for each row, moving along the anti-diagonals."""
    pair, i = cuda.blockIdx.x, cuda.threadIdx.x
    for diagonal in range(costs.shape[1] + costs.shape[2] - 1):
        j = diagonal - i
        if 0 <= j < costs.shape[2]:
            a, b, c = table[pair, i, j], table[pair, i, j + 1], table[pair, i + 1, j]
            least = min(min(a, b), c)
            spread = math.log(math.exp(least - a) + math.exp(least - b) + math.exp(least - c))
            table[pair, i + 1, j + 1] = costs[pair, i, j] + least - spread
        cuda.syncthreads()


@cuda.jit
def _soft_dtw_backward(costs, table, grad, grad_costs):
    """Each cell gathers from the three that it feeds. A cell's gradient is also its cost's."""
    pair, i, (_, rows, columns) = cuda.blockIdx.x, cuda.threadIdx.x, costs.shape
    for diagonal in range(rows + columns - 2, -1, -1):
        j = diagonal - i
        if 0 <= j < columns:
            own, total = table[pair, i + 1, j + 1], grad[pair, i + 1, j + 1]
            if i + 1 < rows:
                share = math.exp(table[pair, i + 2, j + 1] - costs[pair, i + 1, j] - own)
                total += share * grad_costs[pair, i + 1, j]
            if j + 1 < columns:
                share = math.exp(table[pair, i + 1, j + 2] - costs[pair, i, j + 1] - own)
                total += share * grad_costs[pair, i, j + 1]
            if i + 1 < rows and j + 1 < columns:
                share = math.exp(table[pair, i + 2, j + 2] - costs[pair, i + 1, j + 1] - own)
                total += share * grad_costs[pair, i + 1, j + 1]
            grad_costs[pair, i, j] = total
        cuda.syncthreads()


def soft_dtw_by_hand(costs, table, grad):
    launch(_soft_dtw_backward, *costs.shape[:2], costs, table, grad, grad_costs := _fresh(costs))
    return (grad_costs,)


def soft_dtw_in_torch(costs):
    """One anti-diagonal at a time. Each is a row of `diagonals`, with `BORDER` outside the table."""
    pairs, rows, columns = costs.shape
    i = torch.arange(rows + 1, device=costs.device)
    border = costs.new_full((pairs, rows + 1), BORDER)
    j = torch.arange(rows + columns + 1, device=costs.device)[:, None] - i
    inside = (i > 0) & (j > 0) & (j <= columns)
    skewed = costs[:, (i - 1).clamp(min=0), (j - 1).clamp(0, columns - 1)].unbind(1)
    diagonals = [border.where(i > 0, 0), border]
    for cost, is_inside in zip(skewed[2:], inside[2:], strict=True):
        before = torch.stack([diagonals[-2].roll(1, 1), diagonals[-1].roll(1, 1), diagonals[-1]])
        diagonals.append((cost - (-before).logsumexp(0)).where(is_inside, BORDER))
    return torch.stack(diagonals, 1)[:, i[:, None] + torch.arange(columns + 1, device=i.device), i[:, None]]
