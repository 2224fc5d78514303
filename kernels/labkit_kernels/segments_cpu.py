"""The segment kernels for a CPU. A job is one segment of one batch item, read in memory order."""

from typing import Any

import numpy as np

from labkit_kernels import segments
from labkit_kernels.compiling import cpu_helper, cpu_kernel, cpu_reduction
from labkit_kernels.segments import LOWEST, MAX, MEAN

larger = cpu_helper(segments.larger)

# Below this many features a vector loop across them costs more to start than it saves.
FEW_FEATURES = 8


@cpu_reduction
def sum_of_run(flat: Any, start: int, stop: int) -> float:
    total = 0.0
    for i in range(np.uint64(start), np.uint64(stop)):
        total += flat[i]
    return total


@cpu_helper
def reduce_column(flat: Any, start: int, length: int, step: int, mode: int) -> Any:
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
def reduce(first: int, last: int, values: Any, offsets: Any, mode: int, out: Any) -> None:
    """Sums are kept in float64, which costs a CPU little and keeps long segments accurate."""
    flat, features = values.reshape(-1), out.shape[2]
    totals = np.empty(features, np.float64)
    b, s = divmod(first, out.shape[1])
    for _ in range(first, last):
        length = offsets[s + 1] - offsets[s]
        start = (b * values.shape[1] + offsets[s]) * features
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
def spread(first: int, last: int, reduced: Any, offsets: Any, out: Any) -> None:
    for job in range(first, last):
        b, s = divmod(job, reduced.shape[1])
        for t in range(offsets[s], offsets[s + 1]):
            for f in range(out.shape[2]):
                out[b, t, f] = reduced[b, s, f]
