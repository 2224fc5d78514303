"""Counting the 32-byte sectors that each warp's requests touch."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from labkit.inspecting.display import Report, table
from labkit.inspecting.records import WARP_SIZE, Access, Recording

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SECTOR_BYTES = 32
KINDS = ("load", "store", "atomic")


@dataclass(frozen=True)
class Request:
    """What the threads of one warp ask for when they reach the same expression for the same time."""

    warp: int
    accesses: list[Access]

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
        return sorted({(a.address + byte) // SECTOR_BYTES for a in self.accesses for byte in (0, a.size - 1)})


class Traffic(NamedTuple):
    requests: int
    sectors: int
    bytes_used: int

    @property
    def bytes_touched(self) -> int:
        return self.sectors * SECTOR_BYTES

    @property
    def sectors_per_request(self) -> float:
        return self.sectors / max(self.requests, 1)

    @property
    def efficiency(self) -> float:
        """The share of the touched bytes that the kernel asked for; 1 when nothing is touched."""
        return self.bytes_used / self.bytes_touched if self.sectors else 1.0


class Sectors(Report):
    """Global-memory traffic, counted from a trace. Caches are not modelled, and nothing is timed."""

    def __init__(self, kernel: str, recording: Recording) -> None:
        self._kernel, self._recording = kernel, recording
        warps_per_block = -(-recording.block_size // WARP_SIZE)
        visits: Counter[tuple] = Counter()
        grouped: dict[tuple, list[Access]] = defaultdict(list)
        for access in recording.accesses:
            if access.array not in recording.shared:
                block, within = divmod(access.thread, recording.block_size)
                visit = (access.thread, access.site.number, access.kind, access.array)
                visits[visit] += 1
                grouped[block * warps_per_block + within // WARP_SIZE, *visit[1:], visits[visit]].append(
                    access
                )
        self.requests = [Request(key[0], accesses) for key, accesses in grouped.items()]

    def total(self, array: str | None = None, kind: str | None = None) -> Traffic:
        """The traffic of one argument, one kind ("load", "store" or "atomic"), both, or everything."""
        chosen = self._select(array, kind)
        return Traffic(len(chosen), sum(len(r.sectors) for r in chosen), sum(r.used for r in chosen))

    def figure(self, array: str | None = None, kind: str | None = None) -> "Figure":
        """A picture of the request that wastes the most bytes, among those that `total` would count."""
        from labkit.inspecting.drawing import draw_request

        chosen = self._select(array, kind)
        if not chosen:
            raise ValueError(
                f"{self._kernel} made no request with array={array!r} and kind={kind!r} to draw."
            )
        worst = max(chosen, key=lambda r: (len(r.sectors) * SECTOR_BYTES - r.used, len(r.accesses)))
        return draw_request(worst, self._recording.block_size)

    def _arguments(self) -> list[str]:
        return [name for name in self._recording.shapes if name not in self._recording.shared]

    def _select(self, array: str | None, kind: str | None) -> list[Request]:
        if array is not None and array not in self._arguments():
            raise ValueError(f"array must be one of {self._arguments()}, but it is {array!r}.")
        if kind is not None and kind not in KINDS:
            raise ValueError(f"kind must be one of {KINDS}, but it is {kind!r}.")
        return [
            r
            for r in self.requests
            if array in (None, r.accesses[0].array) and kind in (None, r.accesses[0].kind)
        ]

    def __repr__(self) -> str:
        parts = [(name, kind, self.total(name, kind)) for name in self._arguments() for kind in KINDS]
        parts = [part for part in parts if part[2].requests] + [("total", "", self.total())]
        rows = [("array", "access", "requests", "sectors", "per request", "bytes used", "of touched")]
        rows += [
            (name, kind, f"{t.requests:,}", f"{t.sectors:,}", f"{t.sectors_per_request:.1f}")
            + (f"{t.bytes_used:,}", f"{t.efficiency:.0%}")
            for name, kind, t in parts
        ]
        title = (
            f"{self._kernel}: 32-byte sectors per warp request (counted from a trace, not measured on a GPU)"
        )
        return f"{title}\n{table(rows, text_columns=2)}"
