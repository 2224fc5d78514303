"""Ray sampling for a CPU. A job is one ray, so no point has to search for its ray, or clip it again."""

from labkit_kernels.annotations import Flags, Floats, Integers, Real, Triple
from labkit_kernels.compiling import cpu_helper, cpu_kernel
from labkit_kernels.sample_rays import clip_ray, distance_to


@cpu_helper
def march(origins: Floats, r: int, unit: Triple, enter: Real, step: Real, flat: Floats) -> None:
    x, y, z = origins[r, 0], origins[r, 1], origins[r, 2]
    for j in range(len(flat) // 3):
        distance = distance_to(j, enter, step)
        flat[3 * j] = x + distance * unit[0]
        flat[3 * j + 1] = y + distance * unit[1]
        flat[3 * j + 2] = z + distance * unit[2]


@cpu_kernel
def fill(
    first: int, last: int, origins: Floats, units: Floats, entries: Floats, offsets: Integers, step: Real,
    points: Floats,
) -> None:  # fmt: skip
    flat = points.reshape(-1)
    for r in range(first, last):
        own = flat[3 * offsets[r] : 3 * offsets[r + 1]]  # A slice stays inside, whatever the offsets.
        march(origins, r, (units[r, 0], units[r, 1], units[r, 2]), entries[r], step, own)


@cpu_kernel
def padded(
    first: int, last: int, origins: Floats, directions: Floats, box_min: Floats, box_max: Floats,
    rows: Integers, step: Real, points: Floats, mask: Flags,
) -> None:  # fmt: skip
    """Arrays have a leading axis of rows. Sample `b` uses row `rows[i, b]` of input `i`."""
    flat, width = points.reshape(-1), mask.shape[2]
    for job in range(first, last):
        b, r = divmod(job, mask.shape[1])
        starts, low, high = origins[rows[0, b]], box_min[rows[2, b]], box_max[rows[3, b]]
        unit, enter, count = clip_ray(starts, directions[rows[1, b]], r, low, high, step)
        count, own = min(count, width), flat[3 * width * job : 3 * width * (job + 1)]
        march(starts, r, unit, enter, step, own[: 3 * count])
        for i in range(3 * count, 3 * width):
            own[i] = 0
        for j in range(width):
            mask[b, r, j] = j < count
