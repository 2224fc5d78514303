# mypy: allow-untyped-defs
"""Puzzles 1: threads that work alone. Maps, guards, grids, stencils and atomics."""

import torch
from numba import cuda

from labkit.lessons import budgets
from labkit.lessons.checks import EMPTY, ZEROS, InPlace, kernel_check
from labkit.lessons.pictures.threads import writers_figure
from labkit.lessons.task import Task


@cuda.jit
def mirror(x, out):
    i = cuda.threadIdx.x
    # begin solution
    out[i] = x[x.size - 1 - i]
    # end solution


def mirrored(x):
    return x.flip(0)


MIRROR = Task(
    name="p1-mirror",
    solution=mirror,
    specification=mirrored,
    check=kernel_check(
        lambda: [(1, n, torch.randn(n), EMPTY) for n in (9, 1, 14)],
        budget=[budgets.reads_each(1)],
        draw=lambda trace: trace.figure(),
    ),
    hints=[
        "Write what one thread does, with no loop. Thread i fills out[i].",
        "Thread 0 needs the last element, which is x[x.size - 1]. Thread 1 needs the one before.",
    ],
)


@cuda.jit
def changes(x, out):
    # begin solution
    i = cuda.grid(1)
    if i < out.size:
        out[i] = x[i + 1] - x[i]
    # end solution


def differences(x):
    return x[1:] - x[:-1]


