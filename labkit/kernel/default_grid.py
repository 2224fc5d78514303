"""The grid of an op that was given none: one that covers all that the kernel indexes, or an error."""

import math
from collections.abc import Callable, Sequence

from labkit.kernel.effects import Effects
from labkit.kernel.formulas import FUNCTIONS, THREADS
from labkit.kernel.operations import ArrayAccess, Line

_BLOCKS = {2: (32, 8), 3: (32, 4, 2)}
_MAX_THREADS = 1024

Shape = int | tuple[int, ...]


class UnknownGrid(Exception):
    """A reason, which follows the word "because", and the line that it is about."""

    def __init__(self, reason: str, line: Line | None = None) -> None:
        self.reason, self.line = reason, line


def covering(count: int) -> tuple[int, int]:
    """Blocks and threads, in whole warps, for at least `count` threads."""
    threads = THREADS if count >= THREADS else (count + 31) // 32 * 32 or 32
    return (count + threads - 1) // threads, threads


def default_grid(effects: Effects) -> Callable[[Sequence[object]], tuple[Shape, Shape]]:
    """A function from one sample's arguments to its blocks and threads. Either may raise UnknownGrid."""
    used = {axis: access for access in reversed(effects.accesses) for axis in access.axes}
    for axis, access in used.items():
        if axis.startswith("block"):
            raise UnknownGrid("what it does depends on blockIdx, and so on the size of a block", access.line)
    kind = "grid" if any(axis.startswith("grid") for axis in used) else "thread"
    for axis, access in used.items():
        if not axis.startswith(kind) and f"grid.{axis[-1]}" not in used:
            raise UnknownGrid(f"it uses threadIdx.{axis[-1]} beside cuda.grid", access.line)
    count = max(("xyz".index(axis[-1]) + 1 for axis in used), default=0)
    shares = bool(effects.shared_sizes)
    fits_default_block = (kind, count, effects.shared_sizes) == ("grid", 1, {THREADS})
    if (shares and not fits_default_block) or (effects.cooperates and count != 1):
        raise UnknownGrid("its threads cooperate, so the size of a block matters")
    if not count and effects.asks:
        raise UnknownGrid("it asks for a thread's position, but indexes no array by it")
    if not count:
        return lambda args: (1, 1)
    axes = (f"{kind}.{axis}" for axis in "xyz"[:count])
    listed = ", ".join(_extent(effects, axis) if axis in used else "1" for axis in axes)
    if kind == "thread" or count > 1:
        shape = f"{'one_block' if kind == 'thread' else 'tiled'}(({listed},))"
    else:
        shape = f"(covering({listed})[0], {THREADS})" if shares else f"covering({listed})"
    names = FUNCTIONS | {"covering": covering, "one_block": _one_block, "tiled": _tiled}
    return eval(f"lambda args: {shape}", names)


def _extent(effects: Effects, axis: str) -> str:
    """A formula for the number of threads along an axis, past which none would touch an array."""
    needs, unlimited = set(), None
    for access in effects.accesses:
        if axis in access.axes:
            if limits := _limits(access, axis):
                needs.add(f"min({', '.join(limits)})" if len(limits) > 1 else limits[0])
            elif access.kind not in ("read", "place") and not access.roots.isdisjoint(effects.names):
                needs, unlimited = set(), access
                break
            else:
                unlimited = access
    if not needs:
        reason = (
            f"nothing limits a thread's position along {axis[-1]} by the size of an array or by an argument"
        )
        raise UnknownGrid(reason, unlimited.line if unlimited else None)
    return f"ceil(max(0, {', '.join(sorted(needs))}))"


def _limits(access: ArrayAccess, axis: str) -> list[str]:
    guards, bounds = (
        sorted(each.formula for each in limits if each.axis == axis)
        for limits in (access.guards, access.bounds)
    )
    return guards or bounds


def _one_block(extents: tuple[int, ...]) -> tuple[Shape, Shape]:
    if math.prod(extents) > _MAX_THREADS:
        raise UnknownGrid(
            f"it finds its place by threadIdx alone, and one block cannot hold {math.prod(extents):,} threads"
        )
    if 0 in extents:
        return 0, 1
    return 1, -(-extents[0] // 32) * 32 if len(extents) == 1 else extents


def _tiled(extents: tuple[int, ...]) -> tuple[Shape, Shape]:
    threads = tuple(max(1, min(pair)) for pair in zip(_BLOCKS[len(extents)], extents, strict=True))
    return tuple(-(-extent // size) for extent, size in zip(extents, threads, strict=True)), threads
