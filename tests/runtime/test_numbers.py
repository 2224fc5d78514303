"""A GPU's arithmetic: conversions, NaN, float16, `math`, `libdevice` and random numbers."""

import math

import numpy as np
import pytest
import torch
from numba import cuda, types
from numba.cuda import libdevice, random
from scipy import special

from labkit import launch

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::labkit.runtime.InvalidKernelWarning")]
NAN, INF = math.nan, math.inf


def evaluate(expressions, x, y=None, dtype=np.float64, **options):
    """A row for each expression of `x` and `y`, from one kernel."""
    lines = "".join(f"    out[{row}, i] = {expression}\n" for row, expression in enumerate(expressions))
    source = f"def kernel(xs, ys, out):\n    i = cuda.grid(1)\n    x, y = xs[i], ys[i]\n{lines}"
    exec(source, namespace := {"cuda": cuda, "math": math, "np": np, "types": types, "libdevice": libdevice})
    out = np.zeros((len(expressions), len(x)), dtype)
    launch(cuda.jit(namespace["kernel"], **options), len(x), 1, x, x if y is None else y, out)
    return out


@pytest.mark.parametrize("real", [np.float32, np.float64])
def test_a_float_saturates_as_it_becomes_an_integer(real):
    """By the PTX manual's rules for `cvt`, which numba-cuda uses at 16 bits for an 8-bit result."""
    x = np.array([1.9, -1.9, 300, -1e30, 1e30, INF, 2.0**31, -(2.0**31), 2.0**63, NAN], real)
    kinds = [np.iinfo(name) for name in ("int8", "uint8", "int16", "int32", "uint32", "int64", "uint64")]
    found = evaluate([f"np.{kind.dtype}(x)" for kind in kinds] + ["int(x)", "x"], x, dtype=np.int64)
    for kind, row in zip([*kinds, kinds[5], kinds[5]], found, strict=True):
        limits = np.iinfo(f"{kind.kind}{max(kind.bits, 16) // 8}")
        expected = [min(max(int(np.clip(v, -1e30, 1e30)), limits.min), limits.max) for v in x[:-1]]
        expected.append(2 ** (limits.bits - 1) if real is np.float64 or limits.bits == 64 else 0)
        assert [v % 2**kind.bits for v in row.tolist()] == [v % 2**kind.bits for v in expected], kind.dtype


def test_only_the_min_and_max_of_two_floats_drop_a_leading_nan():
    x, y = np.array([NAN, 2], np.float32), np.array([3, NAN])
    found = evaluate(["max(x, y)", "min(x, y)", "max(x, 0)", "max(0, x)", "min(x, y, y)"], x, y)
    np.testing.assert_equal(found, [[3, 2], [3, 2], [NAN, 2], [0, 2], [NAN, 2]])


def test_powers_and_divisions_by_zero_raise_nothing():
    expressions = [
        "x ** 2",
        "y ** -1",
        "x / y",
        "x ** 0.5",
        "int(x) // int(y)",
        "int(x) ** 3",
        "round(x / 8, 1)",
    ]
    assert evaluate(expressions, np.array([9.0]), np.zeros(1)).ravel().tolist() == [
        81,
        INF,
        INF,
        3,
        0,
        729,
        1.1,
    ]


def test_rounding_to_digits_scales_in_float64():
    x, digits = np.array([0.3425, 2.5, 1250, 1.25e-24, INF], np.float32), np.array([3, 0, -2, 24, 1])
    expected = np.array([0.343, 2, 1200, 1e-24, INF], np.float32)  # As a float32, 0.3425 is a little more.
    np.testing.assert_equal(evaluate(["round(x, y)"], x, digits, np.float32)[0], expected)


