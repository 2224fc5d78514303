"""`encode`: features of points from many rotated, scaled and shifted grids."""

import contextlib
import functools
import math
from typing import Any

import torch
from torch import Tensor

from labkit.base.stored import bits, channel_pairs
from labkit.ops import encode_cpu
from labkit.ops.encode_cpu import cells_per_point
from labkit.ops.validating import SIXTEEN_BIT, autocast_dtype, full_precision, require_shape, require_tensors
from labkit.runtime import MAX_BLOCKS
from labkit.wiring import Batch, Op, covering, op
from labkit_kernels import encode as kernels

# Cell positions are float32, which counts exactly only this far with a fraction to spare.
MAX_AXIS = 2**22
# A thread reads its point once for this many grids. With more, the grids in use would outgrow the L2 cache.
_GRIDS_PER_THREAD = 4
# With more cells than this for each point, copying a grid into a better layout costs more than it saves.
# It is an estimate from sectors.
_WORTH_REPACKING = 32
_POINTS_PER_SUM = 64


@torch.compiler.allow_in_graph
def encode(
    points: Tensor,
    rotations: Tensor,
    scales: Tensor,
    translations: Tensor,
    grids: Tensor,
    normalize: bool = True,
) -> Tensor:
    """Look each point up in G grids, and return `(N, G*C)` features.

    Grid g is read at `u = R(rotations[g]) @ (scales[g] * point) + translations[g]`, as `grid_sample` reads
    it with `align_corners=True` and zero padding. The result is a transposed view, in the dtype of `grids`
    or of the autocast region. float64 is left alone.

    Args:
        points: `(N, 3)`.
        rotations: `(G, 4)` quaternions, as `(x, y, z, w)`.
        scales, translations: `(G, 3)`.
        grids: `(G, C, D, H, W)`. They may be 16-bit if the rest is float32.
        normalize: False uses the quaternions as given, so that one of another length also deforms its grid.

    >>> import labkit, torch
    >>> pose = torch.tensor([[0.0, 0, 0, 1]]), torch.ones(1, 3), torch.zeros(1, 3)
    >>> grids = torch.tensor([0.0, 4]).repeat(1, 1, 2, 2, 1)  # From 0 at x = -1 to 4 at x = 1.
    >>> labkit.ops.encode(torch.tensor([[0.5, 0, 0]]), *pose, grids).tolist()
    [[3.0]]
    """
    coordinates = {"points": points, "rotations": rotations, "scales": scales, "translations": translations}
    require_tensors(**coordinates, grids=grids)
    require_shape("points", points, "N", 3)
    require_shape("grids", grids, "G", "C", "D", "H", "W")
    require_shape("rotations", rotations, "G", 4, G=grids.shape[0])
    require_shape("scales", scales, "G", 3, G=grids.shape[0])
    require_shape("translations", translations, "G", 3, G=grids.shape[0])
    if not all(1 <= size <= MAX_AXIS for size in grids.shape[2:]):
        raise ValueError(
            f"grids must have 1 to {MAX_AXIS:,} cells along D, H and W, but has {tuple(grids.shape)}."
        )
    points, *pose = full_precision(**coordinates)
    if grids.dtype not in (points.dtype, *(SIXTEEN_BIT if points.dtype == torch.float32 else ())):
        raise TypeError(
            f"grids is {grids.dtype}, but points is {points.dtype}. "
            "Give them one dtype, or use 16-bit grids with float32 for the rest."
        )
    region = autocast_dtype(grids)
    storage = grids.dtype if grids.dtype == torch.float64 else region or grids.dtype
    if grids.dtype in SIXTEEN_BIT:
        grids = grids.to(storage)
    # float32 grids are narrowed by the launch, not by autocast, so that their gradient is never rounded.
    with torch.autocast(grids.device.type, enabled=False) if region else contextlib.nullcontext():
        return _encoder(storage)(points, *pose, grids, bool(normalize)).mT


def _grid(points: Tensor, rotations: Tensor, *others: Any) -> tuple[tuple[int, int], int]:
    """One sample's launch shape. It counts from the last axis, so it takes a batch too."""
    blocks, threads = covering(points.shape[-2])
    return (blocks, min(math.ceil(rotations.shape[-2] / _GRIDS_PER_THREAD), MAX_BLOCKS[1])), threads


