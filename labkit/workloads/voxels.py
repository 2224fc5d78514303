"""What every format's reader gives, and the limits that it checks first."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from labkit.base.machine import available_memory
from labkit.measuring import format_bytes

MAX_VOXELS = 512**3


class Unusable(Exception):
    """What is wrong with a file, worded to follow its name."""


class Voxels(NamedTuple):
    """A file's numbers as `array[z, y, x]`. They stand for `slope * array + intercept`."""

    array: np.ndarray
    size: Sequence[float] | None = None  # Of a voxel, as (z, y, x). NaN for a side that is not known.
    slope: float = 1.0
    intercept: float = 0.0
    cosines: np.ndarray = np.eye(3)  # Between the x, y and z axes, which a tilted scanner shears.

    def from_axes(self, names: str) -> "Voxels":
        """As `[z, y, x]`, if they now lie in the order of `names`."""
        order = [names.index(name) for name in "ZYX"]
        return self._replace(
            array=self.array.transpose(order), size=self.size and [self.size[n] for n in order]
        )


def require_usable(shape: tuple[int, ...], dtype: np.dtype, *, mapped: bool) -> None:
    """What can be judged before any voxel is read. A `mapped` file takes no memory of its own."""
    if dtype.kind not in "biuf":
        raise Unusable(f"holds {dtype} values, not real numbers. Save one real number for each voxel.")
    if len(shape) != 3:
        advice = "Save one channel or time step" if len(shape) > 3 else "Stack its slices in one file"
        advice = "Save it without its axes of size 1" if len(shape) - shape.count(1) == 3 else advice
        raise Unusable(f"must be 3-D, but has shape {shape}. {advice}.")
    if min(shape) < 1:
        raise Unusable(f"is empty: its shape is {shape}.")
    shrink = "Save a coarser copy, such as array[::2, ::2, ::2]."
    if (voxels := math.prod(map(int, shape))) > MAX_VOXELS:
        raise Unusable(f"has {voxels:,} voxels, over the limit of {MAX_VOXELS:,}. {shrink}")
    needed = voxels * (4 if mapped else 4 + dtype.itemsize)
    if needed > (free := available_memory()) / 2:
        raise Unusable(
            f"needs {format_bytes(needed)}, over half of the free memory ({format_bytes(free)}). {shrink}"
        )
