"""Logarithms and powers.

With x = 2^k (1 + f), and 1 + f within a factor of sqrt(2) of 1, only log(1 + f) needs a series.
"""

import functools
import math
import operator
from decimal import Context
from fractions import Fraction

from labkit.runtime.cpu.builtins.elementary.exponentials import LN2, exp_of_pair, exp_to_single
from labkit.runtime.cpu.builtins.elementary.numbers import (
    DOUBLE,
    SINGLE,
    Pair,
    Term,
    branch,
    fma,
    ordered_sum,
    where,
)

_LN10 = Fraction(Context(prec=40).ln(10))


def _split(x: Term) -> tuple[Term, Term]:
    """k and f."""
    places, bias = x.format.fraction_bits, x.format.bias
    is_subnormal, least = x < 2.0 ** (1 - bias), x.like(math.sqrt(0.5)).bits
    bits = where(is_subnormal, x * 2.0**places, x).bits + (x.like(1).bits - least)
    # The exponent becomes a float through its bits, since AVX2 cannot convert a 64-bit integer.
    biased = ((bits >> places) | x.like(x.rounder).bits).as_float
    k = biased - where(is_subnormal, x.rounder + bias + places, x.rounder + bias)
    return k, ((bits & (2**places - 1)) + least).as_float - 1


def _twice_atanh_argument(f: Term) -> Pair:
    """log(1 + f) = 2 atanh(s / 2) = s + s^3 / 12 + ..., for this s."""
    return Pair(f) / ordered_sum(1, 0.5 * f)


def _log_near_one(f: Term) -> Pair:
    if f.format is SINGLE:  # Few enough terms that a division would not pay.
        return Pair(f, f * f * f.polynomial("log"))
    s = _twice_atanh_argument(f)
    square = s.high * s.high
    return s.plus_small(s.high * square * fma(square, square.polynomial("atanh"), 1 / 12))


def _or_special(x: Term, value: Term) -> Term:
    special = where(x.equals(0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), value, special)


def _natural(k: Term, rest: Pair) -> Term:
    high, low = k.parts(LN2, 2)
    return fma(k, high, rest.high + fma(k, low, rest.low or 0))


def log(x: Term) -> Term:
    k, f = _split(x)
    return _or_special(x, _natural(k, _log_near_one(f)))


def log1p(x: Term) -> Term:
    whole = Pair(x) + Pair(x.like(1))
    k, f = _split(whole.high)
    value = _natural(k, _log_near_one(f).plus_small(whole.low and whole.low / whole.high))
    return where(x.equals(0), x, _or_special(whole.high, value))


def log2(x: Term) -> Term:
    k, f = _split(x)
    rest = _log_near_one(f).normalised * x.constant(1 / LN2)
    return _or_special(x, ordered_sum(k, rest.high).plus_small(rest.low).rounded)


def log10(x: Term) -> Term:
    k, f = _split(x)
    rest = _log_near_one(f).normalised * x.constant(1 / _LN10)
    return _or_special(x, (Pair(k) * x.constant(LN2 / _LN10) + rest).rounded)


def _single_power(size: Term, y: Term) -> Term:
    k, f = _split(size)
    k, f = _or_special(size, k).converted(DOUBLE), f.converted(DOUBLE)
    s = f / fma(f, 0.5, 1)
    square = s * s
    rest = fma(s * square, fma(square, square.polynomial("atanh", SINGLE), 1 / 12), s)
    return exp_to_single(fma(k, float(LN2), rest) * y.converted(DOUBLE))


def _double_power(size: Term, y: Term) -> Term:
    k, f = _split(size)
    s = _twice_atanh_argument(f).normalised
    square, twelfth = s * s, y.constant(Fraction(1, 12))
    series = ordered_sum(twelfth.high, square.high * square.high.polynomial("atanh")).plus_small(twelfth.low)
    logarithm = (Pair(k) * y.constant(LN2) + (s + s * square * series)).normalised
    return exp_of_pair(Pair(_or_special(size, logarithm.high), logarithm.low) * Pair(y))


def _any_power(x: Term, y: Term) -> Term:
    """e^(y log x). The product may reach 745, so the logarithm needs ten bits more than the result has."""
    value = (_single_power if x.format is SINGLE else _double_power)(abs(x), y)
    is_whole, half = y.intrinsic("trunc").equals(y), 0.5 * y
    value = where(x.has_sign & is_whole & ~half.intrinsic("trunc").equals(half), -value, value)
    value = where((x < 0) & (x > -math.inf) & ~is_whole, math.nan, value)
    return where(y.equals(0) | x.equals(1) | (x.equals(-1) & abs(y).equals(math.inf)), 1, value)


def _root(x: Term) -> Term:
    return where(x.equals(-math.inf), math.inf, abs(x.intrinsic("sqrt")))


_COMMON_POWERS = {
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    -1: lambda x: 1 / x,
    0.5: _root,
    -0.5: lambda x: 1 / _root(x),
    1.5: lambda x: abs(x) * _root(x),
}


def pow(x: Term, y: Term) -> Term:
    """The exponent is usually a constant, and then LLVM keeps only its own formula."""

    def common() -> Term:
        value = x
        for exponent, formula in _COMMON_POWERS.items():
            value = where(y.equals(exponent), formula(x), value)
        return value

    is_common = functools.reduce(operator.or_, map(y.equals, [1, *_COMMON_POWERS]))
    return branch(is_common, common, lambda: _any_power(x, y))
