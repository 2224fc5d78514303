"""Counting the 32-byte sectors that each warp's requests touch."""

from typing import TYPE_CHECKING, NamedTuple

from labkit.inspecting.display import TextReport, table
from labkit.inspecting.records import Recording
from labkit.inspecting.requests import SECTOR_BYTES, Requests

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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


class Sectors(Requests, TextReport):
    """Global-memory traffic, counted from a trace. Caches are not modelled, and nothing is timed."""

    def __init__(self, recording: Recording) -> None:
        super().__init__(recording, "global")

    def total(self, array: str | None = None, kind: str | None = None) -> Traffic:
        """The traffic of one argument, one kind ("load", "store" or "atomic"), both, or everything."""
        chosen = self._select(array, kind)
        return Traffic(len(chosen), sum(len(r.sectors) for r in chosen), sum(r.used for r in chosen))

    def figure(self, array: str | None = None, kind: str | None = None) -> "Figure":
        """A picture of the request that wastes the most bytes, among those that `total` would count."""
        from labkit.inspecting.warp_pictures import draw_sectors

        chosen = self._select_some(array, kind)
        return draw_sectors(max(chosen, key=lambda r: (len(r.sectors) * SECTOR_BYTES - r.used, len(r.lanes))))

    def __repr__(self) -> str:
        parts = [(*row, self.total(*row)) for row in self._rows()] + [("total", "", self.total())]
        rows = [("array", "access", "requests", "sectors", "per request", "bytes used", "of touched")]
        rows += [
            (name, kind, f"{t.requests:,}", f"{t.sectors:,}", f"{t.sectors_per_request:.1f}")
            + (f"{t.bytes_used:,}", f"{t.efficiency:.0%}")
            for name, kind, t in parts
        ]
        title = f"{self._recording.kernel}: 32-byte sectors (counted, not measured on a GPU)"
        return f"{title}\n{table(rows, text_columns=2)}"
