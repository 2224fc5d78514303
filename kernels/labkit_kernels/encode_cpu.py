"""The encoder's kernels, reordered for a CPU. Arrays are contiguous, with a leading axis of rows.

Sample `b` uses row `rows[POINTS, b]` of `points` and `rows[AFFINES, b]` of `affines`. An affine, `(4, 3)`, is
a grid's pose as a matrix: `u = point @ affine[:3] + affine[3]`.

A job copies two channels of one grid, interleaved, into a zero-padded table that stays in cache. It then
walks the points in tiles. One vectorised loop finds cells and weights. A second loads four values at a time
(two channels of two neighbouring cells), with no branch, since the padding stands in for missing corners.

`members[row]` lists the samples that use a row of `grids`. When there are fewer tables than cores,
`splits` jobs share the tiles of each.
"""

import numpy as np

from labkit_kernels.annotations import Floats, Integers, Lanes, Real, Shape, Stored, Triple
from labkit_kernels.compiling import cpu_helper, cpu_kernel, cpu_reduction
from labkit_kernels.encode import (
    HALF,
    ONE,
    ZERO,
    before_normalizing,
    locate,
    quaternion,
    rotate,
    turn_gradient,
)
from labkit_kernels.storage import narrow, widen
from labkit_kernels.triples import plus
from labkit_kernels.triples import row as triple
from labkit_kernels.vectors import load, store

POINTS, AFFINES, GRIDS = 0, 1, 2
TILE = 256
COPY_TILE = 64


@cpu_helper
def along(axis: int, length: Real) -> Triple:
    return length if axis == 0 else ZERO, length if axis == 1 else ZERO, length if axis == 2 else ZERO


@cpu_kernel
def make_affines(
    first: int, last: int, rotations: Floats, scales: Floats, translations: Floats, normalize: bool,
    rows: Integers, affines: Floats,
) -> None:  # fmt: skip
    """`rows` says which row of the three parts of the pose each row of `affines` is made from."""
    for r in range(first, last):
        for g in range(affines.shape[1]):
            v, w, _ = quaternion(rotations[rows[0, r]], g, normalize)
            for j in range(3):
                turned = rotate(v, w, along(j, scales[rows[1, r], g, j]))
                affines[r, g, j, 0], affines[r, g, j, 1], affines[r, g, j, 2] = turned
                affines[r, g, 3, j] = translations[rows[2, r], g, j]


@cpu_kernel
def pose_gradient(
    first: int, last: int, rotations: Floats, scales: Floats, normalize: bool, grad_affines: Floats,
    rows: Integers, grad_rotations: Floats, grad_scales: Floats, grad_translations: Floats,
) -> None:  # fmt: skip
    """`make_affines` backwards. Rows may add to the same gradient, so give it all of them in one range."""
    for r in range(first, last):
        for g in range(grad_affines.shape[1]):
            v, w, shrink = quaternion(rotations[rows[0, r]], g, normalize)
            by_v, by_w = (ZERO, ZERO, ZERO), ZERO
            for j in range(3):
                slope = triple(grad_affines[r, g], j)
                more_v, more_w = turn_gradient(v, w, along(j, scales[rows[1, r], g, j]), slope)
                by_v, by_w = plus(by_v, more_v), by_w + more_w
                grad_scales[rows[3, r], g, j] += rotate(v, -w, slope)[j]
                grad_translations[rows[4, r], g, j] += grad_affines[r, g, 3, j]
            by_rotation = before_normalizing(v, w, shrink, normalize, by_v, by_w)
            for j in range(4):
                grad_rotations[rows[2, r], g, j] += by_rotation[j]


@cpu_helper
def table_strides(shape: Shape) -> tuple[int, int, int]:
    """The steps of y and z in a table, and the start of the two zero planes that far points read."""
    row = 2 * (shape[2] + 2)
    plane = row * (shape[1] + 2)
    return row, plane, plane * (shape[0] + 1)


@cpu_helper
def new_table(shape: Shape, dtype: np.dtype) -> Stored:
    _, plane, nowhere = table_strides(shape)
    return np.zeros(nowhere + 2 * plane, dtype)


