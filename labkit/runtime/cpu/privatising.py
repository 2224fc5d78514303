"""Privatisation: each core adds into zeros of its own, with no atomics, and the copies are summed at the end.

It is for a small array that a kernel only adds to, such as a histogram or the gradient of a table.
"""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import cuda

from labkit.kernel import first_reading
from labkit.runtime.cpu.building import build_for
from labkit.runtime.cpu.host import Host
from labkit.runtime.cpu.warps import MARGIN_BYTES

# Below this many additions, making the copies costs more than it saves.
FEWEST_ADDITIONS = 2**12
# The final sum takes an atomic for each element, so each must have had a few additions.
_ADDITIONS_PER_ELEMENT = 4
_DTYPES = ("f4", "f8", "i4", "u4", "i8", "u8")


@cuda.jit
def _add_atomically(target: np.ndarray, source: np.ndarray) -> None:
    """Another Python thread's launch may be adding to the same array."""
    for k in range(source.size):
        if source[k] != 0:
            cuda.atomic.add(target, k, source[k])


def _overlaps(array: np.ndarray, other: object) -> bool:
    if isinstance(other, tuple):
        return any(_overlaps(array, item) for item in other)
    return isinstance(other, np.ndarray | np.void) and np.may_share_memory(array, other)


class PrivateCopies:
    """For one launch. `places` are the arguments that are only added to, about `additions` times."""

    def __init__(self, args: tuple[object, ...], places: Sequence[int], additions: int) -> None:
        self.args = args
        self.arrays = {
            place: array
            for place in places
            if isinstance(array := args[place], np.ndarray)
            and array.flags.carray
            and array.dtype.str[1:] in _DTYPES
            and 0 < array.size * _ADDITIONS_PER_ELEMENT <= additions
            and not _overlaps(array, args[:place] + args[place + 1 :])
        }
        self._by_thread: dict[int, tuple[tuple[object, ...], np.ndarray]] = {}

    def for_this_core(self) -> tuple[tuple[object, ...], np.ndarray]:
        """The arguments with copies among them, and the memory that holds those."""
        if (thread := threading.get_ident()) not in self._by_thread:
            sizes = [array.nbytes + -array.nbytes % 64 for array in self.arrays.values()]
            memory, args = np.zeros(sum(sizes) + 2 * MARGIN_BYTES + 64, np.uint8), list(self.args)
            start = MARGIN_BYTES + -memory.ctypes.data % 64
            for (place, array), size in zip(self.arrays.items(), sizes, strict=True):
                args[place] = np.ndarray(array.shape, array.dtype, memory, start)
                start += size
            self._by_thread[thread] = tuple(args), memory
        return self._by_thread[thread]

    def add_up(self) -> None:
        for place, array in self.arrays.items() if self._by_thread else ():
            with np.errstate(all="ignore"):
                copies: list[Any] = [args[place] for args, _ in self._by_thread.values()]
                total = np.asarray(sum(copies[1:], copies[0]))
            flat, one = (array.reshape(-1), total.reshape(-1)), (1, 1, 1)
            Host(build_for(first_reading(_add_atomically), flat, one), one, one, 0, {}).run(0, 1, flat)
