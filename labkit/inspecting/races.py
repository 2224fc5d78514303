"""Finding races from who could run together, not from who happened to run first."""

import math
from collections import defaultdict
from collections.abc import Iterator

from labkit.inspecting.records import Access, Recording

Pair = tuple[Access, Access]


def races(recording: Recording) -> Iterator[tuple[str, Pair]]:
    """A kind of race and one pair of accesses that shows it, for each piece of memory that has one."""
    unit = common_unit(recording.accesses)
    written = {cell for access in recording.accesses if access.kind != "load" for cell in cells(access, unit)}
    # A grid-wide sync orders everything before it with everything after.
    histories: dict[tuple[int, int], list[Access]] = defaultdict(list)
    for access in recording.accesses:
        for cell in cells(access, unit):
            if cell in written:
                histories[cell, access.moment.grid_syncs].append(access)

    for history in histories.values():
        if len(history) == 1:
            continue
        # `out[k] += x` is both kinds of race, and one mistake: the first is enough.
        for kind, these, those in (
            ("write-write race", ("store",), ("store", "atomic")),
            ("read-write race", ("store", "atomic"), ("load",)),
        ):
            pair = _between_teams(recording, history, these, those)
            if pair := pair or _within_warps(recording, history, these, those):
                yield kind, pair
                break


def _between_teams(recording: Recording, history: list[Access], these: tuple, those: tuple) -> Pair | None:
    """Accesses of these and those kinds from two blocks, or from two teams with no barrier between them.

    A team is one thread, or a whole warp if it calls `syncwarp`.
    """

    def team(thread: int) -> int:
        is_synced = recording.synced_warps and recording.warp(thread) in recording.synced_warps
        return thread - recording.lane(thread) if is_synced else thread

    # Two candidates of each sort are enough, since an access can share its block or team with only one.
    blocks: dict[int, Access] = {}
    phases: dict[tuple[int, int], dict[int, Access]] = defaultdict(dict)
    for access in history:
        if access.kind in those:
            block = access.thread // recording.block_size
            if len(blocks) < 2:
                blocks.setdefault(block, access)
            if len(teams := phases[block, access.barriers]) < 2:
                teams.setdefault(team(access.thread), access)
    for access in history:
        if access.kind in these:
            block, own = access.thread // recording.block_size, team(access.thread)
            rivals = [other for theirs, other in phases[block, access.barriers].items() if theirs != own]
            rivals += [other for theirs, other in blocks.items() if theirs != block]
            if rivals:
                return access, rivals[0]
    return None


def _within_warps(recording: Recording, history: list[Access], these: tuple, those: tuple) -> Pair | None:
    """Accesses of these and those kinds from two lanes of a warp, which no `syncwarp` puts in order."""
    if not recording.synced_warps:
        return None
    # A lane's latest access is enough: if that is in order, so are its earlier ones.
    latest: dict[tuple, dict[int, Access]] = defaultdict(dict)
    for access in history:
        phase, lane = (recording.warp(access.thread), access.barriers), recording.lane(access.thread)
        for own, rivals in ((these, those), (those, these)):
            if access.kind in own:
                for other_lane, other in latest[phase, rivals].items():
                    if other_lane != lane and not follows(access, other, other_lane):
                        return (access, other) if own is these else (other, access)
                latest[phase, own][lane] = access
    return None


def follows(access: Access, other: Access, other_lane: int) -> bool:
    """Whether a `syncwarp` puts an access after one by another lane of its warp."""
    return access.moment.syncwarps[other_lane] > other.moment.syncwarps[other_lane]


def common_unit(accesses: list[Access]) -> int:
    """The most bytes that no access splits, so that views of different widths can be compared."""
    return math.gcd(16, *{access.size for access in accesses}, *{access.address % 16 for access in accesses})


def cells(access: Access, unit: int) -> range:
    return range(access.address // unit, (access.address + access.size) // unit)
