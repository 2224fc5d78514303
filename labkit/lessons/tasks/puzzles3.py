# mypy: allow-untyped-defs
"""Puzzles 3: memory traffic and precision. Sectors, banks, paired loads and accumulators."""

import functools
import math

import numpy as np
import torch
from numba import cuda, float32

import labkit
from labkit.base.numba_internals.functions import python_function
from labkit.lessons import budgets
from labkit.lessons.arithmetic import in_float32
from labkit.lessons.checks import EMPTY, ZEROS, all_of, kernel_check, require, require_close, show_picture
from labkit.lessons.task import Task, Wrong


@cuda.jit
def negative(image, out):
    column, row = cuda.grid(2)
    if row < image.shape[0] and column < image.shape[1]:
        out[row, column] = 1 - image[row, column]


def one_minus(image):
    return 1 - image


SIDEWAYS = Task(
    name="p3-sideways",
    solution=negative,
    specification=one_minus,
    check=kernel_check(
        lambda: [((2, 2), (16, 16), torch.rand(size), EMPTY) for size in ((20, 24), (31, 3), (1, 17))],
        budget=[budgets.sectors(60, "load"), budgets.sectors(60, "store")],
        draw=lambda trace: trace.sectors.figure(kind="load"),
    ),
    given=Wrong("column, row =", "row, column =", "sectors read: 240"),
    hints=[
        "Neighbouring lanes differ in x, the first number from cuda.grid(2).",
        "Neighbours in memory differ in the last index. Make x the column.",
    ],
)


@cuda.jit
def momenta(particles, out):
    i = cuda.grid(1)
    if i < out.size:
        out[i] = particles[i, 3] * particles[i, 6]


def rearrange(particles):
    # begin solution
    return particles.T.contiguous().T
    # end solution


def unchanged(particles):
    return particles


@functools.cache
def _momenta_as_in_the_cell():
    """So that the picture quotes the line number that the learner sees."""
    return LAYOUT.answer_from(LAYOUT.stub_source).__globals__["momenta"]


def _check_layout(answer, specification):
    for count in (5, 64):
        particles = torch.randn(count, 8)
        arranged = answer(particles.clone())
        require_close("the result", arranged, specification(particles), rtol=0, atol=0)
    trace = labkit.trace(_momenta_as_in_the_cell(), 2, 32, arranged, torch.empty(count))
    show_picture(lambda: trace.sectors.figure(kind="load"))
    budgets.require_within([budgets.sectors(16, "load")], trace)


LAYOUT = Task(
    name="p3-layout",
    solution=(momenta, rearrange),
    specification=unchanged,
    check=_check_layout,
    hints=[
        "A warp reads one column of 32 particles. "
        "Those must be neighbours in memory: strides (1, N), not (8, 1).",
        ".T only swaps the strides. .contiguous() is what moves the data.",
        "Transpose, make that contiguous, and transpose back.",
    ],
)


@cuda.jit
def side(samples, out):
    i = cuda.grid(1)
    words = samples.view(np.int32)
    if i < out.size:
        # begin solution
        word = words[i]
        out[i] = np.int16(word) - (word >> 16)
        # end solution


def left_minus_right(samples):
    return samples[0::2].int() - samples[1::2].int()


def _sounds():
    for n in (64, 1, 37):
        yield (n + 31) // 32, 32, torch.randint(-(2**15), 2**15, (2 * n,), dtype=torch.int16), EMPTY


PAIRS = Task(
    name="p3-pairs",
    solution=side,
    specification=left_minus_right,
    check=kernel_check(
        _sounds,
        budget=[budgets.reads_each(1)],
        draw=lambda trace: trace.sectors.figure(kind="load"),
    ),
    hints=[
        "Read words[i] into a variable, once. word >> 16 is the high half, with its sign.",
        "word & 0xFFFF is the low half, but is never negative. np.int16(word) keeps the sign.",
    ],
)


@cuda.jit
def transpose(a, out):
    x, y = cuda.threadIdx.x, cuda.threadIdx.y
    top, left = 8 * cuda.blockIdx.y, 8 * cuda.blockIdx.x
    rows, columns = a.shape
    tile = cuda.shared.array((8, 8), np.float32)
    # begin solution
    if top + y < rows and left + x < columns:
        tile[y, x] = a[top + y, left + x]
    cuda.syncthreads()
    if left + y < columns and top + x < rows:
        out[left + y, top + x] = tile[x, y]
    # end solution


def transposed(a):
    return a.T


