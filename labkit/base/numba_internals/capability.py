"""The compute capability that numba compiles a device function for, where there is no GPU to ask."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

from numba import cuda

_lock = threading.RLock()


@contextmanager
def assuming_capability(cc: tuple[int, int]) -> Iterator[None]:
    """numba asks the current GPU for its capability when it meets a device function that is not inlined."""
    if cuda.is_available():
        yield
        return
    device = SimpleNamespace(compute_capability=cc)
    with _lock, patch.object(cuda.dispatcher, "get_current_device", lambda: device):
        yield
