"""Accesses grouped as a GPU makes them, a warp at a time, and what each group costs."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property

from labkit.inspecting.records import KINDS, WARP_SIZE, Access, Recording

SECTOR_BYTES = 32
BANKS, BANK_BYTES = 32, 4


@dataclass(frozen=True)
class WarpRequest:
    """What the threads of one warp ask for when they reach one expression, in the same turn of each loop."""

    warp: int
    accesses: list[Access]
    lanes: list[int]

    @cached_property
    def used(self) -> int:
        """Distinct bytes, so a value that every lane reads counts once."""
        used = end = 0
        for address, size in sorted({(access.address, access.size) for access in self.accesses}):
            used += max(0, address + size - max(address, end))
            end = max(end, address + size)
        return used

    @cached_property
    def sectors(self) -> list[int]:
        return sorted({sector for access in self.accesses for sector in _spanned(access, SECTOR_BYTES)})

    @cached_property
    def bank_queues(self) -> list[dict[int, list[list[int]]]]:
        """For each part of the warp that shared memory serves at once: bank -> the lanes of each pass.

        The banks hold 128 bytes, so wider elements go half or a quarter of a warp at a time. Lanes that want
        the same word share a pass, unless they update it atomically.
        """
        lanes_at_once = max(1, min(WARP_SIZE, BANKS * BANK_BYTES // self.accesses[0].size))
        parts: dict[int, dict[int, dict]] = defaultdict(lambda: defaultdict(dict))
        for lane, access in zip(self.lanes, self.accesses, strict=True):
            for word in _spanned(access, BANK_BYTES):
                queue = parts[lane // lanes_at_once][word % BANKS]
                queue.setdefault((word, lane) if access.kind == "atomic" else word, []).append(lane)
        return [{bank: list(queue.values()) for bank, queue in part.items()} for part in parts.values()]

    @cached_property
    def passes(self) -> list[int]:
        """How many passes each of those parts takes: the length of its longest queue."""
        return [max(map(len, part.values())) for part in self.bank_queues]

    @property
    def conflicts(self) -> int:
        return sum(self.passes) - len(self.passes)


class Requests:
    """The requests of one launch to global or to shared memory."""

    def __init__(self, recording: Recording, memory: str) -> None:
        self._recording, self._memory = recording, memory
        arrays = set(recording.arrays_in(memory))
        visits: Counter[tuple] = Counter()
        grouped: dict[tuple, list[Access]] = defaultdict(list)
        for access in recording.accesses:
            if access.array in arrays:
                turn = access.moment.iteration, access.barriers
                place = access.site.number, turn, access.kind, access.array
                # One statement can touch several elements, as `x, y, z = row` does.
                visits[access.thread, place] += 1
                grouped[recording.warp(access.thread), place, visits[access.thread, place]].append(access)
        self.requests = [
            WarpRequest(key[0], accesses, [recording.lane(access.thread) for access in accesses])
            for key, accesses in grouped.items()
        ]

    def _select(self, array: str | None, kind: str | None) -> list[WarpRequest]:
        self._recording.check_selection(self._memory, array, kind)
        return [
            request
            for request in self.requests
            if array in (None, request.accesses[0].array) and kind in (None, request.accesses[0].kind)
        ]

    def _select_some(self, array: str | None, kind: str | None) -> list[WarpRequest]:
        if chosen := self._select(array, kind):
            return chosen
        raise ValueError(
            f"{self._recording.kernel} made no request of {self._memory} memory "
            f"with array={array!r} and kind={kind!r}."
        )

    def _rows(self) -> list[tuple[str, str]]:
        """Each array and kind of access that has a request, in the order of the parameters."""
        made = {(request.accesses[0].array, request.accesses[0].kind) for request in self.requests}
        return [(name, kind) for name in self._recording.shapes for kind in KINDS if (name, kind) in made]


def _spanned(access: Access, unit: int) -> range:
    return range(access.address // unit, (access.address + access.size - 1) // unit + 1)
