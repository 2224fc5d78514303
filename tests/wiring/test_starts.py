"""What `outputs` makes is part of the op's function, and is never overwritten where someone can see it."""

import functools

import numpy as np
import pytest
import torch
from numba import cuda
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close

import labkit

pytestmark = pytest.mark.slow


@cuda.jit
def edit(x, out):
    """It overwrites one element, adds to one, and leaves the rest."""
    if cuda.grid(1) == 0:
        out[0] = x[1] * x[1]
        out[1] += x[0] * x[2]


def edited(x, start):
    return torch.cat([x[1:2] ** 2, start[1:2] + x[0] * x[2], start[2:]])


def in_place(x):
    start = torch.zeros_like(x)
    start[1:] = x[:2].exp()
    return start


TRANSFORMS = [jacrev, jacfwd, hessian, lambda f: jacrev(jacrev(f)), lambda f: jacrev(jacfwd(f))]


@pytest.mark.parametrize("start", [lambda x: x, torch.clone, torch.sin, in_place])
def test_derivatives_flow_through_starting_values(start):
    op, x = labkit.op(outputs=start)(edit), torch.rand(2, 3, dtype=torch.float64)
    for transform in TRANSFORMS:
        assert_close(
            *(vmap(transform(lambda x, f=f: f(x) ** 2))(x) for f in (op, lambda x: edited(x, start(x))))
        )


def test_a_start_that_depends_on_a_flag_or_a_parameter():
    bias, x = torch.rand(3, dtype=torch.float64, requires_grad=True), torch.rand(3, dtype=torch.float64)
    assert torch.autograd.grad(labkit.op(outputs=lambda x: bias)(edit)(x).sum(), bias)[0].tolist() == [
        0,
        1,
        1,
    ]
    keeps = False
    op = labkit.op(outputs=lambda x: x.clone() if keeps else torch.zeros_like(x))(edit)
    assert grad(lambda x: op(x)[2])(x)[2] == 0
    keeps = True
    assert grad(lambda x: op(x)[2])(x)[2] == 1


def test_a_start_that_depends_on_values_or_is_filled_through_a_piece():
    def start(x):
        made = torch.zeros_like(x)
        if x[0] > 0:
            made.split([1, 2])[1].copy_(x[1:])
        return made

    op, x = labkit.op(outputs=start)(edit), torch.ones(3).double()
    assert [jvp(op, (each,), (x,))[1][2] for each in (-x, x)] == [0, 1]


def test_a_registered_backward_is_the_whole_gradient():
    op = labkit.op(outputs=torch.clone)(edit)
    op.register_backward(lambda inputs, outputs, grads: 7 * grads[0])
    assert grad(lambda x: op(x).sum())(torch.ones(3).double()).tolist() == [7] * 3


@pytest.mark.parametrize(
    "call", [lambda f, x: f(x), lambda f, x: f(x.requires_grad_()), lambda f, x: vmap(f)(x[None])]
)
def test_what_outputs_keeps_is_never_overwritten(call):
    tensor, array, cached = (
        torch.zeros(4).double(),
        np.zeros(3),
        functools.cache(lambda: torch.zeros(3).double()),
    )
    for start in (
        lambda x: tensor[:3],
        lambda x: tensor.detach()[1:],
        lambda x: torch.from_numpy(array),
        lambda x: cached(),
    ):
        assert call(labkit.op(outputs=start)(edit), torch.ones(3).double()).sum() == 2
    assert not tensor.any() and not array.any() and not cached().any()


def test_constant_starts_are_not_copied():
    x = torch.ones(100_000).double().requires_grad_()
    assert labkit.measure(labkit.op(outputs=torch.zeros_like)(edit), x).peak_bytes < 1.1 * x.nbytes


def test_random_starts_follow_vmaps_randomness():
    op, x = labkit.op(outputs=lambda x: torch.rand(3, dtype=x.dtype))(edit), torch.ones(2, 3).double()
    assert torch.equal(*vmap(op, randomness="same")(x)) and not torch.equal(
        *vmap(op, randomness="different")(x)
    )
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(op)(x)


def test_a_cloned_start_under_a_compiled_vmap():
    torch.compiler.reset()
    op, x = labkit.op(outputs=torch.clone)(edit), torch.rand(2, 3, dtype=torch.float64, requires_grad=True)
    functions = torch.compile(vmap(op), fullgraph=True, backend="aot_eager"), vmap(lambda x: edited(x, x))
    assert_close(*(torch.autograd.grad(f(x).sin().sum(), x) for f in functions))


def test_a_launch_raises_the_version_of_what_it_writes():
    x = torch.ones(3, dtype=torch.float64, requires_grad=True)
    read, written = x.exp(), x.exp()
    labkit.launch(edit, 1, 1, read, written[:])
    read.sum().backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        written.sum().backward()
