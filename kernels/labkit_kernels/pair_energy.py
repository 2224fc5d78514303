"""CUDA kernels for the Lennard-Jones energy of each segment, and its first two derivatives.

`positions` is `(T, 3)`. One thread, or one warp, takes an atom and visits the rest of its segment, so no
pair is ever stored. With `s = (sigma / r)**6`, a pair's energy is `4 * epsilon * s * (s - 1)`.
"""

import numpy as np
from numba import cuda

from labkit_kernels.annotations import Floats, Integers, Real, Triple
from labkit_kernels.compiling import device_function
from labkit_kernels.searching import find_interval, span
from labkit_kernels.triples import dot, minus, plus, row, times

ZERO, ONE, TWO, FOUR, SEVEN = (np.float32(number) for number in (0, 1, 2, 4, 7))
SLOPE_FACTOR, CURVATURE_FACTOR = np.float32(24), np.float32(96)


@device_function
def pair_term(squared_distance: Real, sigma: Real) -> Real:
    """A pair's energy, for epsilon = 1."""
    ratio = sigma * sigma / squared_distance
    s = ratio * ratio * ratio
    return FOUR * s * (s - ONE)


@device_function
def pair_slope(squared_distance: Real, sigma: Real) -> Real:
    """The energy's derivative by an atom's position is this times the displacement from the other atom."""
    inverse = ONE / squared_distance
    ratio = sigma * sigma * inverse
    s = ratio * ratio * ratio
    return SLOPE_FACTOR * inverse * s * (ONE - TWO * s)


@device_function
def pair_curvature(squared_distance: Real, sigma: Real) -> Real:
    """The derivative of `pair_slope` by an atom's position is this times the displacement."""
    inverse = ONE / squared_distance
    ratio = sigma * sigma * inverse
    s = ratio * ratio * ratio
    return CURVATURE_FACTOR * inverse * inverse * s * (SEVEN * s - TWO)


@device_function
def atom_energy(positions: Floats, sigma: Real, i: int, start: int, stop: int, step: int) -> Real:
    """The energy of atom `i` with the atoms in `range(start, stop, step)`."""
    total = ZERO
    for j in range(start, stop, step):
        apart = minus(row(positions, i), row(positions, j))
        total += pair_term(dot(apart, apart), sigma)
    return total


@device_function
def atom_gradient(positions: Floats, sigma: Real, i: int, start: int, stop: int, step: int) -> Triple:
    total = ZERO, ZERO, ZERO
    for j in range(start, stop, step):
        if j != i:
            apart = minus(row(positions, i), row(positions, j))
            total = plus(total, times(pair_slope(dot(apart, apart), sigma), apart))
    return total


@device_function
def warp_sum(value: Real) -> Real:
    for shift in range(5):
        value += cuda.shfl_xor_sync(0xFFFFFFFF, value, 1 << shift)
    return value


@cuda.jit
def pair_energy(positions: Floats, offsets: Integers, sigma: Real, epsilon: Real, out: Floats) -> None:
    """Adds into zeroed `out`, which has an element for each segment."""
    i = cuda.grid(1)
    if i < positions.shape[0]:
        segment = find_interval(offsets, i)
        _, stop = span(offsets, segment, positions.shape[0])
        cuda.atomic.add(out, segment, epsilon * atom_energy(positions, sigma, i, i + 1, stop, 1))


@cuda.jit
def pair_energy_by_warp(
    positions: Floats, offsets: Integers, sigma: Real, epsilon: Real, out: Floats
) -> None:
    """A warp shares an atom's walk: 32 times the threads, and its lanes read neighbouring atoms."""
    i, lane = divmod(cuda.grid(1), 32)
    if i < positions.shape[0]:
        segment = find_interval(offsets, i)
        _, stop = span(offsets, segment, positions.shape[0])
        total = warp_sum(atom_energy(positions, sigma, i, i + 1 + lane, stop, 32))
        if lane == 0:
            cuda.atomic.add(out, segment, epsilon * total)


@cuda.jit
def pair_energy_gradient(
    positions: Floats, offsets: Integers, sigma: Real, epsilon: Real, out: Floats
) -> None:
    """Each pair is computed twice, once by each atom, which is cheaper than atomics."""
    i = cuda.grid(1)
    if i < positions.shape[0]:
        start, stop = span(offsets, find_interval(offsets, i), positions.shape[0])
        out[i, 0], out[i, 1], out[i, 2] = times(epsilon, atom_gradient(positions, sigma, i, start, stop, 1))


@cuda.jit
def pair_energy_gradient_by_warp(
    positions: Floats, offsets: Integers, sigma: Real, epsilon: Real, out: Floats
) -> None:
    i, lane = divmod(cuda.grid(1), 32)
    if i < positions.shape[0]:
        start, stop = span(offsets, find_interval(offsets, i), positions.shape[0])
        x, y, z = atom_gradient(positions, sigma, i, start + lane, stop, 32)
        total = warp_sum(x), warp_sum(y), warp_sum(z)
        if lane == 0:
            out[i, 0], out[i, 1], out[i, 2] = times(epsilon, total)


@cuda.jit
def pair_energy_hessian_product(
    positions: Floats, offsets: Integers, sigma: Real, epsilon: Real, vectors: Floats, out: Floats
) -> None:
    i = cuda.grid(1)
    if i >= positions.shape[0]:
        return
    start, stop = span(offsets, find_interval(offsets, i), positions.shape[0])
    total = ZERO, ZERO, ZERO
    for j in range(start, stop):
        if j != i:
            apart = minus(row(positions, i), row(positions, j))
            moved = minus(row(vectors, i), row(vectors, j))
            squared = dot(apart, apart)
            bend = pair_curvature(squared, sigma) * dot(apart, moved)
            total = plus(total, plus(times(pair_slope(squared, sigma), moved), times(bend, apart)))
    out[i, 0], out[i, 1], out[i, 2] = times(epsilon, total)
