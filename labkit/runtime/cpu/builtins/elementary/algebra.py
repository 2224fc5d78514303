"""Remainders and lengths, which need no series."""

import math

from labkit.runtime.cpu.builtins.elementary.numbers import Term, branch, fma, where


def fmod(x: Term, y: Term) -> Term:
    """It is exact while the quotient's whole part fits in a float. The C library does the rest."""
    size, divisor = abs(x), abs(y)
    quotient = (size / divisor).intrinsic("trunc")
    left = fma(-quotient, divisor, size)
    left = where(left < 0, left + divisor, left)  # The quotient had been rounded up.
    fits = (quotient < 2.0**x.format.fraction_bits) & (divisor < math.inf)
    return branch(~fits, lambda: x.from_c_library("fmod", y), lambda: left.with_sign_of(x))


def mod(x: Term, y: Term) -> Term:
    """Python's `%`, whose result has the divisor's sign."""
    left = fmod(x, y)
    return where(left.equals(0), left.with_sign_of(y), where((left < 0) ^ (y < 0), left + y, left))


def hypot(x: Term, y: Term) -> Term:
    x, y = abs(x), abs(y)
    # Very large and very small sides are scaled, so that their squares neither overflow nor vanish.
    edge, factor = (2.0 ** int(share * x.format.bias) for share in (0.45, 0.7))
    is_large, is_small = (x > edge) | (y > edge), (x < 1 / edge) & (y < 1 / edge)
    scale, back = (where(is_large, 1 / each, where(is_small, each, 1)) for each in (factor, 1 / factor))
    a, b = x * scale, y * scale
    return where(x.equals(math.inf) | y.equals(math.inf), math.inf, fma(a, a, b * b).intrinsic("sqrt") * back)