CHANGES = Task(
    name="p1-changes",
    solution=changes,
    specification=differences,
    check=kernel_check(
        lambda: [((n + 6) // 8, 8, torch.randn(n), EMPTY) for n in (21, 2, 17)],
        budget=[budgets.reads_each(2)],
        draw=lambda trace: trace.figure(),
    ),
    hints=[
        "cuda.grid(1) is cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x: this thread's element of out.",
        "The last block has spare threads, which must do nothing. Is it x.size or out.size that counts them?",
    ],
)


@cuda.jit
def clip(x, limit, out):
    first, threads = cuda.grid(1), cuda.gridsize(1)
    # begin solution
    for i in range(first, x.size, threads):
        out[i] = min(max(x[i], -limit), limit)
    # end solution


def clipped(x, limit):
    return x.clamp(-limit, limit)


def _few_threads():
    for blocks, threads, n, limit in ((2, 16, 100, 0.5), (3, 4, 5, 1.0), (1, 7, 29, 0.25)):
        yield blocks, threads, torch.randn(n), limit, EMPTY


CLIP = Task(
    name="p1-clip",
    solution=clip,
    specification=clipped,
    check=kernel_check(
        _few_threads,
        budget=[budgets.writes_each(4), budgets.sectors(13, "store")],
        draw=lambda trace: writers_figure(trace, "out", 16, wrap=16),
    ),
    hints=[
        "Each thread needs a loop. min and max work in a kernel.",
        "Deal the elements out like cards: one to each thread, then round again.",
        "range(first, x.size, threads) gives this thread's elements, and is its guard too.",
    ],
)


@cuda.jit
def distances(towns, wells, out):
    # begin solution
    column, row = cuda.grid(2)
    if row < towns.size and column < wells.size:
        out[row, column] = abs(towns[row] - wells[column])
    # end solution


def distance_table(towns, wells):
    return (towns[:, None] - wells).abs()


def _blocks_over(rows, columns):
    return (columns + 3) // 4, (rows + 3) // 4


def _towns_and_wells():
    for rows, columns in ((6, 10), (9, 1), (4, 4)):
        yield _blocks_over(rows, columns), (4, 4), torch.randn(rows), torch.randn(columns), EMPTY


DISTANCES = Task(
    name="p1-distances",
    solution=distances,
    specification=distance_table,
    check=kernel_check(
        _towns_and_wells, budget=[budgets.reads_each(2)], draw=lambda trace: writers_figure(trace, "out", 16)
    ),
    hints=[
        "cuda.grid(2) gives x and then y. x runs along a row, so it is the column.",
        "Both axes were rounded up to whole blocks, so each needs a guard.",
    ],
)


@cuda.jit
def spread(heat, out):
    c, r = cuda.grid(2)
    rows, columns = heat.shape
    if r < rows and c < columns:
        # begin solution
        above, below = max(r - 1, 0), min(r + 1, rows - 1)
        left, right = max(c - 1, 0), min(c + 1, columns - 1)
        total = heat[above, c] + heat[below, c]
        total += heat[r, left] + heat[r, right]
        out[r, c] = total / 4
        # end solution


def mean_of_neighbours(heat):
    edged = torch.nn.functional.pad(heat[None], (1, 1, 1, 1), "replicate")[0]
    return (edged[:-2, 1:-1] + edged[2:, 1:-1] + edged[1:-1, :-2] + edged[1:-1, 2:]) / 4


SPREAD = Task(
    name="p1-spread",
    solution=spread,
    specification=mean_of_neighbours,
    check=kernel_check(
        lambda: [
            (_blocks_over(*size), (4, 4), torch.randn(size), EMPTY) for size in ((6, 10), (1, 5), (7, 3))
        ],
        budget=[budgets.reads_each(5)],
        draw=lambda trace: trace.thread_figure(0, 26, 85),
    ),
    hints=[
        "Work out the neighbours' rows and columns first, and keep them on the plate.",
        "The row above is max(r - 1, 0). On the top edge that is the cell itself, as wanted.",
    ],
)


@cuda.jit
def flip(x):
    i = cuda.grid(1)
    # begin solution
    if i < x.size // 2:
        j = x.size - 1 - i
        x[i], x[j] = x[j], x[i]
    # end solution


FLIP = Task(
    name="p1-flip",
    solution=flip,
    specification=mirrored,
    check=kernel_check(
        lambda: [((n + 3) // 4, 4, InPlace(torch.randn(n))) for n in (15, 1, 8)],
        budget=[budgets.writes_each(2)],
        draw=lambda trace: trace.figure(),
    ),
    hints=[
        "If one thread reads an element and another writes it, the result depends on who comes first.",
        "So let one thread own both ends of a pair, and swap them.",
        "There are only x.size // 2 pairs. The other threads must do nothing.",
    ],
)


@cuda.jit
def bills(baskets, prices, out):
    row = cuda.grid(1)
    # begin solution
    if row < out.size:
        total = 0.0
        for k in range(prices.size):
            total += baskets[row, k] * prices[k]
        out[row] = total
    # end solution


def matrix_times_vector(baskets, prices):
    return baskets @ prices


def _baskets():
    for rows, goods in ((6, 9), (1, 1), (13, 4)):
        yield (rows + 3) // 4, 4, torch.rand(rows, goods), torch.rand(goods), EMPTY


BILLS = Task(
    name="p1-bills",
    solution=bills,
    specification=matrix_times_vector,
    check=kernel_check(
        _baskets,
        budget=[budgets.reads_each(18), budgets.writes_each(1)],
        draw=lambda trace: trace.thread_figure(2),
    ),
    hints=[
        "A thread loops over the goods in its own row. out starts as garbage, so do not add to it.",
        "Keep the sum in a variable, which lives in a register. Store it once, after the loop.",
    ],
)


@cuda.jit
def tally(x, counts):
    i = cuda.grid(1)
    # begin solution
    if i < x.size and 0 <= x[i] < counts.size:
        cuda.atomic.add(counts, int(x[i]), 1)
    # end solution


def six_bins(x):
    return torch.stack([((low <= x) & (x < low + 1)).sum() for low in range(6)]).int()


def _readings():
    for n in (22, 4, 45):
        x = 8 * torch.rand(n) - 1
        x[:3] = torch.tensor([-0.5, 0, 6])
        yield (n + 7) // 8, 8, x, ZEROS


TALLY = Task(
    name="p1-tally",
    solution=tally,
    specification=six_bins,
    check=kernel_check(
        _readings, budget=[budgets.reads_each(3), budgets.writes_each(1)], draw=lambda trace: trace.figure()
    ),
    hints=[
        "counts[b] += 1 is a read and then a write. "
        "Two threads can read the same count, and one vote is lost.",
        "cuda.atomic.add(counts, b, 1) does both in one step. It takes the array and the index apart.",
        "Test the value before you make it a bin: int(-0.5) is 0.",
    ],
)

TASKS = [MIRROR, CHANGES, CLIP, DISTANCES, SPREAD, FLIP, BILLS, TALLY]
