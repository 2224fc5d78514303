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
def worth_taping(step, last, goal, free):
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
HELPERS = {helper.__name__: helper for helper in (nonzero, clear, copy, worth_taping, digamma)}
