# mypy: allow-untyped-defs
"""Exercises of lesson 8: a missing barrier, a bank conflict, a scan by shuffles and a softmax's backward."""

import numpy as np
import torch
from numba import cuda

import labkit
from labkit.lessons import budgets
from labkit.lessons.checks import EMPTY, digits, kernel_check
from labkit.lessons.pictures.threads import rounds_figure, writers_figure
from labkit.lessons.task import Task, Wrong


@cuda.jit(device=True)
def sum_of_eight(value):
    t = cuda.threadIdx.x
    tile = cuda.shared.array(8, np.float64)
    tile[t] = value
    for half in (4, 2, 1):
        cuda.syncthreads()
        if t < half:
            tile[t] += tile[t + half]
    cuda.syncthreads()
    total = tile[0]
    cuda.syncthreads()
    return total


@cuda.jit
def standardise(x, out):
    row, t = cuda.blockIdx.x, cuda.threadIdx.x
    value = np.float64(x[row, t])
    value -= sum_of_eight(value) / 8
    out[row, t] = value / (sum_of_eight(value**2) / 8) ** 0.5


def standard_scores(x):
    return (x - x.mean(1, keepdim=True)) / x.std(1, correction=0, keepdim=True)


_READ = "total = tile[0]\n    cuda.syncthreads()"
TWICE = Task(
    name="08-twice",
    solution=(sum_of_eight, standardise),
    specification=standard_scores,
    check=kernel_check(
        lambda: [(rows, 8, digits(rows, 8), EMPTY) for rows in (1, 3)],
        draw=lambda trace: rounds_figure(trace, 8),
    ),
    given=Wrong(_READ, "total = tile[0]", "race"),
    hints=[
        "Both calls use the same tile. What is the last thing that one call does to it, and the first?",
        "Thread 0 can start the second call and overwrite tile[0] before the others have read the total.",
        "Add a barrier after the total has been read.",
    ],
)


@cuda.jit
def moments(x, out):
    t = cuda.threadIdx.x
    tile = cuda.shared.array((2, 64), np.float32)
    sums, squares = tile[0], tile[1]
    value = x[t] if t < x.size else 0
    sums[t], squares[t] = value, value * value
    for half in (32, 16, 8, 4, 2, 1):
        cuda.syncthreads()
        if t < half:
            sums[t] += sums[t + half]
            squares[t] += squares[t + half]
    if t == 0:
        out[0], out[1] = sums[0], squares[0]


def sum_and_sum_of_squares(x):
    return torch.stack([x.sum(), x.square().sum()])


BANKS = Task(
    name="08-banks",
    solution=moments,
    specification=sum_and_sum_of_squares,
    check=kernel_check(
        lambda: [(1, 64, digits(n), EMPTY) for n in (64, 1, 37)],
        budget=[budgets.reads_each(1), budgets.bank_conflicts(0)],
        draw=lambda trace: trace.banks.figure(kind="store"),
    ),
    given=Wrong(("(2, 64)", "tile[0], tile[1]"), ("(64, 2)", "tile[:, 0], tile[:, 1]"), "bank conflicts"),
    hints=[
        "sums[t] is word 2 * t of the tile, so lanes 0 and 16 meet in bank 0, and half the banks stand idle.",
        "Lay the tile out so that neighbouring sums are neighbouring words. Two lines change.",
    ],
)


@cuda.jit
def running_sums(x, out):
    lane = cuda.laneid
    value = x[lane] if lane < x.size else np.float32(0)
    # begin solution
    for reach in (1, 2, 4, 8, 16):
        earlier = cuda.shfl_up_sync(0xFFFFFFFF, value, reach)
        if lane >= reach:
            value += earlier
    # end solution
    if lane < out.size:
        out[lane] = value


def cumulative_sum(x):
    return x.cumsum(0)


SCAN = Task(
    name="08-scan",
    solution=running_sums,
    specification=cumulative_sum,
    check=kernel_check(
        lambda: [(1, 32, torch.randn(n), EMPTY) for n in (32, 1, 19)],
        budget=[budgets.reads_each(1), budgets.shared_arrays(0), budgets.barriers(0)],
    ),
    hints=[
        "Add the value from 1 lane below: each lane now covers 2 elements. "
        "From 2 lanes below: each covers 4.",
        "So reach back 1, 2, 4, 8 and 16 lanes. "
        "Every lane must call the shuffle, even one that adds nothing.",
        "A lane with nobody that far below gets its own value back. Add only if lane >= reach.",
    ],
)


@cuda.jit(device=True)
def block_sum(value):
    """Stands in for the notebook's own."""
    for distance in (16, 8, 4, 2, 1):
        value += cuda.shfl_xor_sync(0xFFFFFFFF, value, distance)
    of_warps = cuda.shared.array(4, np.float64)
    if cuda.laneid == 0:
        of_warps[cuda.threadIdx.x // 32] = value
    cuda.syncthreads()
    total = of_warps[0] + of_warps[1] + of_warps[2] + of_warps[3]
    cuda.syncthreads()
    return total


@cuda.jit
def softmax_backward(y, grad, offsets, grad_x):
    segment, t = cuda.blockIdx.x, cuda.threadIdx.x
    start, end = offsets[segment], offsets[segment + 1]
    # begin solution
    total = 0.0
    for i in range(start + t, end, cuda.blockDim.x):
        total += y[i] * grad[i]
    total = block_sum(total)
    for i in range(start + t, end, cuda.blockDim.x):
        grad_x[i] = y[i] * (grad[i] - total)
    # end solution


def backward_in_a_loop(y, grad, offsets):
    lengths = offsets.diff().tolist()
    return torch.cat([p * (g - p @ g) for p, g in zip(y.split(lengths), grad.split(lengths), strict=True)])


def _segments():
    for lengths in ((5, 140, 0, 15), (2, 3), (128, 129)):
        offsets = labkit.offsets_from_lengths(torch.tensor(lengths))
        y = torch.cat([torch.randn(length).softmax(0) for length in lengths])
        yield len(lengths), 128, y, torch.randn(len(y)), offsets, EMPTY


BACKWARD = Task(
    name="08-backward",
    solution=softmax_backward,
    specification=backward_in_a_loop,
    check=kernel_check(
        _segments, budget=[budgets.reads_each(30)], draw=lambda trace: writers_figure(trace, "grad_x", 128)
    ),
    hints=[
        "It has the shape of the forward kernel: a loop that adds up, a reduction, and a loop that writes.",
        "Each thread adds y[i] * grad[i] over range(start + t, end, cuda.blockDim.x).",
        "Call block_sum once, outside the loops, so that every thread reaches it.",
    ],
)

TASKS = [TWICE, BANKS, SCAN, BACKWARD]
