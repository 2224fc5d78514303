# mypy: allow-untyped-defs
"""Exercises of lesson 6: float32 arithmetic, the range of float16, and loss scaling."""

import numpy as np
import torch
from numba import cuda, float32, int64

from labkit.base.numba_internals.functions import python_function
from labkit.lessons.arithmetic import in_float32
from labkit.lessons.checks import EMPTY, all_of, function_check, kernel_check
from labkit.lessons.task import Task


def cell_position(u, size):
    """(u + 1) * 0.5 * (size - 1), for a float32 u and an integer size."""
    # begin solution
    return (u + np.float32(1)) * np.float32(0.5) * np.float32(size - 1)
    # end solution


def position_in_any_precision(u, size):
    return (u + 1) * 0.5 * (size - 1)


def _check_position(answer, specification):
    position = answer if python_function(answer) else cuda.jit(device=True)(answer)

    @cuda.jit
    def each_position(u, size, out):
        out[cuda.grid(1)] = position(u[cuda.grid(1)], size)

    cases = [(1, 3, torch.tensor([0.3, -1, 1]), size, EMPTY) for size in (5, 64, 512)]
    kernel_check(lambda: cases, atol=1e-4)(each_position, specification)


def root_mean_square(x):
    # begin solution
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return wide.square().mean().sqrt().to(x.dtype)
    # end solution


def root_mean_square_in_float64(x):
    return x.double().square().mean().sqrt().to(x.dtype)


def _in_dtype(dtype, rtol):
    def cases():
        for count in (3, 1001):
            for size in (1, 3e4, 1e-4):
                yield ((size * (1 + torch.rand(count, dtype=torch.float64))).to(dtype),)

    return function_check(cases, rtol=rtol, atol=0)


def scaled_gradient(loss_of, table, scale):
    # begin solution
    (gradient,) = torch.autograd.grad(loss_of(table) * scale, table)
    return gradient / scale
    # end solution


def float64_gradient(loss_of, table, scale):
    return torch.func.grad(loss_of)(table.double()).float()


def _scalings():
    # No one scale suits all three, so an answer must use the one that it is given.
    for size, smallness, scale in ((3, 1e-8, 2.0**16), (5, 1e-11, 2.0**28), (7, 1.0, 2.0**4)):
        yield smallness * (1 + torch.rand(size)), torch.randn(size), scale


def _check_scaling(answer, specification):
    def through_float16(true_gradient, table, scale):
        return answer(lambda t: (t.half() * true_gradient).sum(), table.clone().requires_grad_(), scale)

    def exactly(true_gradient, table, scale):
        return specification(lambda t: (t * true_gradient).sum(), table, scale)

    # One rounding to float16 is at most 2**-11 of the value.
    function_check(_scalings, rtol=5e-4, atol=0)(through_float16, exactly)


TASKS = [
    Task(
        name="06-float32",
        solution=cell_position,
        specification=position_in_any_precision,
        check=all_of(_check_position, in_float32(float32, int64)),
        hints=[
            "In a kernel, 0.5 is a float64 and 1 is an int64. Either one turns a float32 into a float64.",
            "Wrap each of the three in np.float32(...). Wrapping only the result is too late.",
        ],
    ),
    Task(
        name="06-rms",
        solution=root_mean_square,
        specification=root_mean_square_in_float64,
        # Room for any order of adding, but not for a narrower type.
        check=all_of(
            _in_dtype(torch.float16, 8e-3), _in_dtype(torch.float32, 1e-5), _in_dtype(torch.float64, 1e-12)
        ),
        hints=[
            "In float16 the square of 300 is infinite, and the square of 0.0001 is zero. Widen first.",
            "x.float() would narrow a float64. torch.promote_types(x.dtype, torch.float32) never does.",
        ],
    ),
    Task(
        name="06-scaling",
        solution=scaled_gradient,
        specification=float64_gradient,
        check=_check_scaling,
        hints=[
            "A loss that is `scale` times larger has gradients that are `scale` times larger, all the way.",
            "Take torch.autograd.grad of loss_of(table) * scale, and divide the gradient by scale.",
        ],
    ),
]
