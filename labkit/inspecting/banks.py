"""Counting bank conflicts: the extra passes that shared memory needs when lanes want words of one bank."""

from typing import TYPE_CHECKING, NamedTuple

from labkit.inspecting.display import TextReport, table
from labkit.inspecting.records import Recording
from labkit.inspecting.requests import Requests

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Conflicts(NamedTuple):
    requests: int
    conflicts: int  # Passes beyond those that a request needs at best.
    worst: int  # The longest queue at one bank: 1 is free of conflicts, and 32 is a 32-way conflict.


class Banks(Requests, TextReport):
    """Shared-memory bank conflicts, counted from a trace."""

    def __init__(self, recording: Recording) -> None:
        super().__init__(recording, "shared")

    def total(self, array: str | None = None, kind: str | None = None) -> Conflicts:
        """The conflicts of one shared array, one kind ("load", "store" or "atomic"), both, or everything."""
        chosen = self._select(array, kind)
        worst = max((max(request.passes) for request in chosen), default=1)
        return Conflicts(len(chosen), sum(request.conflicts for request in chosen), worst)

    def figure(self, array: str | None = None, kind: str | None = None) -> "Figure":
        """A picture of the request with the most conflicts, among those that `total` would count."""
        from labkit.inspecting.warp_pictures import draw_banks

        return draw_banks(max(self._select_some(array, kind), key=lambda r: (r.conflicts, len(r.lanes))))

    def __repr__(self) -> str:
        if not self.requests:
            return f"{self._recording.kernel}: no shared memory is touched, so there are no bank conflicts"
        parts = [(*row, self.total(*row)) for row in self._rows()] + [("total", "", self.total())]
        rows = [("array", "access", "requests", "conflicts", "worst")]
        rows += [
            (name, kind, f"{t.requests:,}", f"{t.conflicts:,}", f"{t.worst}-way" if t.conflicts else "none")
            for name, kind, t in parts
        ]
        return (
            f"{self._recording.kernel}: bank conflicts (counted from a trace)\n{table(rows, text_columns=2)}"
        )
