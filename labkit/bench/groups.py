"""The benchmark's groups of contests, by the names that `labkit bench` takes."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from labkit.bench import cooperating_contests, derivative_contests, own_kernel_contests, race_contests
from labkit.bench import encoder_contests as encoders
from labkit.bench import launch_contests as launches
from labkit.bench import ragged_contests as ragged
from labkit.bench import scaling_contests as scaling
from labkit.bench import table_contests as tables
from labkit.bench import warp_contests as warps
from labkit.bench import wiring_contests as wiring
from labkit.bench.contest import Contest, Setup


class ContestGroup(NamedTuple):
    contests: Sequence[Callable[[Setup], Iterator[Contest]]]
    needed_bytes: float = 0  # Of free memory, at full size.
    gpu_only: bool = False  # A CPU runs it only when it is named.


GROUPS = {
    "cooperation": ContestGroup([cooperating_contests.backwards]),
    "derivatives": ContestGroup([derivative_contests.backwards]),
    "encode": ContestGroup([encoders.headline], 3e9),
    "pages": ContestGroup([encoders.huge_pages], 3e9),
    "half": ContestGroup([encoders.half_precision]),
    "shapes": ContestGroup([encoders.other_shapes]),
    "loops": ContestGroup([encoders.ensemble, ragged.against_loops, tables.against_loops]),
    "forum": ContestGroup([encoders.forum], 16e9, gpu_only=True),
    "launch": ContestGroup([launches.elementwise, launches.matmul, launches.reductions, launches.wavefront]),
    "ragged_op": ContestGroup([own_kernel_contests.against_loop_and_padding]),
    "race": ContestGroup([race_contests.races]),
    "ragged": ContestGroup([ragged.against_pair_list, ragged.against_reductions, ragged.against_repeats]),
    "scaling": ContestGroup([scaling.tenfold], 2e9),
    "piecewise": ContestGroup([tables.against_search]),
    "warps": ContestGroup([warps.coalescing, warps.divergence, warps.batches]),
    "op": ContestGroup([wiring.generated_rule, wiring.small_calls]),
    "startup": ContestGroup([]),  # It times a second process.
}
