"""Keeping compiled CPU kernels on disk between processes."""

import contextlib
import functools
import hashlib
import pickle
import sys
import uuid
from pathlib import Path
from typing import Any

import numba
from numba.core.serialize import dumps

_CHECKSUM_BYTES = 32


class Shelf:
    """A folder of compiled code. A file that is damaged, or that cannot be read, is as good as absent.

    numba's own files have no checksum, and it would run whatever machine code it found in them.
    """

    def __init__(self, folder: Path, prefix: str, owner: str = "") -> None:
        self.folder, self.prefix, self.owner = folder, prefix, owner

    def _name(self, key: Any) -> bytes:
        return repr((self.prefix, self.owner, key, numba.__version__, sys.version)).encode()

    def _path(self, key: Any) -> Path:
        return self.folder / f"{self.prefix}.{hashlib.sha256(self._name(key)).hexdigest()[:24]}.nbc"

    def load(self, key: Any) -> Any:
        with contextlib.suppress(OSError):
            content = self._path(key).read_bytes()
            checksum, data = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
            if checksum == hashlib.sha256(self._name(key) + data).digest():
                return pickle.loads(data)
        return None

    def save(self, key: Any, value: Any) -> None:
        data, draft = dumps(value), self.folder / f"{self.prefix}.{uuid.uuid4().hex}.tmp"
        with contextlib.suppress(OSError):
            draft.write_bytes(hashlib.sha256(self._name(key) + data).digest() + data)
            draft.replace(self._path(key))
            for path in self.folder.glob(f"{self.prefix.partition('-')[0]}-*"):
                if not path.name.startswith(self.prefix):  # Built from sources that have since changed.
                    path.unlink()

    def flush(self) -> None:
        """numba calls this before it recompiles a function."""


@functools.cache
def _digest(*folders: Path) -> str:
    digest = hashlib.sha256()
    for folder in folders:
        for path in sorted(folder.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def _with_cache(dispatcher: Any) -> Path | None:
    """Turn on numba's cache, and give the folder that it chose. None if no folder is writable."""
    try:
        dispatcher.enable_caching()
    except RuntimeError:
        return None
    return Path(dispatcher.stats.cache_path)


@functools.cache
def shelf_for(name: str, sources: Path) -> Shelf | None:
    """A place for code that depends on this package and on the files under `sources`."""
    folder = _with_cache(numba.njit(_with_cache))
    return Shelf(folder, f"{name}-{_digest(Path(__file__).parent, sources)}") if folder else None


def cache_on_disk(dispatcher: Any) -> Any:
    """Keep the builds of a function that has not compiled yet, where some folder is writable.

    numba notices changes to the function's own file only. Its helpers live in other files,
    so a digest of them all goes into the name that each build is filed under.
    """
    function = dispatcher.py_func
    if folder := _with_cache(dispatcher):
        digest = _digest(Path(__file__).parent, Path(function.__code__.co_filename).parent)
        owner = f"{function.__module__}.{function.__qualname__}:{function.__code__.co_firstlineno}"
        dispatcher._cache._cache_file = Shelf(folder, f"tuned-{digest}", owner)
    return dispatcher
