"""An affine value at run time: a few scalars, from which any lane's value and any comparison follow."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from labkit.runtime.cpu.warps import LANES
from labkit.runtime.cpu.widening.graph import bits_of, literal, signed, wide
from labkit.runtime.cpu.widening.shapes import FLAT, Affine, Pattern
from labkit.runtime.cpu.widening.writer import EVERY_LANE, Writer, vector_of

LANE_NUMBERS: Pattern = tuple(range(LANES))
OPPOSITES = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "gt": "le", "le": "gt"}
MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}


def changed(predicate: str, table: Mapping[str, str]) -> str:
    return predicate[:-2] + table[predicate[-2:]]


class Scalars(NamedTuple):
    """`holds` is an i1 that says whether a value that is not exact has its affine form this time."""

    type: str
    shape: Affine
    base: str
    factors: tuple[str, ...] = ()
    holds: str = "true"

    @property
    def integer(self) -> str:
        """The type of its offsets and factors."""
        return "i64" if self.type == "ptr" else self.type

    @property
    def terms(self) -> dict[Pattern, str]:
        return dict(zip(self.shape.scaled, self.factors, strict=True))


def _entry(code: Writer, pattern: Pattern, kind: str, lane: str | int) -> str:
    if isinstance(lane, int):
        return str(pattern[lane])
    if pattern == tuple(pattern[1] * number for number in LANE_NUMBERS):
        return code.integer("mul", kind, code.resize(lane, "i32", kind), pattern[1]) if pattern[1] else "0"
    table = f"@labkit.pattern.{'.'.join(map(str, pattern))}".replace("-", "_")
    items = vector_of("i64", pattern)[1:-1]
    code.declarations[table] = f"{table} = private unnamed_addr constant [{LANES} x i64] [{items}]"
    return code.resize(code.load("i64", code.offset(table, code.resize(lane, "i32", "i64"), 8)), "i64", kind)


def _combined(code: Writer, value: Scalars, part: Callable[[Pattern], str | int]) -> str:
    """The part of the offsets, plus that of each other pattern times its factor."""
    kind, total = value.integer, str(part(value.shape.offsets))
    for pattern, factor in value.terms.items():
        total = code.integer("add", kind, total, code.integer("mul", kind, factor, part(pattern)))
    return total


def at_lane(code: Writer, value: Scalars, lane: str | int) -> str:
    offset = _combined(code, value, lambda pattern: _entry(code, pattern, value.integer, lane))
    if value.type == "ptr":
        return code.offset(value.base, offset)
    return value.base if offset == "0" else code.integer("add", value.type, value.base, offset)


def step_to(code: Writer, value: Scalars, lane: int) -> str:
    """A lane's value less that of the lane before."""
    return _combined(code, value, lambda pattern: pattern[lane] - pattern[lane - 1])


def offsets_of(code: Writer, value: Scalars, kind: str) -> str:
    """A vector of each lane's distance from lane 0, in an integer type no wider than the value's."""
    total = vector_of(kind, [signed(offset, bits_of(kind)) for offset in value.shape.offsets])
    for pattern, factor in value.terms.items():
        factors = code.splat(kind, code.resize(factor, value.integer, kind))
        term = code.once(f"mul {wide(kind)} {factors}, {vector_of(kind, pattern)}")
        total = code.once(f"add {wide(kind)} {term}, {total}")
    return total


def as_vector(code: Writer, value: Scalars) -> str:
    if value.shape.offsets == FLAT and not value.factors:
        return code.splat(value.type, value.base)
    offsets = offsets_of(code, value, value.integer)
    if value.type == "ptr":
        return code.once(f"getelementptr i8, ptr {value.base}, {wide('i64')} {offsets}")
    return code.once(f"add {wide(value.type)} {code.splat(value.type, value.base)}, {offsets}")


def _interval(code: Writer, kind: str, predicate: str, bound: str) -> tuple[str, str]:
    """The numbers that pass a comparison, as a start and a length. They may wrap round.

    A length of 0 stands for all numbers as well as for none.
    """
    least = str(-(1 << bits_of(kind) - 1) * (predicate[0] == "s"))
    following = code.integer("add", kind, bound, 1) if predicate[-2:] in ("eq", "ne", "gt", "le") else ""
    start, end = {
        "eq": (bound, following),
        "ne": (following, bound),
        "lt": (least, bound),
        "le": (least, following),
        "gt": (following, least),
        "ge": (bound, least),
    }[predicate[-2:]]
    return start, code.integer("sub", kind, end, start)


