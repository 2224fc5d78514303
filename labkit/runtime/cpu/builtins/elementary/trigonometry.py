"""Trigonometric functions and their inverses.

With x = k pi / 2 + r, k's last two bits name the quadrant.
"""

import math
from fractions import Fraction

from labkit.runtime.cpu.builtins.elementary.numbers import (
    SINGLE,
    Pair,
    Term,
    branch,
    either,
    fma,
    ordered_sum,
    where,
)

_HALF_PI = Fraction("1.570796326794896619231321691639751442098584699687552910487")


def _unless_huge(name: str, x: Term, value: Term) -> Term:
    """Three floats' worth of pi reduce any usual angle. The C library has the digits for the rest."""
    is_huge = abs(x) > 2.0 ** (17 if x.format is SINGLE else 40)
    return branch(is_huge, lambda: x.from_c_library(name), lambda: value)


def _negated_if(condition: Term, x: Term) -> Term:
    return where(condition, -x, x)


def _sine(size: Term, quarter_turns: int) -> Term:
    k, r = size.nearest_whole(2 / math.pi), size
    for part in size.parts(-_HALF_PI, 3):
        r = fma(k, part, r)
    square, quadrant = r * r, k + (k.rounder + quarter_turns)
    sine, cosine = fma(r * square, square.polynomial("sin"), r), square.polynomial("cos")
    return _negated_if(quadrant.has_bit(1), where(quadrant.has_bit(0), cosine, sine))


def sin(x: Term) -> Term:
    return _unless_huge("sin", x, _negated_if(x.has_sign, _sine(abs(x), 0)))


def cos(x: Term) -> Term:
    return _unless_huge("cos", x, _sine(abs(x), 1))


def tan(x: Term) -> Term:
    k, (first, second, third) = abs(x).nearest_whole(2 / math.pi), x.parts(-_HALF_PI, 3)
    r = (Pair(fma(k, first, abs(x))) + Pair(k) * Pair(x.like(second))).plus_small(k * third).normalised
    square = r.high * r.high
    sine = r.plus_small(r.high * square * square.polynomial("sin")).normalised
    cosine = Pair(square.polynomial("cos"), r.low and -r.low * r.high)
    is_odd = (k + k.rounder).has_bit(0)
    ratio = either(is_odd, -cosine, sine) / either(is_odd, sine, cosine)
    return _unless_huge("tan", x, _negated_if(x.has_sign, ratio.rounded))


def _angle(slope: Pair, is_steep: Term, is_backward: Term | None = None) -> Term:
    """The angle in [0, pi] of a line whose smaller side over its larger one is `slope`."""
    t, quarter = slope.high, slope.high.constant(_HALF_PI)
    square = t * t
    angle = ordered_sum(t, t * square * square.polynomial("atan"))
    # 1 - t^2 / 2 is near enough to the derivative, 1 / (1 + t^2), for a correction in the last place.
    angle = angle.plus_small(slope.low and slope.low * fma(square, -0.5, 1))
    turns, is_subtracted = where(is_steep, 1, 0), is_steep
    if is_backward:
        turns, is_subtracted = where(is_backward, 2 - turns, turns), is_steep ^ is_backward
    angle = either(is_subtracted, -angle, angle)
    total = ordered_sum(turns * quarter.high, angle.high)
    return total.plus_small(fma(turns, quarter.low or 0, angle.low or 0)).rounded


def atan(x: Term) -> Term:
    size = abs(x)
    return _angle(Pair(where(size > 1, 1 / size, size)), size > 1).with_sign_of(x)


def atan2(y: Term, x: Term) -> Term:
    rise, run = abs(y), abs(x)
    is_steep = rise > run
    slope = where(is_steep, run, rise) / where(is_steep, rise, run)
    slope = where(rise.equals(run), where(run.equals(0), 0, 1), slope)  # 0 / 0 and inf / inf.
    return _angle(Pair(slope), is_steep, x.has_sign).with_sign_of(y)


def _in_unit_circle(side: Term) -> tuple[Pair, Term]:
    """For a right triangle with hypotenuse 1: the slope, and whether `side` is the longer side."""
    given = Pair(side)
    rest = (Pair(side.like(1)) - given * given).normalised
    root = rest.high.intrinsic("sqrt")
    missed = Pair(fma(-root, root, rest.high), rest.low).rounded
    other, is_longer = Pair(root, where(root > 0, missed / (root + root), 0)), side > root
    return (either(is_longer, other, given) / either(is_longer, given, other)).normalised, is_longer


def asin(x: Term) -> Term:
    return _angle(*_in_unit_circle(abs(x))).with_sign_of(x)


def acos(x: Term) -> Term:
    slope, is_flat = _in_unit_circle(abs(x))
    return _angle(slope, ~is_flat, x < 0)
