"""Counting and observing kernel launches."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(eq=False)
class LaunchCount:
    count: int = 0


# Process-wide, not per thread: on CUDA, backward runs on one of autograd's threads.
_open_counts: list[LaunchCount] = []
_lock = threading.Lock()
observers: list[Callable[..., None]] = []


@contextmanager
def count_launches() -> Iterator[LaunchCount]:
    """Count the kernels that `launch` and the ops start inside the block, on any back end and thread.

    torch's own kernels are not counted. The block gets an object whose `count` rises.

    >>> import labkit, torch
    >>> with labkit.count_launches() as launches:
    ...     sums = labkit.ops.segment_reduce(torch.ones(3), torch.tensor([0, 1, 3]))
    >>> launches.count
    1
    """
    launches = LaunchCount()
    with _lock:
        _open_counts.append(launches)
    try:
        yield launches
    finally:
        with _lock:
            _open_counts.remove(launches)


@contextmanager
def observe_launches(observer: Callable[..., None]) -> Iterator[None]:
    """Call `observer(kernel, grid, block, *args, shared_bytes=...)` before each `launch` in the block."""
    observers.append(observer)
    try:
        yield
    finally:
        observers.remove(observer)


def record_launch() -> None:
    if _open_counts:
        with _lock:
            for launches in _open_counts:
                launches.count += 1