def test_bits():
    x = np.array([0, 1, -1, 40, -(2**63), 0x1234_5678_9ABC], np.int64)
    amounts = np.array([0, 63, 64, 3, 200, 17])
    references = {
        "cuda.popc(x)": lambda x, y: (x % 2**64).bit_count(),
        "np.uint8(x).bit_count()": lambda x, y: (x % 256).bit_count(),
        "cuda.clz(np.int32(x))": lambda x, y: 32 - (x % 2**32).bit_length(),
        "cuda.ffs(x)": lambda x, y: (x & -x).bit_length(),
        "cuda.brev(np.uint64(x))": lambda x, y: int(f"{x % 2**64:064b}"[::-1], 2),
        "x << y": lambda x, y: x << y,
        "x >> y": lambda x, y: x >> y,
        "np.uint64(x) >> np.uint64(y)": lambda x, y: x % 2**64 >> y,
        "libdevice.mul64hi(x, x + 5)": lambda x, y: x * (x + 5) >> 64,
        "libdevice.umul64hi(x, y)": lambda x, y: x % 2**64 * y >> 64,
        "libdevice.ullmax(x, y)": lambda x, y: max(x % 2**64, y),
    }
    for (name, reference), row in zip(
        references.items(), evaluate(references, x, amounts, np.uint64), strict=True
    ):
        assert row.tolist() == [
            reference(a, b) % 2**64 for a, b in zip(x.tolist(), amounts.tolist(), strict=True)
        ], name


UNARY = (
    "acos asin asinh atan atanh ceil cos cosh degrees erf erfc exp exp2 expm1 fabs floor gamma isfinite "
    "isinf isnan lgamma log log10 log1p log2 radians sin sinh sqrt tan tanh trunc"
)
BINARY = "atan2 copysign fmod hypot pow remainder"


@pytest.mark.parametrize(("real", "tolerance"), [(np.float32, 1e-6), (np.float64, 1e-13)])
def test_all_of_math(real, tolerance):
    x, y = np.random.default_rng(0).uniform([[0.05], [-3]], [[0.95], [3]], (2, 20)).astype(real)
    calls = [f"math.{name}(x)" for name in UNARY.split()] + [f"math.{name}(x, y)" for name in BINARY.split()]
    calls += ["math.acosh(1 / x / x + 1)", "math.ldexp(y, 3)", "math.floor(y)", "math.trunc(y)", "round(y)"]
    calls += [f"math.{name}(y)[{part}]" for name in ("modf", "frexp") for part in (0, 1)]
    for call, row in zip(calls, evaluate(calls, x, y), strict=True):
        expected = [
            eval(call, {"math": math, "x": a, "y": b}) for a, b in zip(x.tolist(), y.tolist(), strict=True)
        ]
        np.testing.assert_allclose(row, expected, rtol=tolerance, err_msg=call)
    assert (evaluate(["math.nextafter(x, y)"], x, y)[0] == np.nextafter(x, y)).all()


def test_libdevice():
    x = np.array([1e-12, 0.003, 0.3, 0.5, 0.77, 0.999999])
    references = {
        "rsqrt(x)": x**-0.5,
        "rcbrt(x)": x ** (-1 / 3),
        "exp10(x)": 10**x,
        "sinpi(x + 7)": -np.sin(np.pi * (x + 7 - 7)),
        "cospi(5 * x)": special.cosdg(900 * x),
        "erfinv(-x)": special.erfinv(-x),
        "erfcinv(x**20)": special.erfcinv(x**20),
        "normcdf(x)": special.ndtr(x),
        "normcdfinv(x)": special.ndtri(x),
        "j1(x)": special.j1(x),
        "sincos(x)[1]": np.cos(x),
        "round(-5 * x)": [0, 0, -2, -3, -4, -5],
        "double2int_ru(x * 2)": np.ceil(x * 2),
        "saturatef(4 * x - 1) // 0.25": [0, 0, 0, 4, 4, 4],
        "float_as_int(x)": x.astype(np.float32).view(np.int32),
        "fmul_rn(x, x)": x.astype(np.float32) ** 2,
        "powi(x, 3)": x**3,
    }
    found = evaluate([f"libdevice.{call}" for call in references], x)
    for (call, expected), row in zip(references.items(), found, strict=True):
        np.testing.assert_allclose(
            row, expected, rtol=1e-11, atol=1e-15 * ("pi" in call or "cdfinv" in call), err_msg=call
        )


