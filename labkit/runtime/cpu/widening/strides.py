"""Accesses of a full warp whose lanes lie a few elements apart, as in `x[2 * i]`, `points[i, 0]` or a complex
array. A few whole vectors cover them, and a permutation does the rest.
"""

from labkit.runtime.cpu.warps import LANES
from labkit.runtime.cpu.widening.graph import size_of, wide
from labkit.runtime.cpu.widening.shapes import Affine, Pattern
from labkit.runtime.cpu.widening.warp import Warp
from labkit.runtime.cpu.widening.writer import FLAGS, vector_of

_MAX_SPAN = 4 * LANES


def is_near(shape: Affine, size: int) -> bool:
    """Whether a few vectors hold all that the lanes touch, and at least one is needed."""
    span = (max(shape.offsets) - min(shape.offsets)) // size + 1
    return (
        LANES <= span <= _MAX_SPAN and not shape.scaled and not any(offset % size for offset in shape.offsets)
    )


def _vectors(code: Warp, kind: str, base: str, offsets: Pattern) -> list[tuple[str, list[int]]]:
    """The address of each, and each lane's element as counted from there. The last ends with the lanes."""
    size, lowest = size_of(kind), min(offsets)
    elements = [(offset - lowest) // size for offset in offsets]
    last = max(elements) + 1 - LANES
    return [
        (code.offset(base, lowest + first * size), [element - first for element in elements])
        for first in (*range(0, last, LANES), last)
    ]


def load(code: Warp, kind: str, base: str, offsets: Pattern) -> str:
    result = "poison"
    for place, elements in _vectors(code, kind, base, offsets):
        order = [LANES + at if 0 <= at < LANES else lane for lane, at in enumerate(elements)]
        result = code.shuffle(wide(kind), result, code.load(wide(kind), place, 1), order)
    return result


def store(code: Warp, kind: str, base: str, offsets: Pattern, values: str) -> str:
    for place, elements in _vectors(code, kind, base, offsets):
        lanes = {at: lane for lane, at in enumerate(elements)}
        moved = code.shuffle(wide(kind), values, "poison", [lanes.get(at, 0) for at in range(LANES)])
        flags = FLAGS, vector_of("i1", [str(at in lanes).lower() for at in range(LANES)])
        code.masked_store(wide(kind), moved, place, 1, flags)
    return ""
