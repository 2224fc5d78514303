"""CUDA kernels that reduce segments of rows, and spread a value back over them.

`values` is `(B, T, F)` and the reduced array `(B, S, F)`. Neighbouring threads take neighbouring features.
"""

from typing import Any

import numpy as np
from numba import cuda

from labkit_kernels.compiling import device_function
from labkit_kernels.searching import find_interval

SUM, MEAN, MAX = 0, 1, 2
ZERO, LOWEST = np.float32(0), np.float32(-np.inf)


@device_function
def larger(best: Any, value: Any) -> Any:
    """max, where NaN wins as it does in torch."""
    return value if (value > best) | (value != value) else best


@cuda.jit
def reduce(values: Any, offsets: Any, mode: int, out: Any) -> None:
    """One thread walks one feature of one segment, so the longest segment sets the time."""
    rest, f = divmod(cuda.grid(1), out.shape[2])
    b, s = divmod(rest, out.shape[1])
    if b >= out.shape[0]:
        return
    start, stop = offsets[s], offsets[s + 1]
    if mode == MAX:
        best = LOWEST
        for t in range(start, stop):
            best = larger(best, values[b, t, f])
        out[b, s, f] = best
        return
    # Kahan's sum: `lost` carries what each addition rounds away, so long segments stay accurate.
    total = lost = ZERO
    for t in range(start, stop):
        term = values[b, t, f] + lost
        rounded = total + term
        lost = term - (rounded - total) if rounded - rounded == ZERO else ZERO  # Infinities lose nothing.
        total = rounded
    out[b, s, f] = total / out.dtype.type(stop - start) if mode == MEAN else total


@cuda.jit
def spread(reduced: Any, offsets: Any, out: Any) -> None:
    rest, f = divmod(cuda.grid(1), out.shape[2])
    b, t = divmod(rest, out.shape[1])
    if b < out.shape[0]:
        out[b, t, f] = reduced[b, find_interval(offsets, t), f]
