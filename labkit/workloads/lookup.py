# mypy: allow-untyped-defs
"""The kernels of the lessons' linear lookup in a 1-D table, as lesson 1 leaves them."""

from numba import cuda


@cuda.jit(device=True, inline="always")
def locate(x, size):
    position = min(max(x, 0.0), 1.0) * (size - 1)
    left = max(0, min(int(position), size - 2))  # Also for x = 1 or NaN.
    return left, position - left


@cuda.jit
def lookup_kernel(table, x, out):
    i = cuda.grid(1)
    if i < x.size:
        left, weight = locate(x[i], table.size)
        out[i] = (1 - weight) * table[left] + weight * table[left + 1]


@cuda.jit
def backward_kernel(table, x, grad, grad_table, grad_x):
    i = cuda.grid(1)
    if i < x.size:
        left, weight = locate(x[i], table.size)
        cuda.atomic.add(grad_table, left, (1 - weight) * grad[i])
        cuda.atomic.add(grad_table, left + 1, weight * grad[i])
        slope = (table[left + 1] - table[left]) * (table.size - 1)
        grad_x[i] = slope * grad[i] if 0 <= x[i] <= 1 else 0
