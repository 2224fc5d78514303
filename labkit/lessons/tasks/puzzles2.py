# mypy: allow-untyped-defs
"""Puzzles 2: threads that cooperate, through barriers, shared memory and warp votes."""

import math

import numpy as np
import torch
from numba import cuda

from labkit.lessons import budgets
from labkit.lessons.checks import EMPTY, ZEROS, InPlace, kernel_check
from labkit.lessons.pictures.threads import rounds_figure, writers_figure
from labkit.lessons.task import Task


@cuda.jit
def rotate(x, shift):
    t = cuda.threadIdx.x
    # begin solution
    value = x[t]
    cuda.syncthreads()
    x[(t + shift) % x.size] = value
    # end solution


def rolled(x, shift):
    return x.roll(shift)


ROTATE = Task(
    name="p2-rotate",
    solution=rotate,
    specification=rolled,
    check=kernel_check(
        lambda: [(1, n, InPlace(torch.randn(n)), shift) for n, shift in ((12, 3), (1, 0), (70, 41))],
        budget=[budgets.reads_each(1), budgets.barriers(1)],
        draw=lambda trace: rounds_figure(trace, 12, ("x",)),
    ),
    hints=[
        "Nobody may write until everybody has read.",
        "Read x[t] into a variable, wait at cuda.syncthreads(), and then store it at (t + shift) % x.size.",
    ],
)


@cuda.jit
def places(scores, out):
    row, t = cuda.blockIdx.x, cuda.threadIdx.x
    players = scores.shape[1]
    tile = cuda.shared.array(16, np.float32)
    # begin solution
    if t < players:
        tile[t] = scores[row, t]
    cuda.syncthreads()
    if t < players:
        place = 1
        for k in range(players):
            place += tile[k] > tile[t]
        out[row, t] = place
    # end solution


def one_more_than_those_ahead(scores):
    return 1 + (scores[:, None, :] > scores[:, :, None]).sum(2)


PLACES = Task(
    name="p2-places",
    solution=places,
    specification=one_more_than_those_ahead,
    check=kernel_check(
        lambda: [(size[0], 16, torch.randint(9, size).float(), EMPTY) for size in ((3, 13), (1, 1), (2, 16))],
        budget=[budgets.reads_each(1)],
        draw=lambda trace: trace.thread_figure(20),
    ),
    hints=[
        "Each thread copies one score into tile. After a barrier, all of them can read the whole row there.",
        "Guard the copying and the counting, and leave the barrier outside both guards.",
        "Count only the first `players` cells: the rest of tile was never set.",
    ],
)


@cuda.jit
def windows(x, out):
    i, t = cuda.grid(1), cuda.threadIdx.x
    tile = cuda.shared.array(16 + 4, np.float32)
    # begin solution
    if i < x.size:
        tile[t] = x[i]
    if t < 4 and i + 16 < x.size:
        tile[t + 16] = x[i + 16]
    cuda.syncthreads()
    if i < out.size:
        total = np.float32(0)
        for k in range(5):
            total += tile[t + k]
        out[i] = total
    # end solution


def sums_of_five(x):
    return x.unfold(0, 5, 1).sum(1)


