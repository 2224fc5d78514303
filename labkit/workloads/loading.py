"""A user's own volume, from a NumPy, NIfTI, TIFF or raw file, as a function of points."""

import math
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import DTypeLike
from torch import Tensor

from labkit.workloads.volume_files import SUFFIXES, are_three_sizes, read_voxels
from labkit.workloads.voxels import Unusable, Voxels

Number = int | np.floating
# Voxels are scaled in pieces, so that no float64 copy of the whole volume is made.
_PIECE_VOXELS = 2**20
# A point that was computed to lie on the box's face may land this far outside it.
_ROUNDING = 1e-5


@dataclass(frozen=True, eq=False)
class Volume:
    """Voxels `values[z, y, x]` in [0, 1], which stand for the file's range `low` to `high`.

    They fill the box from `-extent` to `extent`, given as (x, y, z). Its longest side spans -1 to 1.
    """

    values: Tensor
    low: Number
    high: Number
    extent: tuple[float, ...] = (1.0, 1.0, 1.0)
    # For a sheared scan, which leans inside the box: from the box's coordinates to the voxels'.
    unshear: Tensor | None = None

    def __call__(self, points: Tensor) -> Tensor:
        """`(..., 3)` -> `(...)`, trilinear. Corner voxels lie on the box's corners; beside the box is 0."""
        where = points.to(self.values) / self.values.new_tensor(self.extent)
        if self.unshear is not None:
            where = (where[..., None, :] * self.unshear.to(where)).sum(-1)  # Autocast would round a matmul.
        found = F.grid_sample(
            self.values[None, None], where.reshape(1, 1, 1, -1, 3), padding_mode="border", align_corners=True
        )
        return (found.view(points.shape[:-1]) * (where.abs() <= 1 + _ROUNDING).all(-1)).to(points)

    def __repr__(self) -> str:
        return f"{' x '.join(map(str, self.values.shape))} voxels, from {self.low!s} to {self.high!s}"


def load_volume(
    path: str | os.PathLike,
    *,
    shape: Sequence[int] | None = None,
    dtype: DTypeLike | torch.dtype | None = None,
    axes: str | None = None,
    voxel_size: Sequence[float] | None = None,
    nan: float | None = None,
) -> Volume:
    """Read one 3-D volume of up to 512^3 voxels, and scale its values to [0, 1].

    Args:
        path: A .npy, .nii, .nii.gz, .tif or .tiff file, or raw voxels under any other name.
        shape: For raw voxels: `(z, y, x)`, with x changing fastest in the file.
        dtype: For raw voxels: such as `"uint8"`, or `">i2"` for big-endian int16.
        axes: The order of the file's three axes, such as `"XYZ"`. It overrules what a TIFF calls them.
        voxel_size: `(z, y, x)`, in any unit. By default the file's own; with none, voxels fill the cube.
        nan: The value that NaN voxels stand for. Without it they are an error.

    >>> import pathlib, tempfile
    >>> from labkit.workloads.loading import load_volume
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "scan.raw")
    ...     _ = path.write_bytes(bytes(range(24)))
    ...     load_volume(path, shape=(2, 3, 4), dtype="uint8")
    2 x 3 x 4 voxels, from 0 to 23
    """
    if voxel_size is not None and not are_three_sizes(voxel_size):
        raise ValueError(f"voxel_size must be three positive numbers (z, y, x), but is {voxel_size!r}.")
    if axes is not None and sorted(str(axes).upper()) != list("XYZ"):
        raise ValueError(f'axes must be Z, Y and X in the order of the file, such as "ZYX", but is {axes!r}.')
    found = _find(path)
    try:
        voxels = read_voxels(found, shape, dtype, axes and axes.upper())
        return _volume_of(voxels if voxel_size is None else voxels._replace(size=voxel_size), nan)
    except Unusable as problem:
        raise ValueError(f"{found.name} {problem}") from None


