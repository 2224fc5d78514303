"""CUDA kernels of the multi-grid trilinear encoder, each for one sample.

    points                           (N, 3)
    rotations, scales, translations  (G, 4), (G, 3), (G, 3)    u = rotate(scale * point) + translation
    grids                            (G, C, D, H, W)           any strides
    out                              (G*C, N)                  points last: a warp's 32 stores are neighbours

Each thread applies the pose itself. That is a few more multiplications, and no launch to prepare matrices.
"""

import math
from typing import Any

import numpy as np
from numba import cuda

from labkit_kernels.annotations import Cell, Floats, Real, Shape, Stored, Triple
from labkit_kernels.compiling import device_function
from labkit_kernels.storage import narrow, widen, widen_pair
from labkit_kernels.triples import cross, dot, minus, plus, product, row, times

# Python's 0.5 would turn float32 arithmetic into float64. These leave either type as it is.
ZERO, HALF, ONE, TWO = np.float32(0), np.float32(0.5), np.float32(1), np.float32(2)


@device_function
def quaternion(rotations: Floats, g: int, normalize: bool) -> tuple[Triple, Real, Real]:
    """Its vector part `v`, its scalar part `w`, and the factor that normalising has applied to both."""
    v, w = row(rotations, g), rotations[g, 3]
    squared = dot(v, v) + w * w
    shrink = ONE / math.sqrt(squared) if normalize and squared > ZERO else ONE
    return times(shrink, v), shrink * w, shrink


@device_function
def rotate(v: Triple, w: Real, a: Triple) -> Triple:
    """With `-w`, this applies the transposed matrix."""
    turn = times(TWO, cross(v, a))
    return plus(plus(a, times(w, turn)), cross(v, turn))


@device_function
def turn_gradient(v: Triple, w: Real, a: Triple, slope: Triple) -> tuple[Triple, Real]:
    """The derivatives of `dot(slope, rotate(v, w, a))` by `v` and by `w`."""
    across, twist = cross(v, a), cross(slope, v)
    by_v = plus(times(w, cross(a, slope)), plus(cross(across, slope), cross(a, twist)))
    return times(TWO, by_v), TWO * dot(slope, across)


@device_function
def before_normalizing(
    v: Triple, w: Real, shrink: Real, normalize: bool, by_v: Triple, by_w: Real
) -> tuple[Real, Real, Real, Real]:
    """A gradient by the quaternion in use, as one by the quaternion as given."""
    radial = dot(v, by_v) + w * by_w if normalize else ZERO
    x, y, z = times(shrink, minus(by_v, times(radial, v)))
    return x, y, z, shrink * (by_w - radial * w)


@device_function
def locate(u: Real, size: int) -> tuple[bool, Any, Real]:
    """Along one axis: whether `u` is near any cell, the cell above it, and that cell's weight."""
    radius = HALF * np.float32(size - 1)
    # One more than the usual position, so that truncation is a floor.
    position = u * radius + (radius + ONE)
    near = (position > ZERO) & (position < np.float32(size + 1))  # False for NaN too.
    position = position if near else ZERO
    upper = np.int32(position)
    return near, upper, position - np.float32(upper)


@device_function
def cell_at(u: Triple, shape: Shape) -> tuple[bool, Cell, Triple]:
    near_x, x, fx = locate(u[0], shape[2])
    near_y, y, fy = locate(u[1], shape[1])
    near_z, z, fz = locate(u[2], shape[0])
    return near_x & near_y & near_z, (z, y, x), (fz, fy, fx)


@device_function
def into_grid(
    point: Triple, rotations: Floats, scales: Floats, translations: Floats, normalize: bool, g: int
) -> Triple:
    v, w, _ = quaternion(rotations, g, normalize)
    return plus(rotate(v, w, product(row(scales, g), point)), row(translations, g))


@device_function
def corner(k: int, cell: Cell, fractions: Triple, shape: Shape) -> tuple[np.bool_, Cell, Real, Real, Real]:
    """Corner `k` of 8: whether it exists, its index, and its weight along each axis."""
    # Unsigned: -1 becomes huge, so one comparison checks both ends, and indexing needs no wrap-around code.
    z = np.uint32(cell[0] - 1 + (k >> 2))
    y = np.uint32(cell[1] - 1 + (k >> 1 & 1))
    x = np.uint32(cell[2] - 1 + (k & 1))
    exists = (z < shape[0]) & (y < shape[1]) & (x < shape[2])
    wz = fractions[0] if k & 4 else ONE - fractions[0]
    wy = fractions[1] if k & 2 else ONE - fractions[1]
    wx = fractions[2] if k & 1 else ONE - fractions[2]
    return exists, (z, y, x), wz, wy, wx


@cuda.jit
def encode(
    points: Floats, rotations: Floats, scales: Floats, translations: Floats, grids: Stored, normalize: bool,
    out: Stored,
) -> None:  # fmt: skip
    """x covers the points, and y strides over the grids."""
    n = cuda.grid(1)
    if n >= points.shape[0]:
        return
    channels, shape, point = grids.shape[1], grids.shape[2:], row(points, n)
    for g in range(cuda.blockIdx.y, grids.shape[0], cuda.gridDim.y):
        near, cell, fractions = cell_at(
            into_grid(point, rotations, scales, translations, normalize, g), shape
        )
        for c in range(channels):
            total = ZERO
            for k in range(8):
                exists, (z, y, x), wz, wy, wx = corner(k, cell, fractions, shape)
                if near & exists:
                    total += wz * wy * wx * widen(grids[g, c, z, y, x])
            out[g * channels + c, n] = narrow(total, out)