WINDOWS = Task(
    name="p2-windows",
    solution=windows,
    specification=sums_of_five,
    check=kernel_check(
        lambda: [((n + 11) // 16, 16, torch.randn(n), EMPTY) for n in (45, 5, 36, 19)],
        budget=[budgets.reads(60)],
        draw=lambda trace: trace.thread_figure(1, 14),
    ),
    hints=[
        "A block's 16 sums need 20 values. Thread t loads tile[t], and four threads load one more each.",
        "Threads 0 to 3 can load tile[t + 16] from x[i + 16], if x is that long.",
        "A thread with no sum of its own may still have a value to load. "
        "Guard loads by x.size, not out.size.",
    ],
)


@cuda.jit
def peaks(x, out):
    i, t = cuda.grid(1), cuda.threadIdx.x
    tile = cuda.shared.array(16, np.float32)
    # begin solution
    tile[t] = x[i] if i < x.size else -math.inf
    for half in (8, 4, 2, 1):
        cuda.syncthreads()
        if t < half:
            tile[t] = max(tile[t], tile[t + half])
    if t == 0:
        out[cuda.blockIdx.x] = tile[0]
    # end solution


def highest_of_each_sixteen(x):
    return torch.stack([part.max() for part in x.split(16)])


PEAKS = Task(
    name="p2-peaks",
    solution=peaks,
    specification=highest_of_each_sixteen,
    check=kernel_check(
        lambda: [((n + 15) // 16, 16, torch.randn(n) - 9, EMPTY) for n in (43, 1, 320)],
        budget=[
            budgets.reads_each(1),
            budgets.shared_reads_each(13),
            budgets.atomics(0),
            budgets.atomics(0, "shared"),
        ],
        draw=lambda trace: rounds_figure(trace, 16),
    ),
    hints=[
        "Hold a knockout: 8 threads each keep the larger of two cells, then 4 do, then 2, then 1.",
        "In the round with `half` players, thread t < half compares tile[t] with tile[t + half]. "
        "Put a barrier "
        "between rounds, where every thread reaches it.",
        "Spare threads must fill their cell with something that always loses: -math.inf, not 0.",
    ],
)


@cuda.jit
def balances(payments, out):
    t = cuda.threadIdx.x
    tile = cuda.shared.array(16, np.float32)
    tile[t] = payments[t] if t < payments.size else 0
    # begin solution
    for reach in (1, 2, 4, 8):
        cuda.syncthreads()
        earlier = tile[t - reach] if t >= reach else 0
        cuda.syncthreads()
        tile[t] += earlier
    # end solution
    if t < out.size:
        out[t] = tile[t]


def running_sum(payments):
    return payments.cumsum(0)


BALANCES = Task(
    name="p2-balances",
    solution=balances,
    specification=running_sum,
    check=kernel_check(
        lambda: [(1, 16, torch.randn(n), EMPTY) for n in (16, 1, 11)],
        budget=[budgets.shared_reads_each(15), budgets.barriers(9)],
        draw=lambda trace: rounds_figure(trace, 16),
    ),
    hints=[
        "Let every cell add the one before it: each now covers 2 payments. "
        "Add the cell 2 before: each covers 4.",
        "So there are four rounds, which reach back 1, 2, 4 and 8 cells. "
        "A thread with t < reach adds nothing.",
        "As in p2-rotate, a round reads, waits and writes. It must also wait before the next round reads.",
    ],
)


@cuda.jit
def census(labels, counts):
    i, t = cuda.grid(1), cuda.threadIdx.x
    ours = cuda.shared.array(4, np.int32)
    # begin solution
    if t < 4:
        ours[t] = 0
    cuda.syncthreads()
    if i < labels.size:
        cuda.atomic.add(ours, labels[i], 1)
    cuda.syncthreads()
    if t < 4:
        cuda.atomic.add(counts, t, ours[t])
    # end solution


def four_counts(labels):
    return labels.bincount(minlength=4).int()


CENSUS = Task(
    name="p2-census",
    solution=census,
    specification=four_counts,
    check=kernel_check(
        lambda: [((n + 15) // 16, 16, torch.randint(4, (n,)), ZEROS) for n in (45, 2, 17)],
        budget=[budgets.reads_each(1), budgets.atomics(12)],
        draw=lambda trace: trace.figure(*trace.shared, "counts"),
    ),
    hints=[
        "There are three stages, with a barrier between each two: clear `ours`, count into it, hand it in.",
        "Shared memory does not start at zero. "
        "Threads 0 to 3 can each clear a bin, and later hand that bin in.",
        "Both additions need cuda.atomic.add: threads share `ours`, and blocks share `counts`.",
    ],
)


@cuda.jit
def matmul(a, b, out):
    c, r = cuda.grid(2)
    x, y = cuda.threadIdx.x, cuda.threadIdx.y
    rows, inner, columns = a.shape[0], a.shape[1], b.shape[1]
    left = cuda.shared.array((4, 4), np.float32)
    right = cuda.shared.array((4, 4), np.float32)
    total = np.float32(0)
    for start in range(0, inner, 4):
        k_a, k_b = start + x, start + y  # A column of a, a row of b.
        # begin solution
        left[y, x] = a[r, k_a] if r < rows and k_a < inner else 0
        right[y, x] = b[k_b, c] if k_b < inner and c < columns else 0
        cuda.syncthreads()
        for k in range(4):
            total += left[y, k] * right[k, x]
        cuda.syncthreads()  # Nobody refills a tile that is in use.
        # end solution
    if r < rows and c < columns:
        out[r, c] = total


def product(a, b):
    return a @ b


def _matrices():
    for rows, inner, columns in ((6, 10, 7), (1, 1, 1), (9, 4, 2)):
        blocks = (columns + 3) // 4, (rows + 3) // 4
        yield blocks, (4, 4), torch.randn(rows, inner), torch.randn(inner, columns), EMPTY


MATMUL = Task(
    name="p2-matmul",
    solution=matmul,
    specification=product,
    check=kernel_check(_matrices, budget=[budgets.reads_each(6)], draw=lambda trace: trace.thread_figure(6)),
    hints=[
        "In each turn a thread loads left[y, x] from a[r, k_a], and right[y, x] from b[k_b, c].",
        "Where that lies outside the matrix, store 0. A thread with no output may still have a cell to load.",
        "After a barrier, add left[y, k] * right[k, x] for k in range(4). Wait again before the next turn.",
    ],
)


@cuda.jit
def close_up(x, out):
    row, lane = cuda.blockIdx.x, cuda.laneid
    value = x[row, lane] if lane < x.shape[1] else 0
    # begin solution
    votes = cuda.ballot_sync(0xFFFFFFFF, value > 0)
    if value > 0:
        before = votes & ((1 << lane) - 1)
        out[row, cuda.popc(before)] = value
    # end solution


def positives_first(x):
    out = torch.zeros_like(x)
    for row, target in zip(x, out, strict=True):
        target[: (row > 0).sum()] = row[row > 0]
    return out


def _queues():
    for rows, width in ((3, 20), (1, 1), (4, 32)):
        x = torch.randn(rows, width)
        x[0, width // 2], x[-1, -1] = 0, 1
        yield rows, 32, x, ZEROS


CLOSE_UP = Task(
    name="p2-close-up",
    solution=close_up,
    specification=positives_first,
    check=kernel_check(
        _queues,
        budget=[budgets.reads_each(1), budgets.shared_arrays(0), budgets.barriers(0)],
        draw=lambda trace: writers_figure(trace, "out", 32),
    ),
    hints=[
        "A value's new place is the number of lanes below it that keep theirs.",
        "Every lane must vote, so call cuda.ballot_sync(0xFFFFFFFF, value > 0) outside any `if`.",
        "(1 << lane) - 1 has a bit for each lower lane. "
        "Combine it with the votes by &, and count with cuda.popc.",
    ],
)

TASKS = [ROTATE, PLACES, WINDOWS, PEAKS, BALANCES, CENSUS, MATMUL, CLOSE_UP]
