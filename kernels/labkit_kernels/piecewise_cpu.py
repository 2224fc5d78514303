"""The piecewise kernels for a CPU. `x` holds the whole batch, flat, and the tables are flat too.

Sample `b` has `per_sample` elements, and uses rows `rows[KNOTS, b]` and `rows[VALUES, b]` of the tables.

One search is a chain of dependent loads. Taking a tile of elements through each step together
gives the core many independent loads to overlap. Where elements far outnumber knots, a guide that cuts the
knots' range into equal buckets says where to start, and most of the steps fall away.
"""

import numpy as np

from labkit_kernels.annotations import Floats, Integers, Real, Shape, Triple
from labkit_kernels.compiling import cpu_helper, cpu_kernel
from labkit_kernels.piecewise import line_through
from labkit_kernels.vectors import load, store

KNOTS, VALUES = 0, 1
TILE = 256
BUCKETS_PER_KNOT = 4
# Making the guide costs about as much as searching for this many elements for each knot.
WORTH_A_GUIDE = 4

# The knot at which each bucket's search starts, where the buckets begin, how many there are for each unit
# of x, and how many pieces a search must cover.
Guide = tuple[Integers, Real, Real, int]


@cpu_helper
def bucket_of(x: Real, lowest: Real, scale: Real, buckets: int) -> int:
    """It never falls as `x` rises, whatever the rounding, and is 0 for NaN."""
    place, last = (x - lowest) * scale, np.float32(buckets - 1)
    place = place if place > np.float32(0) else np.float32(0)
    return np.int32(place if place < last else last)  # type: ignore[return-value]


@cpu_helper
def make_guide(knots: Floats, length: int, elements: int) -> Guide:
    tables, buckets = len(knots) // length, BUCKETS_PER_KNOT * length
    lowest, highest = knots.dtype.type(np.inf), knots.dtype.type(-np.inf)
    # Past 2**24, float32 could not hold a bucket's number.
    if elements <= WORTH_A_GUIDE * len(knots) or tables * buckets > 2**24:
        return np.zeros(0, np.int32), lowest, lowest, length - 1
    for table in range(tables):
        lowest, highest = min(lowest, knots[table * length]), max(highest, knots[(table + 1) * length - 1])
    scale, starts, widest = np.float32(buckets) / (highest - lowest), np.zeros(tables * buckets, np.int32), 1
    for table in range(tables):  # First `starts` counts the inner knots in each bucket.
        for k in range(table * length + 1, (table + 1) * length - 1):
            inner = np.uint64(table * buckets + bucket_of(knots[np.uint64(k)], lowest, scale, buckets))
            starts[inner] += 1
            widest = max(widest, starts[inner] + 1)
    for table in range(tables):
        passed = 0
        for slot in range(np.uint64(table * buckets), np.uint64((table + 1) * buckets)):
            # Every search covers `widest` pieces, and must not pass the row's end.
            passed, starts[slot] = passed + starts[slot], table * length + min(passed, length - 1 - widest)
    return starts, lowest, scale, widest


@cpu_helper
def find_pieces(
    x: Floats, labels: Integers, knots: Floats, shape: Shape, rows: Integers, start: int, per_sample: int,
    guide: Guide, found: Integers,
) -> None:  # fmt: skip
    """Each element's left knot as a flat index (`found[KNOTS]`), and how much further on its value lies."""
    (tables, length), (starts, lowest, scale, count) = shape, guide
    at_knot, to_value, buckets = found[KNOTS], found[VALUES], BUCKETS_PER_KNOT * length
    row_size = buckets if len(starts) else length
    b, n = divmod(start, per_sample)
    done = 0
    while done < len(x):
        run = min(per_sample - n, len(x) - done)
        first_table, further = rows[KNOTS, b] * tables, (rows[VALUES, b] - rows[KNOTS, b]) * tables * length
        for k in range(np.uint64(done), np.uint64(done + run)):
            at_knot[k], to_value[k] = (first_table + min(max(labels[k], 0), tables - 1)) * row_size, further
        b, n, done = b + 1, 0, done + run
    if len(starts):
        for k in range(len(x)):
            at_knot[k] += bucket_of(x[k], lowest, scale, buckets)
        for k in range(len(x)):
            at_knot[k] = starts[np.uint64(at_knot[k])]
    while count > 1:
        half = count >> 1
        for k in range(len(x)):
            at_knot[k] += half * (knots[np.uint64(at_knot[k] + half)] <= x[k])
        count -= half


@cpu_helper
def gather_ends(knots: Floats, values: Floats, found: Integers, count: int, ends: Floats) -> None:
    """Copy each piece's two knots and two values side by side, so that the arithmetic can use vectors."""
    at_knot, to_value = found[KNOTS], found[VALUES]
    for k in range(count):
        i = at_knot[k]
        j = i + to_value[k]
        store(ends, 2 * k, load(knots, i, 2))
        store(ends, 2 * (TILE + k), load(values, j, 2))


@cpu_helper
def line_at(ends: Floats, k: int, x: Real) -> Triple:
    knots = ends[np.uint64(2 * k)], ends[np.uint64(2 * k + 1)]
    return line_through(knots, (ends[np.uint64(2 * (TILE + k))], ends[np.uint64(2 * (TILE + k) + 1)]), 0, x)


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
    found, ends = np.empty((2, TILE), np.int64), np.empty(4 * TILE, knots.dtype)
    guide = make_guide(knots, shape[1], last - first)
    for start in range(first, last, TILE):
        stop = min(start + TILE, last)
        tile, result = x[start:stop], out[start:stop]
        find_pieces(
            tile, labels[start:stop], knots, shape, rows, start, len(x) // rows.shape[1], guide, found
        )
        gather_ends(knots, values, found, len(tile), ends)
        for k in range(len(tile)):
            result[k] = line_at(ends, k, tile[k])[0]


@cpu_kernel
def backward(
    first: int, last: int, x: Floats, labels: Integers, knots: Floats, values: Floats, grad_out: Floats,
    shape: Shape, rows: Integers, grad_x: Floats, grad_knots: Floats, grad_values: Floats,
) -> None:  # fmt: skip
    """A range is of parts, each with its own zeroed table gradients, so there are no atomics."""
    parts, end = len(grad_knots), len(x) * last // len(grad_knots)
    found, ends = np.empty((2, TILE), np.int64), np.empty(4 * TILE, knots.dtype)
    guide = make_guide(knots, shape[1], len(x) // parts)
    by_knot, by_value = grad_knots[first], grad_values[first]
    for start in range(len(x) * first // parts, end, TILE):
        stop = min(start + TILE, end)
        tile, upstream, by_x = x[start:stop], grad_out[start:stop], grad_x[start:stop]
        find_pieces(
            tile, labels[start:stop], knots, shape, rows, start, len(x) // rows.shape[1], guide, found
        )
        gather_ends(knots, values, found, len(tile), ends)
        for k in range(len(tile)):
            i, j = found[KNOTS, k], found[KNOTS, k] + found[VALUES, k]
            _, slope, along = line_at(ends, k, tile[k])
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
