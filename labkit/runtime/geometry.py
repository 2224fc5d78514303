"""The launch shapes that a GPU accepts."""

import operator
from collections.abc import Sequence

Dim3 = tuple[int, int, int]
Extent = int | Sequence[int]

MAX_BLOCKS: Dim3 = (2**31 - 1, 65_535, 65_535)
MAX_THREADS: Dim3 = (1024, 1024, 64)
MAX_THREADS_PER_BLOCK = 1024
# Static and dynamic together. Some GPUs have more, but only for a kernel that asks the driver for it.
MAX_SHARED_BYTES = 48 * 1024
# For a kernel that syncs the whole grid. It is about what the largest GPUs hold at once.
MAX_COOPERATIVE_THREADS = 2**18


def _dim3(name: str, extent: Extent, limits: Dim3) -> Dim3:
    if type(extent) is int and 0 < extent <= limits[0]:
        return extent, 1, 1
    try:
        sizes = [operator.index(size) for size in (extent if isinstance(extent, Sequence) else [extent])]
    except TypeError:
        raise TypeError(
            f"{name} must be an int or a tuple of ints, but is {extent!r}. To round up, use (n + t - 1) // t."
        ) from None
    if not 1 <= len(sizes) <= 3:
        raise ValueError(f"{name} must have one to three dimensions, but is {extent!r}.")
    for axis, size, limit in zip("xyz", sizes, limits, strict=False):
        if size < 1:
            raise ValueError(
                f"{name}.{axis} must be at least 1, but is {size}. A GPU refuses an empty launch: skip it."
            )
        if size > limit:
            raise ValueError(f"{name}.{axis} is {size:,}, but a GPU allows at most {limit:,}.")
    x, y, z = (*sizes, 1, 1)[:3]
    return x, y, z


def launch_shape(blocks: Extent, threads: Extent) -> tuple[Dim3, Dim3]:
    """Both extents as (x, y, z), or the error that stands in for a GPU's refusal."""
    grid, block = _dim3("blocks", blocks, MAX_BLOCKS), _dim3("threads", threads, MAX_THREADS)
    if (count := block[0] * block[1] * block[2]) > MAX_THREADS_PER_BLOCK:
        raise ValueError(
            f"threads={threads!r} makes {count:,} threads a block, but a GPU allows at most "
            f"{MAX_THREADS_PER_BLOCK:,}. Use more blocks instead."
        )
    return grid, block


def dynamic_shared_bytes(shared_bytes: int) -> int:
    try:
        count = operator.index(shared_bytes)
    except TypeError:
        raise TypeError(f"shared_bytes must be an int, but is {shared_bytes!r}.") from None
    if not 0 <= count <= MAX_SHARED_BYTES:
        raise ValueError(
            f"shared_bytes is {count:,}, but a GPU allows 0 to {MAX_SHARED_BYTES:,} for a block."
        )
    return count
