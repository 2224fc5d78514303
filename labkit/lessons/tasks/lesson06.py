"""Exercises of lesson 6: float32 arithmetic, coalesced stores and loss scaling."""

# mypy: allow-untyped-defs

import io
import re

import numba
import numpy as np
import torch
from numba import cuda

import labkit
from labkit.lessons.checks import EMPTY, all_of, function_check, kernel_check, require, require_close
from labkit.lessons.task import Task, Wrong

_FLOAT64_ARITHMETIC = re.compile(r"= (\S+ [-+*/]+ \S+|inplace_binop.*) +:: float64$", re.MULTILINE)


def cell_position(u, size):
    """(u + 1) * 0.5 * (size - 1) for a float32 u and an integer size, with no float64."""
    # begin solution
    return (u + np.float32(1)) * np.float32(0.5) * np.float32(size - 1)
    # end solution


def position_in_any_precision(u, size):
    return (u + 1) * 0.5 * (size - 1)


def _check_position(answer, specification):
    function = getattr(answer, "py_func", answer)
    for u, size in ((-1.0, 5), (0.3, 64), (1.0, 512)):
        got, expected = (torch.tensor(float(f(np.float32(u), size))) for f in (function, specification))
        require_close(f"cell_position({u}, {size})", got, expected)
    # numba's CPU target promotes types as its CUDA target does, and needs no NVIDIA compiler.
    listing = io.StringIO()
    numba.njit("(float32, int64)")(function).inspect_types(file=listing)
    require(
        not _FLOAT64_ARITHMETIC.search(listing.getvalue()),
        "The values are right, but numba computes part of them in float64. "
        "Look for a Python float, or an integer that meets a float32.",
    )


@cuda.jit
def nearest_rows(table, x, out):
    """out[n, c] = table[int(x[n] * len(table)), c], one thread for each element of out."""
    count, channels = out.shape
    # begin solution
    n, c = divmod(cuda.grid(1), channels)
    if n < count:
        out[n, c] = table[int(x[n] * len(table)), c]
    # end solution


def rows_at(table, x):
    return table[(x * len(table)).long()]


def _row_launches():
    for count, channels in ((1, 3), (13, 5), (37, 8)):
        yield count * channels // 32 + 1, 32, torch.randn(16, channels), torch.rand(count), EMPTY


def _check_stores(kernel, specification):
    arrays = torch.randn(16, 8), torch.rand(32), torch.empty(32, 8)
    stores = labkit.trace(kernel, 8, 32, *arrays).sectors.total("out", "store")
    require(
        stores.efficiency == 1,
        f"The values are right, but the stores touch {stores.sectors} sectors where 32 would do. "
        "Neighbouring threads must write neighbouring elements of out.",
    )


def scaled_gradient(loss_of, table, scale):
    """The gradient of loss_of(table), with every gradient on the way `scale` times larger."""
    # begin solution
    return torch.func.grad(lambda table: loss_of(table) * scale)(table) / scale
    # end solution


def float64_gradient(loss_of, table, scale):
    return torch.func.grad(loss_of)(table.double()).float()


def _tiny_losses():
    for size, smallness, scale in ((5, 1e-8, 2.0**16), (7, 1e-11, 2.0**28)):
        weights = smallness * (1 + torch.rand(size))

        def loss_of(table, weights=weights):
            features = table if table.dtype == torch.float64 else table.half()
            return (features * weights).sum()

        yield loss_of, torch.randn(size), scale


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
        wrong=[
            Wrong("np.float32(0.5)", "0.5", "in float64"),
            Wrong("np.float32(size - 1)", "(size - 1)", "in float64"),
            Wrong("(u + np.float32(1))", "np.float32(u + 1)", "in float64"),
            Wrong("np.float32(size - 1)", "np.float32(size)", "Wrong values"),
        ],
    ),
    Task(
        name="06-coalesce",
        solution=nearest_rows,
        specification=rows_at,
        check=all_of(kernel_check(_row_launches), _check_stores),
        hints=[
            "out[n, c] and out[n, c + 1] are neighbours in memory, so threads i and i + 1 should write them.",
            "divmod(cuda.grid(1), channels) gives a row and a column. The last block has spare threads.",
        ],
        wrong=[
            Wrong(
                ("n, c = divmod(cuda.grid(1), channels)", "n < count"),
                ("c, n = divmod(cuda.grid(1), count)", "c < channels"),
                "256 sectors where 32 would do",
            ),
            Wrong("n < count", "True", "out of range"),
        ],
    ),
    Task(
        name="06-scaling",
        solution=scaled_gradient,
        specification=float64_gradient,
        # One rounding to float16 is at most 2**-11 of the value.
        check=function_check(_tiny_losses, rtol=5e-4, atol=0),
        hints=[
            "torch.func.grad(f)(table) is the gradient of f. Give it a function whose loss is larger.",
            "Multiply the loss by scale inside that function, and divide the gradient by scale outside it.",
        ],
        wrong=[
            Wrong(" / scale", "", "Wrong values"),
            Wrong("loss_of(table) * scale)(table)", "loss_of(table))(table) * scale", "it has 0,"),
        ],
    ),
]
