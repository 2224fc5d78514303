"""`segment_reduce`, and its adjoint `spread`, which copies a segment's value to each of its rows."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from labkit.batching.offsets import require_offsets, require_offsets_form
from labkit.ops.batch import Batch
from labkit.ops.primitive import Call, Gradients, Primitive
from labkit.ops.validating import full_precision, require_tensors
from labkit.runtime.jobs import launch_over, run_jobs, runs_tuned
from labkit_kernels import segments as kernels
from labkit_kernels import segments_cpu
from labkit_kernels.segments import MAX, MEAN, SUM

_MODES = {"sum": SUM, "mean": MEAN, "max": MAX}


@torch.compiler.allow_in_graph
def segment_reduce(values: Tensor, offsets: Tensor, reduce: str = "sum") -> Tensor:
    """Reduce `values[offsets[b]:offsets[b + 1]]` for each b: `(T, ...)`, `(B+1,)` -> `(B, ...)`.

    `reduce` is "sum", "mean" or "max", and an empty segment gives 0, NaN or -inf.
    Rows that tie for a maximum share its gradient. Under autocast it runs in float32.
    """
    require_tensors(values=values, offsets=offsets)
    require_offsets_form(offsets)
    if not isinstance(reduce, str) or reduce not in _MODES:
        raise ValueError(f'reduce must be "sum", "mean" or "max", but is {reduce!r}.')
    if values.dim() == 0:
        raise ValueError("values must have shape (T, ...), but is 0-d.")
    return _REDUCE(*full_precision(values=values), offsets, options=(_MODES[reduce],))[0]


def plain_offsets(offsets: Tensor) -> Tensor:
    """The offsets as kernels take them: 1-D, int64 and contiguous."""
    if offsets.numel() != offsets.shape[-1]:
        raise NotImplementedError(
            "offsets cannot be batched by vmap, so give it in_dims=None. "
            "If the items are cut differently, concatenate them and their offsets into one ragged batch."
        )
    return offsets.view(-1).long().contiguous() if offsets.dim() > 1 else offsets.long().contiguous()


def spread(call: Call, reduced: Tensor, offsets: Tensor, like: Tensor) -> Tensor:
    """`reduced` with each segment's row repeated, to as many rows as `like` has."""
    # The row count travels as the shape of an empty tensor, where torch.compile can keep it symbolic.
    ruler = offsets.new_empty((*(1,) * call.levels, like.shape[call.levels], 0))
    return call.then(_SPREAD)(reduced, offsets, ruler)[0]


def _as_matrices(batch: Batch, tensor: Tensor) -> Tensor:
    rows, *features = batch.item_shape(tensor)
    return batch.each(tensor).contiguous().view(batch.size, rows, math.prod(features))


def _with_rows(batch: Batch, tensor: Tensor, rows: int) -> list[Tensor]:
    return [tensor.new_empty((*batch.shape, rows, *batch.item_shape(tensor)[1:]))]


def _reduce(call: Call, batch: Batch, outputs: list[Tensor], values: Tensor, offsets: Tensor) -> None:
    offsets, values, out = (
        plain_offsets(offsets),
        _as_matrices(batch, values),
        _as_matrices(batch, outputs[0]),
    )
    require_offsets(offsets, values.shape[1])
    arrays = values, offsets, int(call.options[0]), out
    if runs_tuned(values):
        jobs = out.shape[0] * out.shape[1]
        run_jobs(segments_cpu.reduce, jobs, *arrays, nanoseconds=values.numel() / 4 + 10 * jobs)
    else:
        launch_over(kernels.reduce, out.numel(), *arrays)


def _spread(
    call: Call, batch: Batch, outputs: list[Tensor], reduced: Tensor, offsets: Tensor, _: Tensor
) -> None:
    reduced, out = _as_matrices(batch, reduced), _as_matrices(batch, outputs[0])
    arrays = reduced, plain_offsets(offsets), out
    if runs_tuned(out):
        run_jobs(
            segments_cpu.spread, reduced.shape[0] * reduced.shape[1], *arrays, nanoseconds=out.numel() / 2
        )
    else:
        launch_over(kernels.spread, out.numel(), *arrays)


def _reduce_backward(
    call: Call, needs: Sequence[bool], tensors: Sequence[Tensor], upstream: Tensor
) -> Gradients:
    values, offsets = tensors
    if call.options[0] == MAX:
        largest = spread(call, call(values.detach(), offsets)[0], offsets, values)
        wins = (values == largest) | values.isnan()
        (ties,) = call.then(_REDUCE, SUM)(wins.to(values.dtype), offsets)
        return torch.where(wins, spread(call, upstream / ties.clamp_min(1), offsets, values), 0), None
    if call.options[0] == MEAN:
        lengths = offsets.diff().clamp_min(1)
        upstream = upstream / lengths.view(*lengths.shape, *(1,) * (values.dim() - offsets.dim()))
    return spread(call, upstream, offsets, values), None


_REDUCE: Primitive = Primitive(
    "segment_reduce",
    lambda call, batch, values, offsets: _with_rows(batch, values, offsets.shape[-1] - 1),
    _reduce,
    _reduce_backward,
)
_SPREAD: Primitive = Primitive(
    "segment_reduce's gradient",
    lambda call, batch, reduced, offsets, ruler: _with_rows(batch, reduced, ruler.shape[-2]),
    _spread,
    lambda call, needs, tensors, upstream: (call.then(_REDUCE, SUM)(upstream, tensors[1])[0], None, None),
)
