"""`piecewise`: a different tabulated function for each label."""

from typing import Any

import torch
from torch import Tensor

from labkit.ops.validating import full_precision, require_shape, require_tensors
from labkit.runtime import run_jobs, runs_tuned, tuned, worker_count
from labkit.wiring import Batch, covering, op
from labkit_kernels import piecewise as kernels
from labkit_kernels import piecewise_checks_cpu, piecewise_cpu

_NANOSECONDS_PER_ELEMENT = 5


@torch.compiler.allow_in_graph
def piecewise(x: Tensor, labels: Tensor, knots: Tensor, values: Tensor, *, validate: bool = True) -> Tensor:
    """Interpolate each `x` linearly in the table that its label chooses, extending the end pieces.

    On a knot, the gradient is that of the piece to its right. Under autocast it runs in float32.

    Args:
        x, labels: floats and integers of one shape, which is the result's too.
        knots, values: `(L, K)`, a row for each label. Each row of `knots` rises strictly.
        validate: False skips checking the labels and knots, so that a GPU never waits.

    >>> import labkit, torch
    >>> knots, values = torch.tensor([[0.0, 1, 2], [0, 2, 4]]), torch.tensor([[0.0, 1, 0], [0, 10, 40]])
    >>> labkit.ops.piecewise(torch.tensor([0.5, 1, 5]), torch.tensor([0, 1, 1]), knots, values).tolist()
    [0.5, 5.0, 55.0]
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
    if knots.shape[0] == 0 and x.numel() > 0:
        raise ValueError(f"knots must have a row for each label, but has shape {tuple(knots.shape)}.")
    x, knots, values = full_precision(x=x, knots=knots, values=values)
    if x.dim() == 1:
        return _piecewise(x, labels, knots, values, validate=validate)
    return _piecewise(x.flatten(), labels.flatten(), knots, values, validate=validate).view(x.shape)


_piecewise = op(outputs=lambda x, *others: x.new_empty(x.shape))(kernels.piecewise)


@_piecewise.register_validation
def _(x: Tensor, labels: Tensor, knots: Tensor, values: Tensor) -> None:
    if runs_tuned(x) and tuned(piecewise_checks_cpu.all_valid)(
        labels.numpy().ravel(), knots.numpy(force=True).ravel(), *knots.shape[-2:]
    ):
        return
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


def _flat(batch: Batch, *tensors: Tensor) -> list[Any]:
    return [batch.array(tensor).reshape(-1) for tensor in tensors]


@_piecewise.register_cpu
def _(batch: Batch, x: Tensor, labels: Tensor, knots: Tensor, values: Tensor, out: Tensor) -> None:
    inputs, count = _flat(batch, batch.expand(x), batch.expand(labels), knots, values), out.numel()
    arrays = *inputs, tuple(knots.shape[-2:]), batch.rows(knots, values), *_flat(batch, out)
    run_jobs(piecewise_cpu.forward, count, *arrays, nanoseconds=count * _NANOSECONDS_PER_ELEMENT)


@_piecewise.register_backward
def _(inputs: tuple, outputs: tuple, grads: tuple, needs: tuple[bool, ...]) -> tuple:
    by_x, by_knots, by_values = _gradients(*inputs, *grads, needs[0], *needs[2:])
    return by_x, None, by_knots, by_values


def _gradient_starts(*inputs: Any) -> tuple[Tensor, ...]:
    x, _, knots, values, _, by_x, by_knots, by_values = inputs
    return (
        x.new_empty(x.shape if by_x else 0),
        torch.zeros_like(knots if by_knots else knots[:0]),
        torch.zeros_like(values if by_values else values[:0]),
    )


_gradients = op(outputs=_gradient_starts, grid=lambda x, *others: covering(len(x)))(
    kernels.piecewise_backward
)


@_gradients.register_cpu
def _(
    batch: Batch, x: Tensor, labels: Tensor, knots: Tensor, values: Tensor, upstream: Tensor, *rest: Any
) -> None:
    *_, grad_x, grad_knots, grad_values = rest
    # The kernel finds a gradient's element where it finds the table's, so they need the same rows.
    knots = knots.expand_as(grad_knots) if grad_knots.numel() else knots
    values = values.expand_as(grad_values) if grad_values.numel() else values
    count = batch.size * x.shape[-1]
    # Each part has its own table gradients, which pays only while they are small beside `x`.
    parts = max(1, min(worker_count(), count // max(knots.numel(), values.numel(), 1)))
    totals = grad_knots.view(-1), grad_values.view(-1)
    sums = [total[None] if parts == 1 else total.new_zeros(parts, len(total)) for total in totals]
    arrays = _flat(batch, *map(batch.expand, (x, labels)), knots, values, batch.expand(upstream))
    arrays += tuple(knots.shape[-2:]), batch.rows(knots, values), grad_x.view(-1), *sums
    run_jobs(piecewise_cpu.backward, parts, *arrays, nanoseconds=count * _NANOSECONDS_PER_ELEMENT)
    if parts > 1:
        for total, by_part in zip(totals, sums, strict=True):
            torch.sum(by_part, 0, out=total)
