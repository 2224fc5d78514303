"""How each value differs from lane to lane: it is uniform, affine or varying.

An affine value is lane 0's plus offsets that are known now, some of them times a factor that is not. So an
index or an address costs scalar instructions, and a glance tells whether an access is contiguous.
"""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from labkit.runtime.cpu.state import Wait, kind_of_wait
from labkit.runtime.cpu.warps import LANES
from labkit.runtime.cpu.widening.flow import ControlFlow, Schedule
from labkit.runtime.cpu.widening.graph import Block, Value, bits_of, is_scalar, reach, signed

Pattern = tuple[int, ...]
FLAT: Pattern = (0,) * LANES
BITWISE: dict[str, Callable[[int, int], int]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "lshr": operator.rshift,
    "ashr": operator.rshift,
}
# Each leaves the differences between lanes as they are where this predicate holds.
CLAMPS = {
    "@llvm.smin": "sle",
    "@llvm.smax": "sge",
    "@llvm.umin": "ule",
    "@llvm.umax": "uge",
    "@llvm.usub.sat": "uge",
}
_MAX_FACTORS = 3
_MAX_OFFSET = 2**40


class Affine(NamedTuple):
    """Lane k holds `base + offsets[k] + sum(factor * pattern[k] for each pattern in scaled)`.

    `base` has `zeros` trailing zero bits. A value that is not `exact` has this form nearly always: unless
    a negative index wraps round, say, or a clamp takes effect. The code checks.
    """

    offsets: Pattern = FLAT
    scaled: tuple[Pattern, ...] = ()
    zeros: int = 0
    exact: bool = True

    @property
    def form(self) -> "Affine":
        return self._replace(zeros=0)

    @property
    def is_uniform(self) -> bool:
        return self.exact and not self.scaled and self.offsets == FLAT

    @property
    def fills_low_bits(self) -> bool:
        """Whether the offsets only set bits that are zero in the base, so that adding them never carries."""
        return not self.scaled and min(self.offsets) >= 0 and max(self.offsets) < 1 << self.zeros


# None is a varying value: a vector.
Shape = Affine | None


def is_uniform(shape: Shape) -> bool:
    return shape is not None and shape.is_uniform


def trailing_zeros(number: int) -> int:
    return (number & -number).bit_length() - 1 if number else 64


