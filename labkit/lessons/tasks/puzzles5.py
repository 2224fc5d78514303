# mypy: allow-untyped-defs
"""Puzzles 5: code that passed its author's one test, and has a bug to find."""

import numpy as np
import torch
from numba import cuda
from torch.func import grad

from labkit.lessons import budgets
from labkit.lessons.checks import EMPTY, ZEROS, digits, function_check, kernel_check
from labkit.lessons.pictures.threads import rounds_figure, writers_figure
from labkit.lessons.task import Task, Wrong
from labkit.lessons.torch_work import with_budget


@cuda.jit
def pack(image, out):
    c, r = cuda.grid(2)
    rows, columns = image.shape
    if r < rows and c < columns:
        out[r * columns + c] = image[r, c]


def flattened(image):
    return image.flatten()


PACK = Task(
    name="p5-pack",
    solution=pack,
    specification=flattened,
    check=kernel_check(
        lambda: [((2, 2), (4, 4), digits(*size), EMPTY) for size in ((5, 7), (8, 5), (1, 1))],
        budget=[budgets.writes_each(1)],
        draw=lambda trace: writers_figure(trace, "out", 16, wrap=7),
    ),
    given=Wrong("r * columns", "r * rows", "race"),
    hints=[
        "Some elements have two writers, and those at the end have none. The rows overlap.",
        "How far apart in out should two rows begin? On a square image, you cannot tell.",
    ],
)


@cuda.jit
def block_sums(x, out):
    i, t = cuda.grid(1), cuda.threadIdx.x
    tile = cuda.shared.array(8, np.float32)
    tile[t] = x[i] if i < x.size else 0
    for half in (4, 2, 1):
        cuda.syncthreads()
        if t < half:
            tile[t] += tile[t + half]
    if t == 0:
        out[cuda.blockIdx.x] = tile[0]


def sum_of_each_eight(x):
    return torch.stack([part.sum() for part in x.split(8)])


_FILL = "tile[t] = x[i] if i < x.size else 0"
BLOCK_SUMS = Task(
    name="p5-block-sums",
    solution=block_sums,
    specification=sum_of_each_eight,
    check=kernel_check(
        lambda: [((n + 7) // 8, 8, digits(n), EMPTY) for n in (21, 1, 16)],
        budget=[budgets.reads_each(1), budgets.shared_reads_each(7)],
        draw=lambda trace: rounds_figure(trace, 8),
    ),
    given=Wrong(_FILL, "if i >= x.size:\n        return\n    tile[t] = x[i]", "uninitialised"),
    hints=[
        "The line that the tracer quotes is sound. Who should have set the cell that it reads?",
        "A spare thread has no element of x, but it still has a cell of tile. Let it stay, and store a 0.",
    ],
)


@cuda.jit
def count_above(x, limit, count):
    i = cuda.grid(1)
    if i < x.size and x[i] > limit:
        cuda.atomic.add(count, 0, 1)


def how_many_above(x, limit):
    return (x > limit).sum()[None]


COUNT = Task(
    name="p5-count",
    solution=count_above,
    specification=how_many_above,
    check=kernel_check(
        lambda: [((n + 7) // 8, 8, digits(n), 4.0, ZEROS) for n in (22, 3)],
        budget=[budgets.reads_each(1)],
        draw=lambda trace: trace.figure(),
    ),
    given=Wrong(
        "    if i < x.size",
        "    if i == 0:\n        count[0] = 0\n    cuda.syncthreads()\n    if i < x.size",
        "race",
    ),
    hints=[
        "Which blocks are the two racing threads in? Whom does cuda.syncthreads() wait for?",
        "Another block may have counted before thread 0 clears the count, and no barrier here can stop that.",
        "Clearing belongs before the launch, and the caller has done it. Take it out.",
    ],
)


@cuda.jit
def shares(x, out):
    row, t = cuda.blockIdx.x, cuda.threadIdx.x
    tile = cuda.shared.array(8, np.float32)
    value = x[row, t]
    tile[t] = value
    for half in (4, 2, 1):
        cuda.syncthreads()
        if t < half:
            tile[t] += tile[t + half]
    cuda.syncthreads()
    out[row, t] = value / tile[0]


def share_of_each_row(x):
    return x / x.sum(1, keepdim=True)


_ROUND = "cuda.syncthreads()\n        if t < half:"
SHARES = Task(
    name="p5-shares",
    solution=shares,
    specification=share_of_each_row,
    check=kernel_check(
        lambda: [(rows, 8, digits(rows, 8), EMPTY) for rows in (2, 5)],
        budget=[budgets.reads_each(1), budgets.shared_reads_each(7)],
        draw=lambda trace: rounds_figure(trace, 8),
    ),
    given=Wrong(_ROUND, "if t < half:\n            cuda.syncthreads()", "barrier"),
    hints=[
        "A barrier opens when the whole block has reached that very line. "
        "Do threads 4 to 7 ever reach the first?",
        "Idle threads must wait too. Move the barrier out of the `if`, and keep it in the loop.",
    ],
)


@cuda.jit
def crowding(x, out):
    i, t = cuda.grid(1), cuda.threadIdx.x
    tile = cuda.shared.array(8, np.float32)
    mine = x[min(i, x.size - 1)]
    near = 0
    for start in range(0, x.size, 8):
        if start + t < x.size:
            tile[t] = x[start + t]
        cuda.syncthreads()
        for k in range(min(8, x.size - start)):
            near += abs(tile[k] - mine) <= 1
        cuda.syncthreads()
    if i < x.size:
        out[i] = near


def how_many_within_one(x):
    return ((x[:, None] - x).abs() <= 1).sum(1)


_WAIT = "<= 1\n        cuda.syncthreads()"
CROWDING = Task(
    name="p5-crowding",
    solution=crowding,
    specification=how_many_within_one,
    check=kernel_check(
        lambda: [((n + 7) // 8, 8, digits(n), EMPTY) for n in (21, 3, 16)],
        budget=[budgets.reads_each(4), budgets.barriers(6)],
        draw=lambda trace: trace.thread_figure(2),
    ),
    given=Wrong(_WAIT, "<= 1", "race"),
    hints=[
        "There is a barrier between the write and the read. What lies between the read and the next write?",
        "A quick thread goes round the loop and refills the tile while a slow one still counts. "
        "Wait once more.",
    ],
)


def total_distance(points):
    gaps = points[:, None] - points
    return gaps.norm(dim=2).sum()


def over_distinct_pairs(points):
    return sum((p - q).square().sum().sqrt() for p in points for q in points if not p.equal(q))


def _points():
    points = digits(6, 2)
    points[4] = points[1]
    return (points,)


_NORM = "gaps.norm(dim=2)"
DISTANCE = Task(
    name="p5-distance",
    solution=total_distance,
    specification=over_distinct_pairs,
    check=with_budget(
        function_check(lambda: [_points(), (torch.randn(9, 3) / 1000,)], gradients=True),
        _points,
        [budgets.operations(40)],
        through=grad,
    ),
    given=Wrong(_NORM, "gaps.square().sum(2).sqrt()", "the gradient of points"),
    hints=[
        "The first NaN comes in backward. What is the slope of sqrt at a point's distance from itself?",
        "Masking the result is too late, since 0 * inf is NaN. "
        "And two points may coincide off the diagonal too.",
        "Keep zeros out of sqrt with torch.where or clamp. Or use norm, whose backward gives 0 at 0.",
    ],
)

TASKS = [PACK, BLOCK_SUMS, COUNT, SHARES, CROWDING, DISTANCE]
