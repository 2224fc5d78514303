"""Theoretical occupancy: how many warps fit on one multiprocessor, given what each block needs."""

from dataclasses import dataclass
from typing import NamedTuple

from labkit.inspecting.display import TextReport, counted
from labkit.inspecting.records import WARP_SIZE


class Multiprocessor(NamedTuple):
    warps: int
    blocks: int
    shared_kib: int


MULTIPROCESSORS = {
    (7, 0): Multiprocessor(64, 32, 96),
    (7, 5): Multiprocessor(32, 16, 64),
    (8, 0): Multiprocessor(64, 32, 164),
    (8, 6): Multiprocessor(48, 16, 100),
    (8, 7): Multiprocessor(48, 16, 164),
    (8, 9): Multiprocessor(48, 24, 100),
    (9, 0): Multiprocessor(64, 32, 228),
    (10, 0): Multiprocessor(64, 32, 228),
    (10, 3): Multiprocessor(64, 32, 228),
    (11, 0): Multiprocessor(48, 24, 228),
    (12, 0): Multiprocessor(48, 24, 100),
    (12, 1): Multiprocessor(48, 24, 100),
}
# A multiprocessor has four quarters. A warp lives in one, and gets its registers 256 at a time.
_QUARTERS, _REGISTERS_A_QUARTER, _REGISTER_UNIT = 4, 16_384, 256


@dataclass(frozen=True, repr=False)
class Occupancy(TextReport):
    """What fits on one multiprocessor at once. It is a limit, worked out and not measured."""

    blocks: int
    warps: int
    most_warps: int
    limited_by: tuple[str, ...]  # Of "warps", "blocks", "registers" and "shared memory".

    @property
    def fraction(self) -> float:
        return self.warps / self.most_warps

    def __repr__(self) -> str:
        limit = " and ".join(self.limited_by)
        if not self.blocks:
            return f"theoretical occupancy 0%: a block needs too much ({limit}), so a GPU refuses the launch"
        return (
            f"theoretical occupancy {self.fraction:.0%}: {self.warps} of a multiprocessor's "
            f"{self.most_warps} warps,\nin {counted(self.blocks, 'block')}, at its limit on {limit}"
        )


def occupancy(cc: tuple[int, int], threads: int, registers: int, shared_bytes: int) -> Occupancy:
    """`registers` are a thread's. `threads` and `shared_bytes`, static and dynamic, are a block's."""
    limits, warps = MULTIPROCESSORS[cc], -(-threads // WARP_SIZE)
    warp_registers = _round_up(max(registers, 1) * WARP_SIZE, _REGISTER_UNIT)
    # From Ampere on, the driver keeps 1 KiB for each block.
    shared = _round_up(shared_bytes + 1024, 128) if cc >= (8, 0) else _round_up(shared_bytes, 256)
    room = {
        "warps": limits.warps // warps,
        "blocks": limits.blocks,
        "registers": _REGISTERS_A_QUARTER // warp_registers * _QUARTERS // warps,
        "shared memory": limits.shared_kib * 1024 // max(shared, 1),
    }
    blocks = min(room.values())
    return Occupancy(blocks, blocks * warps, limits.warps, tuple(k for k in room if room[k] == blocks))


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
