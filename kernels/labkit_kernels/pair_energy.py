"""CUDA kernels for the Lennard-Jones energy of each segment, and its first two derivatives.

`positions` is `(B, T, 3)`. One thread takes one atom and visits the rest of its segment, so no pair is
ever stored. With `s = (sigma / r)**6`, a pair's energy is `4 * epsilon * s * (s - 1)`.
"""

from typing import Any

import numpy as np
from numba import cuda

from labkit_kernels.compiling import device_function
from labkit_kernels.searching import find_interval

ZERO, ONE, TWO, FOUR, SEVEN = (np.float32(number) for number in (0, 1, 2, 4, 7))
SLOPE_FACTOR, CURVATURE_FACTOR = np.float32(24), np.float32(96)


@device_function
def pair_term(squared_distance: Any, sigma: Any) -> Any:
    """A pair's energy, for epsilon = 1."""
    ratio = sigma * sigma / squared_distance
    s = ratio * ratio * ratio
    return FOUR * s * (s - ONE)


@device_function
def pair_slope(squared_distance: Any, sigma: Any) -> Any:
    """The energy's derivative by an atom's position is this times the displacement from the other atom."""
    inverse = ONE / squared_distance
    ratio = sigma * sigma * inverse
    s = ratio * ratio * ratio
    return SLOPE_FACTOR * inverse * s * (ONE - TWO * s)


@device_function
def pair_curvature(squared_distance: Any, sigma: Any) -> Any:
    """The derivative of `pair_slope` by an atom's position is this times the displacement."""
    inverse = ONE / squared_distance
    ratio = sigma * sigma * inverse
    s = ratio * ratio * ratio
    return CURVATURE_FACTOR * inverse * inverse * s * (SEVEN * s - TWO)


@device_function
def difference(vectors: Any, i: int, j: int) -> tuple[Any, Any, Any]:
    return vectors[i, 0] - vectors[j, 0], vectors[i, 1] - vectors[j, 1], vectors[i, 2] - vectors[j, 2]


@cuda.jit
def energy(positions: Any, offsets: Any, sigma: Any, epsilon: Any, out: Any) -> None:
    """Adds into zeroed `out`, `(B, S)`."""
    b, i = divmod(cuda.grid(1), positions.shape[1])
    if b >= positions.shape[0]:
        return
    s = find_interval(offsets, i)
    total = ZERO
    for j in range(i + 1, offsets[s + 1]):
        dx, dy, dz = difference(positions[b], i, j)
        total += pair_term(dx * dx + dy * dy + dz * dz, sigma)
    cuda.atomic.add(out, (b, s), epsilon * total)


@cuda.jit
def gradient(positions: Any, offsets: Any, sigma: Any, epsilon: Any, out: Any) -> None:
    """Each pair is computed twice, once by each atom, which is cheaper than atomics."""
    b, i = divmod(cuda.grid(1), positions.shape[1])
    if b >= positions.shape[0]:
        return
    s = find_interval(offsets, i)
    x = y = z = ZERO
    for j in range(offsets[s], offsets[s + 1]):
        if j != i:
            dx, dy, dz = difference(positions[b], i, j)
            slope = pair_slope(dx * dx + dy * dy + dz * dz, sigma)
            x, y, z = x + slope * dx, y + slope * dy, z + slope * dz
    out[b, i, 0], out[b, i, 1], out[b, i, 2] = epsilon * x, epsilon * y, epsilon * z


@cuda.jit
def hessian_product(positions: Any, offsets: Any, vectors: Any, sigma: Any, epsilon: Any, out: Any) -> None:
    b, i = divmod(cuda.grid(1), positions.shape[1])
    if b >= positions.shape[0]:
        return
    s = find_interval(offsets, i)
    x = y = z = ZERO
    for j in range(offsets[s], offsets[s + 1]):
        if j != i:
            dx, dy, dz = difference(positions[b], i, j)
            vx, vy, vz = difference(vectors[b], i, j)
            squared = dx * dx + dy * dy + dz * dz
            slope = pair_slope(squared, sigma)
            bend = pair_curvature(squared, sigma) * (dx * vx + dy * vy + dz * vz)
            x, y, z = x + slope * vx + bend * dx, y + slope * vy + bend * dy, z + slope * vz + bend * dz
    out[b, i, 0], out[b, i, 1], out[b, i, 2] = epsilon * x, epsilon * y, epsilon * z
