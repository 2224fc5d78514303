"""CUDA kernels for piecewise-linear functions chosen by label. One thread takes one sample.

`x`, `labels` and `out` are `(B, N)`; `knots` and `values` are `(rows, L, K)`.
Batch item `b` uses table rows `rows[KNOTS, b]` and `rows[VALUES, b]`.
"""

from typing import Any

from numba import cuda

from labkit_kernels.compiling import device_function
from labkit_kernels.searching import find_interval

KNOTS, VALUES = 0, 1


@device_function
def line_through(knots: Any, values: Any, piece: int, x: Any) -> tuple[Any, Any, Any]:
    """At `x`: the piece's value, its slope, and how far along it `x` lies (0 to 1, if inside)."""
    width, rise = knots[piece + 1] - knots[piece], values[piece + 1] - values[piece]
    along = (x - knots[piece]) / width
    return values[piece] + along * rise, rise / width, along


@cuda.jit
def forward(x: Any, labels: Any, knots: Any, values: Any, rows: Any, out: Any) -> None:
    b, n = divmod(cuda.grid(1), x.shape[1])
    if b < x.shape[0]:
        own_knots, own_values = knots[rows[KNOTS, b], labels[b, n]], values[rows[VALUES, b], labels[b, n]]
        out[b, n] = line_through(own_knots, own_values, find_interval(own_knots, x[b, n]), x[b, n])[0]


@cuda.jit
def backward(
    x: Any,
    labels: Any,
    knots: Any,
    values: Any,
    grad_out: Any,
    rows: Any,
    grad_x: Any,
    grad_knots: Any,
    grad_values: Any,
) -> None:
    """Fills whichever gradients are not empty. Those of the tables start as zeros."""
    b, n = divmod(cuda.grid(1), x.shape[1])
    if b >= x.shape[0]:
        return
    label, upstream = labels[b, n], grad_out[b, n]
    own_knots, own_values = knots[rows[KNOTS, b], label], values[rows[VALUES, b], label]
    piece = find_interval(own_knots, x[b, n])
    _, slope, along = line_through(own_knots, own_values, piece, x[b, n])
    right = upstream * along
    left = upstream - right
    if grad_x.size:
        grad_x[b, n] = upstream * slope
    if grad_knots.size:
        cuda.atomic.add(grad_knots, (rows[KNOTS, b], label, piece), -slope * left)
        cuda.atomic.add(grad_knots, (rows[KNOTS, b], label, piece + 1), -slope * right)
    if grad_values.size:
        cuda.atomic.add(grad_values, (rows[VALUES, b], label, piece), left)
        cuda.atomic.add(grad_values, (rows[VALUES, b], label, piece + 1), right)
