"""Cutting the encoder's work into jobs for its CPU kernels."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from labkit.runtime.jobs import run_jobs, use_huge_pages
from labkit.runtime.workers import worker_count
from labkit_kernels import encode_cpu
from labkit_kernels.encode import AFFINES, GRIDS, POINTS

_JOBS_PER_WORKER = 4
_CACHE_LINE_BYTES = 64
# A larger gradient is transposed a few grids at a time, since touching fresh memory costs more than copying.
_WHOLE_COPY_BYTES = 2**23


class TunedEncoder:
    """One call's arrays, each with a leading axis of rows. Grids are in the form that kernels read."""

    def __init__(self, points: Tensor, affines: Tensor, grids: Tensor, rows: Tensor) -> None:
        self.points, self.affines, self.grids, self.rows = points.flatten(1), affines, grids, rows
        grid_rows, self.grid_count, self.channels, *shape = grids.shape
        self.members = rows[GRIDS].argsort(stable=True).view(grid_rows, -1)
        self.workers = worker_count()
        tables_per_grid = grid_rows * math.ceil(self.channels / 2)
        tables = tables_per_grid * self.grid_count
        enough = tables >= _JOBS_PER_WORKER * self.workers
        self.splits = 1 if enough else self.workers // math.gcd(tables, self.workers)
        self.jobs_per_grid = tables_per_grid * self.splits
        points_per_job = self.members.shape[1] * points.shape[1] / self.splits
        self.job_nanoseconds = 100 + 3 * points_per_job + math.prod(shape) / 2

    def forward(self, out: Tensor) -> None:
        jobs = self.jobs_per_grid * self.grid_count
        arrays = self.points, self.affines, self.grids.contiguous(), self.rows, self.members, self.splits, out
        run_jobs(encode_cpu.forward, jobs, *arrays, nanoseconds=jobs * self.job_nanoseconds)

    def backward(self, upstream: Tensor, gradients: dict[int, Tensor]) -> None:
        """Fill the gradients, which are keyed by argument."""
        # Splits and parts each sum into a copy of their own, which takes the place of atomics.
        sums = {}
        if GRIDS in gradients:
            own = gradients[GRIDS]
            sums[GRIDS] = own.unsqueeze(0) if self.splits == 1 else own.new_empty(self.splits, *own.shape)
        if gradients.keys() - {GRIDS}:
            grids, point_shape = self.grids.contiguous(), self.points.shape if POINTS in gradients else (0, 0)
            sums[POINTS] = self.points.new_zeros(self.workers, *point_shape)
            sums[AFFINES] = self.affines.new_zeros(self.workers, *self.affines.shape, dtype=torch.float64)
        for first_grid, columns in self._points_last(upstream):
            jobs = self.jobs_per_grid * columns.shape[1] // self.channels
            cost, counted = 2 * jobs * self.job_nanoseconds, first_grid == 0
            shared = columns, first_grid, self.rows, self.members
            if GRIDS in sums:
                arrays = self.points, self.affines, *shared, sums[GRIDS]
                run_jobs(encode_cpu.grid_gradient, jobs, *arrays, nanoseconds=cost, counted=counted)
            if AFFINES in sums:
                more = (
                    self.points,
                    self.affines,
                    grids,
                    *shared,
                    self.splits,
                    jobs,
                    sums[POINTS],
                    sums[AFFINES],
                )
                run_jobs(
                    encode_cpu.coordinate_gradient, self.workers, *more, nanoseconds=cost, counted=counted
                )
        for position, gradient in gradients.items():
            if position != GRIDS or self.splits > 1:
                gradient.copy_(sums[position].sum(0).view(gradient.shape))

    def _points_last(self, upstream: Tensor) -> Iterator[tuple[int, Tensor]]:
        """The gradient as contiguous `(B, columns, N)` pieces, each with the number of its first grid."""
        if upstream.is_contiguous():
            yield 0, upstream
            return
        step = self.grid_count
        if upstream.nbytes > _WHOLE_COPY_BYTES:
            grids_per_line = _CACHE_LINE_BYTES / (self.channels * upstream.element_size())
            step = math.ceil(max(grids_per_line, _JOBS_PER_WORKER * self.workers / self.jobs_per_grid))
        pieces = upstream.split(step * self.channels, dim=1)
        buffer = upstream.new_empty(pieces[0].numel())
        use_huge_pages([buffer])
        tiles = len(upstream) * math.ceil(upstream.shape[2] / encode_cpu.COPY_TILE)
        for number, piece in enumerate(pieces):
            copy = buffer[: piece.numel()].view(piece.shape)
            # Like `.contiguous()`, only faster, so it does not count as a launch.
            run_jobs(
                encode_cpu.gather_columns, tiles, piece, copy, nanoseconds=copy.numel() / 2, counted=False
            )
            yield number * step, copy