@cpu_helper
def describe_job(job: int, shape: Shape, splits: int, tiles: int) -> tuple[int, int, int, int, int, int]:
    """The row, the grid, two channels (an odd last one comes twice) and the range of tiles."""
    job, split = divmod(job, splits)
    job, pair = divmod(job, (shape[2] + 1) // 2)
    g, row = divmod(job, shape[0])
    return (
        row,
        g,
        2 * pair,
        min(2 * pair + 1, shape[2] - 1),
        tiles * split // splits,
        tiles * (split + 1) // splits,
    )


@cpu_helper
def fill_table(table: Stored, even: Stored, odd: Stored) -> None:
    row, plane, _ = table_strides(even.shape)
    for z in range(even.shape[0]):
        for y in range(even.shape[1]):
            start = (z + 1) * plane + (y + 1) * row + 2
            for x in range(even.shape[2]):
                table[np.uint64(start + 2 * x)] = narrow(widen(even[z, y, x]), table)
                table[np.uint64(start + 2 * x + 1)] = narrow(widen(odd[z, y, x]), table)


@cpu_helper
def locate_tile(tile: Floats, affine: Floats, shape: Shape, cells: Integers, fractions: Floats) -> None:
    row, plane, nowhere = table_strides(shape)
    xx, xy, xz = affine[0, 0], affine[0, 1], affine[0, 2]
    yx, yy, yz = affine[1, 0], affine[1, 1], affine[1, 2]
    zx, zy, zz = affine[2, 0], affine[2, 1], affine[2, 2]
    tx, ty, tz = affine[3, 0], affine[3, 1], affine[3, 2]
    for k in range(len(tile) // 3):
        px, py, pz = tile[3 * k], tile[3 * k + 1], tile[3 * k + 2]
        near_x, x, fractions[k] = locate(px * xx + py * yx + pz * zx + tx, shape[2])
        near_y, y, fractions[TILE + k] = locate(px * xy + py * yy + pz * zy + ty, shape[1])
        near_z, z, fractions[2 * TILE + k] = locate(px * xz + py * yz + pz * zz + tz, shape[0])
        cells[k] = np.uint32(z * plane + y * row + 2 * x) if near_x & near_y & near_z else np.uint32(nowhere)


@cpu_helper
def lerp(a: Real, b: Real, weight: Real) -> Real:
    return a + (b - a) * weight


@cpu_kernel
def forward(
    first: int,
    last: int,
    points: Floats,
    affines: Floats,
    grids: Stored,
    rows: Integers,
    members: Integers,
    splits: int,
    out: Stored,
) -> None:
    """`points` is `(rows, N*3)`. The table has the storage type of `out`."""
    channels, shape, n = grids.shape[2], grids.shape[3:], out.shape[2]
    row, plane, _ = table_strides(shape)
    table, tiles = new_table(shape, out.dtype), (n + TILE - 1) // TILE
    cells, fractions = np.empty(TILE, np.uint32), np.empty(3 * TILE, points.dtype)
    edges, unused = np.empty(4 * TILE, points.dtype), np.empty(TILE, out.dtype)
    for job in range(first, last):
        r, g, c0, c1, first_tile, last_tile = describe_job(job, grids.shape, splits, members.shape[1] * tiles)
        fill_table(table, grids[r, g, c0], grids[r, g, c1])
        for tile in range(first_tile, last_tile):
            b, start = members[r, tile // tiles], tile % tiles * TILE
            stop = min(start + TILE, n)
            coordinates = points[rows[POINTS, b], 3 * start : 3 * stop]
            locate_tile(coordinates, affines[rows[AFFINES, b], g], shape, cells, fractions)
            for k in range(stop - start):
                i, fy = cells[k], fractions[TILE + k]
                below = lerp(load(table, i, 4), load(table, i + row, 4), fy)
                above = lerp(load(table, i + plane, 4), load(table, i + plane + row, 4), fy)
                store(edges, 4 * k, lerp(below, above, fractions[2 * TILE + k]))
            # One loop that uses all four values compiles to shuffles. One a channel would need gathers.
            even = out[b, g * channels + c0, start:stop]
            odd = out[b, g * channels + c1, start:stop] if c1 > c0 else unused
            for k in range(stop - start):
                left_0, left_1, right_0, right_1 = (
                    edges[4 * k],
                    edges[4 * k + 1],
                    edges[4 * k + 2],
                    edges[4 * k + 3],
                )
                fx = fractions[k]
                even[k], odd[k] = (
                    narrow(lerp(left_0, right_0, fx), out),
                    narrow(lerp(left_1, right_1, fx), out),
                )


@cpu_helper
def add_to(table: Stored, i: int, vector: Lanes) -> None:
    store(table, i, load(table, i, 4) + vector)


@cpu_helper
def drain_table(table: Stored, even: Stored, odd: Stored) -> None:
    row, plane, _ = table_strides(even.shape)
    for z in range(even.shape[0]):
        for y in range(even.shape[1]):
            start = (z + 1) * plane + (y + 1) * row + 2
            for x in range(even.shape[2]):
                even[z, y, x], odd[z, y, x] = (
                    table[np.uint64(start + 2 * x)],
                    table[np.uint64(start + 2 * x + 1)],
                )


@cpu_kernel
def grid_gradient(
    first: int,
    last: int,
    points: Floats,
    affines: Floats,
    grad_out: Stored,
    first_grid: int,
    rows: Integers,
    members: Integers,
    grad_grids: Floats,
) -> None:
    """`grad_grids` is `(splits, rows, G, C, D, H, W)`. A job owns its table, so it needs no atomics.

    `grad_out` has the columns of some of the grids, from `first_grid` on, and the jobs are theirs.
    """
    splits, channels, shape, n = len(grad_grids), grad_grids.shape[3], grad_grids.shape[4:], grad_out.shape[2]
    row, plane, _ = table_strides(shape)
    table, tiles = new_table(shape, points.dtype), (n + TILE - 1) // TILE
    cells, fractions = np.empty(TILE, np.uint32), np.empty(3 * TILE, points.dtype)
    edges = np.empty(4 * TILE, points.dtype)
    for job in range(first, last):
        r, g, c0, c1, first_tile, last_tile = describe_job(
            job, grad_grids.shape[1:], splits, members.shape[1] * tiles
        )
        for i in range(len(table)):
            table[i] = ZERO
        for tile in range(first_tile, last_tile):
            b, start = members[r, tile // tiles], tile % tiles * TILE
            stop = min(start + TILE, n)
            coordinates = points[rows[POINTS, b], 3 * start : 3 * stop]
            locate_tile(coordinates, affines[rows[AFFINES, b], first_grid + g], shape, cells, fractions)
            even, odd = grad_out[b, g * channels + c0, start:stop], grad_out[b, g * channels + c1, start:stop]
            for k in range(stop - start):
                g0, g1, fx = widen(even[k]), widen(odd[k]), fractions[k]
                edges[4 * k], edges[4 * k + 1] = g0 * (ONE - fx), g1 * (ONE - fx)
                edges[4 * k + 2], edges[4 * k + 3] = g0 * fx, g1 * fx
            for k in range(stop - start):
                cell, fy, fz = cells[k], fractions[TILE + k], fractions[2 * TILE + k]
                edge = load(edges, 4 * k, 4)
                below, above = edge * (ONE - fz), edge * fz
                add_to(table, cell, below * (ONE - fy))
                add_to(table, cell + row, below * fy)
                add_to(table, cell + plane, above * (ONE - fy))
                add_to(table, cell + plane + row, above * fy)
        grid = grad_grids[job % splits, r, first_grid + g]
        drain_table(table, grid[c0], grid[c1])


@cpu_helper
def differentiate_tile(
    table: Stored, shape: Shape, cells: Integers, fractions: Floats, count: int, edges: Floats
) -> None:
    """For each point, the x-edge's four values, then their derivatives along y and along z."""
    row, plane, _ = table_strides(shape)
    for k in range(count):
        i, fy, fz = cells[k], fractions[TILE + k], fractions[2 * TILE + k]
        v00, v01 = load(table, i, 4), load(table, i + row, 4)
        v10, v11 = load(table, i + plane, 4), load(table, i + plane + row, 4)
        below, above = lerp(v00, v01, fy), lerp(v10, v11, fy)
        store(edges, 4 * k, lerp(below, above, fz))
        store(edges, 4 * (TILE + k), lerp(v01 - v00, v11 - v10, fz))
        store(edges, 4 * (2 * TILE + k), above - below)


@cpu_helper
def weigh_slopes(
    edges: Floats, fractions: Floats, shape: Shape, even: Stored, odd: Stored, has_odd: bool, slopes: Floats
) -> None:
    rz, ry, rx = (
        HALF * np.float32(shape[0] - 1),
        HALF * np.float32(shape[1] - 1),
        HALF * np.float32(shape[2] - 1),
    )
    for k in range(len(even)):
        g0, g1, fx = widen(even[k]), widen(odd[k]) if has_odd else ZERO, fractions[k]
        x, y, z = 4 * k, 4 * (TILE + k), 4 * (2 * TILE + k)
        slopes[k] = rx * (g0 * (edges[x + 2] - edges[x]) + g1 * (edges[x + 3] - edges[x + 1]))
        slopes[TILE + k] = ry * (
            g0 * lerp(edges[y], edges[y + 2], fx) + g1 * lerp(edges[y + 1], edges[y + 3], fx)
        )
        slopes[2 * TILE + k] = rz * (
            g0 * lerp(edges[z], edges[z + 2], fx) + g1 * lerp(edges[z + 1], edges[z + 3], fx)
        )


@cpu_reduction
def add_affine_gradient(
    tile: Floats, cells: Integers, nowhere: int, slopes: Floats, gradient: Floats
) -> None:
    for i in range(3):
        slope = slopes[i * TILE :]
        by_x = by_y = by_z = by_one = ZERO
        for k in range(len(tile) // 3):
            px, py, pz = tile[3 * k], tile[3 * k + 1], tile[3 * k + 2]
            near = cells[k] != np.uint32(nowhere)  # A NaN point has slope 0, but NaN * 0 is NaN.
            by_x += (px if near else ZERO) * slope[k]
            by_y += (py if near else ZERO) * slope[k]
            by_z += (pz if near else ZERO) * slope[k]
            by_one += slope[k]
        gradient[0, i] += by_x
        gradient[1, i] += by_y
        gradient[2, i] += by_z
        gradient[3, i] += by_one


@cpu_helper
def add_point_gradient(affine: Floats, slopes: Floats, gradient: Floats) -> None:
    xx, xy, xz = affine[0, 0], affine[0, 1], affine[0, 2]
    yx, yy, yz = affine[1, 0], affine[1, 1], affine[1, 2]
    zx, zy, zz = affine[2, 0], affine[2, 1], affine[2, 2]
    for k in range(len(gradient) // 3):
        dx, dy, dz = slopes[k], slopes[TILE + k], slopes[2 * TILE + k]
        gradient[3 * k] += xx * dx + xy * dy + xz * dz
        gradient[3 * k + 1] += yx * dx + yy * dy + yz * dz
        gradient[3 * k + 2] += zx * dx + zy * dy + zz * dz


@cpu_kernel
def coordinate_gradient(
    first: int,
    last: int,
    points: Floats,
    affines: Floats,
    grids: Stored,
    grad_out: Stored,
    first_grid: int,
    rows: Integers,
    members: Integers,
    splits: int,
    jobs: int,
    grad_points: Floats,
    grad_affines: Floats,
) -> None:
    """Many jobs add to one point or affine, so the range is of parts, each with its own zeroed sums."""
    channels, shape, n = grids.shape[2], grids.shape[3:], grad_out.shape[2]
    table, tiles = new_table(shape, grad_out.dtype), (n + TILE - 1) // TILE
    cells, fractions = np.empty(TILE, np.uint32), np.empty(3 * TILE, points.dtype)
    edges, slopes = np.empty(12 * TILE, points.dtype), np.empty(3 * TILE, points.dtype)
    parts = len(grad_affines)
    for job in range(jobs * first // parts, jobs * last // parts):
        r, g, c0, c1, first_tile, last_tile = describe_job(job, grids.shape, splits, members.shape[1] * tiles)
        fill_table(table, grids[r, first_grid + g, c0], grids[r, first_grid + g, c1])
        for tile in range(first_tile, last_tile):
            b, start = members[r, tile // tiles], tile % tiles * TILE
            stop = min(start + TILE, n)
            coordinates = points[rows[POINTS, b], 3 * start : 3 * stop]
            affine = affines[rows[AFFINES, b], first_grid + g]
            locate_tile(coordinates, affine, shape, cells, fractions)
            differentiate_tile(table, shape, cells, fractions, stop - start, edges)
            even, odd = grad_out[b, g * channels + c0, start:stop], grad_out[b, g * channels + c1, start:stop]
            weigh_slopes(edges, fractions, shape, even, odd, c1 > c0, slopes)
            gradient = grad_affines[first, rows[AFFINES, b], first_grid + g]
            add_affine_gradient(coordinates, cells, table_strides(shape)[2], slopes, gradient)
            if grad_points.size:
                add_point_gradient(affine, slopes, grad_points[first, rows[POINTS, b], 3 * start : 3 * stop])


@cpu_kernel
def gather_columns(first: int, last: int, source: Stored, out: Stored) -> None:
    """Copy a strided `(B, columns, N)` gradient, a tile at a time, so each cache line is fetched once."""
    tiles = (out.shape[2] + COPY_TILE - 1) // COPY_TILE
    for job in range(first, last):
        b, start = job // tiles, job % tiles * COPY_TILE
        for column in range(out.shape[1]):
            given, copy = (
                source[b, column, start : start + COPY_TILE],
                out[b, column, start : start + COPY_TILE],
            )
            for k in range(len(copy)):
                copy[k] = given[k]
