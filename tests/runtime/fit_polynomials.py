"""Derives the polynomials of the CPU engine's `math` functions, and prints `coefficients.py`.

Each is a weighted least-squares fit at Chebyshev nodes, which is nearly minimax, of the lowest degree that is
close enough. Coefficients are rounded from the lowest up, and the higher ones make up for each rounding.
"""

import textwrap
from collections.abc import Callable
from typing import NamedTuple

import mpmath as mp
import numpy as np

mp.mp.dps = 60
NODES = 90
REALS = {"f32": np.float32, "f64": np.float64}


class Fit(NamedTuple):
    """`weight` turns an error in the polynomial into a relative error in the result."""

    formula: str
    function: Callable
    weight: Callable
    interval: tuple
    allowed: float  # As a share of the gap between 1 and the next float.
    first: tuple = ()  # Coefficients that are fixed.


def odd(formula, function, end, allowed):
    """For `function(x) = x + x^3 P(x^2)`."""
    return Fit(
        f"({formula} - x) / x^3, in x^2",
        lambda z: (function(mp.sqrt(z)) - mp.sqrt(z)) / z**1.5,
        lambda z: z**1.5 / function(mp.sqrt(z)),
        (0, end**2),
        allowed,
    )


def erfc_near_one(t):
    x = 3 * (1 + t) / (1 - t)
    return (1 + 2 * x) * mp.exp(x * x) * mp.erfc(x) - 1


def fits(precision):
    single = precision == "f32"
    r, quarter, erfc_end = (-0.3467, 0.3467), 0.795 if single else 0.786, 10.1 if single else 27.3
    yield "exp", Fit("e^x", mp.exp, lambda x: mp.exp(-x), r, 0.05, (1, 1))
    yield "expm1", Fit("(e^x - 1 - x) / x^2", lambda x: (mp.expm1(x) - x) / x**2, lambda x: x, r, 0.02)
    if single:
        yield "exp2", Fit("2^x", lambda x: 2**x, lambda x: 2**-x, (-0.5, 0.5), 0.05, (1,))
        yield "tanh", odd("tanh(x)", mp.tanh, 0.625, 0.1)
        yield (
            "log",
            Fit(
                "(log(1 + x) - x) / x^2",
                lambda x: (mp.log1p(x) - x) / x**2,
                lambda x: x,
                (-0.293, 0.4143),
                0.04,
            ),
        )
    yield (
        "atanh",
        Fit(
            "(2 atanh(x / 2) - x - x^3 / 12) / x^5, in x^2",
            lambda z: (2 * mp.atanh(mp.sqrt(z) / 2) / mp.sqrt(z) - 1 - z / 12) / z**2,
            lambda z: z**2,
            (0, 0.3432**2),
            2**-10 if single else 2**-14,
        ),
    )
    yield (
        "erf",
        Fit(
            "erf(x) / x - 1, in x^2", lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1, lambda z: 1, (0, 1), 0.1
        ),
    )
    yield (
        "log_erfc",
        Fit(
            "log(erfc(x + 1))",
            lambda x: mp.log(mp.erfc(x + 1)),
            lambda x: mp.erfc(x + 1),
            (0, 3 if single else 5),
            0.15,
        ),
    )
    yield (
        "erfc",
        Fit(
            "(1 + 2x) e^(x^2) erfc(x) - 1, in (x - 3) / (x + 3)",
            erfc_near_one,
            lambda t: 1,
            (-1, (erfc_end - 3) / (erfc_end + 3)),
            0.2,
        ),
    )
    yield "sin", odd("sin(x)", mp.sin, quarter, 0.1)
    yield (
        "cos",
        Fit("cos(x), in x^2", lambda z: mp.cos(mp.sqrt(z)), lambda z: 1, (0, quarter**2), 0.05, (1, -0.5)),
    )
    yield "atan", odd("atan(x)", mp.atan, 1, 0.15)


def coefficients(fit, real):
    start, end = map(mp.mpf, fit.interval)
    nodes = [start + (end - start) * mp.sinpi((n + 0.5) / mp.mpf(2 * NODES)) ** 2 for n in range(NODES)]
    weights, fixed = [abs(fit.weight(x)) for x in nodes], len(fit.first)
    wanted = mp.matrix(
        [w * (fit.function(x) - mp.polyval(fit.first[::-1], x)) for x, w in zip(nodes, weights, strict=True)]
    )
    for count in range(2, 30):
        # Highest power first, so that back substitution settles the lowest coefficient first.
        powers = mp.matrix(
            [
                [w * x ** (fixed + n) for n in reversed(range(count))]
                for x, w in zip(nodes, weights, strict=True)
            ]
        )
        triangle = mp.cholesky(powers.T * powers, tol=0).T
        right, found = mp.lu_solve(triangle.T, powers.T * wanted), mp.zeros(count, 1)
        for n in reversed(range(count)):
            found[n] = float(real((right[n] - (triangle[n, :] * found)[0]) / triangle[n, n]))
        if mp.norm(powers * found - wanted, mp.inf) < fit.allowed * float(np.finfo(real).eps):
            return [real(each) for each in (*fit.first, *reversed(list(found)))]
    raise ValueError(f"No polynomial is close enough to {fit.formula}.")


if __name__ == "__main__":
    print('"""Coefficients, lowest power first, as tests/runtime/fit_polynomials.py prints them."""\n')
    print("# fmt: off\nPOLYNOMIALS = {")
    for precision, real in REALS.items():
        for name, fit in fits(precision):
            numbers = ", ".join(map(str, coefficients(fit, real)))
            print(f"    # {fit.formula}")
            print(
                textwrap.fill(
                    f'("{name}", "{precision}"): ({numbers}),',
                    110,
                    initial_indent=" " * 4,
                    subsequent_indent=" " * 8,
                    break_on_hyphens=False,
                )
            )
    print("}")
