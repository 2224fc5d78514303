"""A counting sort for a CPU: with few labels, two passes beat any comparison sort."""

import numpy as np
from numba import njit

from labkit_kernels.annotations import Integers


# Not `cpu_kernel`: its module imports numba.cuda, which would add over a second to the first `switch`.
@njit(nogil=True, no_cfunc_wrapper=True)
def group_rows(labels: Integers, label_count: int) -> tuple[Integers, Integers, Integers]:
    """The stable order that sorts `labels`, its inverse, and how often each label occurs.

    Raises IndexError for a label outside `range(label_count)`.
    """
    counts = np.zeros(label_count, np.int64)
    for row in range(len(labels)):
        label = np.uint64(labels[row])  # a negative label becomes a huge one
        if label >= np.uint64(label_count):
            raise IndexError("A label is out of range.")
        counts[label] += 1
    # A loop, because cumsum and array arithmetic are slow to compile.
    places = np.zeros(label_count, np.int64)
    for previous in range(label_count - 1):
        places[previous + 1] = places[previous] + counts[previous]
    order, inverse = np.empty(len(labels), np.int64), np.empty(len(labels), np.int64)
    for row in range(len(labels)):
        label = np.uint64(labels[row])
        place = places[label]
        places[label] = place + 1
        order[np.uint64(place)], inverse[row] = row, place
    return order, inverse, counts
