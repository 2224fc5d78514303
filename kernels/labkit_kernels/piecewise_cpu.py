"""The piecewise kernels for a CPU. `x` holds the whole batch, flat, and the tables are flat too.

Sample `b` has `per_sample` elements, and uses rows `rows[KNOTS, b]` and `rows[VALUES, b]` of the tables.

One search is a chain of dependent loads. Taking a tile of elements through each step together
gives the core many independent loads to overlap.
"""

import numpy as np

from labkit_kernels import piecewise
from labkit_kernels.annotations import Floats, Integers, Real, Shape, Triple
from labkit_kernels.compiling import cpu_helper, cpu_kernel

KNOTS, VALUES = 0, 1
TILE = 256

line_through = cpu_helper(piecewise.line_through)


@cpu_helper
def find_pieces(
    x: Floats,
    labels: Integers,
    knots: Floats,
    shape: Shape,
    rows: Integers,
    start: int,
    per_sample: int,
    found: Integers,
) -> None:
    """Each element's left knot, as a flat index into the knots (`found[KNOTS]`) and the values."""
    table_size, length = shape[0] * shape[1], shape[1]
    at_knot, at_value = found[KNOTS], found[VALUES]
    b, n = divmod(start, per_sample)
    done = 0
    while done < len(x):
        run = min(per_sample - n, len(x) - done)
        knot_row, value_row = rows[KNOTS, b] * table_size, rows[VALUES, b] * table_size
        for k in range(np.uint64(done), np.uint64(done + run)):
            at_knot[k] = knot_row + min(max(labels[k], 0), shape[0] - 1) * length
            at_value[k] = value_row - knot_row
        b, n, done = b + 1, 0, done + run
    count = length - 1
    while count > 1:
        half = count >> 1
        for k in range(len(x)):
            at_knot[k] += half * (knots[np.uint64(at_knot[k] + half)] <= x[k])
        count -= half
    for k in range(len(x)):
        at_value[k] += at_knot[k]


@cpu_helper
def line_at(knots: Floats, values: Floats, i: int, j: int, x: Real) -> Triple:
    ends = knots[np.uint64(i)], knots[np.uint64(i + 1)]
    return line_through(ends, (values[np.uint64(j)], values[np.uint64(j + 1)]), 0, x)


@cpu_kernel
def forward(
    first: int,
    last: int,
    x: Floats,
    labels: Integers,
    knots: Floats,
    values: Floats,
    shape: Shape,
    rows: Integers,
    out: Floats,
) -> None:
    found = np.empty((2, TILE), np.int64)
    for start in range(first, last, TILE):
        stop = min(start + TILE, last)
        tile, result = x[start:stop], out[start:stop]
        find_pieces(tile, labels[start:stop], knots, shape, rows, start, len(x) // rows.shape[1], found)
        for k in range(len(tile)):
            result[k] = line_at(knots, values, found[KNOTS, k], found[VALUES, k], tile[k])[0]


@cpu_kernel
def backward(
    first: int, last: int, x: Floats, labels: Integers, knots: Floats, values: Floats, grad_out: Floats,
    shape: Shape, rows: Integers, grad_x: Floats, grad_knots: Floats, grad_values: Floats,
) -> None:  # fmt: skip
    """A range is of parts, each with its own zeroed table gradients, so there are no atomics."""
    found = np.empty((2, TILE), np.int64)
    parts, end = len(grad_knots), len(x) * last // len(grad_knots)
    by_knot, by_value = grad_knots[first], grad_values[first]
    for start in range(len(x) * first // parts, end, TILE):
        stop = min(start + TILE, end)
        tile, upstream, by_x = x[start:stop], grad_out[start:stop], grad_x[start:stop]
        find_pieces(tile, labels[start:stop], knots, shape, rows, start, len(x) // rows.shape[1], found)
        for k in range(len(tile)):
            i, j = found[KNOTS, k], found[VALUES, k]
            _, slope, along = line_at(knots, values, i, j, tile[k])
            right = upstream[k] * along
            left = upstream[k] - right
            if by_x.size:
                by_x[k] = upstream[k] * slope
            if by_knot.size:
                by_knot[i] -= slope * left
                by_knot[i + 1] -= slope * right
            if by_value.size:
                by_value[j] += left
                by_value[j + 1] += right
