"""Privatisation: each core adds into zeros of its own, with no atomics, and the copies are summed at the end.

It is for a small array that a kernel only adds to, such as a histogram or the gradient of a table.
"""

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from labkit.base.numba_internals.functions import python_function
from labkit.kernel import Reading, effects_of
from labkit.runtime.arguments import ranks_of
from labkit.runtime.cpu.machine_code import Loaded, Module
from labkit.runtime.cpu.warps import MARGIN_BYTES

# Below this many additions, making the copies costs more than it saves.
FEWEST_ADDITIONS = 2**12
# The final sum takes an atomic for each element, so each must have had a few additions.
_ADDITIONS_PER_ELEMENT = 4
_TYPES = {"f4": "float", "f8": "double", "i4": "i32", "u4": "i32", "i8": "i64", "u8": "i64"}
_ADD = """
define void @labkit_add(ptr %target, ptr %source, i64 %count) {
entry:
  br label %look
look:
  %k = phi i64 [0, %entry], [%next, %go_on]
  %from = getelementptr TYPE, ptr %source, i64 %k
  %bits = load BITS, ptr %from
  %is_zero = icmp eq BITS %bits, 0
  br i1 %is_zero, label %go_on, label %add
add:
  %to = getelementptr TYPE, ptr %target, i64 %k
  %value = bitcast BITS %bits to TYPE
  atomicrmw ADD ptr %to, TYPE %value monotonic
  br label %go_on
go_on:
  %next = add i64 %k, 1
  %is_last = icmp eq i64 %next, %count
  br i1 %is_last, label %done, label %look
done:
  ret void
}
"""


@functools.cache
def _adder(code: str) -> tuple[Callable[[int, int, int], None], Loaded]:
    """It is atomic, since another Python thread's launch may be adding to the same array."""
    text = _ADD.replace("TYPE", _TYPES[code]).replace("BITS", f"i{8 * int(code[1])}")
    module = Module(1)
    module.link([text.replace("ADD", "fadd" if code[0] == "f" else "add")])
    loaded = Loaded(module.object_file())
    return loaded.function("labkit_add", None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64), loaded


def only_added_to(reading: Reading, args: Sequence[object]) -> tuple[int, ...]:
    """Their places. There are none if the kernel might add to an array through a view of another dtype."""
    for function in reading.kernel, *reading.functions:
        source: Any = python_function(function) or function
        if "view" in source.__code__.co_names:
            return ()
    return tuple(place for place, use in enumerate(effects_of(reading, ranks_of(args)).uses) if use.only_adds)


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
            and array.dtype.str[1:] in _TYPES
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
            _adder(array.dtype.str[1:])[0](array.ctypes.data, total.ctypes.data, array.size)
