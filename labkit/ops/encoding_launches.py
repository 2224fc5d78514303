"""Choosing among the encoder's kernels, and laying out their arrays."""

import math

import torch
from torch import Tensor

from labkit.ops.batch import Batch
from labkit.ops.encoding_tuned import TunedEncoder
from labkit.ops.primitive import Call
from labkit.runtime.geometry import MAX_BLOCKS
from labkit.runtime.jobs import launch_over, runs_tuned
from labkit_kernels import encode
from labkit_kernels.encode import AFFINES, GRIDS, POINTS

STORAGE_TYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)

# The integer types that stand for stored values and pairs of them: see labkit_kernels.storage.
_VALUE_TYPES = {torch.float16: torch.uint16, torch.bfloat16: torch.int16}
_PAIR_TYPES = dict(
    zip(STORAGE_TYPES, (torch.uint64, torch.complex128, torch.uint32, torch.int32), strict=True)
)

# A thread reads its point once for this many grids. With more, the grids in use would outgrow the L2 cache.
_GRIDS_PER_THREAD = 4
# With more cells than this for each point, copying a grid into a better layout costs more than it saves.
# The CPU's figure is where the two ways were measured to break even; the GPU's is an estimate from sectors.
_CELLS_PER_POINT_TUNED, _CELLS_PER_POINT_CUDA = 512, 32
# The tuned kernels index their padded table with 32 bits.
_MAX_TABLE_VALUES = 2**31
_POINTS_PER_SUM = 64


def bits(tensor: Tensor) -> Tensor:
    return tensor.view(_VALUE_TYPES[tensor.dtype]) if tensor.dtype in _VALUE_TYPES else tensor


def channel_pairs(grids: Tensor, storage: torch.dtype) -> Tensor:
    """`(rows, G, C, D, H, W)` copied to `(rows, G, D, H, W, C/2)` words of two channels each."""
    last = grids.movedim(2, -1)
    return last.new_empty(last.shape, dtype=storage).copy_(last).view(_PAIR_TYPES[storage])


class _Problem:
    """One call's arrays and sizes, with the batch flattened."""

    def __init__(self, batch: Batch, points: Tensor, affines: Tensor, grids: Tensor) -> None:
        self.rows = batch.rows(points, affines, grids)
        self.points, self.affines = batch.flat(points).contiguous(), batch.flat(affines).contiguous()
        self.grids = batch.flat(grids)
        grid_rows, self.grid_count, channels, depth, height, width = self.grids.shape
        self.threads = batch.size * points.shape[-2]
        self.blocks_y = min(math.ceil(self.grid_count / _GRIDS_PER_THREAD), MAX_BLOCKS[1])
        cells_per_point = grid_rows * depth * height * width / self.threads
        self.dense = cells_per_point <= _CELLS_PER_POINT_CUDA
        self.tuned = (
            runs_tuned(points)
            and cells_per_point <= _CELLS_PER_POINT_TUNED
            and 2 * (depth + 3) * (height + 2) * (width + 2) < _MAX_TABLE_VALUES
        )


def forward(
    call: Call, batch: Batch, outputs: list[Tensor], points: Tensor, affines: Tensor, grids: Tensor
) -> None:
    if not outputs[0].numel():
        return
    p, storage, out = _Problem(batch, points, affines, grids), outputs[0].dtype, bits(batch.flat(outputs[0]))
    if p.tuned:
        TunedEncoder(p.points, p.affines, bits(p.grids), p.rows).forward(out)
        return
    if p.dense and p.grids.shape[2] % 2 == 0:
        kernel, stored = encode.forward_paired, channel_pairs(p.grids, storage)
    else:
        kernel, stored = encode.forward, bits(p.grids.to(storage))
    launch_over(kernel, p.threads, p.points, p.affines, stored, p.rows, out, blocks_y=p.blocks_y)


def backward(
    call: Call,
    batch: Batch,
    outputs: list[Tensor],
    points: Tensor,
    affines: Tensor,
    grids: Tensor,
    upstream: Tensor,
) -> None:
    if not upstream.numel() or not batch.size:
        for gradient in outputs:
            gradient.zero_()
        return
    p, storage = _Problem(batch, points, affines, grids), STORAGE_TYPES[int(call.options[0])]
    gradients = {position: batch.flat(output) for position, output in zip(call.wanted, outputs, strict=True)}
    upstream = bits(batch.each(upstream.to(storage)))
    if p.tuned:
        TunedEncoder(p.points, p.affines, bits(p.grids), p.rows).backward(upstream, gradients)
        return
    if GRIDS in gradients:
        _grid_gradient(p, upstream, gradients.pop(GRIDS))
    if gradients:
        _coordinate_gradient(p, bits(p.grids.to(storage)), upstream, gradients)


def _grid_gradient(p: _Problem, upstream: Tensor, out: Tensor) -> None:
    # Channels last, so that the atomics on one corner fall in one sector.
    sums = out.new_zeros(out.movedim(2, -1).shape).movedim(-1, 2) if p.dense else out.zero_()
    launch_over(
        encode.grid_gradient, p.threads, p.points, p.affines, upstream, p.rows, sums, blocks_y=p.blocks_y
    )
    out.copy_(sums)


def _coordinate_gradient(p: _Problem, grids: Tensor, upstream: Tensor, gradients: dict[int, Tensor]) -> None:
    by_point = gradients.get(POINTS, p.points.new_empty(0, 0, 3)).zero_()
    by_affine = gradients.get(AFFINES, p.points.new_empty(0, 0, 4, 3)).zero_()
    n = p.points.shape[1]
    lanes = max(min(n, 32), n // _POINTS_PER_SUM // 32 * 32)
    arrays = p.points, p.affines, grids, upstream, p.rows, lanes, by_point, by_affine
    launch_over(encode.coordinate_gradient, len(upstream) * p.grid_count * lanes, *arrays)
