"""LLVM values with Python's operators, so that a formula emits its own code, in either precision."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple, TypeAlias

import numpy as np
from llvmlite import ir

from labkit.base.numba_internals.compiler import cgutils
from labkit.runtime.cpu.builtins.elementary.coefficients import POLYNOMIALS


class Format(NamedTuple):
    name: str
    real: ir.Type
    integer: ir.IntType
    scalar: type[np.floating]
    fraction_bits: int
    bias: int


SINGLE = Format("f32", ir.FloatType(), ir.IntType(32), np.float32, 23, 127)
DOUBLE = Format("f64", ir.DoubleType(), ir.IntType(64), np.float64, 52, 1023)

Operand: TypeAlias = "Term | float"


def _instruction(on_floats: str, on_integers: str = "") -> Callable[[Term, Operand], Term]:
    def emit(self: Term, other: Operand) -> Term:
        method = getattr(self.builder, on_floats if self.value.type == self.format.real else on_integers)
        return self.holding(method(self.value, self.like(other).value))

    return emit


def _comparison(operator: str) -> Callable[[Term, Operand], Term]:
    def emit(self: Term, other: Operand) -> Term:
        return self.holding(self.builder.fcmp_ordered(operator, self.value, self.like(other).value))

    return emit


@dataclass(frozen=True)
class Term:
    """A float, its bits, or a comparison's result. Each operation rounds once, and none is reordered."""

    builder: ir.IRBuilder
    format: Format
    value: ir.Value

    def holding(self, value: ir.Value) -> Term:
        return Term(self.builder, self.format, value)

    def like(self, other: Operand) -> Term:
        return other if isinstance(other, Term) else self.holding(self.value.type(other))

    __add__ = __radd__ = _instruction("fadd", "add")
    __sub__ = _instruction("fsub", "sub")
    __mul__ = __rmul__ = _instruction("fmul")
    __truediv__ = _instruction("fdiv")
    __and__, __or__, __xor__ = (_instruction("", name) for name in ("and_", "or_", "xor"))
    __lshift__, __rshift__ = _instruction("", "shl"), _instruction("", "lshr")
    # Each is false for a NaN.
    __lt__, __gt__, equals = _comparison("<"), _comparison(">"), _comparison("==")

    def __rsub__(self, other: float) -> Term:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Term:
        return self.like(other) / self

    def __neg__(self) -> Term:
        return self.holding(self.builder.fneg(self.value))

    def __invert__(self) -> Term:
        return self.holding(self.builder.not_(self.value))

    def __abs__(self) -> Term:
        return self.intrinsic("fabs")

    def _call(self, name: str, others: tuple[Operand, ...], *attributes: str) -> Term:
        values = [self.like(each).value for each in (self, *others)]
        kind = ir.FunctionType(self.value.type, [value.type for value in values])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        function.attributes.update(attributes)
        return self.holding(self.builder.call(function, values))

    def intrinsic(self, name: str, *others: Operand) -> Term:
        return self._call(f"llvm.{name}.{self.format.name}", others)

    def from_c_library(self, name: str, *others: Operand) -> Term:
        # Taken for a builtin, the call could be lifted out of its branch and run for every thread.
        return self._call(name + "f" * (self.format is SINGLE), others, "nobuiltin", "nounwind", "readnone")

    def with_sign_of(self, other: Term) -> Term:
        return self.intrinsic("copysign", other)

    def at_most(self, limit: float) -> Term:
        """A NaN stays one."""
        return where(self > limit, limit, self)

    @property
    def bits(self) -> Term:
        return self.holding(self.builder.bitcast(self.value, self.format.integer))

    @property
    def as_float(self) -> Term:
        return self.holding(self.builder.bitcast(self.value, self.format.real))

    def converted(self, target: Format) -> Term:
        convert = self.builder.fpext if target is DOUBLE else self.builder.fptrunc
        return Term(self.builder, target, convert(self.value, target.real))

    def has_bit(self, position: int) -> Term:
        masked = (self.bits & (1 << position)).value
        return self.holding(self.builder.icmp_unsigned("!=", masked, masked.type(0)))

    @property
    def has_sign(self) -> Term:
        return self.has_bit(self.format.integer.width - 1)

    def parts(self, exact: Fraction, count: int) -> list[float]:
        """Floats of this precision, each far smaller than the last, whose sum is nearly `exact`."""
        found: list[float] = []
        for _ in range(count):
            found.append(float(self.format.scalar(float(exact - sum(map(Fraction, found))))))
        return found

    def constant(self, exact: Fraction) -> Pair:
        return Pair(*map(self.like, self.parts(exact, 2)))

    @property
    def rounder(self) -> float:
        """Adding this rounds to a whole number, and leaves that number in the sum's last bits."""
        return 1.5 * 2.0**self.format.fraction_bits

    def nearest_whole(self, factor: float) -> Term:
        """The whole number that is nearest to this one times `factor`."""
        return fma(self, factor, self.rounder) - self.rounder

    def polynomial(self, name: str, enough_for: Format | None = None) -> Term:
        *lower, top = POLYNOMIALS[name, (enough_for or self.format).name]
        total = self.like(top)
        for coefficient in reversed(lower):
            total = fma(total, self, coefficient)
        return total


