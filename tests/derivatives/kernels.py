"""Kernels as people write them. Each takes `x`, of shape (3, 4), and fills `out`, of shape (3,) or (3, 4)."""

import math
from collections import namedtuple

import numba
import numpy as np
from numba import cuda

ZERO, ONE = np.float32(0), np.float32(1)
WEIGHTS, OFFSETS = np.array([0.5, 1.5, -2.0, 1.0]), ((0, 1), (2, 3))
Pair = namedtuple("Pair", ["low", "high"])
ROWS, TABLES = {}, {}


def _listed(group):
    return lambda function: group.setdefault(function.__name__, cuda.jit(function))


row, table = _listed(ROWS), _listed(TABLES)


@row
def compositing(x, out):
    r = cuda.grid(1)
    if r >= out.shape[0]:
        return
    through, colour = ONE, ZERO
    for k in range(x.shape[1]):
        alpha = ONE - math.exp(-x[r, k] * x[r, k])
        colour += through * alpha * x[r, 0]
        through *= ONE - alpha
        if through < np.float32(0.25):
            break
    out[r] = colour


@row
def running_maximum(x, out):
    r = cuda.grid(1)
    if r < len(out):
        best = -math.inf
        for value in x[r]:
            best = max(best, value * value)
        out[r] = best


@row
def newton(x, out):
    r = cuda.grid(1)
    if r < out.size:
        root = target = 1 + x[r, 0] ** 2
        while abs(root * root - target) > 1e-3:
            root = (root + target / root) / 2
        out[r] = root


@cuda.jit(device=True)
def first_above(values, limit=0.1):
    for k in range(len(values)):
        for scale in (1, 3):
            if scale * values[k] > limit:
                return Pair(k, values[k] * scale)
    return Pair(0, values[0] * values[1])


@row
def search_with_early_returns(x, out):
    r = cuda.grid(1)
    if r < out.size:
        found = first_above(x[r], limit=0.7)
        out[r] = found.high * x[r, found.low] * first_above(x[r, 1:])[1]


@row
def small_network(x, out):
    r = cuda.grid(1)
    hidden, new = cuda.local.array(3, x.dtype), cuda.local.array(shape=(3,), dtype=numba.float64)
    if r < out.size:
        hidden[:] = x[r, :3]
        for _layer in range(2):
            for j in range(3):
                new[j] = x[j, 3]
                for k in range(3):
                    new[j] += x[j, k] * hidden[k]
            for j in range(3):
                hidden[j] = math.tanh(new[j])
        out[r] = hidden[0] * hidden[2]


@row
def sorting_in_place(x, out):
    r = cuda.grid(1)
    values = cuda.local.array(4, np.float64)
    if r < out.size:
        for k, value in enumerate(x[r]):
            values[k] = value
            while k > 0 and values[k - 1] > values[k]:
                values[k - 1], values[k] = values[k], values[k - 1]
                k -= 1
        out[r] = values[1] * values[3]


@row
def python_habits(x, out):
    def blend(a, b):
        return a * weight + b

    r = cuda.grid(1)
    if r < out.size:
        total: float = 0
        for (i, j), weight in zip(OFFSETS, WEIGHTS):  # noqa: B007, B905
            total = blend(total, x[r, i] * x[r, j])
        previous = 0.0
        for k in range(4):
            if k > 0 and (step := x[r, k] - previous) > 0.5:
                total *= step
                break
            previous = x[r, k]
        else:
            total = -total
        x = x[r]
        out[r] = total * min((x[0], x[1], x[2]))


@row
def ranges_as_values(x, out):
    def product(r, columns):
        result = 1.0
        for k in columns:
            result *= x[r, k]
        return result

    r = cuda.grid(1)
    if r < out.size:
        mine = range(3, -1, -2) if r % 2 else range(r, 4)
        total = product(r, mine) / len(mine) + product(r, range(0)) * x[r, max(mine)]
        for place, k in enumerate(mine):
            mine = range(k)
            total = total * x[r, k] + place * (2 in mine)
        out[r] = total * x[r, mine.stop]


@row
def flat_views(x, out):
    r = cuda.grid(1)
    if r < out.size:
        total, cells = 1.0, x.T.flat
        for value in x[r:].flat:
            total = total / 2 + value * cells[r + 1]
        out[r] = sum((total, x[r, 0] * cells[len(cells) - 1]), x[r, 1])


@row
def sum_into_the_output(x, out):
    r = cuda.grid(1)
    if r < out.size:
        out[r] = x[r, 0]
        out[r] = x[r, 1]
        for k in range(4):
            out[r] -= x[r, k] * x[0, k]


@cuda.jit(device=True)
def through_a_local_array(values):
    pair = cuda.local.array(2, np.float64)
    pair[:] = values[0]
    pair[1] += values[1]
    return pair[0] * pair[1]


@row
def adding_a_call_that_stores(x, out):
    r = cuda.grid(1)
    if r < out.size:
        out[r] += through_a_local_array(x[r])
        out[r:][0] -= through_a_local_array(x[0])


@row
def every_thread_stores_everything(x, out):
    for r in range(3):
        for k in range(4):
            out[r] = x[r, k] * x[r, 0]


@row
def reductions(x, out):
    r = cuda.grid(1)
    if r < out.size:
        out[r] = x[r].sum() * max(x[r]) + x[:, r].min()


@row
def threads_that_race(x, out):
    i = cuda.grid(1)
    if i < x.size:
        out[int(abs(x[i % 3, i // 3]) * 5) % 3] = x.flat[i] ** 2


@table
def prefix_products(x, out):
    for r in range(cuda.grid(1), x.shape[0], cuda.gridsize(1)):
        product, results = 1.0, out[r]
        for k in range(results.shape[0] - 1, -1, -1):
            product *= x[r, k]
            results[k] = product


@table
def scatter(x, out):
    r, k = divmod(cuda.grid(1), 4)
    if r < 3:
        cuda.atomic.add(out[k % 3], int(abs(x[r, k]) * 3) % 4, x.T[k, r] ** 3)


@table
def iterators(x, out):
    if cuda.grid(1) == 0:
        pairs = zip(x[0], x[1])  # noqa: B905
        first, second = next(pairs)
        for i, j in np.ndindex(out.shape):
            out[i, j] *= x[i, j] * first
        for a, b in pairs:
            second = math.sin(second + a * b)
        for (i, j), value in np.ndenumerate(x[1:]):
            out[i, j] += value * second * x.sum()
