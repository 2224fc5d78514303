"""The segment kernels for a CPU. A job is one segment of one sample, read in memory order.

Arrays have a leading axis of rows. Sample `b` uses row `rows[0, b]` of the first and `offsets[rows[1, b]]`.
"""

import numpy as np

from labkit_kernels.annotations import Floats, Integers, Real
from labkit_kernels.compiling import cpu_helper, cpu_kernel, cpu_reduction
from labkit_kernels.searching import span
from labkit_kernels.segment_reduce import LOWEST, MAX, MEAN, larger

# Below this many features a vector loop across them costs more to start than it saves.
FEW_FEATURES = 8


@cpu_reduction
def sum_of_run(flat: Floats, start: int, stop: int) -> float:
    total = 0.0
    for i in range(np.uint64(start), np.uint64(stop)):
        total += flat[i]
    return total


@cpu_helper
def reduce_column(flat: Floats, start: int, length: int, step: int, mode: int) -> Real:
    if mode == MAX:
        best = LOWEST
        for t in range(length):
            best = larger(best, flat[np.uint64(start + t * step)])
        return best
    if step == 1:
        return sum_of_run(flat, start, start + length)
    total = 0.0
    for t in range(length):
        total += flat[np.uint64(start + t * step)]
    return total


@cpu_kernel
def reduce(
    first: int, last: int, values: Floats, offsets: Integers, rows: Integers, mode: int, out: Floats
) -> None:
    """Sums are kept in float64, which costs a CPU little and keeps long segments accurate."""
    flat, features = values.reshape(-1), out.shape[2]
    edges = offsets.reshape(-1)  # A view of one row for each job would cost as much as a short segment.
    totals = np.empty(features, np.float64)
    b, s = divmod(first, out.shape[1])
    for _ in range(first, last):
        start, stop = span(edges, rows[1, b] * offsets.shape[1] + s, values.shape[1])
        length, start = stop - start, (rows[0, b] * values.shape[1] + start) * features
        if features < FEW_FEATURES:
            for f in range(features):
                totals[f] = reduce_column(flat, start + f, length, features, mode)
        else:
            for f in range(features):
                totals[f] = LOWEST if mode == MAX else 0.0
            for t in range(length):
                for f in range(features):
                    value = flat[np.uint64(start + t * features + f)]
                    totals[f] = larger(totals[f], value) if mode == MAX else totals[f] + value
        for f in range(features):
            out[b, s, f] = totals[f] / length if mode == MEAN else totals[f]
        b, s = (b, s + 1) if s + 1 < out.shape[1] else (b + 1, 0)


@cpu_kernel
def spread(first: int, last: int, reduced: Floats, offsets: Integers, rows: Integers, out: Floats) -> None:
    edges = offsets.reshape(-1)
    for job in range(first, last):
        b, s = divmod(job, reduced.shape[1])
        start, stop = span(edges, rows[1, b] * offsets.shape[1] + s, out.shape[1])
        row = rows[0, b]
        for t in range(start, stop):
            for f in range(out.shape[2]):
                out[b, t, f] = reduced[row, s, f]