def all_within(code: Writer, value: Scalars, start: str, length: str, base: str | None = None) -> str:
    """An i1 that is true only if all 32 lanes, idle or not, lie in an interval. It looks at the two ends."""
    kind, offsets = value.type, value.shape.offsets
    if value.factors and kind != "i64":
        return "false"
    low, span, conditions = str(min(offsets)), str(max(offsets) - min(offsets)), [value.holds]
    for pattern, factor in value.terms.items():
        if max(map(abs, pattern)) >= 2**24:
            return "false"
        conditions.append(code.compare("ult", kind, factor, 2**32))
        low = code.integer("add", kind, low, code.integer("mul", kind, factor, min(pattern)))
        span = code.integer("add", kind, span, code.integer("mul", kind, factor, max(pattern) - min(pattern)))
    lowest = code.integer("add", kind, base or value.base, code.integer("sub", kind, low, start))
    if (numbers := (literal(length), literal(span)))[0] is not None and numbers[1] is not None:
        room = str(signed(max(numbers[0] % (1 << bits_of(kind)) - numbers[1], 0), bits_of(kind)))
    else:
        room = code.intrinsic("usub.sat", kind, length, span)
    return code.all_of(*conditions, code.compare("ult", kind, lowest, room))


def all_pass(code: Writer, value: Scalars, predicate: str, bound: str) -> str:
    """True only if every lane passes a comparison with a uniform `bound`."""
    return all_within(code, value, *_interval(code, value.type, predicate, bound))


def _below(code: Writer, offsets: Pattern, kind: str, limit: str) -> str:
    """The mask of the lanes whose offset is less than an unsigned number."""
    limit = code.intrinsic("umin", kind, limit, str(max(offsets) + 1))
    if offsets == LANE_NUMBERS:
        bit = code.integer("shl", "i64", 1, code.resize(limit, kind, "i64"))
        return code.resize(code.integer("add", "i64", bit, -1), "i64", "i32")
    small = next(f"i{bits}" for bits in (8, 16, 32, 64) if max(offsets) + 1 < 1 << bits - 1)
    limits = code.splat(small, code.resize(limit, kind, small))
    return code.mask_of(code.compare("slt", wide(small), vector_of(small, offsets), limits))


def passing_lanes(code: Writer, value: Scalars, predicate: str, bound: str) -> str:
    """The mask of the lanes that pass a comparison with a uniform `bound`. The value has no factors."""
    if predicate[-2:] in ("ne", "le", "ge"):
        return code.integer(
            "xor", "i32", passing_lanes(code, value, changed(predicate, OPPOSITES), bound), EVERY_LANE
        )
    kind, least = value.type, min(value.shape.offsets)
    offsets = tuple(offset - least for offset in value.shape.offsets)
    start, length = _interval(code, kind, predicate, bound)
    # The offsets that pass run from `first` up to `last`, which may have wrapped round.
    first = code.integer("sub", kind, start, code.integer("add", kind, value.base, least))
    last = code.integer("add", kind, first, length)
    between = code.integer(
        "xor", "i32", _below(code, offsets, kind, first), _below(code, offsets, kind, last)
    )
    wraps = code.resize(code.compare("ugt", kind, first, last), "i1", "i32", "sext")
    return code.integer("xor", "i32", between, wraps)


def usually_passing_lanes(code: Writer, value: Scalars, predicate: str, bound: str) -> str:
    """The same, with a short cut for a warp that lies wholly on the usual side, as in `if 0 <= i < n`."""
    is_low_bound = (number := literal(bound)) is not None and number <= 1
    is_usual = predicate[-2:] in (("gt", "ge", "ne") if is_low_bound else ("lt", "le", "ne"))
    return code.choose(
        all_pass(code, value, predicate if is_usual else changed(predicate, OPPOSITES), bound),
        "i32",
        lambda: EVERY_LANE if is_usual else "0",
        lambda: passing_lanes(code, value, predicate, bound),
    )
