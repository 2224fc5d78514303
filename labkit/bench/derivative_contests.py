# mypy: allow-untyped-defs
"""A generated backward against a hand-written one, and against the one that NVIDIA Warp generates.

Each entry zeroes the gradients and launches one kernel, so the ratio is that of the kernels.
"""

import importlib.util
import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from numba import cuda
from torch import Tensor

from labkit.bench.contest import LABKIT, Contest, Setup
from labkit.runtime import launch
from labkit.wiring import Op, covering, op
from labkit.workloads.lookup import backward_kernel, lookup_kernel

BY_HAND, WARP = "by hand", "Warp"
ZERO, HALF, ONE = np.float32(0), np.float32(0.5), np.float32(1)

lookup = op(outputs=lambda table, x: torch.empty_like(x))(lookup_kernel)


@cuda.jit(device=True, inline="always")
def cell_of(u, size):
    position = (u + ONE) * HALF * np.float32(size - 1)
    lower = math.floor(position)
    return int(lower), position - lower


@op(outputs=lambda points, grid: points.new_empty(len(points), grid.shape[3]))
@cuda.jit
def encoder(points, grid, out):
    """Trilinear features of points in [-1, 1], from one `(S, S, S, C)` grid that is zero outside."""
    n, size = cuda.grid(1), grid.shape[0]
    if n >= len(points):
        return
    x, fx = cell_of(points[n, 0], size)
    y, fy = cell_of(points[n, 1], size)
    z, fz = cell_of(points[n, 2], size)
    for c in range(grid.shape[3]):
        total = ZERO
        for corner in range(8):
            i, j, k = z + (corner >> 2), y + (corner >> 1 & 1), x + (corner & 1)
            if 0 <= i < size and 0 <= j < size and 0 <= k < size:
                wz = fz if corner & 4 else ONE - fz
                wy = fy if corner & 2 else ONE - fy
                wx = fx if corner & 1 else ONE - fx
                total += wz * wy * wx * grid[i, j, k, c]
        out[n, c] = total


@cuda.jit
def encoder_by_hand(points, grid, grad, grad_points, grad_grid):
    n, size = cuda.grid(1), grid.shape[0]
    if n >= len(points):
        return
    x, fx = cell_of(points[n, 0], size)
    y, fy = cell_of(points[n, 1], size)
    z, fz = cell_of(points[n, 2], size)
    dx = dy = dz = ZERO
    for corner in range(8):
        i, j, k = z + (corner >> 2), y + (corner >> 1 & 1), x + (corner & 1)
        if 0 <= i < size and 0 <= j < size and 0 <= k < size:
            wz = fz if corner & 4 else ONE - fz
            wy = fy if corner & 2 else ONE - fy
            wx = fx if corner & 1 else ONE - fx
            value = ZERO
            for c in range(grid.shape[3]):
                value += grad[n, c] * grid[i, j, k, c]
                cuda.atomic.add(grad_grid, (i, j, k, c), wz * wy * wx * grad[n, c])
            dx += wz * wy * (value if corner & 1 else -value)
            dy += wz * wx * (value if corner & 2 else -value)
            dz += wy * wx * (value if corner & 4 else -value)
    radius = HALF * np.float32(size - 1)
    grad_points[n, 0], grad_points[n, 1], grad_points[n, 2] = dx * radius, dy * radius, dz * radius


def _gradients(kernel: Callable, inputs: list[Tensor], grad: Tensor) -> list[Tensor]:
    gradients = [torch.zeros_like(tensor) for tensor in inputs]
    launch(kernel, *covering(len(grad)), *inputs, grad, *gradients)
    return gradients


def _contest(setup: Setup, title: str, forward: Op, by_hand: Callable, inputs: list[Tensor]) -> Contest:
    inputs = [tensor.to(setup.device) for tensor in inputs]
    grad = torch.randn_like(forward.outputs(*inputs))
    name = f"generated backward of {title}, {len(grad):,} points"
    contest = Contest(name, len(grad), "points", tolerance=1e-3)
    contest.add(LABKIT, _gradients, forward.backward_kernel(*inputs), inputs, grad)
    contest.add(BY_HAND, _gradients, by_hand, inputs, grad)
    if setup.compile and setup.device.type == "cpu" and importlib.util.find_spec("warp"):
        from labkit.bench import warp_peers

        contest.entries[WARP] = warp_peers.backward(forward.name, inputs, grad)
    return contest


def _away_from_knots(count: int, cells: int, *axes: int) -> Tensor:
    """Numbers in [0, 1]. At a knot the slope jumps, so there a peer's rounding would change its answer."""
    return (torch.randint(cells, (count, *axes)) + torch.empty(count, *axes).uniform_(0.01, 0.99)) / cells


def backwards(setup: Setup) -> Iterator[Contest]:
    table, x = torch.randn(1025), _away_from_knots(setup.past_cache(2**21), 1024)
    yield _contest(setup, "the lookup", lookup, backward_kernel, [table, x])
    points, grid = 2 * _away_from_knots(setup.past_cache(2**18), 63, 3) - 1, torch.randn(64, 64, 64, 2)
    yield _contest(setup, "a plain encoder", encoder, encoder_by_hand, [points, grid])