def reduced(pattern: Pattern) -> tuple[Pattern, int]:
    """The pattern in its lowest terms, and what it has been divided by."""
    divisor = math.gcd(*pattern) * (1 if next(filter(None, pattern)) > 0 else -1)
    return tuple(offset // divisor for offset in pattern), divisor


def arithmetic_op(value: Value) -> str:
    """What an integer instruction amounts to."""
    if value.op == "or" and "disjoint" in value.flags:
        return "add"
    if value.op == "xor" and value.args[1].number == -1:
        return "not"
    if value.op == "zext" and "nneg" in value.flags:
        return "sext"
    return "clamp" if value.op == "call" and value.detail.rpartition(".")[0] in CLAMPS else value.op


def _times(shape: Affine, factor: int) -> Affine:
    offsets = tuple(offset * factor for offset in shape.offsets)
    return shape._replace(offsets=offsets, zeros=shape.zeros + trailing_zeros(factor))


def _sum(one: Affine, other: Affine) -> Affine:
    offsets = tuple(map(operator.add, one.offsets, other.offsets))
    scaled = tuple(sorted({*one.scaled, *other.scaled}))
    return Affine(offsets, scaled, min(one.zeros, other.zeros), one.exact and other.exact)


def _either(shapes: Iterable[Shape]) -> Shape:
    first, *others = shapes
    for other in others:
        if not first or not other or first.form != other.form:
            return None
        first = first._replace(zeros=min(first.zeros, other.zeros))
    return first


class Shapes:
    """The shape of every value, and the `schedule` that follows from those of the branches."""

    def __init__(self, flow: ControlFlow, given: Mapping[Value | str, Affine]) -> None:
        """`given` has the shapes of parameters, by name, and of local arrays."""
        self._given = given
        self._known: dict[Value, Shape] = {}
        self.schedule = Schedule(flow, set())
        changed = True
        while changed:  # Shapes only get less regular, and branches only come to diverge.
            changed = False
            for block in flow.order:
                for value in block.values():
                    shape = self._of_phi(value, block) if value.op == "phi" else self._of_instruction(value)
                    changed |= value not in self._known or self._known[value] != shape
                    self._known[value] = shape
            divergent = {b for b in flow.order if b.condition and not is_uniform(self[b.condition])}
            if not divergent.issubset(self.schedule.divergent):
                self.schedule, changed = Schedule(flow, divergent.union(self.schedule.divergent)), True

    def __getitem__(self, value: Value) -> Shape:
        if value not in self._known:
            number = value.number
            default = Affine(zeros=0 if number is None else trailing_zeros(number))
            self._known[value] = (
                self._given.get(value.detail, default) if value.op == "parameter" else default
            )
        return self._known[value]

    def set_varying(self, value: Value) -> None:
        self._known[value] = None

    def compares_with_uniform(self, value: Value) -> bool:
        """Whether it tests an affine integer against a uniform one, which takes no vector."""
        if value.op != "icmp" or value.args[0].type in ("ptr", "i1") or self[value]:
            return False
        shapes = [self[arg] for arg in value.args]
        return None not in shapes and any(map(is_uniform, shapes))

    def is_deferred(self, value: Value) -> bool:
        """Whether its lanes are worked out where they are needed, from its operands'."""
        if shape := self[value]:
            return not shape.exact
        return value.is_cold or value.is_narrow_address or self.compares_with_uniform(value)

    def sources(self, values: Iterable[Value]) -> list[Value]:
        """The values, and all that the deferred ones among them are worked out from."""
        found = reach(values, lambda value: value.args if self.is_deferred(value) else ())
        return [value for value in found if value.op != "constant"]

    def usual_arm(self, select: Value) -> int | None:
        """For a `select` that lanes may disagree on: the operand that whole warps are expected to take."""
        if self.compares_with_uniform(select.args[0]):
            for usual, other in (1, 2), (2, 1):
                shape, rival = self[select.args[usual]], self[select.args[other]]
                if shape and rival and (select.args[other].is_rare or rival.is_uniform > shape.is_uniform):
                    return usual
        return None

    def _of_phi(self, phi: Value, block: Block) -> Shape:
        seen = [arg for arg in (*phi.args, phi) if arg in self._known or arg.op in ("constant", "parameter")]
        shapes = [self[arg] for arg in seen if not arg.is_undefined]
        shape = None if block in self.schedule.joins else _either(shapes or [Affine()])
        return shape if shape and shape.exact else None

    def _of_instruction(self, value: Value) -> Shape:
        if value.op == "alloca":
            return self._given[value]
        shapes = [self[arg] for arg in value.args]
        if value.op == "wait":
            kind, members, source = kind_of_wait(int(value.args[0].detail)), *shapes[2:]
            agree = kind != Wait.MATCH and is_uniform(members) and is_uniform(source)
            return Affine() if agree else None
        if (value.has_effects and value.op != "load") or value.is_narrow_address:
            return None
        known = [shape for shape in shapes if shape]
        if len(known) < len(shapes):
            return self._of_select(value) if value.op == "select" else None
        if all(shape.is_uniform for shape in known):
            return Affine(zeros=min(self._zeros(value, [shape.zeros for shape in known]), 64))
        if not is_scalar(value.type) or value.type[0] not in "ip" or bits_of(value.type) > 64:
            return None
        shape = self._of_affine(value, known)
        if not shape or len(shape.scaled) > _MAX_FACTORS:
            return None
        limit = min(_MAX_OFFSET, 1 << max(bits_of(value.type) - 2, 0))
        return shape._replace(zeros=min(shape.zeros, 64)) if max(map(abs, shape.offsets)) < limit else None

    @staticmethod
    def _zeros(value: Value, zeros: list[int]) -> int:
        if value.op in ("add", "sub", "or", "xor", "zext", "sext", "trunc", "freeze"):
            return min(zeros)
        if value.op in ("and", "mul"):
            return max(zeros) if value.op == "and" else sum(zeros)
        if value.op == "shl":
            return zeros[0] + (value.args[1].number or 0)
        if value.op in ("lshr", "ashr") and (count := value.args[1].number) is not None:
            return zeros[0] if zeros[0] == 64 else max(zeros[0] - count, 0)
        return min(zeros[1:]) if value.op == "select" else 0

    def _of_select(self, value: Value) -> Shape:
        if is_uniform(self[value.args[0]]):
            return _either(self[arg] for arg in value.args[1:])
        usual = self.usual_arm(value)
        shape = self[value.args[usual]] if usual else None
        return shape and shape._replace(exact=False)

    def _of_affine(self, value: Value, shapes: list[Affine]) -> Shape:
        op, first, last, number = arithmetic_op(value), shapes[0], shapes[-1], value.args[-1].number
        if op in ("add", "sub", "gep"):
            return _sum(first, _times(last, -1 if op == "sub" else value.scale))
        if op == "not":
            return _times(first, -1)._replace(zeros=0)
        if op in ("mul", "shl") and number is not None:
            return _times(first, number if op == "mul" else 1 << number % 64)
        if op in ("mul", "shl") and (last.is_uniform or (op == "mul" and first.is_uniform)):
            lanes = first if last.is_uniform else last
            patterns = {*lanes.scaled, *([reduced(lanes.offsets)[0]] if lanes.offsets != FLAT else [])}
            zeros = first.zeros + last.zeros * (op == "mul")
            return Affine(FLAT, tuple(sorted(patterns)), zeros, lanes.exact)
        if op in ("freeze", "trunc", "bitcast") or (op in ("ptrtoint", "inttoptr") and _is_64_bit(value)):
            return first if value.type != "i1" else None
        if op in ("zext", "sext") and not first.scaled:
            return first._replace(exact=first.exact and _never_carries(first, value.args[0]))
        if op in BITWISE and number is not None and not first.scaled:
            return self._of_bitwise(value, first, number)
        if op == "icmp" and first.exact and last.is_uniform and _never_carries(first, value.args[0]):
            # No multiple of 2**k lies among the lanes, so they are all on one side of it.
            bound = value.args[1].number
            above = value.detail[1:] in ("gt", "le")
            zeros = trailing_zeros(bound + 1) if above and bound is not None else last.zeros * (not above)
            return Affine() if value.detail not in ("eq", "ne") and max(first.offsets) < 1 << zeros else None
        if op == "clamp" and (last.is_uniform or (first.is_uniform and "usub" not in value.detail)):
            return (first if last.is_uniform else last)._replace(zeros=0, exact=False)
        return self._of_select(value) if op == "select" else None

    def _of_bitwise(self, value: Value, shape: Affine, number: int) -> Shape:
        apply, is_shift = BITWISE[value.op], "sh" in value.op
        zeros = self._zeros(value, [shape.zeros, trailing_zeros(number)])
        if is_shift and not 0 <= number < 64:
            return None
        if _never_carries(shape, value):
            offsets = tuple(apply(offset, number) - apply(0, number) for offset in shape.offsets)
            is_zero = value.op == "and" and 0 <= number < 1 << shape.zeros
            return Affine(offsets, (), 64 if is_zero else zeros, shape.exact)
        if is_shift and not any(offset % (1 << number) for offset in shape.offsets):
            return Affine(tuple(offset >> number for offset in shape.offsets), (), zeros, False)
        is_wide_mask = value.op == "and" and number >= 8 * LANES - 1 and not number & (number + 1)
        return shape._replace(exact=False) if is_wide_mask else None


def _never_carries(shape: Affine, value: Value) -> bool:
    return shape.fills_low_bits and max(shape.offsets) == signed(max(shape.offsets), bits_of(value.type))


def _is_64_bit(cast: Value) -> bool:
    return bits_of(cast.type) == bits_of(cast.args[0].type)
