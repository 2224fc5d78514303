"""Generated kernels, run as plain Python, against torch's autograd on the original run the same way."""

import math

import numpy as np
import pytest
import torch
from numba import cuda
from torch.testing import assert_close

from labkit.derivatives.loops import CHECKPOINTS
from tests.derivatives import kernels
from tests.derivatives.plain_python import Call, require_torchs_derivatives
from tests.derivatives.random_kernels import compiled_launch, defined

HEADER = "import math, operator\nimport numpy as np\nfrom numba import cuda\n@cuda.jit\n"


def noise(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def one_thread(body, *values):
    """A call of a kernel with this body, in which `a` and `b` are the values and `y` is the result."""
    lines = ["a, b = x[0], x[-1]", *body.split("\n"), "out[0] = y"]
    kernel = defined(HEADER + "def kernel(x, out):\n" + "".join(f"    {line}\n" for line in lines))
    return Call(kernel, 1, [torch.tensor(values, dtype=torch.float64)], [noise(1)])


def slopes(call, **how):
    """The gradient by the backward, which forward mode must give too."""
    (x,) = call.inputs
    gradient = call.backward([torch.ones(1).double()], [0]).outputs(**how)[0]
    forward = [call.jvp({0: direction}).outputs(**how)[1] for direction in torch.eye(len(x)).double()]
    assert_close(torch.cat(forward), gradient)
    return gradient.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("name", kernels.ROWS | kernels.TABLES)
def test_kernels_as_people_write_them(name):
    start = noise(3) if name in kernels.ROWS else noise(3, 4)
    require_torchs_derivatives(Call(getattr(kernels, name), 13, [noise(3, 4)], [start]), [0])


UNARY = """acos asin asinh atan atanh ceil cos cosh degrees erf erfc exp exp2 expm1 fabs floor gamma lgamma
log log10 log1p log2 radians sin sinh sqrt tan tanh trunc"""
FUNCTIONS = [
    *(f"math.{name}(a)" for name in UNARY.split()),
    "cuda.cbrt(a)",
    *(
        f"math.{name}(a, b)"
        for name in ["atan2", "copysign", "fmod", "hypot", "nextafter", "pow", "remainder"]
    ),
    *("math.acosh(-b)", "math.lgamma(b)", "math.ldexp(a, 3)", "math.frexp(b)[0]", "math.modf(b)[0]"),
    *("b % a", "b // a", "b ** 3", "b ** -2", "a ** 0.5", "2 ** a", "b ** x.size", "type(a)(b)", "a and b"),
    *("np.arctan2(a, b)", "np.maximum(a, b)", "max(b, 0.1, a)", "cuda.selp(a > b, a, b)", "round(a) * b"),
]


@pytest.mark.slow
def test_every_function_against_finite_differences():
    def value(formula, a, b):
        return float(one_thread(f"y = {formula}", a, b).outputs()[0])

    for formula in FUNCTIONS:
        a, b, h = 0.4, -2.3, 1e-6
        by_a = (value(formula, a + h, b) - value(formula, a - h, b)) / (2 * h)
        by_b = (value(formula, a, b + h) - value(formula, a, b - h)) / (2 * h)
        assert slopes(one_thread(f"y = {formula}", a, b)) == pytest.approx([by_a, by_b], 1e-7, 1e-8), formula


@pytest.mark.parametrize("x", [-3.7, 0.01, 2.5, 300.0])
def test_lgamma_to_full_precision(x):
    call = one_thread("y = math.lgamma(a)", x)
    assert slopes(call) == pytest.approx([float(torch.digamma(call.inputs[0]))], rel=1e-13)


@pytest.mark.parametrize(
    ("body", "values", "expected"),
    [
        ("y = abs(a)", [0], [0]),
        ("y = max(a, b)", [2, 2], [1, 0]),
        ("y = min(b, a)", [2, 2], [0, 1]),
        ("y = max(a, b)", [2, math.nan], [1, 0]),
        ("y = min(max(a, 0), 1) + min(max(b, 0), 1)", [0, 1], [1, 1]),
        ("y = math.hypot(a, b) + math.atan2(a, b)", [0, 0], [0, 0]),
        ("y = a ** 2 + a ** b", [0, 0], [0, 0]),
    ],
)
def test_kinks(body, values, expected):
    assert slopes(one_thread(body, *values)) == expected


@pytest.mark.slow
def test_no_nan_from_a_value_that_was_not_used():
    """Compiled, because Python raises where a GPU gives inf or NaN."""
    body = """
root, inverse, bad = math.sqrt(a) * b, b / a, math.log(a - 1) * b
y = b * (root if a > 0 else 2) + math.sqrt(max(a - 1, 0.0)) + cuda.selp(a > 1, bad, 0.0) + min(inverse, 7.0)
for _ in range(x.size - 2):
    y += bad
if a > 0:
    y += inverse"""
    call = one_thread(body, 0, 3)
    assert call.backward([torch.ones(1).double()], [0]).outputs(compiled_launch)[0].tolist() == [0, 2]
    assert call.jvp({0: torch.ones(2).double()}).outputs(compiled_launch)[1] == 2


@cuda.jit
def product(x, out):
    total = x[0]
    for k in range(1, x.size):
        total *= x[k]
    out[0] = total


def test_loops_around_the_number_of_checkpoints():
    for length in (1, 2, CHECKPOINTS, CHECKPOINTS + 1, CHECKPOINTS + 2, 5 * CHECKPOINTS):
        x = 1 + noise(length) / 10
        found = Call(product, 1, [x], [noise(1)]).backward([torch.ones(1).double()], [0]).outputs()[0]
        assert_close(found, x.prod() / x)


@pytest.mark.slow
def test_a_running_product_of_a_million_terms_with_a_zero():
    x = 1 + noise(10**6) / 1e4
    expected = torch.zeros_like(x)
    x[123] = 1
    expected[123], x[123] = x.prod(), 0
    backward = Call(product, 1, [x], [noise(1)]).backward([torch.ones(1).double()], [0])
    assert_close(backward.outputs(compiled_launch)[0], expected)


@cuda.jit(device=True)
def block_sum(value):
    partial = cuda.shared.array(2, np.float64)
    for distance in (16, 8, 4, 2, 1):
        value += cuda.shfl_down_sync(0xFFFFFFFF, value, distance)
    if cuda.laneid == 0:
        partial[cuda.threadIdx.x // 32] = value
    cuda.syncthreads()
    total = partial[0] + partial[1]
    cuda.syncthreads()
    return total


@cuda.jit
def standardise(x, out):
    i = cuda.threadIdx.x
    out[i] = x[i] - block_sum(x[i]) / x.size
    out[i] /= math.sqrt(block_sum(out[i] ** 2) / x.size)


@pytest.mark.slow
def test_forward_mode_through_shuffles_barriers_and_an_output_that_is_read_back():
    x, v = noise(64), noise(64, seed=1)
    found = Call(standardise, 64, [x], [x]).jvp({0: v}).outputs(compiled_launch)
    assert_close(found, torch.func.jvp(lambda x: (x - x.mean()) / x.std(correction=0), (x,), (v,)))


def test_operators_called_by_name():
    body = "y = operator.truediv(operator.mul(a, b), operator.sub(operator.add(a, a), b))"
    assert slopes(one_thread(body, 2.0, 3.0)) == pytest.approx([-9, 8])


def test_a_name_that_holds_an_integer_and_then_a_float():
    """No float64 holds `r`, so a checkpoint of that dtype would change its last digit."""
    body = "r, y = 2**60 + 1, 1.0\nfor _ in range(2):\n    r += 2\n    y = y * a + r % 10\nr = b\ny *= r"
    first, second = (2**60 + 3) % 10, (2**60 + 5) % 10
    assert slopes(one_thread(body, 2.0, 3.0)) == [3 * (4 + first), 2 * (2 + first) + second]
