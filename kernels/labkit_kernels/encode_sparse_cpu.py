"""The encoder's forward pass for a CPU, for few points in large grids. Arrays are as in `encode_cpu`.

It reads the grids where they lie, so nearly every load misses the cache. A tile's cells are therefore all
found and asked for first, which lets the misses overlap.
"""

import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.extending import intrinsic

from labkit_kernels.annotations import Floats, Integers, Intrinsic, Real, Stored, Target
from labkit_kernels.compiling import cpu_helper, cpu_kernel
from labkit_kernels.encode import ONE, ZERO, locate
from labkit_kernels.encode_cpu import AFFINES, GRIDS, POINTS
from labkit_kernels.storage import narrow, widen

TILE = 256
# How many points ahead the loads are asked for.
AHEAD = 16


@intrinsic
def prefetch(typing_context: object, array: types.Type, index: types.Type) -> Intrinsic:
    def generate(context: Target, builder: IRBuilder, signature: object, args: list[Value]) -> Value:
        address = builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])
        pointer, flag = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, flag, flag, flag])
        function = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind)
        read, keep, data = flag(0), flag(3), flag(1)
        builder.call(function, [builder.bitcast(address, pointer), read, keep, data])
        return context.get_dummy_value()

    return types.none(array, types.intp), generate


@cpu_helper
def neighbours(u: Real, size: int) -> tuple[bool, int, int, Real, Real]:
    """Along one axis: whether `u` is near, two cells, and their weights. A missing cell has weight 0."""
    near, upper, fraction = locate(u, size)
    has_lower, has_upper = upper > 0, upper < size
    lower_weight, upper_weight = ONE - fraction if has_lower else ZERO, fraction if has_upper else ZERO
    return near, max(upper - 1, 0), min(upper, size - 1), lower_weight, upper_weight


@cpu_helper
def locate_tile(
    tile: Floats, affine: Floats, depth: int, height: int, width: int, places: Integers, weights: Floats
) -> None:
    """For each point, its left cell in each of four rows, then the step to the right (-1 if it is far)."""
    xx, xy, xz = affine[0, 0], affine[0, 1], affine[0, 2]
    yx, yy, yz = affine[1, 0], affine[1, 1], affine[1, 2]
    zx, zy, zz = affine[2, 0], affine[2, 1], affine[2, 2]
    tx, ty, tz = affine[3, 0], affine[3, 1], affine[3, 2]
    for k in range(len(tile) // 3):
        px, py, pz = tile[3 * k], tile[3 * k + 1], tile[3 * k + 2]
        near_x, x0, x1, wx0, wx1 = neighbours(px * xx + py * yx + pz * zx + tx, width)
        near_y, y0, y1, wy0, wy1 = neighbours(px * xy + py * yy + pz * zy + ty, height)
        near_z, z0, z1, wz0, wz1 = neighbours(px * xz + py * yz + pz * zz + tz, depth)
        places[k], places[TILE + k] = (z0 * height + y0) * width + x0, (z0 * height + y1) * width + x0
        places[2 * TILE + k], places[3 * TILE + k] = (
            (z1 * height + y0) * width + x0,
            (z1 * height + y1) * width + x0,
        )
        places[4 * TILE + k] = x1 - x0 if near_x & near_y & near_z else -1
        weights[k], weights[TILE + k] = wz0 * wy0, wz0 * wy1
        weights[2 * TILE + k], weights[3 * TILE + k] = wz1 * wy0, wz1 * wy1
        weights[4 * TILE + k], weights[5 * TILE + k] = wx0, wx1


@cpu_kernel
def forward(
    first: int, last: int, points: Floats, affines: Floats, grids: Stored, rows: Integers, out: Stored
) -> None:
    """A job is one grid of one sample. Values are rounded as `out` stores them, as a repacked grid's are."""
    channels, depth, height, width = grids.shape[2:]
    cells, flat, n = depth * height * width, grids.reshape(-1), out.shape[2]
    places, weights = np.empty(5 * TILE, np.int64), np.empty(6 * TILE, points.dtype)
    for job in range(first, last):
        b, g = divmod(job, grids.shape[1])
        for start in range(0, n, TILE):
            count = min(TILE, n - start)
            tile = points[rows[POINTS, b], 3 * start : 3 * (start + count)]
            locate_tile(tile, affines[rows[AFFINES, b], g], depth, height, width, places, weights)
            for c in range(channels):
                base = ((rows[GRIDS, b] * grids.shape[1] + g) * channels + c) * cells
                column = out[b, g * channels + c, start : start + count]
                for k in range(min(AHEAD, count)):
                    for j in range(4):
                        prefetch(flat, base + places[j * TILE + k])
                for k in range(count):
                    total, across = ZERO, places[4 * TILE + k]
                    for j in range(4):
                        prefetch(flat, base + places[j * TILE + min(k + AHEAD, count - 1)])
                        i = base + places[j * TILE + k]
                        left = widen(narrow(widen(flat[np.uint64(i)]), out))
                        right = widen(narrow(widen(flat[np.uint64(i + (across > 0))]), out))
                        along = weights[4 * TILE + k] * left + weights[5 * TILE + k] * right
                        total += weights[j * TILE + k] * along
                    column[k] = narrow(total if across >= 0 else ZERO, out)
