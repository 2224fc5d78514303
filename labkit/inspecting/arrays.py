"""Arrays that record every element a kernel touches."""

import ctypes
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from labkit.inspecting.arguments import HostArray
from labkit.inspecting.records import Kind, Recording, TraceTooLong
from labkit.inspecting.scalars import Cast

MAX_BYTES = 256 * 2**20
# Each allocation gets its own range of pretend addresses, aligned as cudaMalloc's are (to 256 bytes or more).
ALLOCATION_SPACING = 2**48


@dataclass(frozen=True)
class Source:
    """The argument, shared array or local array that a view was cut from."""

    recording: Recording
    name: str
    itemsize: int
    address_shift: int | None  # Host address -> pretend address. None for a thread's private array.


class TracedArray:
    """A view that behaves as numba's arrays do, except that a bad index is recorded and survived.

    Beside its real strides it carries row-major ones (`_origin` and `_steps`, in bytes), because an
    address alone cannot say which element of a broadcast argument was meant.
    """

    def __init__(
        self,
        source: Source,
        values: np.ndarray,
        origin: int = 0,
        steps: tuple[int, ...] | None = None,
        outside: bool = False,
    ) -> None:
        self._source, self._values, self._origin, self._outside = source, values, origin, outside
        self._steps = _row_major(values) if steps is None else steps
        self._address = values.__array_interface__["data"][0] + (source.address_shift or 0)
        self.shape, self.strides, self.dtype = values.shape, values.strides, values.dtype
        self.ndim, self.size, self.itemsize = values.ndim, values.size, values.itemsize

    def __len__(self) -> int:
        return len(self._values)

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        key = self._full(key)
        if slice in map(type, key):
            return self._subarray(key)
        return self._values[key] if self._touch("load", key) else self.dtype.type(0)

    def __setitem__(self, key: Any, value: Any) -> None:
        key = self._full(key)
        if slice in map(type, key):
            part = self._subarray(key)
            for i in range(len(part)):
                part[i] = value[i] if isinstance(value, TracedArray | tuple) else value
        elif self._touch("store", key):
            self._values[key] = self._stored(value)

    def update(self, key: Any, combine: Callable[[Any], Any]) -> Any:
        """An atomic operation: store `combine(old)` and return `old`."""
        key = self._full(key)
        if slice in map(type, key):
            raise IndexError(f"an atomic on {self._source.name} needs {self.ndim} integer indices")
        if not self._touch("atomic", key):
            return self.dtype.type(0)
        old = self._values[key]
        self._values[key] = self._stored(combine(old))
        return old

    @property
    def T(self) -> "TracedArray":
        return self._like(self._values.T, self._steps[::-1])

    def view(self, dtype: Any) -> "TracedArray":
        values = self._values.view(dtype)
        return self._like(values, (*self._steps[:-1], values.itemsize))

    def reshape(self, *shape: Any) -> "TracedArray":
        if not self._values.flags.c_contiguous:
            raise TypeError(f"reshape needs a contiguous array, and {self._source.name} is not")
        return self._like(self._values.reshape(*shape), None)

    def ravel(self) -> "TracedArray":
        return self.reshape(-1)

    def _like(self, values: np.ndarray, steps: tuple[int, ...] | None) -> "TracedArray":
        return TracedArray(self._source, values, self._origin, steps, self._outside)

    def _stored(self, value: Any) -> Any:
        return Cast(self.dtype)(value) if self.dtype.kind in "iu" else value

    def _full(self, key: Any) -> tuple:
        """One Python int or slice for each axis."""
        parts = key if type(key) is tuple else (key,)
        if len(parts) > self.ndim:
            raise IndexError(f"{self._source.name} has shape {self.shape}, but got {len(parts)} indices")
        for part in parts:
            if not isinstance(part, int | np.integer | slice):
                hint = (
                    " (on a GPU, math.floor gives a float too)"
                    if isinstance(part, float | np.floating)
                    else ""
                )
                raise TypeError(
                    f"{self._source.name} is indexed with {part}, which needs int() around it{hint}"
                )
        missing = (slice(None),) * (self.ndim - len(parts))
        return (*[part if type(part) is slice else int(part) for part in parts], *missing)

    def _locate(self, kind: str, key: tuple[int, ...], axes: Any) -> tuple[bool, int, int]:
        """Whether `key` is inside `axes`, and its row-major and real offsets. Records a bad index."""
        position, offset, fault = self._origin, 0, ""
        for i, axis in zip(key, axes, strict=True):
            length = self.shape[axis]
            if not -length <= i < length:
                fault = "out of range"
            elif i < 0:
                fault, i = fault or "negative index", i + length  # numba wraps it, as Python does.
            position += i * self._steps[axis]
            offset += i * self.strides[axis]
        if fault and not self._outside:
            source = self._source
            source.recording.add_bad_index(
                fault, kind, source.name, position // source.itemsize, key, self.shape
            )
        return fault != "out of range" and not self._outside, position, offset

    def _touch(self, kind: Kind, key: tuple[int, ...]) -> bool:
        inside, position, offset = self._locate(kind, key, range(self.ndim))
        source = self._source
        if inside and source.address_shift is not None:
            source.recording.add(
                kind, source.name, position // source.itemsize, self._address + offset, self.itemsize
            )
        return inside

    def _subarray(self, key: tuple) -> "TracedArray":
        fixed = [axis for axis, part in enumerate(key) if type(part) is int]
        inside, origin, _ = self._locate("view", tuple(key[axis] for axis in fixed), fixed)
        steps, shape = [], []
        for axis, part in enumerate(key):
            if type(part) is slice:
                span = range(self.shape[axis])[part]
                origin += span.start * self._steps[axis]
                steps.append(span.step * self._steps[axis])
                shape.append(len(span))
        values = self._values[key] if inside else np.broadcast_to(self.dtype.type(0), shape)
        return TracedArray(self._source, values, origin, tuple(steps), outside=not inside)


