"""A learner's own volume: a 3-D `.npy` file, read as a function on the cube [-1, 1]^3."""

import math
import os
import re
import unicodedata
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import urlsplit
from urllib.request import url2pathname

import numpy as np
import torch
import torch.nn.functional as F
from numpy.lib import format as npy
from torch import Tensor

from labkit.base.machine import available_memory
from labkit.measuring.units import format_bytes

MAX_VOXELS = 512**3
# The file is read in pieces, so that only the float32 result is ever held whole.
_PIECE_VOXELS = 2**20

_RESAVE = "Save one 3-D array with np.save(path, array)."
_SHRINK = "Save a coarser copy, such as np.load(path, mmap_mode='r')[::2, ::2, ::2]."
_OTHER_FORMATS = {
    b"PK": "a zip archive (.npz, or torch.save). Take one array out: np.save(new_path, np.load(path)[key]).",
    b"\x1f\x8b": "gzip-compressed. Unpack it first.",
    b"\x89HDF": f"an HDF5 file. {_RESAVE}",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with git lfs pull.",
    **{bytes([0x80, n]): f"a pickle, which could run code when read. {_RESAVE}" for n in (2, 3, 4, 5)},
}
_OTHER_KINDS = {
    "c": "complex numbers. Save np.abs(array) or array.real.",
    "O": "pickled Python objects, which could run code when read. Save array.astype(float).",
    "V": "structured records. Save one field, array[name].",
}


@dataclass(frozen=True, eq=False)
class Volume:
    """Voxels `values[z, y, x]` in [0, 1], which stand for the file's range `low` to `high`."""

    values: Tensor
    low: Any
    high: Any

    def __call__(self, points: Tensor) -> Tensor:
        """`(..., 3)` -> `(...)`, trilinear. The corner voxels lie on the corners of the cube."""
        where = points.to(self.values).reshape(1, 1, 1, -1, 3)
        found = F.grid_sample(self.values[None, None], where, padding_mode="border", align_corners=True)
        return found.view(points.shape[:-1]).to(points)

    def __repr__(self) -> str:
        return f"{' x '.join(map(str, self.values.shape))} voxels, from {self.low!s} to {self.high!s}"


def load_volume(path: str | os.PathLike) -> Volume:
    """Read a 3-D array of any real dtype, byte order and memory order, of up to 512^3 voxels."""
    found = _find(path)
    with found.open("rb") as file:
        try:
            return _read(file)
        except _Unusable as problem:
            raise ValueError(f"{found.name} {problem}") from None


class _Unusable(Exception):
    """What is wrong with a file, worded to follow its name."""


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
        raise TypeError(f"path must name a .npy file, but got {type(path).__name__}. {_RESAVE}")
    typed = os.fsdecode(path)
    spellings = list(_spellings(typed))
    # np.save adds the suffix, so people often leave it out.
    for text in [*spellings, *(f"{text}.npy" for text in spellings)]:
        if os.path.isfile(text):
            return Path(text)
    if any(map(os.path.isdir, spellings)):
        raise IsADirectoryError(f"{typed!r} is a folder. Name a .npy file in it.")
    if re.search(r"[\x00-\x1f]", typed.strip()):
        advice = r'It holds a control character: write backslashes in a raw string, as in r"C:\temp\a.npy".'
    else:
        advice = f"On a server, upload it first. Relative paths start from {Path.cwd()}"
    raise FileNotFoundError(f"There is no file at {typed!r}. {advice}")


def _header(file: BinaryIO) -> tuple[tuple[int, ...], bool, np.dtype]:
    start = file.read(256)
    if not start:
        raise _Unusable(f"is empty (0 bytes). {_RESAVE}")
    if not npy.MAGIC_PREFIX.startswith(start[: len(npy.MAGIC_PREFIX)]):
        for magic, advice in _OTHER_FORMATS.items():
            if start.startswith(magic):
                raise _Unusable(f"is not a .npy file but {advice}")
        if start.startswith((b"\xff\xfe", b"\xfe\xff")) or not re.search(rb"[\x00-\x08]", start):
            raise _Unusable(f"is text, not a .npy file. Read it with np.loadtxt and reshape it. {_RESAVE}")
        raise _Unusable(f"has no .npy header. Read raw voxels with np.fromfile and reshape them. {_RESAVE}")
    file.seek(0)
    try:
        # Version 3 differs from 2 only in how it spells field names, and fields are refused anyway.
        readers = {1: npy.read_array_header_1_0, 2: npy.read_array_header_2_0, 3: npy.read_array_header_2_0}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return readers[npy.read_magic(file)[0]](file)
    except Exception as error:  # NumPy's parser raises half a dozen types.
        raise _Unusable(
            "has a header that is truncated, damaged or names a dtype that this machine lacks "
            f"({error!s:.80}). Copy it again, or save it as float64."
        ) from None


