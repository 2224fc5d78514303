"""A large value hides no wrong small one, and a small value that is only rounding raises no alarm."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn

from labkit import check
from tests.checking.right_ops import batch_first

# Each takes x, a large factor, and the factor of a small part, which is 1 when it is right.
LAYOUTS = {
    "column": lambda x, large, small: x * x.new_tensor([large, 1, small]),
    "among large columns": lambda x, large, small: x * x.new_tensor([large, large, small]),
    "zero column": lambda x, large, small: x * x.new_tensor([large, 1, small - 1]),
    "row": lambda x, large, small: x * x.new_tensor([large, large, small, large, large])[:, None],
    "vector": lambda x, large, small: x.sin().sum(0) * x.new_tensor([large, large, small]),
    "output": lambda x, large, small: (x * large, x.sin() * small),
    "scalar output": lambda x, large, small: {"big": x.exp() * large, "loss": x.square().sum() * small},
    "input column": lambda x, large, small: (x * x.new_tensor([large, 1, small])).sum(),
}


def with_fault(layout, large, place, float32_only=False):
    """The layout as a Function that is wrong in one place."""

    def function(x, at):
        if float32_only and x.dtype != torch.float32:
            raise TypeError("x must be float32")
        result = LAYOUTS[layout](x, large, 2.0 if at == place else 1.0)
        return tuple(torch.utils._pytree.tree_leaves(result))

    class Faulty(torch.autograd.Function):
        forward = staticmethod(lambda x: function(x, "forward"))

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)

        @staticmethod
        def backward(ctx, *grads):
            return torch.func.vjp(lambda x: function(x, "backward"), *ctx.saved_tensors)[1](grads)

        @staticmethod
        def jvp(ctx, tangent):
            return function(tangent, "jvp")  # Right for the layouts that are linear.

        @staticmethod
        def vmap(info, in_dims, x):
            results = torch.vmap(lambda x: function(x, "vmap"))(*batch_first(info, in_dims, x))
            return results, (0,) * len(results)

    return Faulty, lambda x: function(x, "reference")


CHECKS = {"forward": "reference", "backward": "finite differences", "vmap": "in_dims", "jvp": "forward mode"}


def failed_checks(layout, large, place, **options):
    torch.manual_seed(0)
    function, reference = with_fault(layout, large, place, **options)
    report = check(
        function, randn(5, 3), reference=reference, only=CHECKS.get(place, list(CHECKS.values())[:3])
    )
    return [finding.name for finding in report.failures]


@pytest.mark.parametrize("large", [1e5, pytest.param(1e9, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "place", ["forward", "backward", "vmap", pytest.param("nowhere", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("layout", list(LAYOUTS)[:-1])
def test_a_small_fault_is_found_beside_a_large_value(layout, place, large):
    assert failed_checks(layout, large, place) == ([CHECKS[place]] if place in CHECKS else [])


@pytest.mark.parametrize(("layout", "place"), [("input column", "backward"), ("column", "jvp")])
def test_a_small_derivative_is_found_beside_a_large_one(layout, place):
    assert failed_checks(layout, 1e7, place) == [CHECKS[place]]


@pytest.mark.parametrize("place", ["forward", "backward", "vmap"])
@pytest.mark.parametrize("layout", ["column", "output", "scalar output"])
def test_a_small_fault_is_found_without_float64(layout, place):
    assert failed_checks(layout, 1e5, place, float32_only=True) == [CHECKS[place]]


def gelu(x):
    return 0.5 * x * (1 + torch.erf(x * 0.5**0.5))


# Two right ways to compute one thing, of which the first loses small values to rounding.
ROUNDED = {
    "gelu": (gelu, F.gelu),
    "softplus": (lambda x: torch.log(1 + x.exp()), F.softplus),
    "versine": (lambda x: 1 - x.cos(), lambda x: 2 * (x / 2).sin() ** 2),
    "tanh slope": (lambda x: 1 - x.tanh() ** 2, lambda x: x.cosh() ** -2),
    "sigmoid": (lambda x: 0.5 + 0.5 * (x / 2).tanh(), torch.sigmoid),
    "centred": (lambda x: (x * 1e5, (x - x.mean()).sum()), lambda x: (x * 1e5, (x - x).sum())),
    "guarded root": (lambda x: (x.relu().square() + 1e-14).sqrt(), torch.relu),
}
INPUTS = {
    "wide": lambda: 4 * randn(6, 5),
    "sorted": lambda: torch.linspace(-12, 12, 31),
    "sorted rows": lambda: torch.linspace(-12, 12, 20).view(4, 5),
}
PRECISIONS = {
    "any": lambda f: f,
    "float32": lambda f: lambda x: f(x.float()),
    "float32 stage": lambda f: (
        lambda x: torch.utils._pytree.tree_map(lambda y: y.to(x) * 1.1 / 1.1, f(x.float()))
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("inputs", INPUTS)
@pytest.mark.parametrize("name", ROUNDED)
def test_rounding_in_small_values_is_no_fault(name, inputs, precision):
    torch.manual_seed(0)
    function, reference = ROUNDED[name]
    only = ["reference", "finite differences", "in_dims", "forward mode"]
    report = check(PRECISIONS[precision](function), INPUTS[inputs](), reference=reference, only=only)
    assert report.ok, report
