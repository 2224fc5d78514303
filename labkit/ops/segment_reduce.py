"""`segment_reduce`, and its adjoint `spread`, which copies a segment's value to each of its rows."""

import math
from typing import Any

import torch
from torch import Tensor

from labkit.base.offsets import require_offsets_form
from labkit.ops.validating import full_precision, kept_offsets, require_each_offsets, require_tensors
from labkit.runtime import run_jobs
from labkit.wiring import Batch, op
from labkit_kernels import segment_reduce as kernels
from labkit_kernels import segment_reduce_cpu
from labkit_kernels.segment_reduce import MAX, MEAN, SUM

_MODES = {"sum": SUM, "mean": MEAN, "max": MAX}
# Estimates, not measured: the rows below which threads do not share them, and the threads that fill a GPU.
FEW_ROWS, FULL_GPU = 256, 2**17


@torch.compiler.allow_in_graph
def segment_reduce(values: Tensor, offsets: Tensor, reduce: str = "sum", *, validate: bool = True) -> Tensor:
    """Reduce `values[offsets[b]:offsets[b + 1]]` for each b, and return `(B, ...)`.

    Rows that tie for a maximum share its gradient. Under autocast it runs in float32.

    Args:
        values: `(T, ...)`.
        offsets: `(B+1,)`, from 0 to T.
        reduce: "sum", "mean" or "max". An empty segment gives 0, NaN or -inf.
        validate: False skips checking the offsets, so that a GPU never waits.

    >>> import labkit, torch
    >>> labkit.ops.segment_reduce(torch.tensor([1.0, 2, 2, 3, 3, 3]), torch.tensor([0, 1, 3, 6])).tolist()
    [1.0, 4.0, 9.0]
    """
    require_tensors(values=values, offsets=offsets)
    require_offsets_form(offsets)
    if not isinstance(reduce, str) or reduce not in _MODES:
        raise ValueError(f'reduce must be "sum", "mean" or "max", but is {reduce!r}.')
    if values.dim() == 0:
        raise ValueError("values must have shape (T, ...), but is 0-d.")
    (values,), offsets = full_precision(values=values), kept_offsets(offsets, values, "values")
    if values.dim() == 2:
        return _reduce(values, offsets, _MODES[reduce], validate=validate)
    rows, *features = values.shape
    reduced = _reduce(values.reshape(rows, math.prod(features)), offsets, _MODES[reduce], validate=validate)
    return reduced.view(offsets.shape[0] - 1, *features)


_reduce = op(outputs=lambda values, offsets, mode: values.new_empty(offsets.shape[0] - 1, values.shape[1]))(
    kernels.segment_reduce
)
_reduce.register_validation(
    lambda values, offsets, mode: require_each_offsets(offsets, values.shape[-2], "values")
)
spread = op(outputs=lambda reduced, offsets, total: reduced.new_empty(total, reduced.shape[1]))(
    kernels.segment_spread
)


@_reduce.register_cpu
def _(batch: Batch, values: Tensor, offsets: Tensor, mode: int, out: Tensor) -> None:
    jobs = batch.size * out.shape[-2]
    arrays = batch.array(values), batch.array(offsets), batch.rows(values, offsets), mode, batch.array(out)
    cost = batch.size * values.shape[-2] * values.shape[-1] / 4 + 10 * jobs
    run_jobs(segment_reduce_cpu.reduce, jobs, *arrays, nanoseconds=cost)


@_reduce.register_launch
def _(batch: Batch, values: Tensor, offsets: Tensor, mode: int, out: Tensor) -> Any:
    rows, (segments, features) = values.shape[-2], out.shape[-2:]
    if rows < FEW_ROWS or not features:
        return NotImplemented
    # Lengths are not read, so a segment gets at least a warp, and more if the mean is long or the GPU idle.
    width = min(_power_of_two(features), 32)
    wanted = max(32 / width, rows / segments / 4, FULL_GPU / out.numel())
    threads = width, min(_power_of_two(wanted), kernels.BLOCK // width)
    arrays = values.contiguous(), offsets.contiguous(), mode, out
    blocks = segments * math.ceil(features / width)
    return batch.launch(kernels.segment_reduce_by_block, blocks, threads, *arrays)


def _power_of_two(at_least: float) -> int:
    return 1 << (math.ceil(at_least) - 1).bit_length()


@spread.register_cpu
def _(batch: Batch, reduced: Tensor, offsets: Tensor, total: int, out: Tensor) -> None:
    arrays = batch.array(reduced), batch.array(offsets), batch.rows(reduced, offsets), batch.array(out)
    run_jobs(segment_reduce_cpu.spread, batch.size * reduced.shape[-2], *arrays, nanoseconds=out.numel() / 2)


def _sum(values: Tensor, offsets: Tensor) -> Tensor:
    return _reduce(values, offsets, SUM, validate=False)


def _counted(values: Tensor, offsets: Tensor, mode: int) -> tuple[Tensor | None, Tensor | None]:
    """The rows that count towards each result (None for all), and the number to divide by (None for 1)."""
    if mode == MAX:
        largest = _reduce(values.detach(), offsets, MAX, validate=False)
        wins = (values == spread(largest, offsets, values.shape[0])) | values.isnan()
        return wins, _sum(wins.to(values.dtype), offsets).clamp_min(1)
    return None, offsets.diff().clamp_min(1)[:, None] if mode == MEAN else None


@_reduce.register_backward
def _(inputs: tuple, outputs: tuple, grads: tuple) -> tuple:
    (values, offsets, _), (wins, count) = inputs, _counted(*inputs)
    gradient = spread(grads[0] if count is None else grads[0] / count, offsets, values.shape[0])
    return gradient if wins is None else torch.where(wins, gradient, 0), None, None


@_reduce.register_jvp
def _(inputs: tuple, outputs: tuple, tangents: tuple) -> Tensor:
    wins, count = _counted(*inputs)
    total = _sum(tangents[0] if wins is None else torch.where(wins, tangents[0], 0), inputs[1])
    return total if count is None else total / count


spread.register_backward(lambda inputs, outputs, grads: (_sum(grads[0], inputs[1]), None, None))
spread.register_jvp(lambda inputs, outputs, tangents: spread(tangents[0], *inputs[1:]))
