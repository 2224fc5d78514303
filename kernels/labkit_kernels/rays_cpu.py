"""The fill step of ray sampling for a CPU. A job is one ray, so no sample has to search for its ray."""

from typing import Any

from labkit_kernels import rays
from labkit_kernels.compiling import cpu_helper, cpu_kernel

distance_to = cpu_helper(rays.distance_to)


@cpu_kernel
def fill(
    first: int, last: int, origins: Any, units: Any, entries: Any, offsets: Any, step: Any, points: Any
) -> None:
    flat = points.reshape(-1)
    for r in range(first, last):
        own, enter = flat[3 * offsets[r] : 3 * offsets[r + 1]], entries[r]
        x, y, z = origins[r, 0], origins[r, 1], origins[r, 2]
        dx, dy, dz = units[r, 0], units[r, 1], units[r, 2]
        for j in range(len(own) // 3):
            distance = distance_to(j, enter, step)
            own[3 * j], own[3 * j + 1], own[3 * j + 2] = (
                x + distance * dx,
                y + distance * dy,
                z + distance * dz,
            )