@cuda.jit
def encode_paired(
    points: Floats, rotations: Floats, scales: Floats, translations: Floats, words: Stored, normalize: bool,
    out: Stored,
) -> None:  # fmt: skip
    """`encode` on channels-last grids, `(G, D, H, W, C/2)`: one load fetches two channels."""
    n = cuda.grid(1)
    if n >= points.shape[0]:
        return
    pairs, shape, point = words.shape[4], words.shape[1:4], row(points, n)
    for g in range(cuda.blockIdx.y, words.shape[0], cuda.gridDim.y):
        near, cell, fractions = cell_at(
            into_grid(point, rotations, scales, translations, normalize, g), shape
        )
        for pair in range(pairs):
            even = odd = ZERO
            for k in range(8):
                exists, (z, y, x), wz, wy, wx = corner(k, cell, fractions, shape)
                if near & exists:
                    low, high = widen_pair(words[g, z, y, x, pair])
                    even += wz * wy * wx * low
                    odd += wz * wy * wx * high
            column = 2 * (g * pairs + pair)
            out[column, n] = narrow(even, out)
            out[column + 1, n] = narrow(odd, out)


@cuda.jit
def encode_grid_gradient(
    points: Floats, rotations: Floats, scales: Floats, translations: Floats, grids: Stored, normalize: bool,
    grad_out: Stored, grad_grids: Floats,
) -> None:  # fmt: skip
    """Adds into zeroed `grad_grids`, which is never 16-bit: a float16 sum of ones stops at 2,048."""
    n = cuda.grid(1)
    if n >= points.shape[0]:
        return
    channels, shape, point = grids.shape[1], grids.shape[2:], row(points, n)
    for g in range(cuda.blockIdx.y, grids.shape[0], cuda.gridDim.y):
        near, cell, fractions = cell_at(
            into_grid(point, rotations, scales, translations, normalize, g), shape
        )
        if near:
            for c in range(channels):
                upstream = widen(grad_out[g * channels + c, n])
                for k in range(8):
                    exists, (z, y, x), wz, wy, wx = corner(k, cell, fractions, shape)
                    if exists:
                        cuda.atomic.add(grad_grids, (g, c, z, y, x), wz * wy * wx * upstream)


@device_function
def slope_at(grids: Stored, grad_out: Stored, g: int, n: int, cell: Cell, fractions: Triple) -> Triple:
    """The derivative by `u` of one grid's channels at one point, weighted by `grad_out`."""
    channels, shape = grids.shape[1], grids.shape[2:]
    dx = dy = dz = ZERO
    for c in range(channels):
        weight = widen(grad_out[g * channels + c, n])
        for k in range(8):
            exists, (z, y, x), wz, wy, wx = corner(k, cell, fractions, shape)
            if exists:
                value = weight * widen(grids[g, c, z, y, x])
                dx += wz * wy * (value if k & 1 else -value)
                dy += wz * wx * (value if k & 2 else -value)
                dz += wy * wx * (value if k & 4 else -value)
    depth, height, width = np.float32(shape[0] - 1), np.float32(shape[1] - 1), np.float32(shape[2] - 1)
    return dx * HALF * width, dy * HALF * height, dz * HALF * depth


@device_function
def add_to_row(array: Floats, i: int, a: Triple) -> None:
    cuda.atomic.add(array, (i, 0), a[0])
    cuda.atomic.add(array, (i, 1), a[1])
    cuda.atomic.add(array, (i, 2), a[2])


@cuda.jit
def encode_coordinate_gradient(
    points: Floats, rotations: Floats, scales: Floats, translations: Floats, grids: Stored, normalize: bool,
    grad_out: Stored, by_points: bool,
    grad_points: Floats, grad_rotations: Floats, grad_scales: Floats, grad_translations: Floats,
) -> None:  # fmt: skip
    """Adds into zeroed gradients. x strides over the points, and y over the grids.

    Every point adds to the same 10 numbers of a pose, so a thread sums its points before its 10 atomics.
    """
    for g in range(cuda.blockIdx.y, grids.shape[0], cuda.gridDim.y):
        v, w, shrink = quaternion(rotations, g, normalize)
        scale, translation = row(scales, g), row(translations, g)
        by_v = by_scale = by_translation = ZERO, ZERO, ZERO
        by_w = ZERO
        for n in range(cuda.grid(1), points.shape[0], cuda.gridsize(1)):
            point = row(points, n)
            scaled = product(scale, point)
            near, cell, fractions = cell_at(plus(rotate(v, w, scaled), translation), grids.shape[2:])
            if near:
                slope = slope_at(grids, grad_out, g, n, cell, fractions)
                more_v, more_w = turn_gradient(v, w, scaled, slope)
                by_scaled = rotate(v, -w, slope)
                by_v, by_w = plus(by_v, more_v), by_w + more_w
                by_scale = plus(by_scale, product(by_scaled, point))
                by_translation = plus(by_translation, slope)
                if by_points:
                    add_to_row(grad_points, n, product(by_scaled, scale))
        x, y, z, last = before_normalizing(v, w, shrink, normalize, by_v, by_w)
        add_to_row(grad_rotations, g, (x, y, z))
        cuda.atomic.add(grad_rotations, (g, 3), last)
        add_to_row(grad_scales, g, by_scale)
        add_to_row(grad_translations, g, by_translation)
