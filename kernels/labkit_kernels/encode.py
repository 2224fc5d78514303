"""CUDA kernels of the multi-grid trilinear encoder.

Every array has a leading axis of rows. Batch item `b` uses row `rows[POINTS, b]` of `points`, and so on,
which lets items share an array without copying it.

    points   (rows, N, 3)
    affines  (rows, G, 4, 3)         u = p @ affine[:3] + affine[3]
    grids    (rows, G, C, D, H, W)   any strides
    out      (B, G*C, N)             points last, so a warp's 32 stores are neighbours
"""

from typing import Any

import numpy as np
from numba import cuda

from labkit_kernels.compiling import device_function
from labkit_kernels.storage import narrow, widen, widen_pair

POINTS, AFFINES, GRIDS = 0, 1, 2

# Python's 0.5 would turn float32 arithmetic into float64. These leave either type as it is.
ZERO, HALF, ONE = np.float32(0), np.float32(0.5), np.float32(1)


@device_function
def locate(u: Any, size: int) -> tuple[Any, Any, Any]:
    """Along one axis: whether `u` is near any cell, the cell above it, and that cell's weight."""
    radius = HALF * np.float32(size - 1)
    # One more than the usual position, so that truncation is a floor.
    position = u * radius + (radius + ONE)
    near = (position > ZERO) & (position < np.float32(size + 1))  # False for NaN too.
    position = position if near else ZERO
    upper = np.int32(position)
    return near, upper, position - np.float32(upper)


@device_function
def find_cell(point: Any, affine: Any, shape: Any) -> tuple[Any, Any, Any]:
    px, py, pz = point
    near_x, x, fx = locate(px * affine[0, 0] + py * affine[1, 0] + pz * affine[2, 0] + affine[3, 0], shape[2])
    near_y, y, fy = locate(px * affine[0, 1] + py * affine[1, 1] + pz * affine[2, 1] + affine[3, 1], shape[1])
    near_z, z, fz = locate(px * affine[0, 2] + py * affine[1, 2] + pz * affine[2, 2] + affine[3, 2], shape[0])
    return near_x & near_y & near_z, (z, y, x), (fz, fy, fx)


@device_function
def corner(k: int, cell: Any, fractions: Any, shape: Any) -> tuple[Any, Any, Any, Any, Any]:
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


@device_function
def read_point(points: Any, row: int, n: int) -> tuple[Any, Any, Any]:
    return points[row, n, 0], points[row, n, 1], points[row, n, 2]


@cuda.jit
def forward(points: Any, affines: Any, grids: Any, rows: Any, out: Any) -> None:
    """x covers B*N points, because y and z stop at 65,535. y strides over the grids."""
    b, n = divmod(cuda.grid(1), points.shape[1])
    if b >= out.shape[0]:
        return
    channels, shape = grids.shape[2], grids.shape[3:]
    point = read_point(points, rows[POINTS, b], n)
    for g in range(cuda.blockIdx.y, grids.shape[1], cuda.gridDim.y):
        near, cell, fractions = find_cell(point, affines[rows[AFFINES, b], g], shape)
        for c in range(channels):
            plane = grids[rows[GRIDS, b], g, c]
            total = ZERO
            for k in range(8):
                exists, index, wz, wy, wx = corner(k, cell, fractions, shape)
                if near & exists:
                    total += wz * wy * wx * widen(plane[index])
            out[b, g * channels + c, n] = narrow(total, out)


@cuda.jit
def forward_paired(points: Any, affines: Any, words: Any, rows: Any, out: Any) -> None:
    """`forward` on channels-last grids, `(rows, G, D, H, W, C/2)`: one load fetches two channels."""
    b, n = divmod(cuda.grid(1), points.shape[1])
    if b >= out.shape[0]:
        return
    shape, pairs = words.shape[2:5], words.shape[5]
    point = read_point(points, rows[POINTS, b], n)
    for g in range(cuda.blockIdx.y, words.shape[1], cuda.gridDim.y):
        near, cell, fractions = find_cell(point, affines[rows[AFFINES, b], g], shape)
        grid = words[rows[GRIDS, b], g]
        for pair in range(pairs):
            even = odd = ZERO
            for k in range(8):
                exists, (z, y, x), wz, wy, wx = corner(k, cell, fractions, shape)
                if near & exists:
                    low, high = widen_pair(grid[z, y, x, pair])
                    even += wz * wy * wx * low
                    odd += wz * wy * wx * high
            column = 2 * (g * pairs + pair)
            out[b, column, n] = narrow(even, out)
            out[b, column + 1, n] = narrow(odd, out)


