"""Exponentials, and the hyperbolic and error functions that are made of them.

With x = k ln 2 + r and |r| <= ln(2) / 2, e^x is 2^k times a polynomial in r.
"""

import math
from decimal import Context
from fractions import Fraction

from labkit.runtime.cpu.builtins.elementary.numbers import SINGLE, Pair, Term, fma, ordered_sum, where

LN2 = Fraction(Context(prec=40).ln(2))
_LOG2_E = float(1 / LN2)


def _limits(x: Term, step: float = float(LN2)) -> tuple[float, float]:
    """Past these, the result is surely zero or infinite."""
    return -(x.format.bias + x.format.fraction_bits + 2) * step, (x.format.bias + 3) * step


def _two_to(k: Term) -> Term:
    return ((k + (k.rounder + k.format.bias)).bits << k.format.fraction_bits).as_float


def _scaled(value: Term, k: Term) -> Term:
    """Times 2^k. Two factors reach subnormal and infinite results, where one would itself be out of range."""
    both = (k + (k.rounder + 2 * k.format.bias)).bits
    first = both >> 1
    for exponent in first, both - first:
        value = value * (exponent << k.format.fraction_bits).as_float
    return value


def _exp_in_range(x: Term) -> tuple[Term, Term]:
    """e^r and k."""
    k, (high, low) = x.nearest_whole(_LOG2_E), x.parts(-LN2, 2)
    return fma(k, low, fma(k, high, x)).polynomial("exp"), k


def exp(x: Term) -> Term:
    least, most = _limits(x)
    return where(x < least, 0, _scaled(*_exp_in_range(x.at_most(most))))


def exp2(x: Term) -> Term:
    least, most = _limits(x, 1)
    x = x.at_most(most)
    k = x.nearest_whole(1)
    # float32 may be off by two places. float64 may not, and rounding ln 2 would use up its allowance.
    r = x - k
    power = r.polynomial("exp2") if x.format is SINGLE else _precise(Pair(r) * x.constant(LN2))[0].rounded
    return where(x < least, 0, _scaled(power, k))


def _precise_less_one(x: Pair) -> tuple[Pair, Term]:
    """e^r - 1, with a few bits to spare, and k."""
    k, (high, low) = x.high.nearest_whole(_LOG2_E), x.high.parts(-LN2, 2)
    r = ordered_sum(fma(k, high, x.high), Pair(k * low, x.low).rounded)
    assert r.low is not None
    return Pair(r.high, fma(r.high * r.high, r.high.polynomial("expm1"), fma(r.low, r.high, r.low))), k


def _precise(x: Pair) -> tuple[Pair, Term]:
    less_one, k = _precise_less_one(x)
    return ordered_sum(1, less_one.high).plus_small(less_one.low), k


def exp_of_pair(x: Pair, factor: Pair | None = None) -> Term:
    """`factor` times e^x. It is close enough that a result that a float can hold comes out exactly."""
    least, most = _limits(x.high)
    power, k = _precise(x)
    value = _scaled((power.normalised * factor if factor else power).rounded, k)
    return where(x.high < least, 0, where(x.high > most, math.inf, value))


def exp_to_single(x: Term) -> Term:
    """The same for a float32 result, from a float64."""
    x = where(x < -200, -200, x.at_most(200))
    k = x.nearest_whole(_LOG2_E)
    return (fma(k, float(-LN2), x).polynomial("exp", SINGLE) * _two_to(k)).converted(SINGLE)


def _expm1_unscaled(x: Term) -> tuple[Pair, Pair, Term]:
    """e^x - 1 and 1, both divided by 2^k, and k."""
    less_one, k = _precise_less_one(Pair(x))
    one = Pair(_two_to(-k.at_most(x.format.fraction_bits + 16)))  # Any smaller, it changes nothing.
    return (Pair(x.like(1)) - one + less_one).normalised, one, k


def expm1(x: Term) -> Term:
    difference, _, k = _expm1_unscaled(x.at_most(_limits(x)[1]))
    return where(x < -x.format.fraction_bits, -1, _scaled(difference.high, k)).with_sign_of(x)


def sinh(x: Term) -> Term:
    difference, one, k = _expm1_unscaled(abs(x).at_most(_limits(x)[1]))
    twice = difference + difference * (one / (difference + one))
    return _scaled(twice.rounded, k - 1).with_sign_of(x)


def cosh(x: Term) -> Term:
    power, k = _precise(Pair(abs(x).at_most(_limits(x)[1])))
    inverse = Pair(_two_to(-2 * k.at_most(32))) / power.normalised
    return _scaled((power + inverse).rounded, k - 1)


def tanh(x: Term) -> Term:
    size = abs(x).at_most(x.format.fraction_bits)
    if x.format is not SINGLE:
        difference, one, _ = _expm1_unscaled(size + size)
        return (difference / (difference + Pair(2 * one.high))).rounded.with_sign_of(x)
    # float32 may be off by two places, which two short formulas achieve in half the time.
    k, square = size.nearest_whole(2 * _LOG2_E), x * x
    power = fma(size, 2 * _LOG2_E, -k).polynomial("exp2")
    small = fma(size * square, square.polynomial("tanh"), size)
    return where(size < 0.625, small, 1 - 2 / fma(power, _two_to(k), 1)).with_sign_of(x)


def erf(x: Term) -> Term:
    size = abs(x).at_most(4 if x.format is SINGLE else 6)  # From there on, it rounds to 1.
    power, k = _exp_in_range((size - 1).polynomial("log_erfc"))
    small = fma(size, (x * x).polynomial("erf"), size)
    return where(size < 1, small, fma(-power, _two_to(k), 1)).with_sign_of(x)


def erfc(x: Term) -> Term:
    """(1 + 2x) e^(x^2) erfc(x) stays near 1, and is smooth in (x - 3) / (x + 3)."""
    size = abs(x).at_most(28)
    a, three = Pair(size), Pair(x.like(3))
    near_one = ordered_sum(1, ((a - three) / (a + three)).rounded.polynomial("erfc"))
    tail = exp_of_pair(-(a * a), near_one / (Pair(size + size) + Pair(x.like(1))))
    return where(x < 0, 2 - tail, tail)