def _oblongs():
    for rows, columns in ((8, 16), (19, 5), (3, 11)):
        yield ((columns + 7) // 8, (rows + 7) // 8), (8, 8), torch.randn(rows, columns), EMPTY


TRANSPOSE = Task(
    name="p3-transpose",
    solution=transpose,
    specification=transposed,
    check=kernel_check(
        _oblongs,
        budget=[budgets.sectors(16, "load"), budgets.sectors(16, "store")],
        draw=lambda trace: trace.thread_figure(*range(8)),
    ),
    hints=[
        "Both global accesses must have x in their last index. Only the tile is read the other way round.",
        "Load tile[y, x] from a[top + y, left + x]. In out, this block's corner is at [left, top].",
        "After a barrier, out[left + y, top + x] = tile[x, y]. "
        "That is another element, so it needs its own guard.",
    ],
)


@cuda.jit
def row_sums(a, out):
    t = cuda.threadIdx.x
    tile = cuda.shared.array((32, 33), np.float32)
    for row in range(out.size):
        tile[row, t] = a[row, t]
    cuda.syncthreads()
    if t < out.size:
        total = np.float32(0)
        for k in range(32):
            total += tile[t, k]
        out[t] = total


def sum_of_each_row(a):
    return a.sum(1)


BANKS = Task(
    name="p3-banks",
    solution=row_sums,
    specification=sum_of_each_row,
    check=kernel_check(
        lambda: [(1, 32, torch.randn(rows, 32), EMPTY) for rows in (32, 1, 13)],
        budget=[budgets.sectors(128, "load"), budgets.bank_conflicts(0)],
        draw=lambda trace: trace.banks.figure(kind="load"),
    ),
    given=Wrong("(32, 33)", "(32, 32)", "bank conflicts: 992"),
    hints=[
        "tile[t, k] is word 32 * t + k, so its bank is k, whatever t is. All 32 lanes queue at one bank.",
        "Make each row start one bank further on than the row above. "
        "Or let each lane start at another column.",
        "One unused column does it: a tile of shape (32, 33).",
    ],
)


@cuda.jit
def rainfall(days, out):
    station = cuda.grid(1)
    if station < out.size:
        total = np.float32(0)
        for k in range(days.shape[1]):
            total += np.float32(days[station, k])
        out[station] = total


def sum_in_float64(days):
    return days.double().sum(1).half()


def _storm_then_drizzle():
    for stations, count in ((4, 25), (9, 2), (1, 300)):
        days = torch.randint(1, 4, (stations, count)) / 4
        days[:, 0] = 2048
        yield (stations + 7) // 8, 8, days.half(), ZEROS


RAINFALL = Task(
    name="p3-rainfall",
    solution=rainfall,
    specification=sum_in_float64,
    check=kernel_check(
        _storm_then_drizzle, budget=[budgets.writes_each(1)], draw=lambda trace: trace.thread_figure(0)
    ),
    given=Wrong(
        (
            "        total = np.float32(0)\n",
            "total += np.float32(days[station, k])\n        out[station] = total",
        ),
        ("", "out[station] += days[station, k]"),
        "got 2048",
    ),
    hints=[
        "float16 has 11 significant bits. The next value after 2048 is 2050, so 2048 + 0.75 is 2048 again.",
        "Add up in a variable that starts as np.float32(0), and round to float16 once, when you store it.",
    ],
)


def _check_in_float32(rows, rtol, budget):
    """For a device function of one float32 row, which must compute nothing in float64."""

    def check(answer, specification):
        require(python_function(answer), "Put @cuda.jit(device=True) above the function.")

        @cuda.jit
        def each_row(x, out):
            row = cuda.grid(1)
            if row < out.size:
                out[row] = answer(x[row])

        kernel_check(lambda: [(1, 8, x, EMPTY) for x in rows()], rtol=rtol, budget=budget)(
            each_row, specification
        )

    return all_of(check, in_float32(float32[::1]))


@cuda.jit(device=True)
def loudness(row):
    total = np.float32(0)
    for k in range(row.size):
        value = max(row[k], np.float32(0))
        total += value * value
    return math.sqrt(total / np.float32(row.size))


def root_mean_square_above_zero(x):
    return x.clamp(min=0).square().mean(1).sqrt()


STOWAWAYS = Task(
    name="p3-stowaways",
    solution=loudness,
    specification=root_mean_square_above_zero,
    check=_check_in_float32(lambda: [torch.randn(5, 24), torch.randn(7, 1)], 1e-4, []),
    given=Wrong(
        ("total = np.float32(0)", "row[k], np.float32(0)", "np.float32(row.size)"),
        ("total = 0.0", "row[k], 0", "row.size"),
        "computes in float64",
    ),
    hints=[
        "In a kernel 0.0 is a float64, and 0 is an int64. Either one, meeting a float32, gives a float64.",
        "A line may be float64 only because an earlier one is. Mend them from the top, with np.float32(...).",
        "row.size is an int64 too.",
    ],
)


@cuda.jit(device=True)
def variance(row):
    count = np.float32(row.size)
    total = squares = np.float32(0)
    # begin solution
    first = row[0]
    for k in range(1, row.size):
        value = row[k] - first
        total += value
        squares += value * value
    # end solution
    mean = total / count
    return squares / count - mean * mean


def variance_in_float64(x):
    return x.double().var(1, correction=0).float()


def _pressures():
    return [
        torch.randn(5, 24) + 1e4 * torch.arange(1, 6)[:, None],
        torch.randn(3, 1),
        torch.randn(7, 9) - 3e3,
    ]


VARIANCE = Task(
    name="p3-variance",
    solution=variance,
    specification=variance_in_float64,
    check=_check_in_float32(_pressures, 1e-2, [budgets.reads_each(25)]),
    hints=[
        "Near 10,000 squared, float32 values are 8 apart. Two such numbers cannot differ by a variance of 1.",
        "Subtracting one constant from every value leaves the variance alone, and can "
        "make the squares small.",
        "The mean would take a pass of its own. row[0] is near enough.",
    ],
)

TASKS = [SIDEWAYS, LAYOUT, PAIRS, TRANSPOSE, BANKS, RAINFALL, STOWAWAYS, VARIANCE]
