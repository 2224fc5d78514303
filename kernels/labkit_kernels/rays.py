"""CUDA kernels that sample rays inside a box. The output is ragged, so it takes count, scan, fill."""

import math
from typing import Any

import numpy as np
from numba import cuda

from labkit_kernels.compiling import device_function
from labkit_kernels.searching import find_interval

ZERO, HALF, INFINITY = np.float32(0), np.float32(0.5), np.float32(np.inf)

# Counts stop here, so that an absurd step is refused rather than overflowing.
MAX_SAMPLES = 2**31
COUNT_CEILING = np.float32(MAX_SAMPLES)


@device_function
def distance_to(sample: int, enter: Any, step: Any) -> Any:
    return enter + (type(step)(sample) + HALF) * step


@cuda.jit
def count(origins: Any, directions: Any, box: Any, step: Any, units: Any, entries: Any, counts: Any) -> None:
    """One thread a ray. `box` is `(2, 3)`. Also writes each ray's unit direction and entry distance."""
    r = cuda.grid(1)
    if r >= origins.shape[0]:
        return
    # Scaled first, so that the squares neither overflow nor vanish.
    longest = max(abs(directions[r, 0]), abs(directions[r, 1]), abs(directions[r, 2]))
    x, y, z = directions[r, 0] / longest, directions[r, 1] / longest, directions[r, 2] / longest
    length = math.sqrt(x * x + y * y + z * z)
    unit = x / length, y / length, z / length
    enter, leave, hits = ZERO, INFINITY, True
    for axis in range(3):
        units[r, axis] = unit[axis]
        low, high = box[0, axis] - origins[r, axis], box[1, axis] - origins[r, axis]
        if unit[axis] == ZERO:
            hits = hits and low <= ZERO <= high
        else:
            a, b = low / unit[axis], high / unit[axis]
            hits = hits and not (math.isnan(a) or math.isnan(b))
            enter, leave = max(enter, min(a, b)), min(leave, max(a, b))
    samples = 0
    if hits and enter < leave:
        samples = int(min((leave - enter) / step + HALF, COUNT_CEILING))
        # The division may round across a sample. The definition decides.
        if samples > 0 and distance_to(samples - 1, enter, step) >= leave:
            samples -= 1
        elif distance_to(samples, enter, step) < leave:
            samples += 1
    entries[r], counts[r] = enter, samples


@cuda.jit
def fill(origins: Any, units: Any, entries: Any, offsets: Any, step: Any, points: Any) -> None:
    """One thread a sample, not a ray, so long and short rays balance and stores are neighbours."""
    i = cuda.grid(1)
    if i < points.shape[0]:
        r = find_interval(offsets, i)
        distance = distance_to(i - offsets[r], entries[r], step)
        for axis in range(3):
            points[i, axis] = origins[r, axis] + distance * units[r, axis]
