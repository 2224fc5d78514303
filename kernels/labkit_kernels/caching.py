"""Keeping compiled CPU kernels on disk between processes."""

import contextlib
import functools
import hashlib
from pathlib import Path
from typing import Any


@functools.cache
def _digest(*folders: Path) -> str:
    digest = hashlib.sha256()
    for folder in folders:
        for path in sorted(folder.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def cache_on_disk(dispatcher: Any, label: str = "") -> Any:
    """Turn on numba's cache for a function that has not compiled yet, where some folder is writable.

    numba notices changes to the function's own file only. Its helpers live in other files,
    so a digest of them all goes into the name that the cache is filed under.
    """
    function = dispatcher.py_func
    digest = _digest(Path(__file__).parent, Path(function.__code__.co_filename).parent)
    function.__qualname__ += f"_{label.rpartition('.')[2]}_{digest}"
    with contextlib.suppress(RuntimeError):
        dispatcher.enable_caching()
    return dispatcher
