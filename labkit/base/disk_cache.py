"""Keeping compiled code on disk between processes."""

import contextlib
import functools
import hashlib
import io
import os
import pickle
import sys
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np

import labkit_kernels
from labkit.base.numba_internals.caching import cache_folder

# Past this, the files that were used longest ago are deleted.
MAX_BYTES = 256 * 2**20
_CHECKSUM_BYTES = 32
_COMPILER_PACKAGES = ("base", "kernel", "runtime", "derivatives")


class DiskCache:
    """A folder of pickled values. A file that is damaged, or that cannot be read, is as good as absent.

    `local` lists objects that differ from process to process, such as the file name of a notebook's cell.
    A value is stored with their places in that list, and loaded with the objects that are there then.
    """

    def __init__(self, folder: Path, version: str) -> None:
        self.folder, self.version = folder, version

    def _path(self, key: object) -> Path:
        return self.folder / f"{hashlib.sha256(repr((self.version, key)).encode()).hexdigest()[:32]}.nbc"

    def load(self, key: object, local: Sequence[object] = ()) -> Any:
        path = self._path(key)
        try:
            content = path.read_bytes()
        except OSError:
            return None
        checksum, data = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        if checksum != hashlib.sha256(path.name.encode() + data).digest():
            return None
        with contextlib.suppress(OSError):
            os.utime(path)

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, place: int) -> object:
                return local[place]

        return Unpickler(io.BytesIO(data)).load()

    def save(self, key: object, value: object, local: Sequence[object] = ()) -> None:
        def identity(each: object) -> object:
            return each if isinstance(each, str) else id(each)

        class Pickler(pickle.Pickler):
            def persistent_id(self, each: object) -> int | None:
                return places.get(identity(each))

        places = {identity(each): place for place, each in enumerate(local)}
        path, draft, data = self._path(key), self.folder / f"{uuid.uuid4().hex}.nbc", io.BytesIO()
        try:
            Pickler(data).dump(value)
        except (pickle.PicklingError, AttributeError, TypeError):
            return  # It names something that another process could not find.
        with contextlib.suppress(OSError):
            draft.write_bytes(hashlib.sha256(path.name.encode() + data.getvalue()).digest() + data.getvalue())
            draft.replace(path)  # At once, so that no other process sees half a file.
            self._prune()

    def _prune(self) -> None:
        files = [
            (entry.stat(), entry.path) for entry in os.scandir(self.folder) if entry.name.endswith(".nbc")
        ]
        excess = sum(status.st_size for status, _ in files) - MAX_BYTES
        for status, path in sorted(files, key=lambda file: file[0].st_mtime):
            if excess > 0:
                excess -= status.st_size
                os.unlink(path)


@functools.cache
def disk_cache() -> DiskCache | None:
    """The cache for this labkit, Python, NumPy and numba. None if no folder is writable."""
    if not (folder := cache_folder()):
        return None
    libraries = np, numba, llvmlite, sys.modules.get("numba_cuda")
    digest = hashlib.sha256(
        repr([sys.version, *(getattr(each, "__version__", "") for each in libraries)]).encode()
    )
    root = Path(__file__).parents[1]
    for sources in (
        *(root / package for package in _COMPILER_PACKAGES),
        Path(labkit_kernels.__file__).parent,
    ):
        for path in sorted(sources.rglob("*.py")):
            digest.update(path.read_bytes())
    return DiskCache(folder, digest.hexdigest())
