"""The formats that `load_volume` opens. Each is judged by its header before any voxel is read."""

import gzip
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib import format as npy

from labkit.base.machine import available_memory
from labkit.measuring import format_bytes

MAX_VOXELS = 512**3
SUFFIXES = ".npy, .nii, .nii.gz, .tif or .tiff"


class Unusable(Exception):
    """What is wrong with a file, worded to follow its name."""


class Voxels(NamedTuple):
    """A file's numbers as `array[z, y, x]`. They stand for `slope * array + intercept`."""

    array: np.ndarray
    size: Any = None
    slope: float = 1.0
    intercept: float = 0.0


def read_voxels(path: Path, shape: Any, dtype: Any) -> Voxels:
    with path.open("rb") as file:
        start = file.read(len(npy.MAGIC_PREFIX))
    if not start:
        raise Unusable("is empty (0 bytes). Copy it again, or let the upload finish.")
    name = path.name.lower()
    if name.endswith(".npy") or start == npy.MAGIC_PREFIX:  # An array saved to an open file has any name.
        kind, read = "a NumPy array", _read_npy
    elif name.endswith((".nii", ".nii.gz")):
        kind, read = "a NIfTI scan", _read_nifti
    elif name.endswith((".tif", ".tiff")):
        kind, read = "a TIFF stack", _read_tiff
    else:
        return _read_raw(path, shape, dtype)
    if shape is not None or dtype is not None:
        raise Unusable(
            f"is read as {kind}, which has its own shape and dtype. Give those for raw voxels only."
        )
    try:
        return read(path)
    except Unusable:
        raise
    except Exception as error:  # The three libraries raise a dozen types between them.
        raise Unusable(f"cannot be read as {kind}, and may be damaged or misnamed: {error}") from None


def _read_npy(path: Path) -> Voxels:
    array = npy.open_memmap(path, mode="r")
    _require_usable(array.shape, array.dtype, mapped=True)
    _require_length(path, array.offset + array.nbytes, "It may hold several arrays. Save only one.")
    return Voxels(array)


def _read_raw(path: Path, shape: Any, dtype: Any) -> Voxels:
    if shape is None or dtype is None:
        raise Unusable(
            f"does not end in {SUFFIXES}. If it holds raw voxels, pass both shape=(z, y, x) and dtype=. "
            "Convert any other format to one of those."
        )
    if not (are_three_sizes(shape) and np.asarray(shape).dtype.kind in "iu"):
        raise ValueError(f"shape must be three positive integers (z, y, x), but is {shape!r}.")
    shape = tuple(map(int, shape))
    try:
        dtype = np.dtype(str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else dtype)
    except TypeError:
        raise ValueError(f'dtype must name a NumPy type, such as "uint8", but is {dtype!r}.') from None
    _require_usable(shape, dtype, mapped=True)
    _require_length(path, math.prod(shape) * dtype.itemsize, f"Check shape={shape} and dtype={dtype}.")
    return Voxels(np.memmap(path, dtype, "r", shape=shape))


def _read_nifti(path: Path) -> Voxels:
    import nibabel

    compressed = path.suffix.lower() == ".gz"
    # A stream, since nibabel.load misses a suffix in mixed case, and stops short of gzip's checksum.
    with gzip.open(path) if compressed else path.open("rb") as file:
        is_second = nibabel.Nifti2Header.may_contain_header(file.read(nibabel.Nifti2Header.sizeof_hdr))
        file.seek(0)
        image: Any = (nibabel.Nifti2Image if is_second else nibabel.Nifti1Image).from_stream(file)
        stored = image.dataobj
        # Tools often save one volume as a series with one time step.
        shape = stored.shape[:3] if math.prod(stored.shape[3:]) == 1 else stored.shape
        _require_usable(shape, stored.dtype, mapped=not compressed)
        end = stored.offset + math.prod(shape) * stored.dtype.itemsize
        if not compressed and path.stat().st_size < end:
            _require_length(path, end, "Copy it again, or let the upload finish.")
        array = stored.get_unscaled().reshape(shape)
        while compressed and file.read(2**20):
            pass
    # Turn the stored axes to the nearest of right, anterior and superior, which become x, y and z.
    turn = nibabel.io_orientation(image.affine)
    if np.isnan(turn).any():
        raise Unusable(f"has an affine that gives some axis no direction: {image.affine[:3, :3].tolist()}.")
    size = nibabel.affines.voxel_sizes(image.affine)[turn[:, 0].argsort()]
    return Voxels(nibabel.apply_orientation(array, turn).T, size[::-1], stored.slope, stored.inter)


def _read_tiff(path: Path) -> Voxels:
    import tifffile

    with _raising_logged_errors("tifffile"), tifffile.TiffFile(path) as tiff:
        if not tiff.series:
            raise Unusable("holds no image. Copy it again, or let the upload finish.")
        first = tiff.series[0]
        # tifffile itself marks an array of three or four slices as planes of colour.
        if first.axes.endswith("S") or ("S" in first.axes and not tiff.is_shaped):
            raise Unusable(f"holds colours, with shape {first.shape}. Save one channel as a grey stack.")
        # A stack that was written a slice at a time has a series for each slice.
        alike = [series for series in tiff.series if series.shape == first.shape]
        shape = first.shape if len(alike) == 1 else (len(alike), *first.shape)
        shape = tuple(size for size in shape if size > 1) if len(shape) > 3 else shape
        _require_usable(shape, first.dtype, mapped=False)
        slices = [series.asarray() for series in alike]
    return Voxels((slices[0] if len(slices) == 1 else np.stack(slices)).reshape(shape))


@contextmanager
def _raising_logged_errors(name: str) -> Iterator[None]:
    """tifffile only logs a missing or damaged slice, and goes on without it."""
    errors: list[str] = []

    def hold_back(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR:
            errors.append(record.getMessage())
        return not errors

    logging.getLogger(name).addFilter(hold_back)
    try:
        yield
    finally:
        logging.getLogger(name).removeFilter(hold_back)
        if errors:
            raise ValueError(errors[0])


def are_three_sizes(sizes: Any) -> bool:
    array = np.asarray(sizes)
    return array.shape == (3,) and array.dtype.kind in "iuf" and bool(((array > 0) & (array < np.inf)).all())


def _require_length(path: Path, needed: int, advice: str) -> None:
    if (length := path.stat().st_size) != needed:
        raise Unusable(f"has {length:,} bytes, but its voxels need {needed:,}. {advice}")


def _require_usable(shape: tuple[int, ...], dtype: np.dtype, *, mapped: bool) -> None:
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
