# mypy: allow-untyped-defs
"""Device functions that generated kernels call. Each is printed with the kernel, for a learner to read."""

import math

import numpy as np
from numba import cuda


@cuda.jit(device=True, inline="always")
def nonzero(derivative):
    """Skipping zeros keeps 0 * inf, a NaN, out of the result."""
    return derivative != np.float32(0)


@cuda.jit(device=True)
def clear(array):
    for k in range(array.size):
        array.flat[k] = 0


@cuda.jit(device=True)
def copy(source, target):
    for k in range(source.size):
        target.flat[k] = source.flat[k]


@cuda.jit(device=True, inline="always")
def thread_number():
    return (cuda.threadIdx.z * cuda.blockDim.y + cuda.threadIdx.y) * cuda.blockDim.x + cuda.threadIdx.x


@cuda.jit(device=True, inline="always")
def block_number():
    return (cuda.blockIdx.z * cuda.gridDim.y + cuda.blockIdx.y) * cuda.gridDim.x + cuda.blockIdx.x


@cuda.jit(device=True)
def clear_together(array, thread):
    for k in range(thread, array.size, cuda.blockDim.x * cuda.blockDim.y * cuda.blockDim.z):
        array.flat[k] = 0


@cuda.jit(device=True, inline="always")
def take32(gradients, index):
    """Read an element and zero it at once, so that of several threads that stored to it, one gets it."""
    return np.int32(cuda.atomic.exch(gradients.view(np.int32), index, 0)).view(np.float32)


@cuda.jit(device=True, inline="always")
def take64(gradients, index):
    """Read an element and zero it at once, so that of several threads that stored to it, one gets it."""
    return np.int64(cuda.atomic.exch(gradients.view(np.int64), index, 0)).view(np.float64)


@cuda.jit(device=True)
def unshuffle(mask, gradient, source, reader):
    """The sum of `gradient` over the lanes that read this one. Each read `source`, or itself if out of range.

    `reader` is the lane that read this one if the shuffle was a plain shift or swap. That is checked.
    """
    lane, lanes, zero = cuda.laneid, cuda.ballot_sync(mask, True), type(gradient)(0)
    source = source if 0 <= source < 32 else lane
    if lanes >> source & 1 == 0:  # It read a lane that takes no part.
        source, gradient = lane, zero
    reader = reader if 0 <= reader < 32 and lanes >> reader & 1 == 1 else lane
    if cuda.all_sync(mask, (cuda.shfl_sync(mask, reader, source) == lane) | (source == lane)):
        sent, was_read = cuda.shfl_sync(mask, gradient, reader), cuda.shfl_sync(mask, source, reader) == lane
        total = sent if was_read and reader != lane else zero
        return total + gradient if source == lane else total
    total = zero
    if lanes == -1 and cuda.all_sync(mask, source == cuda.shfl_sync(mask, source, 0)):  # A broadcast.
        for step in range(5):
            gradient += cuda.shfl_xor_sync(mask, gradient, 1 << step)
        return gradient if source == lane else total
    for other in range(32):
        if lanes >> other & 1:
            sent = cuda.shfl_sync(mask, gradient, other)
            total += sent if cuda.shfl_sync(mask, source, other) == lane else zero
    return total


@cuda.jit(device=True, inline="always")
def worth_saving(step, last, goal, free):
    """Each step if all up to the goal fit, else halfway there."""
    return (goal - step < free) | (free > 1) & (2 * step >= last + goal)


@cuda.jit(device=True)
def digamma(x):
    """The derivative of lgamma. At a negative x it comes from three positive arguments."""
    one, total, fraction = np.float32(1), x - x, x - math.floor(x)
    positive = x > np.float32(0)
    for term in range(1 if positive else 3):
        z, value = x if positive else (one - x, fraction, one - fraction)[term], x - x
        for _ in range(16):  # The series below is exact only for large z.
            value, z = value - one / z, z + one
        s = one / (z * z)
        series = s / np.float32(240) - s * s / np.float32(132)
        series = s / np.float32(120) - s * (s / np.float32(252) - s * series)
        value += math.log(z) - np.float32(0.5) / z - s / np.float32(12) + s * series
        total += -value if term == 2 else value
    return total


@cuda.jit(device=True)
def _sum(values):
    total = np.float32(0)
    for value in values:
        total += value
    return total


@cuda.jit(device=True)
def _reduce(values, combine):
    best = values[0]
    for value in values:
        best = combine(best, value)
    return best


# These stand in for `row.sum()`, `min(row)` and the like, and are always inlined.
REDUCTIONS = {"sum": (_sum,), "min": (_reduce, min), "max": (_reduce, max)}
HELPERS = {
    helper.__name__: helper
    for helper in (
        *(nonzero, clear, copy, thread_number, block_number, clear_together),
        *(take32, take64, unshuffle, worth_saving, digamma),
    )
}
TAKES = {np.dtype(np.float32): "take32", np.dtype(np.float64): "take64"}
# Forward mode knows these by name, and does not inline them.
PRIMITIVES = ("nonzero", *TAKES.values())
