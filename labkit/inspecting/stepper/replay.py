"""A trace's arrays as they stood at any time. It goes by bytes, so that views and aliases are right."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from labkit.inspecting.copies import ArgumentCopies
from labkit.inspecting.records import Access, Recording


class Cell(NamedTuple):
    value: object  # None while it is unset.
    writer: Access | None


class Replay:
    def __init__(self, recording: Recording, before: ArgumentCopies) -> None:
        self._recording, self._before = recording, before.arrays
        self._addresses = dict(zip(before.arrays, before.addresses, strict=True))
        self._writes = [access for access in recording.accesses if access.kind != "load"]
        spans = [(write.address, write.address + write.size, write.moment.time) for write in self._writes]
        self._starts, self._ends, self._times = np.array(spans, np.int64).reshape(-1, 3).T

    def address(self, array: str, element: int, block: int) -> int:
        if array in self._recording.shared:
            return self._recording.shared_address(array, block) + element * self._recording.itemsizes[array]
        values = self._before[array]
        return self._addresses[array] + int(np.dot(np.unravel_index(element, values.shape), values.strides))

    def cells(self, array: str, elements: Sequence[int], block: int, time: float) -> list[Cell]:
        """`block` says whose shared memory is meant."""
        size, addresses = self._recording.itemsizes[array], [self.address(array, e, block) for e in elements]
        low, high = min(addresses, default=0), max(addresses, default=0) + size
        near = np.flatnonzero((self._times <= time) & (self._starts < high) & (self._ends > low))
        starts, ends = self._starts[near], self._ends[near]
        return [
            self._cell(array, element, address, near[(starts < address + size) & (ends > address)][-size:])
            for element, address in zip(elements, addresses, strict=True)
        ]

    def _cell(self, array: str, element: int, address: int, writes: np.ndarray) -> Cell:
        start = self._before[array].flat[element] if array in self._before else None
        if not len(writes):
            is_unset = array in self._recording.unset and self._recording.unset[array][element]
            return Cell(None if start is None or is_unset else start.item(), None)
        last, size = self._writes[writes[-1]], self._recording.itemsizes[array]
        dtype = self._recording.dtypes.get(array) if start is None else start.dtype
        if dtype is None or last.moment.data is None:  # A whole record is copied without its value.
            return Cell("?", last)
        memory = bytearray(b"\xff" * size if start is None else start.tobytes())
        for write in map(self._writes.__getitem__, writes):
            data = b"" if write.moment.data is None else write.moment.data.tobytes()
            for offset, byte in enumerate(data, write.address - address):
                if 0 <= offset < size:
                    memory[offset] = byte
        return Cell(np.frombuffer(memory, dtype)[0].item(), last)
