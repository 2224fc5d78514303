"""CUDA kernels that sample rays inside a box. A ragged output takes count, scan and fill."""

import math

import numpy as np
from numba import cuda

from labkit_kernels.annotations import Flags, Floats, Integers, Real, Triple
from labkit_kernels.compiling import device_function
from labkit_kernels.searching import find_interval
from labkit_kernels.triples import plus, row, times

ZERO, HALF, INFINITY = np.float32(0), np.float32(0.5), np.float32(np.inf)

# Counts stop here, so that an absurd step is refused rather than overflowing.
MAX_SAMPLES = 2**31
COUNT_CEILING = np.float32(MAX_SAMPLES)


@device_function
def distance_to(sample: int, enter: Real, step: Real) -> Real:
    return enter + (type(step)(sample) + HALF) * step


@device_function
def clip_axis(low: Real, high: Real, speed: Real, enter: Real, leave: Real) -> tuple[Real, Real]:
    """The part of `enter` to `leave` in which `distance * speed` lies between `low` and `high`."""
    if speed == ZERO:
        hits = low <= ZERO and high >= ZERO
    else:
        a, b = low / speed, high / speed
        hits = not (math.isnan(a) or math.isnan(b))
        if hits:
            enter, leave = max(enter, min(a, b)), min(leave, max(a, b))
    return enter, leave if hits else -INFINITY


@device_function
def clip_ray(
    origins: Floats, directions: Floats, r: int, box_min: Floats, box_max: Floats, step: Real
) -> tuple[Triple, Real, int]:
    """Ray `r`'s unit direction, the distance at which it enters the box, and its number of samples."""
    # Scaled first, so that the squares neither overflow nor vanish.
    longest = max(abs(directions[r, 0]), abs(directions[r, 1]), abs(directions[r, 2]))
    x, y, z = directions[r, 0] / longest, directions[r, 1] / longest, directions[r, 2] / longest
    length = math.sqrt(x * x + y * y + z * z)
    unit, origin = (x / length, y / length, z / length), row(origins, r)
    enter, leave = clip_axis(box_min[0] - origin[0], box_max[0] - origin[0], unit[0], ZERO, INFINITY)
    enter, leave = clip_axis(box_min[1] - origin[1], box_max[1] - origin[1], unit[1], enter, leave)
    enter, leave = clip_axis(box_min[2] - origin[2], box_max[2] - origin[2], unit[2], enter, leave)
    samples = 0
    if enter < leave:
        samples = int(min((leave - enter) / step + HALF, COUNT_CEILING))
        # The division may round across a sample. The definition decides.
        if samples > 0 and distance_to(samples - 1, enter, step) >= leave:
            samples -= 1
        elif distance_to(samples, enter, step) < leave:
            samples += 1
    return unit, enter, samples


@cuda.jit
def sample_rays_count(
    origins: Floats, directions: Floats, box_min: Floats, box_max: Floats, step: Real,
    entries: Floats, units: Floats, counts: Integers,
) -> None:  # fmt: skip
    """One thread a ray. Its count goes one place on, so that a running sum of `counts` is the offsets."""
    r = cuda.grid(1)
    if r < origins.shape[0]:
        unit, entries[r], counts[r + 1] = clip_ray(origins, directions, r, box_min, box_max, step)
        units[r, 0], units[r, 1], units[r, 2] = unit


@cuda.jit
def sample_rays_fill(
    origins: Floats, units: Floats, entries: Floats, offsets: Integers, step: Real, points: Floats
) -> None:
    """One thread a sample, not a ray, so long and short rays balance and stores are neighbours."""
    i = cuda.grid(1)
    if i < points.shape[0]:
        r = find_interval(offsets, i)
        distance = distance_to(i - offsets[r], entries[r], step)
        points[i, 0], points[i, 1], points[i, 2] = plus(row(origins, r), times(distance, row(units, r)))


@cuda.jit
def sample_rays_padded(
    origins: Floats, directions: Floats, box_min: Floats, box_max: Floats, step: Real, max_samples: int,
    points: Floats, mask: Flags,
) -> None:  # fmt: skip
    """One thread a place. Clipping its ray again costs less than the traffic of a second pass."""
    r, j = divmod(cuda.grid(1), max_samples)
    if r >= origins.shape[0]:
        return
    unit, enter, samples = clip_ray(origins, directions, r, box_min, box_max, step)
    point = ZERO, ZERO, ZERO
    if j < samples:
        point = plus(row(origins, r), times(distance_to(j, enter, step), unit))
    points[r, j, 0], points[r, j, 1], points[r, j, 2] = point
    mask[r, j] = j < samples