def test_float16_arithmetic_rounds_each_result_once():
    rng = np.random.default_rng(0)
    x, y = rng.integers(2**16, size=(2, 5000)).astype(np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        wide = x.astype(np.float64)
        references = {
            "x + y": x + y,
            "x * y - x": x * y - x,
            "x / y": x / y,
            "abs(-x)": abs(x),
            "x < y": x < y,
            "x * 1.0004882813": wide * 1.0004882813,  # Many of these land a hair past a tie.
            "max(x, y)": np.fmax(x, y),
            "math.sqrt(x)": np.sqrt(wide),
            "cuda.fp16.hfma(x, y, x)": wide * y + wide,
            "cuda.fp16.hrcp(x)": 1 / wide,
            "types.float16(2049) + x": np.float16(2048) + x,
        }
        for (name, expected), row in zip(
            references.items(), evaluate(references, x, y, np.float16), strict=True
        ):
            np.testing.assert_array_equal(row, expected.astype(np.float16), err_msg=name)


@pytest.mark.parametrize("fastmath", [False, True])
@pytest.mark.parametrize(
    ("real", "prefix"),
    [(np.float16, "cuda.fp16.h"), (np.float32, "libdevice.f"), (np.float64, "libdevice.d")],
)
def test_arithmetic_that_names_its_rounding_is_never_fused_or_approximated(real, prefix, fastmath):
    x, y = np.random.default_rng(0).uniform(1, 2, (2, 200)).astype(real)
    references = {"add_rn(x * y, x)": x * y + x, "mul_rn(x, y) - x": x * y - x}
    if real != np.float64:
        references["sub_rn(x * y, x)"] = x * y - x
    if real != np.float16:
        references["div_rn(x, types.float32(3))"] = x / 3
    for name, expected in references.items():  # One a kernel, since LLVM fuses no product that is used twice.
        (found,) = evaluate([prefix + name], x, y, real, fastmath=fastmath)
        np.testing.assert_array_equal(found, expected, err_msg=name)


def test_float16_tensors_scalars_and_shared_arrays(device):
    @cuda.jit
    def scaled_total(x, scale, out):
        staged = cuda.shared.array(1, np.float16)
        staged[0] = 0
        for value in x:
            staged[0] += value
        out[0] = staged[0] * scale

    x, out = torch.ones(4096, device=device).half(), torch.zeros(1, device=device)
    launch(scaled_total, 1, 1, x, np.float16(0.5), out)
    assert out == 1024  # The sum stops at 2048.


def test_float_atomics_treat_nan_as_numba_cuda_does():
    @cuda.jit
    def extremes(slots, values):
        for k in range(2):
            cuda.atomic.max(slots, (0, k), values[cuda.grid(1)])
            cuda.atomic.nanmin(slots, (1, k), values[cuda.grid(1)])

    launch(extremes, 3, 1, slots := np.array([[0, NAN], [0, NAN]]), np.array([4, NAN, 2]))
    np.testing.assert_equal(slots, [[4, NAN], [0, 2]])


def test_xoroshiro_draws_what_its_cpu_functions_do():
    @cuda.jit
    def draw(states, out):
        i = cuda.grid(1)
        out[i, 0] = random.xoroshiro128p_uniform_float32(states, i)
        out[i, 1] = cuda.random.xoroshiro128p_uniform_float64(states, i)
        out[i, 2] = random.xoroshiro128p_normal_float64(states, i)

    def reference(s0, s1):
        """xoroshiro128+ with the rotations 55, 14 and 36."""
        while True:
            yield ((s0 + s1) % 2**64 >> 11) / 2**53
            s1 ^= s0
            s0, s1 = ((s0 << 55 | s0 >> 9) ^ s1 ^ s1 << 14) % 2**64, (s1 << 36 | s1 >> 28) % 2**64

    seeds = np.random.default_rng(0).integers(2**64, size=(4000, 2), dtype=np.uint64)
    launch(draw, 40, 100, seeds.copy().view(random.xoroshiro128p_dtype).ravel(), out := np.zeros((4000, 3)))
    for (s0, s1), row in zip(seeds.tolist(), out, strict=True):
        stream = reference(s0, s1)
        assert row[:2].tolist() == [np.float32(next(stream)), next(stream)]
    assert abs(out[:, 2].mean()) < 0.05 and abs(out[:, 2].std() - 1) < 0.05