@cuda.jit
def grid_gradient(points: Any, affines: Any, grad_out: Any, rows: Any, grad_grids: Any) -> None:
    """Adds into zeroed `grad_grids`, which is never 16-bit: a float16 sum of ones stops at 2,048."""
    b, n = divmod(cuda.grid(1), points.shape[1])
    if b >= grad_out.shape[0]:
        return
    channels, shape = grad_grids.shape[2], grad_grids.shape[3:]
    point = read_point(points, rows[POINTS, b], n)
    for g in range(cuda.blockIdx.y, grad_grids.shape[1], cuda.gridDim.y):
        near, cell, fractions = find_cell(point, affines[rows[AFFINES, b], g], shape)
        if not near:
            continue
        for c in range(channels):
            plane = grad_grids[rows[GRIDS, b], g, c]
            upstream = widen(grad_out[b, g * channels + c, n])
            for k in range(8):
                exists, index, wz, wy, wx = corner(k, cell, fractions, shape)
                if exists:
                    cuda.atomic.add(plane, index, wz * wy * wx * upstream)


@device_function
def slope_at(grid: Any, upstream: Any, cell: Any, fractions: Any) -> tuple[Any, Any, Any]:
    """The derivative by `u` of one grid's channels, weighted by `upstream`."""
    shape = grid.shape[1:]
    dx = dy = dz = ZERO
    for c in range(grid.shape[0]):
        weight = widen(upstream[c])
        for k in range(8):
            exists, (z, y, x), wz, wy, wx = corner(k, cell, fractions, shape)
            if exists:
                value = weight * widen(grid[c, z, y, x])
                dx += wz * wy * (value if k & 1 else -value)
                dy += wz * wx * (value if k & 2 else -value)
                dz += wy * wx * (value if k & 4 else -value)
    depth, height, width = np.float32(shape[0] - 1), np.float32(shape[1] - 1), np.float32(shape[2] - 1)
    return dx * HALF * width, dy * HALF * height, dz * HALF * depth


@cuda.jit
def coordinate_gradient(
    points: Any,
    affines: Any,
    grids: Any,
    grad_out: Any,
    rows: Any,
    lanes: int,
    grad_points: Any,
    grad_affines: Any,
) -> None:
    """Adds into whichever gradients are not empty. `lanes` threads share the points of one item and grid.

    Every point adds to the same 12 affine entries, so a thread sums its points before its 12 atomics.
    """
    job, lane = divmod(cuda.grid(1), lanes)
    b, g = divmod(job, grids.shape[1])
    if b >= grad_out.shape[0]:
        return
    affine, grid, channels = affines[rows[AFFINES, b], g], grids[rows[GRIDS, b], g], grids.shape[2]
    sums = cuda.local.array((4, 3), affines.dtype)
    for j in range(4):
        for i in range(3):
            sums[j, i] = ZERO
    for n in range(lane, points.shape[1], lanes):
        point = read_point(points, rows[POINTS, b], n)
        near, cell, fractions = find_cell(point, affine, grid.shape[1:])
        if not near:
            continue
        slope = slope_at(grid, grad_out[b, g * channels : (g + 1) * channels, n], cell, fractions)
        for j in range(3):
            sums[3, j] += slope[j]
            for i in range(3):
                sums[j, i] += point[j] * slope[i]
            if grad_points.size:
                change = affine[j, 0] * slope[0] + affine[j, 1] * slope[1] + affine[j, 2] * slope[2]
                cuda.atomic.add(grad_points, (rows[POINTS, b], n, j), change)
    if grad_affines.size:
        for j in range(4):
            for i in range(3):
                cuda.atomic.add(grad_affines, (rows[AFFINES, b], g, j, i), sums[j, i])