def fma(a: Term, b: Operand, c: Operand) -> Term:
    return a.intrinsic("fma", b, c)


def where(condition: Term, chosen: Operand, otherwise: Operand) -> Term:
    model = condition.holding(condition.format.real(0))
    values = (model.like(each).value for each in (chosen, otherwise))
    return condition.holding(condition.builder.select(condition.value, *values))


def branch(rare: Term, then: Callable[[], Term], otherwise: Callable[[], Term]) -> Term:
    """Like `where`, but a side that no thread takes costs nothing."""
    builder, results = rare.builder, []
    with builder.if_else(rare.value, likely=False) as sides:
        for side, emit in zip(sides, (then, otherwise), strict=True):
            with side:
                results.append((emit().value, builder.block))
    merged = builder.phi(rare.format.real)
    for result in results:
        merged.add_incoming(*result)
    return rare.holding(merged)


@dataclass(frozen=True)
class Pair:
    """Double-word arithmetic: the sum of two floats, left unrounded, has about twice the digits of one.

    A factor's or a divisor's `low` must be about as small as its `high`'s last place: see `normalised`.
    """

    high: Term
    low: Term | None = None

    @property
    def rounded(self) -> Term:
        return self.high if self.low is None else self.high + self.low

    @property
    def normalised(self) -> Pair:
        return self if self.low is None else ordered_sum(self.high, self.low)

    def plus_small(self, term: Term | None) -> Pair:
        return self if term is None else Pair(self.high, term if self.low is None else self.low + term)

    def __neg__(self) -> Pair:
        return Pair(-self.high, self.low and -self.low)

    def __add__(self, other: Pair) -> Pair:
        total = self.high + other.high
        added = total - self.high
        lost = (self.high - (total - added)) + (other.high - added)
        return Pair(total, lost).plus_small(self.low).plus_small(other.low)

    def __sub__(self, other: Pair) -> Pair:
        return self + -other

    def __mul__(self, other: Pair) -> Pair:
        product = self.high * other.high
        lost = fma(self.high, other.high, -product)
        for high, low in (self.high, other.low), (other.high, self.low):
            lost = lost if low is None else fma(high, low, lost)
        return Pair(product, lost)

    def __truediv__(self, other: Pair) -> Pair:
        inverse = 1 / other.high
        quotient = self.high * inverse
        left = Pair(fma(-quotient, other.high, self.high), self.low).rounded
        return Pair(quotient, inverse * (left if other.low is None else fma(-quotient, other.low, left)))


def ordered_sum(larger: Operand, smaller: Term) -> Pair:
    """An exact sum in half the steps of `Pair`'s. `larger` may also be zero."""
    total = larger + smaller
    return Pair(total, (larger - total) + smaller)


def either(condition: Term, chosen: Pair, otherwise: Pair) -> Pair:
    return Pair(
        where(condition, chosen.high, otherwise.high), where(condition, chosen.low or 0, otherwise.low or 0)
    )
