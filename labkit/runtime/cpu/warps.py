"""How a block's threads fall into warps, and what a warp's code and its driver have agreed on."""

import functools
from enum import IntEnum
from typing import NamedTuple

from labkit.runtime.geometry import Dim3

LANES = 32
# With fewer threads in a block, a vector costs more than it saves.
_FEWEST_THREADS = 8

# One thread's code calls these, and widening gives them their meaning.
WAIT, STOP, WRAPPED = "labkit.wait", "labkit.stop", "labkit.wrapped"
# The function that widening reads, the one that it writes, and one that this calls if its lanes must part.
ONE_THREAD, ONE_WARP, PARK = "labkit.one_thread", "labkit.warp", "labkit.park"
# This one runs before a block's warps, and works out what they have in common.
ONE_BLOCK = "labkit.block"
RECURSIVE = "labkit.recursive"
# The driver's call of a warp, given its block and its frame.
RUN_WARP = "labkit.run_warp"

# The words at the start of a warp's frame. Behind them lie the values that it needs after a wait.
Frame = IntEnum("Frame", "x y z rank lanes resume place votes elsewhere is_split", start=0)
FRAME_HEADER_BYTES = 8 * len(Frame)
# Where a warp may split, three rows of words lie in front of its frame, with a word for each lane.
OFFERS_ROW, MASKS_ROW, SOURCES_ROW = (-3 * LANES, -2 * LANES, -LANES)
ROWS_BYTES = -8 * OFFERS_ROW
# A warp may touch this much on either side of shared memory, and leaves it as it was.
MARGIN_BYTES = 8 * LANES


class WarpLayout(NamedTuple):
    """All that a warp's code knows of a launch, beside its arguments' types. It is compiled once for each.

    `tile` is a warp's extent along x, y and z. Where a GPU's warps would straddle rows unevenly, it is
    `padded`: it may jut out of the block. A kernel that could tell the difference gets no tile.
    """

    tile: Dim3 | None
    all_full: bool
    padded: bool = False
    has_small_arrays: bool = True  # None spans 2 GiB.

    def warp_count(self, block: Dim3) -> int:
        if self.tile and self.padded:
            return -(-block[0] // self.tile[0]) * -(-block[1] // self.tile[1]) * block[2]
        return -(-block[0] * block[1] * block[2] // LANES)


@functools.lru_cache(1024)
def layout_for(block: Dim3) -> WarpLayout | None:
    """None if the block is to run thread by thread."""
    x, y, z = block
    if (count := x * y * z) < _FEWEST_THREADS:
        return None
    if y == z == 1 or x % LANES == 0:
        tile = LANES, 1, 1
    elif LANES % x == 0 and (z == 1 or x * y % LANES == 0):
        tile = x, LANES // x, 1
    elif LANES % (x * y) == 0:
        tile = x, y, LANES // (x * y)
    else:
        width = min(1 << (x - 1).bit_length(), LANES)
        return WarpLayout((width, LANES // width, 1), all_full=False, padded=True)
    return WarpLayout(tile, count % LANES == 0)
