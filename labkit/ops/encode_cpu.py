"""Cutting the encoder's work into jobs for its CPU kernels."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from labkit.base.stored import bits
from labkit.runtime import run_jobs, tuned, use_huge_pages, worker_count
from labkit.wiring import Batch
from labkit_kernels import encode_cpu as kernels
from labkit_kernels import encode_sparse_cpu

# Rotations, scales and translations.
Pose = Sequence[Tensor]

# With more cells than this for each point, the CUDA kernels, which copy no grid, were measured to be faster.
_WORTH_REPACKING = 512
# The same for the forward pass, which has a kernel of its own for grids that are read in place.
_READ_IN_PLACE, _FEW_POINTS = 128, 64
# The kernels index their padded table with 32 bits.
_MAX_TABLE_VALUES = 2**31
_JOBS_PER_WORKER = 4
_CACHE_LINE_BYTES = 64
# A larger gradient is transposed a few grids at a time, since touching fresh memory costs more than copying.
_WHOLE_COPY_BYTES = 2**23


def cells_per_point(batch: Batch, points: Tensor, grids: Tensor) -> float:
    """How many cells of a grid there are for each point that reads it: what repacking would cost."""
    cells = math.prod(grids.shape[: batch.levels]) * math.prod(grids.shape[-3:])
    return cells / max(batch.size * points.shape[-2], 1)


def _suits(batch: Batch, points: Tensor, grids: Tensor) -> bool:
    depth, height, width = grids.shape[-3:]
    return (
        points.numel() * grids.numel() > 0
        and cells_per_point(batch, points, grids) <= _WORTH_REPACKING
        and 2 * (depth + 3) * (height + 2) * (width + 2) < _MAX_TABLE_VALUES
    )


def _placed(
    batch: Batch, poses: Batch, points: Tensor, pose: Pose, grids: Tensor, normalize: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The points, the affines and the table of rows. `poses` is the part of the batch where poses vary."""
    affines = points.new_empty(*poses.shape, grids.shape[-5], 4, 3)
    filled = batch.array(affines)
    tuned(kernels.make_affines)(0, poses.size, *map(batch.array, pose), normalize, poses.rows(*pose), filled)
    return batch.array(points).reshape(-1, 3 * points.shape[-2]), filled, batch.rows(points, affines, grids)


class _Jobs:
    """What the three kernels that repack grids take."""

    def __init__(
        self, batch: Batch, poses: Batch, points: Tensor, pose: Pose, grids: Tensor, normalize: bool
    ) -> None:
        self.grid_count, self.channels, *shape = batch.sample_shape(grids)
        self.points, self.affines, self.rows = _placed(batch, poses, points, pose, grids, normalize)
        grid_rows = math.prod(grids.shape[: batch.levels])
        self.members = self.rows[kernels.GRIDS].argsort(kind="stable").reshape(grid_rows, -1)
        self.workers = worker_count()
        tables_per_grid = grid_rows * math.ceil(self.channels / 2)
        tables = tables_per_grid * self.grid_count
        enough = tables >= _JOBS_PER_WORKER * self.workers
        self.splits = 1 if enough else self.workers // math.gcd(tables, self.workers)
        self.per_grid = tables_per_grid * self.splits
        points_per_job = self.members.shape[1] * points.shape[-2] / self.splits
        self.nanoseconds = 100 + 3 * points_per_job + math.prod(shape) / 2

    def pieces(self, upstream: Tensor) -> Iterator[tuple[int, tuple[Any, ...]]]:
        """The gradient as contiguous `(B, columns, N)` pieces: each one's jobs, and its arguments."""
        for first_grid, columns in self._points_last(bits(upstream)):
            jobs = self.per_grid * columns.shape[1] // self.channels
            yield jobs, (columns, first_grid, self.rows, self.members)

    def _points_last(self, upstream: Tensor) -> Iterator[tuple[int, Tensor]]:
        if upstream.is_contiguous():
            yield 0, upstream
            return
        step = self.grid_count
        if upstream.nbytes > _WHOLE_COPY_BYTES:
            grids_per_line = _CACHE_LINE_BYTES / (self.channels * upstream.element_size())
            step = math.ceil(max(grids_per_line, _JOBS_PER_WORKER * self.workers / self.per_grid))
        pieces = upstream.split(step * self.channels, dim=1)
        buffer = upstream.new_empty(pieces[0].numel())
        use_huge_pages([buffer])
        tiles = len(upstream) * math.ceil(upstream.shape[2] / kernels.COPY_TILE)
        for number, piece in enumerate(pieces):
            copy = buffer[: piece.numel()].view(piece.shape)
            run_jobs(kernels.gather_columns, tiles, piece, copy, nanoseconds=copy.numel() / 2)
            yield number * step, copy


