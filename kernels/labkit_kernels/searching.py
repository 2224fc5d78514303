"""Binary search, shared by the kernels that look up a piece or a segment."""

from typing import Any

import numpy as np

from labkit_kernels.compiling import device_function


@device_function
def find_interval(edges: Any, x: Any) -> int:
    """The last `i < len(edges) - 1` with `edges[i] <= x`, or 0 if there is none.

    The number of steps does not depend on `x`, so a warp stays together and a CPU mispredicts nothing.
    """
    low, count = 0, edges.shape[0] - 1
    while count > 1:
        half = count >> 1
        low += half * (edges[np.uint64(low + half)] <= x)
        count -= half
    return low
