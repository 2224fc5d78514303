# mypy: allow-untyped-defs
"""Exercises of lesson 6: float32 arithmetic, the range of float16, and loss scaling."""

import re

import numba
import numpy as np
import torch

from labkit.lessons.checks import require, require_close
from labkit.lessons.float_types import float_types
from labkit.lessons.task import Task

_FLOAT64_INSTRUCTION = re.compile(r"= f(add|sub|mul|div)[ a-z]* double ")


def cell_position(u, size):
    """(u + 1) * 0.5 * (size - 1), for a float32 u and an integer size."""
    # begin solution
    return (u + np.float32(1)) * np.float32(0.5) * np.float32(size - 1)
    # end solution


def position_in_any_precision(u, size):
    return (u + 1) * 0.5 * (size - 1)


def _check_position(answer, specification):
    compiled = numba.njit("(float32, int64)")(getattr(answer, "py_func", answer))
    for u, size in ((-1.0, 5), (0.3, 64), (1.0, 512)):
        got, expected = (torch.tensor(f(u, size), dtype=torch.float32) for f in (compiled, specification))
        require_close(f"cell_position({u}, {size})", got, expected)
    listed = any("float64" in types for _, types in float_types(answer, "(float32, int64)"))
    # The instructions show what the types cannot: float64 inside a function that the answer calls.
    (instructions,) = compiled.inspect_llvm().values()
    require(
        not (listed or _FLOAT64_INSTRUCTION.search(instructions)),
        "The values are right, but numba computes part of them in float64. "
        "Look for a Python float, or an integer that meets a float32.",
    )


def root_mean_square(x):
    # begin solution
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return wide.square().mean().sqrt().to(x.dtype)
    # end solution


def root_mean_square_in_float64(x):
    return x.double().square().mean().sqrt().to(x.dtype)


def _check_root_mean_square(answer, specification):
    for dtype in (torch.float16, torch.float32, torch.float64):
        for size in (1, 3e4, 1e-4):
            x = (size * (1 + torch.rand(1001, dtype=torch.float64))).to(dtype)
            name = f"the result for {dtype} values near {size:g}"
            require_close(name, answer(x), specification(x), rtol=8 * torch.finfo(dtype).eps, atol=0)


def scaled_gradient(loss_of, table, scale):
    # begin solution
    (gradient,) = torch.autograd.grad(loss_of(table) * scale, table)
    return gradient / scale
    # end solution


def float64_gradient(loss_of, table, scale):
    return torch.func.grad(loss_of)(table.double()).float()


def _check_scaling(answer, specification):
    # No one scale suits all three, so an answer must use the one that it is given.
    for size, smallness, scale in ((5, 1e-8, 2.0**16), (7, 1e-11, 2.0**28), (3, 1.0, 2.0**4)):
        weights, table = smallness * (1 + torch.rand(size)), torch.randn(size)

        def exact_loss(table, weights=weights):
            return (table * weights).sum()

        got = answer(lambda table: exact_loss(table.half()), table.clone().requires_grad_(), scale)
        # One rounding to float16 is at most 2**-11 of the value.
        require_close(
            f"the gradient at scale {scale:g}", got, specification(exact_loss, table, scale), 5e-4, 0
        )


TASKS = [
    Task(
        name="06-float32",
        solution=cell_position,
        specification=position_in_any_precision,
        check=_check_position,
        hints=[
            "In a kernel, 0.5 is a float64 and 1 is an int64. Either one turns a float32 into a float64.",
            "Wrap each of the three in np.float32(...). Wrapping only the result is too late.",
        ],
    ),
    Task(
        name="06-rms",
        solution=root_mean_square,
        specification=root_mean_square_in_float64,
        check=_check_root_mean_square,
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
