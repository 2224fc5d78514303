"""A user's op inside each helper, against the same maths in torch."""

import pytest
import torch
from numba import cuda
from torch.testing import assert_close

import labkit

pytestmark = pytest.mark.slow


@labkit.op(outputs=lambda weights, x, scale: torch.empty_like(x))
@cuda.jit
def weigh(weights, x, scale, out):
    i = cuda.grid(1)
    if i < x.size:
        out[i] = weights[0] * x[i] * scale


def in_torch(weights, x, scale):
    return weights[0] * x * scale


HELPERS = {
    "chunked": lambda f, x: labkit.chunked_vmap(f, chunk_size=3)(x),
    "budget": lambda f, x: labkit.chunked_vmap(f, memory_budget=500)(x),
    "ragged": lambda f, x: labkit.ragged_vmap(f, ragged_output=True)(
        x.flatten(), torch.tensor([0, 3, 3, 28])
    ),
    "switch": lambda f, x: torch.vmap(lambda r: labkit.switch((r[0] > 0).long(), [f, torch.sin], r))(x),
}


@pytest.mark.parametrize("helper", HELPERS.values(), ids=HELPERS)
def test_values_and_gradients_with_a_closed_over_table(helper):
    weights, x = torch.randn(2, requires_grad=True), torch.randn(7, 4, requires_grad=True)
    results = [helper(lambda row, f=f: f(weights, row, 2.0), x) for f in (weigh, in_torch)]
    assert_close(*((y, torch.autograd.grad(y.sin().sum(), (weights, x))) for y in results))


def test_a_number_that_changes_before_backward_is_noticed():
    scale = 2.0
    y = HELPERS["chunked"](
        lambda row: weigh(torch.ones(1), row, scale), torch.zeros(7, 4, requires_grad=True)
    )
    scale = 3.0
    with pytest.raises(RuntimeError, match="other operations or numbers"):
        y.sum().backward()
