"""`math`'s elementary functions on the CPU engine, against references of higher precision."""

import math

import mpmath
import numpy as np
import pytest
from numba import cuda
from scipy import special

from labkit import launch
from labkit.runtime.cpu.builtins import elementary

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

# The CUDA programming guide's largest errors, in last places, for float32 and float64.
ALLOWED = {
    **{"exp": (2, 1), "exp2": (2, 1), "expm1": (1, 1), "sinh": (3, 2), "cosh": (2, 1), "tanh": (2, 1)},
    **{"log": (1, 1), "log1p": (1, 1), "log2": (1, 1), "log10": (2, 1), "pow": (4, 2), "sqrt": (0.5, 0.5)},
    **{"sin": (2, 2), "cos": (2, 2), "tan": (4, 2), "erf": (2, 2), "erfc": (4, 5)},
    **{"asin": (2, 2), "acos": (2, 2), "atan": (2, 2), "atan2": (3, 2)},
    **{"hypot": (3, 2), "fmod": (0, 0)},
}
BINARY = ("pow", "atan2", "hypot", "fmod")
CALLS = [f"math.{name}({'x, y' if name in BINARY else 'x'})" for name in ALLOWED] + [
    "x ** y",
    "np.arcsin(x)",
    "x % y",
]
IN_MPMATH = {"exp2": lambda x: 2**x, "log2": lambda x: mpmath.log(x, 2), "pow": mpmath.power}


def _kernel():
    lines = "".join(f"        out[{row}, i] = {call}\n" for row, call in enumerate(CALLS))
    start = (
        "def kernel(xs, ys, out):\n    i = cuda.grid(1)\n    if i < xs.size:\n        x, y = xs[i], ys[i]\n"
    )
    exec(start + lines, namespace := {"cuda": cuda, "math": math, "np": np})
    # Reordering would wreck the formulas, so this is the harder case.
    return cuda.jit(namespace["kernel"], fastmath=True)


KERNEL = _kernel()


def evaluate(x, y):
    out = np.zeros((len(CALLS), len(x)), x.dtype)
    launch(KERNEL, len(x) // 128 + 1, 128, x, y, out)
    return dict(zip([*ALLOWED, "**", "np", "%"], out, strict=True))


def in_float64(name, x, y):
    function = getattr(special, name) if "erf" in name else getattr(np, name.replace("pow", "power"), None)
    function = function or getattr(np, f"arc{name[1:]}")
    return function(*[each.astype(np.float64) for each in (x, y)[: 1 + (name in BINARY)]])


def error_in_mpmath(name, found, x, y):
    with mpmath.workprec(120):
        function = IN_MPMATH.get(name) or getattr(mpmath, name)
        return float(found - function(*map(mpmath.mpf, (x, y)[: 1 + (name in BINARY)])))


def arguments(real, count):
    """Any bits, the usual ranges, the edges of overflow, and the zeros of log, sin and cos."""
    random, limits = np.random.default_rng(0), np.finfo(real)
    edge = math.log(limits.max)

    def between(low, high):
        return random.uniform(low, high, count)

    any_bits = np.nan_to_num(np.frombuffer(random.bytes(count * limits.bits // 8), real))
    near_one, moderate = 1 + between(-1, 1) * 2 ** between(-limits.nmant, 0), between(0.25, 2)
    pairs = [
        (any_bits, any_bits[::-1]),
        (between(-1, 1), between(-1, 1)),
        (between(-7, 7), between(-9, 9).round() / 2),
        (between(-30, 30), between(-9, 9).round()),
        (between(-1.5, 1.5) * edge, between(-9, 9)),
        (between(-1, 1) * 2 ** between(-60, 45), between(-5, 5)),
        (between(0, limits.tiny), between(-1, 1)),
        ((2 ** between(0, 0.8 * limits.nmant)).round() * math.pi / 2, between(-3, 3)),
        *((base, between(-1.1, 1.1) * edge / np.log(base)) for base in (near_one, moderate)),
    ]
    return [np.concatenate(column).astype(real) for column in zip(*pairs, strict=True)]


@pytest.mark.skipif(not elementary.has("exp"), reason="this CPU uses the C library's functions")
@pytest.mark.parametrize(("real", "count"), [(np.float32, 10_000), (np.float64, 100)])
def test_each_is_as_exact_as_cudas(real, count):
    x, y = arguments(real, count)
    found = evaluate(x, y)
    np.testing.assert_array_equal(
        [found["**"], found["np"], found["%"]], [found["pow"], found["asin"], x % y]
    )
    for name, allowed in ALLOWED.items():
        expected = in_float64(name, x, y)
        finite = np.isfinite(expected.astype(real))
        np.testing.assert_array_equal(found[name][~finite], expected[~finite].astype(real), name)
        errors = found[name] - expected
        if real is np.float64 and name != "fmod":  # NumPy's is exact.
            for i in np.flatnonzero(finite & np.isfinite(y) & ((expected != 0) | (found[name] != 0))):
                errors[i] = error_in_mpmath(name, found[name][i], x[i], y[i])
        places = np.where(finite, abs(errors) / np.spacing(abs(expected).astype(real)), 0)
        assert places.max() <= allowed[real is np.float64], (name, x[places.argmax()], y[places.argmax()])


@pytest.mark.parametrize("real", [np.float32, np.float64])
def test_nan_infinities_and_zeros_are_cs(real):
    limits = np.finfo(real)
    sizes = [0, limits.smallest_subnormal, 0.5, 1, 1.5, 2, 3, 4, 5, 2**limits.nmant + 1, limits.max, np.inf]
    values = np.array([*sizes, *(-float(size) for size in sizes), np.nan], real)
    x, y = np.repeat(values, len(values)), np.tile(values, len(values))
    found = evaluate(x, y)
    for name in [*ALLOWED, "%"]:
        expected = x % y if name == "%" else in_float64(name, x, y).astype(real)
        np.testing.assert_allclose(
            found[name], expected, 8 * limits.eps, limits.smallest_subnormal, err_msg=name
        )
        assert (np.isnan(expected) | (np.signbit(found[name]) == np.signbit(expected))).all(), name


@pytest.mark.parametrize("real", [np.float32, np.float64])
def test_whole_results_are_exact(real):
    """Kernels pass these to `int`, where 7.9999995 would be 7."""
    powers = [(base, n) for base in range(2, 64) for n in range(60) if base**n < 2 ** np.finfo(real).nmant]
    bases, exponents = np.array(powers, real).T.copy()
    whole = np.array([base**n for base, n in powers], real)
    assert (evaluate(bases, exponents)["pow"] == whole).all()
    assert (evaluate(exponents, exponents)["exp2"] == 2.0**exponents).all()
    logarithms = evaluate(whole, whole)
    for base in (2, 10):
        assert (logarithms[f"log{base}"] == exponents)[bases == base].all()