def _spellings(typed: str) -> Iterator[str]:
    """The path as given, then less what a file manager or a shell adds when it is copied."""
    bare = typed.strip().strip("\"'\u2018\u2019\u201c\u201d\u202a\u202c").strip()
    if bare.startswith("file://"):
        bare = url2pathname(urlsplit(bare).path)
    for text in (typed, bare, re.sub(r"\\(\W)", r"\1", bare)):
        yield text
        for form in ("NFC", "NFD"):
            yield os.path.expanduser(os.path.expandvars(unicodedata.normalize(form, text)))


def _find(path: str | os.PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must name a file, but got {type(path).__name__}. Save an array with np.save.")
    typed = os.fsdecode(path)
    spellings = list(_spellings(typed))
    # np.save adds the suffix, so people often leave it out.
    for text in [*spellings, *(f"{text}.npy" for text in spellings)]:
        if os.path.isfile(text):
            return Path(text)
    if any(map(os.path.isdir, spellings)):
        raise IsADirectoryError(f"{typed!r} is a folder. Name one {SUFFIXES} file that holds every slice.")
    if re.search(r"[\x00-\x1f]", typed.strip()):
        advice = r'It holds a control character: write backslashes in a raw string, as in r"C:\temp\a.npy".'
    else:
        advice = f"On a server, upload it first. Relative paths start from {Path.cwd()}"
    raise FileNotFoundError(f"There is no file at {typed!r}. {advice}")


def _volume_of(voxels: Voxels, nan: float | None) -> Volume:
    array = np.asarray(voxels.array)
    if nan is not None and array.dtype.kind == "f":
        array = np.where(np.isnan(array), array.dtype.type((nan - voxels.intercept) / voxels.slope), array)
    low, high = array.min(), array.max()
    if np.isnan(low):
        raise Unusable("holds NaN. Say what value that stands for, as in load_volume(path, nan=0).")
    if np.isinf(low) or np.isinf(high):
        raise Unusable(f"runs from {low} to {high}. Replace the infinite values, as np.nan_to_num does.")
    if low == high:
        raise Unusable(f"is constant: every voxel is {low!s}, so there is nothing to fit.")
    values = np.empty(array.shape, np.float32)
    pieces = math.ceil(array.size / _PIECE_VOXELS)
    for source, target in zip(np.array_split(array, pieces), np.array_split(values, pieces), strict=True):
        scaled = _to_unit_range(source, low, high)
        target[...] = scaled if voxels.slope > 0 else 1 - scaled
    if array.dtype.kind != "f":
        low, high = int(low), int(high)  # In the file's own type, high - low could overflow.
    if (voxels.slope, voxels.intercept) != (1, 0):
        low, high = sorted(np.float32(voxels.slope * float(end) + voxels.intercept) for end in (low, high))
    return Volume(torch.from_numpy(values), low, high, *_box(voxels))


def _box(voxels: Voxels) -> tuple[tuple[float, ...], Tensor | None]:
    """A volume's `extent` and `unshear`."""
    size = np.full(3, np.nan) if voxels.size is None else np.asarray(voxels.size, float)
    sides = (np.maximum(np.array(voxels.array.shape) - 1, 1) * size)[::-1]
    is_known = (sides > 0) & (sides < np.inf)
    sides[~is_known] = max(sides[is_known], default=1)
    # The columns are the volume's edges, with the first along x and the second in the plane of x and y.
    edges = np.linalg.cholesky(voxels.cosines).T * sides
    reach = np.abs(edges).sum(1)
    unshear = torch.from_numpy(np.linalg.inv(edges) * reach) if np.triu(edges, 1).any() else None
    return tuple((reach / reach.max()).tolist()), unshear


def _to_unit_range(piece: np.ndarray, low: Number, high: Number) -> np.ndarray:
    if piece.dtype.kind != "f":
        # Unsigned subtraction wraps to the exact difference; float64 would round 64-bit integers first.
        return (piece.astype(np.uint64) - np.uint64(int(low) % 2**64)) / float(int(high) - int(low))
    wide = np.promote_types(piece.dtype, np.float64)
    ends = np.array([low, high], wide)
    # Scaling by a power of two is exact, and keeps high - low from overflowing.
    exponent = -np.frexp(np.abs(ends).max())[1]
    low, high = np.ldexp(ends, exponent)
    return (np.ldexp(piece.astype(wide), exponent) - low) / (high - low)
