"""`piecewise`: a different tabulated function for each label."""

import torch
from torch import Tensor

from labkit.ops.batch import Batch
from labkit.ops.primitive import Call, Primitive, allocate_gradients, gradients_from
from labkit.ops.validating import full_precision, require_shape, require_tensors
from labkit.runtime.jobs import launch_over, run_jobs, runs_tuned
from labkit.runtime.workers import worker_count
from labkit_kernels import piecewise as kernels
from labkit_kernels import piecewise_cpu

_X, _KNOTS, _VALUES = 0, 2, 3
_NANOSECONDS_PER_SAMPLE = 5


@torch.compiler.allow_in_graph
def piecewise(x: Tensor, labels: Tensor, knots: Tensor, values: Tensor) -> Tensor:
    """Interpolate each `x` linearly in row `labels` of the `(L, K)` tables, extending the end pieces.

    `x` and `labels` have one shape, and each row of `knots` rises strictly.
    On a knot, the gradient is that of the piece to its right. Under autocast it runs in float32.
    """
    require_tensors(x=x, labels=labels, knots=knots, values=values)
    if labels.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"labels must be int32 or int64, but is {labels.dtype}. Use labels.long().")
    if labels.shape != x.shape:
        raise ValueError(
            f"labels must have the shape of x, {tuple(x.shape)}, but has {tuple(labels.shape)}. "
            "To share labels, use labels.expand_as(x)."
        )
    require_shape("knots", knots, "L", "K")
    require_shape("values", values, "L", "K", L=knots.shape[0], K=knots.shape[1])
    if knots.shape[1] < 2:
        raise ValueError(f"knots must have at least 2 knots a row, but has shape {tuple(knots.shape)}.")
    x, knots, values = full_precision(x=x, knots=knots, values=values)
    return _PIECEWISE(x, labels, knots, values)[0]


def _require_valid(labels: Tensor, knots: Tensor) -> None:
    if labels.numel():
        for label in torch.stack(labels.aminmax()).tolist():
            if not 0 <= label < knots.shape[-2]:
                raise ValueError(
                    f"labels must be from 0 to len(knots) - 1 = {knots.shape[-2] - 1}, but one is {label}."
                )
    widths = knots.diff()
    if widths.numel() and not all(0 < width < torch.inf for width in torch.stack(widths.aminmax()).tolist()):
        *item, label, k = (~((widths > 0) & widths.isfinite())).nonzero()[0].tolist()
        left, right = knots[(*item, label)][k : k + 2].tolist()
        raise ValueError(
            f"knots must be finite and rise strictly along each row, but knots[{label}, {k}] is {left:g} "
            f"and knots[{label}, {k + 1}] is {right:g}. Sort each row, and drop repeats."
        )


def _per_item(batch: Batch, tensor: Tensor) -> Tensor:
    return batch.each(tensor).contiguous().view(batch.size, -1)


def _forward(
    call: Call, batch: Batch, outputs: list[Tensor], x: Tensor, labels: Tensor, knots: Tensor, values: Tensor
) -> None:
    _require_valid(labels, knots)
    if not (count := outputs[0].numel()):
        return
    rows, out = batch.rows(knots, values), outputs[0].view(batch.size, -1)
    arrays = _per_item(batch, x), _per_item(batch, labels), batch.flat(knots), batch.flat(values)
    if runs_tuned(x):
        flat = *(array.contiguous().view(-1) for array in arrays), tuple(knots.shape[-2:]), rows, out.view(-1)
        run_jobs(piecewise_cpu.forward, count, *flat, nanoseconds=count * _NANOSECONDS_PER_SAMPLE)
    else:
        launch_over(kernels.forward, count, *arrays, rows, out)


def _backward(
    call: Call,
    batch: Batch,
    outputs: list[Tensor],
    x: Tensor,
    labels: Tensor,
    knots: Tensor,
    values: Tensor,
    upstream: Tensor,
) -> None:
    gradients = {position: output.zero_() for position, output in zip(call.wanted, outputs, strict=True)}
    if not upstream.numel() or not batch.size:
        return
    rows = batch.rows(knots, values)
    arrays = _per_item(batch, x), _per_item(batch, labels), batch.flat(knots), batch.flat(values)
    upstream, count = _per_item(batch, upstream), arrays[0].numel()
    # An x that the batch shares gets one gradient per item first, and their sum afterwards.
    x_is_shared = _X in gradients and x.numel() != count
    by_x = x.new_empty(count) if x_is_shared else gradients.get(_X, x.new_empty(0)).view(-1)
    if runs_tuned(x):
        # Each part has its own table gradients, which pays only while they are small beside the samples.
        parts = max(1, min(worker_count(), count // max(knots.numel(), values.numel())))
        sums = {
            i: x.new_zeros(parts, gradients[i].numel() if i in gradients else 0) for i in (_KNOTS, _VALUES)
        }
        flat = (
            *(array.contiguous().view(-1) for array in (*arrays, upstream)),
            tuple(knots.shape[-2:]),
            rows,
            by_x,
        )
        run_jobs(
            piecewise_cpu.backward, parts, *flat, *sums.values(), nanoseconds=count * _NANOSECONDS_PER_SAMPLE
        )
        for position in sums.keys() & gradients.keys():
            torch.sum(sums[position], 0, out=gradients[position].view(-1))
    else:
        tables = [
            batch.flat(gradients[i]) if i in gradients else x.new_empty(0, 0, 0) for i in (_KNOTS, _VALUES)
        ]
        by_item = by_x.view(batch.size, len(by_x) // batch.size)
        launch_over(kernels.backward, count, *arrays, upstream, rows, by_item, *tables)
    if x_is_shared:
        gradients[_X].copy_(by_x.view(*batch.shape, *batch.item_shape(x)).sum_to_size(x.shape))


_GRADIENT = Primitive(
    "piecewise's gradient",
    allocate_gradients,
    _backward,
    "piecewise has no second derivative. For one, use torch.searchsorted and gather, as in lesson 3.",
)
_PIECEWISE = Primitive(
    "piecewise",
    lambda call, batch, x, *others: [x.new_empty((*batch.shape, *batch.item_shape(x)))],
    _forward,
    gradients_from(_GRADIENT),
)