@functools.cache
def _encoder(storage: torch.dtype) -> Op:
    """The op that reads grids and writes features in this dtype."""

    def features(*inputs: Any) -> Tensor:
        points, *_, grids, _ = inputs
        return points.new_empty((grids.shape[0] * grids.shape[1], points.shape[0]), dtype=storage)

    encoder = op(outputs=features, grid=_grid)(kernels.encode)
    encoder.register_cpu(encode_cpu.forward)
    encoder.register_launch(_launch_forward)
    encoder.register_backward(_backward)
    return encoder


def _launch_forward(batch: Batch, *args: Any) -> None:
    *coordinates, grids, normalize, out = args
    coordinates = [tensor.contiguous() for tensor in coordinates]
    dense = cells_per_point(batch, args[0], grids) <= _WORTH_REPACKING
    if dense and grids.shape[-4] % 2 == 0 and out.numel():
        kernel, stored = kernels.encode_paired, channel_pairs(grids, out.dtype)
    else:
        kernel, stored = kernels.encode, bits(grids.to(out.dtype))
    batch.launch(kernel, *_grid(*args), *coordinates, stored, normalize, bits(out))


def _backward(inputs: tuple, outputs: tuple, grads: tuple, needs: tuple[bool, ...]) -> tuple:
    *coordinates, grids, normalize = inputs
    by_grids = _grid_gradient(*coordinates, grids.detach(), normalize, *grads) if needs[4] else None
    by_coordinates = _coordinate_gradient(*inputs, *grads, needs[0]) if any(needs[:4]) else (None,) * 4
    return *by_coordinates, by_grids, None


def _like_grids(*inputs: Any) -> Tensor:
    """Left empty, for the launch to zero: the CPU's tuned kernel overwrites it, and so saves a pass."""
    return torch.empty_like(inputs[4], dtype=inputs[0].dtype, memory_format=torch.contiguous_format)


_grid_gradient = op(outputs=_like_grids, grid=_grid)(kernels.encode_grid_gradient)
_grid_gradient.register_cpu(encode_cpu.grid_gradient)


@_grid_gradient.register_launch
def _(batch: Batch, *args: Any) -> None:
    *coordinates, _, normalize, upstream, out = args
    coordinates = [tensor.contiguous() for tensor in coordinates]
    # Channels last, so that the atomics on one corner fall in one sector.
    dense = cells_per_point(batch, args[0], out) <= _WORTH_REPACKING
    sums = out.new_zeros(out.movedim(-4, -1).shape).movedim(-1, -4) if dense else out.zero_()
    # The kernel needs only the shape of the grids. With `out` instead, it compiles once for all their types.
    arrays = *coordinates, out, normalize, bits(upstream), sums
    batch.launch(_grid_gradient.kernel, *_grid(*args), *arrays)
    out.copy_(sums)


def _coordinate_zeros(*inputs: Any) -> list[Tensor]:
    points, *pose = inputs[:4]
    return [torch.zeros_like(tensor) for tensor in (points if inputs[-1] else points[:0], *pose)]


def _summing_grid(points: Tensor, rotations: Tensor, *others: Any) -> tuple[tuple[int, int], int]:
    blocks, threads = covering(math.ceil(points.shape[-2] / _POINTS_PER_SUM))
    return (blocks, min(rotations.shape[-2], MAX_BLOCKS[1])), threads


_coordinate_gradient = op(outputs=_coordinate_zeros, grid=_summing_grid)(kernels.encode_coordinate_gradient)
_coordinate_gradient.register_cpu(encode_cpu.coordinate_gradient)


@_coordinate_gradient.register_launch
def _(batch: Batch, *args: Any) -> None:
    coordinates, (grids, normalize, upstream, *rest) = [t.contiguous() for t in args[:4]], args[4:]
    arrays = *coordinates, bits(grids.to(upstream.dtype)), normalize, bits(upstream), *rest
    batch.launch(_coordinate_gradient.kernel, *_summing_grid(*args), *arrays)


# A saved program finds its op by name, so each must exist, in a fixed order, once this module is imported.
for _storage in (torch.float32, torch.float64, *SIXTEEN_BIT):
    _encoder(_storage)
