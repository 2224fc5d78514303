"""Telling a memory budget which branches of `switch` a chunk takes, before they run.

Under vmap all rows have the same shapes, so this is how rows come to differ in cost.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

from labkit.base import torch_internals as internals

# The number of a switch among those in its caller, then the branch; and so on for a switch in that branch.
Path = tuple[int, ...]
# For a switch and its samples' labels, the labels to go on with.
Listener = Callable[[Path, Tensor], Tensor]

_listening: ContextVar[tuple[Listener, Iterator[int]] | None] = ContextVar("labkit_choices", default=None)


@contextmanager
def reported_to(listener: Listener) -> Iterator[None]:
    token = _listening.set((listener, itertools.count()))
    try:
        yield
    finally:
        _listening.reset(token)


def report(labels: Tensor, inside: Path | None) -> tuple[Path, Tensor]:
    """A switch's own path, and its labels. `inside` is that path already, if it is in another's branch."""
    if (listening := _listening.get()) is None:
        return (), labels
    listener, numbers = listening
    path = inside or (next(numbers),)
    with internals.transforms_paused(), internals.torch_functions_paused():
        return path, listener(path, labels)


def counted(path: Path, labels: Tensor) -> dict[Path, int]:
    """How many samples take each branch of one switch."""
    branches, counts = labels.unique(return_counts=True)
    return {(*path, branch): count for branch, count in zip(branches.tolist(), counts.tolist(), strict=True)}
