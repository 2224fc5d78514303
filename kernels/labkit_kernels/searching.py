"""Finding a piece or a segment. Whatever the arrays hold, the results stay inside them."""

import numpy as np

from labkit_kernels.annotations import Floats, Integers, Real
from labkit_kernels.compiling import device_function


@device_function
def find_interval(edges: Floats | Integers, x: Real) -> int:
    """The last `i < len(edges) - 1` with `edges[i] <= x`, or 0 if there is none.

    The number of steps does not depend on `x`, so a warp stays together and a CPU mispredicts nothing.
    """
    low, count = 0, edges.shape[0] - 1
    while count > 1:
        half = count >> 1
        low += half * (edges[np.uint64(low + half)] <= x)
        count -= half
    return low


@device_function
def span(offsets: Integers, segment: int, total: int) -> tuple[int, int]:
    """A segment's start and stop, kept within `total` rows: offsets may be unchecked, or have changed."""
    start = min(max(offsets[segment], 0), total)
    return start, min(max(offsets[segment + 1], start), total)
