"""The formats that `load_volume` opens. Each is judged by its header before any voxel is read."""

import gzip
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.lib import format as npy
from numpy.typing import DTypeLike

from labkit.workloads.voxels import Unusable, Voxels, require_usable

SUFFIXES = ".npy, .nii, .nii.gz, .tif or .tiff"


def read_voxels(
    path: Path, shape: Sequence[int] | None, dtype: DTypeLike | torch.dtype | None, axes: str | None
) -> Voxels:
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
        return _read_raw(path, shape, dtype).from_axes(axes or "ZYX")
    if shape is not None or dtype is not None:
        raise Unusable(
            f"is read as {kind}, which has its own shape and dtype. Give those for raw voxels only."
        )
    try:
        return read(path, axes)
    except Unusable:
        raise
    except Exception as error:  # The three libraries raise a dozen types between them.
        raise Unusable(f"cannot be read as {kind}, and may be damaged or misnamed: {error}") from None


def _read_npy(path: Path, axes: str | None) -> Voxels:
    array = npy.open_memmap(path, mode="r")
    require_usable(array.shape, array.dtype, mapped=True)
    _require_length(path, array.offset + array.nbytes, "It may hold several arrays. Save only one.")
    return Voxels(array).from_axes(axes or "ZYX")


def _read_raw(path: Path, shape: Sequence[int] | None, dtype: DTypeLike | torch.dtype | None) -> Voxels:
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
    require_usable(shape, dtype, mapped=True)
    _require_length(path, math.prod(shape) * dtype.itemsize, f"Check shape={shape} and dtype={dtype}.")
    return Voxels(np.memmap(path, dtype, "r", shape=shape))


def _read_nifti(path: Path, axes: str | None) -> Voxels:
    import nibabel

    if axes:
        raise Unusable("says itself how its axes lie. Leave out axes=.")
    compressed = path.suffix.lower() == ".gz"
    # A stream, since nibabel.load misses a suffix in mixed case, and stops short of gzip's checksum.
    with gzip.open(path) if compressed else path.open("rb") as file:
        is_second = nibabel.Nifti2Header.may_contain_header(file.read(nibabel.Nifti2Header.sizeof_hdr))
        file.seek(0)
        image: Any = (nibabel.Nifti2Image if is_second else nibabel.Nifti1Image).from_stream(file)
        stored = image.dataobj
        # Tools often save one volume as a series with one time step.
        shape = stored.shape[:3] if math.prod(stored.shape[3:]) == 1 else stored.shape
        require_usable(shape, stored.dtype, mapped=not compressed)
        end = stored.offset + math.prod(shape) * stored.dtype.itemsize
        if not compressed and path.stat().st_size < end:
            _require_length(path, end, "Copy it again, or let the upload finish.")
        array = stored.get_unscaled().reshape(shape)
        file.seek(end)
        rest = sum(len(piece.rstrip(b"\0")) for piece in iter(lambda: file.read(2**20), b""))
    if rest >= array[..., 0].nbytes:  # Less than a slice, or zeros, is padding.
        raise Unusable(f"holds more data than the {shape} voxels that its header describes. Save it again.")
    # Turn the stored axes to the nearest of right, anterior and superior, which become x, y and z.
    turn = nibabel.io_orientation(image.affine)
    if np.isnan(turn).any():
        raise Unusable(f"has an affine that gives some axis no direction: {image.affine[:3, :3].tolist()}.")
    steps = (image.affine[:3, :3] * turn[:, 1])[:, turn[:, 0].argsort()]
    size = np.linalg.norm(steps, axis=0)
    cosines = (steps.T @ steps / np.outer(size, size)).round(4)  # A header's rounding is no shear.
    array = nibabel.apply_orientation(array, turn).T
    return Voxels(array, size[::-1].tolist(), stored.slope, stored.inter, cosines)


def _read_tiff(path: Path, axes: str | None) -> Voxels:
    from labkit.workloads.tiff_files import read_tiff

    return read_tiff(path, axes)


def are_three_sizes(sizes: object) -> bool:
    array = np.asarray(sizes)
    return array.shape == (3,) and array.dtype.kind in "iuf" and bool(((array > 0) & (array < np.inf)).all())


def _require_length(path: Path, needed: int, advice: str) -> None:
    if (length := path.stat().st_size) != needed:
        raise Unusable(f"has {length:,} bytes, but its voxels need {needed:,}. {advice}")
