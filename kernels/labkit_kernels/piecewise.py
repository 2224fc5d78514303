"""CUDA kernels for piecewise-linear functions chosen by label. One thread takes one element.

`x`, `labels` and `out` are `(N,)`; `knots` and `values` are `(L, K)`.
"""

from numba import cuda

from labkit_kernels.annotations import Floats, Integers, Real, Triple
from labkit_kernels.compiling import device_function
from labkit_kernels.searching import find_interval


@device_function
def line_through(knots: Floats, values: Floats, piece: int, x: Real) -> Triple:
    """At `x`: the piece's value, its slope, and how far along it `x` lies (0 to 1, if inside)."""
    width, rise = knots[piece + 1] - knots[piece], values[piece + 1] - values[piece]
    along = (x - knots[piece]) / width
    return values[piece] + along * rise, rise / width, along


@device_function
def find_piece(knots: Floats, label: int, x: Real) -> tuple[int, int]:
    """The row and the piece. The label is clamped, since it may be unchecked or have changed."""
    row = min(max(label, 0), knots.shape[0] - 1)
    return row, find_interval(knots[row], x)


@cuda.jit
def piecewise(x: Floats, labels: Integers, knots: Floats, values: Floats, out: Floats) -> None:
    n = cuda.grid(1)
    if n < x.size:
        row, piece = find_piece(knots, labels[n], x[n])
        out[n] = line_through(knots[row], values[row], piece, x[n])[0]


@cuda.jit
def piecewise_backward(
    x: Floats, labels: Integers, knots: Floats, values: Floats, grad_out: Floats,
    by_x: bool, by_knots: bool, by_values: bool, grad_x: Floats, grad_knots: Floats, grad_values: Floats,
) -> None:  # fmt: skip
    """Fills the gradients that are asked for. Those of the tables start as zeros."""
    n = cuda.grid(1)
    if n >= x.size:
        return
    row, piece = find_piece(knots, labels[n], x[n])
    _, slope, along = line_through(knots[row], values[row], piece, x[n])
    right = grad_out[n] * along
    left = grad_out[n] - right
    if by_x:
        grad_x[n] = grad_out[n] * slope
    if by_knots:
        cuda.atomic.add(grad_knots, (row, piece), -slope * left)
        cuda.atomic.add(grad_knots, (row, piece + 1), -slope * right)
    if by_values:
        cuda.atomic.add(grad_values, (row, piece), left)
        cuda.atomic.add(grad_values, (row, piece + 1), right)
