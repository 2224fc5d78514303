"""What becomes of a kernel's lines when the CPU engine runs each warp as a vector."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from labkit.inspecting.display import TextReport, table
from labkit.runtime import Site


@dataclass(frozen=True, repr=False)
class VectorCode(TextReport):
    kernel: str
    refusal: str | None  # Why the whole kernel runs thread by thread, if it does.
    lane_by_lane: list[tuple[Site, str]]  # Each line that was not widened, and why.
    # Each "load", "store" or "atomic", and whether it is "uniform", "contiguous", "strided" or "gathered".
    accesses: Sequence[tuple[Site, str, str]]

    def __repr__(self) -> str:
        if self.refusal:
            return f"{self.kernel} on the CPU is not widened, and runs thread by thread: {self.refusal}"
        notes: dict[Site, dict[str, None]] = defaultdict(dict)
        for site, kind, spread in self.accesses:
            spread = "scattered" if spread == "gathered" and kind != "load" else spread
            notes[site._replace(number=0)][f"{spread} {kind}"] = None
        for site, why in self.lane_by_lane:
            notes[site._replace(number=0)][f"lane by lane ({why})"] = None
        rest = ", apart from what goes lane by lane" if self.lane_by_lane else ", on every line"
        rows = [(", ".join(notes[site]), str(site)) for site in sorted(notes)]
        return (
            f"{self.kernel} on the CPU: a warp runs as a vector{rest}\n{table(rows, text_columns=2)}".strip()
        )