def _require_usable(shape: tuple[int, ...], dtype: np.dtype, stored_bytes: int) -> None:
    if dtype.kind not in "biuf":
        other = f"{dtype} values, not real numbers. Convert them with array.astype(float)."
        raise _Unusable(f"holds {_OTHER_KINDS.get(dtype.kind, other)}")
    if len(shape) != 3:
        advice = "Save one channel or time step" if len(shape) > 3 else "Reshape it or stack its slices"
        advice = "Save array.squeeze()" if len(shape) - shape.count(1) == 3 else advice
        raise _Unusable(f"must be 3-D, but has shape {shape}. {advice}.")
    if min(shape) < 1:
        raise _Unusable(f"is empty: its shape is {shape}. {_RESAVE}")
    voxels = math.prod(shape)
    if voxels > MAX_VOXELS:
        raise _Unusable(f"has {voxels:,} voxels, over the limit of {MAX_VOXELS:,}. {_SHRINK}")
    sizes = f"shape {shape} needs {voxels * dtype.itemsize:,} bytes of data, and it has {stored_bytes:,}"
    if stored_bytes < voxels * dtype.itemsize:
        raise _Unusable(f"is truncated: {sizes}. Copy it again, or let the upload finish.")
    if stored_bytes > voxels * dtype.itemsize:
        raise _Unusable(f"is too long: {sizes}. It holds several arrays, or was copied as text. {_RESAVE}")
    if 4 * voxels > (free := available_memory()) / 2:
        needed = format_bytes(4 * voxels)
        raise _Unusable(f"needs {needed}, over half of the free memory ({format_bytes(free)}). {_SHRINK}")


def _read(file: BinaryIO) -> Volume:
    shape, fortran_order, dtype = _header(file)
    data_start, voxels = file.tell(), math.prod(shape)
    _require_usable(shape, dtype, os.fstat(file.fileno()).st_size - data_start)

    def pieces() -> Iterator[tuple[int, np.ndarray]]:
        file.seek(data_start)
        for first in range(0, voxels, _PIECE_VOXELS):
            yield first, np.frombuffer(file.read(_PIECE_VOXELS * dtype.itemsize), dtype)

    extremes = []
    for first, piece in pieces():
        if not (finite := np.isfinite(piece)).all():
            index = np.unravel_index(first + finite.argmin(), shape, order="F" if fortran_order else "C")
            raise _Unusable(
                f"holds NaN or infinite values, such as {piece[finite.argmin()]} at {list(map(int, index))}. "
                "Replace them, as in np.nan_to_num(array, posinf=0, neginf=0)."
            )
        extremes += [piece.min(), piece.max()]
    low, high = min(extremes), max(extremes)
    if low == high:
        raise _Unusable(f"is constant: every voxel is {low!s}, so there is nothing to fit.")
    values = np.empty(voxels, np.float32)
    for first, piece in pieces():
        values[first : first + len(piece)] = _to_unit_range(piece, low, high)
    return Volume(torch.from_numpy(values.reshape(shape, order="F" if fortran_order else "C")), low, high)


def _to_unit_range(piece: np.ndarray, low: Any, high: Any) -> np.ndarray:
    if piece.dtype.kind != "f":
        # Unsigned subtraction wraps to the exact difference; float64 would round 64-bit integers first.
        return (piece.astype(np.uint64) - np.uint64(int(low) % 2**64)) / float(int(high) - int(low))
    wide = np.promote_types(piece.dtype, np.float64)
    ends = np.array([low, high], wide)
    # Scaling by a power of two is exact, and keeps high - low from overflowing.
    exponent = -np.frexp(np.abs(ends).max())[1]
    low, high = np.ldexp(ends, exponent)
    return (np.ldexp(piece.astype(wide), exponent) - low) / (high - low)
