"""Lesson 7's versions of the encoder's forward kernel, each one change from the one before.

One thread handles point `n` in grid `g`. The lesson prints the differences, so shared lines stay identical.
"""

# mypy: allow-untyped-defs

from numba import cuda

from labkit.lessons.task import edited
from labkit_kernels.encode import ZERO, cell_at, corner
from labkit_kernels.storage import narrow, widen, widen_pair


@cuda.jit(device=True, inline="always")
def find_cell(point, affine, shape):
    px, py, pz = point
    x = px * affine[0, 0] + py * affine[1, 0] + pz * affine[2, 0] + affine[3, 0]
    y = px * affine[0, 1] + py * affine[1, 1] + pz * affine[2, 1] + affine[3, 1]
    z = px * affine[0, 2] + py * affine[1, 2] + pz * affine[2, 2] + affine[3, 2]
    return cell_at((x, y, z), shape)


@cuda.jit
def planar(points, affines, grids, out):
    n, g = cuda.grid(2)
    if n >= points.shape[0]:
        return
    point = points[n, 0], points[n, 1], points[n, 2]
    channels, shape = grids.shape[1], grids.shape[2:]
    near, cell, place = find_cell(point, affines[g], shape)
    for c in range(channels):
        total = 0.0
        for k in range(8):
            exists, (z, y, x), wz, wy, wx = corner(k, cell, place, shape)
            if near & exists:
                total += wz * wy * wx * widen(grids[g, c, z, y, x])
        out[n, g * channels + c] = narrow(total, out)


no_float64 = edited(planar, "total = 0.0", "total = ZERO  # np.float32(0)")
coalesced = edited(no_float64, "out[n, g * channels + c]", "out[g * channels + c, n]")


@cuda.jit
def paired(points, affines, grids, out):
    n, g = cuda.grid(2)
    if n >= points.shape[0]:
        return
    point = points[n, 0], points[n, 1], points[n, 2]
    pairs, shape = grids.shape[4], grids.shape[1:4]
    near, cell, place = find_cell(point, affines[g], shape)
    for pair in range(pairs):
        even = odd = ZERO
        for k in range(8):
            exists, (z, y, x), wz, wy, wx = corner(k, cell, place, shape)
            if near & exists:
                low, high = widen_pair(grids[g, z, y, x, pair])
                even += wz * wy * wx * low
                odd += wz * wy * wx * high
        out[2 * (g * pairs + pair), n] = narrow(even, out)
        out[2 * (g * pairs + pair) + 1, n] = narrow(odd, out)