def forward(batch: Batch, points: Tensor, *args: Any) -> Any:
    *pose, grids, normalize, out = args
    if not out.numel():
        return None
    poses, few = Batch(batch.levels, pose), batch.size * points.shape[-2] < _FEW_POINTS
    if (few or cells_per_point(batch, points, grids) > _READ_IN_PLACE) and grids.is_contiguous():
        coordinates, affines, rows = _placed(batch, poses, points, pose, grids, normalize)
        arrays: tuple[Any, ...] = coordinates, affines, batch.array(bits(grids)), rows, batch.array(bits(out))
        jobs = batch.size * grids.shape[-5]
        return run_jobs(encode_sparse_cpu.forward, jobs, *arrays, nanoseconds=20 * out.numel())
    if not _suits(batch, points, grids):
        return NotImplemented
    work = _Jobs(batch, poses, points, pose, grids, normalize)
    jobs, stored = work.per_grid * work.grid_count, batch.array(bits(grids))
    arrays = work.points, work.affines, stored, work.rows, work.members, work.splits, batch.array(bits(out))
    return run_jobs(kernels.forward, jobs, *arrays, nanoseconds=jobs * work.nanoseconds)


def grid_gradient(batch: Batch, points: Tensor, *args: Any) -> Any:
    *pose, _, normalize, upstream, out = args
    if not _suits(batch, points, out):
        return NotImplemented
    work, out = _Jobs(batch, Batch(batch.levels, pose), points, pose, out, normalize), batch.flat(out)
    # Each split sums into a copy of its own, which takes the place of atomics.
    sums = out[None] if work.splits == 1 else out.new_empty(work.splits, *out.shape)
    for jobs, piece in work.pieces(batch.flat(batch.expand(upstream))):
        arrays = work.points, work.affines, *piece, sums
        run_jobs(kernels.grid_gradient, jobs, *arrays, nanoseconds=2 * jobs * work.nanoseconds)
    if work.splits > 1:
        torch.sum(sums, 0, out=out)
    return None


def coordinate_gradient(batch: Batch, points: Tensor, *args: Any) -> Any:
    pose, (grids, normalize, upstream, by_points, grad_points, *grad_pose) = args[:3], args[3:]
    if not _suits(batch, points, grids):
        return NotImplemented
    poses = Batch(batch.levels, [*pose, *grad_pose])
    work = _Jobs(batch, poses, points.expand_as(grad_points) if by_points else points, pose, grids, normalize)
    # Each worker sums into copies of its own.
    by_point = grad_points.new_zeros(work.workers, *work.points.shape if by_points else (0, 0))
    by_affine = np.zeros((work.workers, *work.affines.shape))
    stored = batch.array(bits(grids))
    for jobs, piece in work.pieces(batch.flat(batch.expand(upstream))):
        arrays = work.points, work.affines, stored, *piece, work.splits, jobs, by_point, by_affine
        run_jobs(kernels.coordinate_gradient, work.workers, *arrays, nanoseconds=2 * jobs * work.nanoseconds)
    if by_points:
        torch.sum(by_point, 0, out=grad_points.view(work.points.shape))
    arrays = *map(batch.array, pose[:2]), normalize, by_affine.sum(0), poses.rows(*pose[:2], *grad_pose)
    tuned(kernels.pose_gradient)(0, poses.size, *arrays, *map(batch.array, grad_pose))
    return None