def _row_major(values: np.ndarray) -> tuple[int, ...]:
    return tuple(values.itemsize * math.prod(values.shape[axis + 1 :]) for axis in range(values.ndim))


def traced(recording: Recording, name: str, values: np.ndarray, address: int | None) -> TracedArray:
    """`values`, with its first element at the pretend `address`."""
    shift = None if address is None else address - values.ctypes.data
    return TracedArray(Source(recording, name, values.itemsize, shift), values)


def copy_together(arrays: dict[str, HostArray]) -> dict[str, tuple[np.ndarray, int]]:
    """A copy and a pretend address for each array, keeping strides, alignment and any overlap."""
    groups: list[tuple[int, int, list[str]]] = []
    for (low, high), name in sorted(
        (byte_bounds(a.values), name) for name, a in arrays.items() if a.values.size
    ):
        if groups and low < groups[-1][1]:
            groups[-1] = (groups[-1][0], max(high, groups[-1][1]), [*groups[-1][2], name])
        else:
            groups.append((low, high, [name]))
    if (total := sum(high - low for low, high, _ in groups)) > MAX_BYTES:
        raise TraceTooLong(
            f"The tracer copies at most {MAX_BYTES >> 20} MiB, but the arguments span {total >> 20:,} MiB. "
            "Trace a smaller input."
        )
    copies = {name: (a.values.copy(), 0) for name, a in arrays.items() if not a.values.size}
    for number, (low, high, names) in enumerate(groups, start=1):
        memory = bytearray(ctypes.string_at(low, high - low))
        start = min(arrays[name].storage_start for name in names)
        for name in names:
            old = arrays[name].values
            new = np.ndarray(old.shape, old.dtype, memory, old.ctypes.data - low, old.strides)
            copies[name] = (new, number * ALLOCATION_SPACING + old.ctypes.data - start)
    return {name: copies[name] for name in arrays}
