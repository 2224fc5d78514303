"""numba's disk cache: its choice of a folder, and the place where a dispatcher files its builds."""

import pickle
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import numba
from numba.core.dispatcher import Dispatcher
from numba.core.serialize import dumps


def cache_folder() -> Path | None:
    """The first that is writable: under NUMBA_CACHE_DIR, beside the package, or the user's cache folder."""
    dispatcher = numba.njit(cache_folder)
    try:
        dispatcher.enable_caching()
    except RuntimeError:
        return None
    return Path(dispatcher.stats.cache_path)


def file_builds(
    dispatcher: Dispatcher, load: Callable[[object], bytes | None], save: Callable[[object, bytes], None]
) -> None:
    """Have an `@njit` function that has not compiled yet keep its builds by these two.

    numba's own files have no checksum, and it notices no change to a helper in another file.
    """
    try:
        dispatcher.enable_caching()
    except RuntimeError:
        return
    dispatcher._cache._cache_file = SimpleNamespace(
        load=lambda key: (data := load(key)) and pickle.loads(data),
        save=lambda key, build: save(key, dumps(build)),
        flush=lambda: None,
    )
