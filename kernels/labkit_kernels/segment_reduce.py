"""CUDA kernels that reduce segments of rows, and spread a value back over them.

`values` is `(T, F)` and the reduced array `(S, F)`. Neighbouring threads take neighbouring features.
"""

import numpy as np
from numba import cuda

from labkit_kernels.annotations import Floats, Integers, Real
from labkit_kernels.compiling import device_function
from labkit_kernels.searching import find_interval, span

SUM, MEAN, MAX = 0, 1, 2
# The most threads that share a segment.
BLOCK = 256
ZERO, LOWEST = np.float32(0), np.float32(-np.inf)


@device_function
def larger(best: Real, value: Real) -> Real:
    """max, where NaN wins as it does in torch."""
    return value if (value > best) | (value != value) else best


@device_function
def reduce_rows(values: Floats, f: int, start: int, stop: int, step: int, mode: int) -> Real:
    """The maximum, or else the sum, of feature `f` in every `step`th row."""
    # Kahan's sum: `lost` carries what each addition rounds away, so long segments stay accurate.
    total, lost = LOWEST if mode == MAX else ZERO, ZERO
    for t in range(start, stop, step):
        if mode == MAX:
            total = larger(total, values[t, f])
        else:
            term = values[t, f] + lost
            rounded = total + term
            lost = term - (rounded - total) if rounded - rounded == ZERO else ZERO  # Infinities lose nothing.
            total = rounded
    return total


@cuda.jit
def segment_reduce(values: Floats, offsets: Integers, mode: int, out: Floats) -> None:
    """One thread walks one feature of one segment, so the longest segment sets the time."""
    s, f = divmod(cuda.grid(1), out.shape[1])
    if s < out.shape[0]:
        start, stop = span(offsets, s, values.shape[0])
        total = reduce_rows(values, f, start, stop, 1, mode)
        out[s, f] = total / out.dtype.type(stop - start) if mode == MEAN else total


@cuda.jit
def segment_reduce_by_block(values: Floats, offsets: Integers, mode: int, out: Floats) -> None:
    """A block shares a segment: x covers some features, and y, a power of two, strides over the rows.

    With few features a warp spans several rows, which follow each other in memory.
    """
    partial = cuda.shared.array(BLOCK, values.dtype)
    x, y, width = cuda.threadIdx.x, cuda.threadIdx.y, cuda.blockDim.x
    s, tile = divmod(cuda.blockIdx.x, (out.shape[1] + width - 1) // width)
    f, own = tile * width + x, y * width + x
    start, stop = span(offsets, s, values.shape[0])
    # A thread past the last feature reads nothing, but must still come to the barriers.
    total = reduce_rows(values, f, start + y, stop if f < out.shape[1] else 0, cuda.blockDim.y, mode)
    half = cuda.blockDim.y >> 1
    while half > 0:
        if half <= y < 2 * half:
            partial[own] = total
        cuda.syncthreads()
        if y < half:
            other = partial[own + half * width]
            total = larger(total, other) if mode == MAX else total + other
        half >>= 1
    if y == 0 and f < out.shape[1]:
        out[s, f] = total / out.dtype.type(stop - start) if mode == MEAN else total


@cuda.jit
def segment_spread(reduced: Floats, offsets: Integers, total: int, out: Floats) -> None:
    t, f = divmod(cuda.grid(1), out.shape[1])
    if t < total:
        out[t, f] = reduced[find_interval(offsets, t), f]
