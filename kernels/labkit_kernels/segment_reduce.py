"""CUDA kernels that reduce segments of rows, and spread a value back over them.

`values` is `(T, F)` and the reduced array `(S, F)`. Neighbouring threads take neighbouring features.
"""

import numpy as np
from numba import cuda

from labkit_kernels.annotations import Floats, Integers, Real
from labkit_kernels.compiling import device_function
from labkit_kernels.searching import find_interval, span

SUM, MEAN, MAX = 0, 1, 2
ZERO, LOWEST = np.float32(0), np.float32(-np.inf)


@device_function
def larger(best: Real, value: Real) -> Real:
    """max, where NaN wins as it does in torch."""
    return value if (value > best) | (value != value) else best


@cuda.jit
def segment_reduce(values: Floats, offsets: Integers, mode: int, out: Floats) -> None:
    """One thread walks one feature of one segment, so the longest segment sets the time."""
    s, f = divmod(cuda.grid(1), out.shape[1])
    if s >= out.shape[0]:
        return
    start, stop = span(offsets, s, values.shape[0])
    if mode == MAX:
        best = LOWEST
        for t in range(start, stop):
            best = larger(best, values[t, f])
        out[s, f] = best
        return
    # Kahan's sum: `lost` carries what each addition rounds away, so long segments stay accurate.
    total = lost = ZERO
    for t in range(start, stop):
        term = values[t, f] + lost
        rounded = total + term
        lost = term - (rounded - total) if rounded - rounded == ZERO else ZERO  # Infinities lose nothing.
        total = rounded
    out[s, f] = total / out.dtype.type(stop - start) if mode == MEAN else total


@cuda.jit
def segment_spread(reduced: Floats, offsets: Integers, total: int, out: Floats) -> None:
    t, f = divmod(cuda.grid(1), out.shape[1])
    if t < total:
        out[t, f] = reduced[find_interval(offsets, t), f]
