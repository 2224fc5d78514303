"""Checking `piecewise`'s labels and knots on a CPU in one pass. torch would take five kernels."""

import numpy as np
from numba import njit

from labkit_kernels.annotations import Floats, Integers


@njit(nogil=True, no_cfunc_wrapper=True)
def all_valid(labels: Integers, knots: Floats, label_count: int, length: int) -> np.bool_:
    """Whether every label names a row, and every row of `length` knots is finite and rises. Both are flat."""
    valid: np.bool_ = np.bool_(True)
    for i in range(len(labels)):
        valid &= np.uint64(labels[i]) < np.uint64(label_count)  # A negative label becomes a huge one.
    for start in range(0, len(knots), length):
        for i in range(start + 1, start + length):
            valid &= 0 < knots[i] - knots[i - 1] < np.inf
    return valid
