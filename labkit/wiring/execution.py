"""One call of an op on plain tensors: check, make the outputs, choose a kernel and launch it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from labkit.base import torch_internals as internals
from labkit.base.explaining import quote_line
from labkit.runtime import record_launch, runs_tuned, use_huge_pages
from labkit.wiring.batch import ONE_SAMPLE, Batch, Shape
from labkit.wiring.samples import Samples

if TYPE_CHECKING:
    from labkit.wiring.op import Op

SIXTEEN_BIT = (torch.float16, torch.bfloat16)


class Call(NamedTuple):
    """Everything about a call but its inputs."""

    op: "Op"
    validate: bool
    # The number of vmaps that have become leading axes of every tensor. See `Batch`.
    levels: int = 0
    # For each output, a bit for each vmap whose samples all add into one copy. The innermost is bit 0.
    summed: tuple[int, ...] = ()

    def leading_shape(self, batch: Batch, output: int) -> Shape:
        bits = self.summed[output] if self.summed else 0
        return tuple(1 if bits >> (self.levels - 1 - k) & 1 else size for k, size in enumerate(batch.shape))


def describe_outputs(call: Call, inputs: Sequence[Any]) -> tuple[Tensor, ...]:
    """Empty tensors like those that `execute` returns. It takes fake tensors too."""
    batch = Batch(call.levels, inputs)
    if call.levels:
        inputs = [v.new_zeros(batch.sample_shape(v)) if isinstance(v, Tensor) else v for v in inputs]
    starts = call.op.starting_outputs(inputs)
    return tuple(t.new_empty((*call.leading_shape(batch, k), *t.shape)) for k, t in enumerate(starts))


def execute(call: Call, inputs: Sequence[Any]) -> tuple[Tensor, ...]:
    op = call.op
    if call.validate and op.rules.validation:
        op.rules.validation(*inputs)
    batch = Batch(call.levels, inputs) if call.levels else ONE_SAMPLE
    if not batch.size:
        return tuple(output.zero_() for output in describe_outputs(call, inputs))
    outputs: tuple[Tensor, ...] = ()
    for start in _batch_of_starts(call, batch, inputs) if call.levels else op.starting_outputs(inputs):
        outputs += (_writable(start, (*inputs, *outputs)),)
    use_huge_pages(outputs)
    if (
        op.rules.cpu
        and runs_tuned(outputs[0])
        and op.rules.cpu(batch, *inputs, *outputs) is not NotImplemented
    ):
        record_launch()
    elif not op.rules.launch or op.rules.launch(batch, *inputs, *outputs) is NotImplemented:
        _launch_kernel(op, batch, inputs, outputs)
    return outputs


def _batch_of_starts(call: Call, batch: Batch, inputs: Sequence[Any]) -> list[Tensor]:
    if not call.summed:
        # With x shared, `empty_like(x)` would make one tensor, which would then be copied for each sample.
        inputs = [batch.expand(v) if isinstance(v, Tensor) and v.is_floating_point() else v for v in inputs]
    with Samples(batch) as samples:
        starts = samples.show(call.op.starting_outputs(samples.hide(inputs)))
    return [samples.total(start, call.leading_shape(batch, k)) for k, start in enumerate(starts)]


def _writable(start: Tensor, others: Sequence[Any]) -> Tensor:
    """`start` in contiguous memory of its own."""
    if start.is_contiguous():
        for other in others:
            if isinstance(other, Tensor) and internals.share_storage(start, other):
                break
        else:
            # Autograd would refuse in-place changes to a view.
            return start.detach() if start.requires_grad or internals.is_view(start) else start
    own = start.new_empty(start.shape)
    use_huge_pages([own])
    return own.copy_(start.detach())


def _launch_kernel(op: "Op", batch: Batch, inputs: Sequence[Any], outputs: Sequence[Tensor]) -> None:
    if op.first_write and op.first_write[0] < len(inputs):
        position, line = op.first_write
        name = op.parameters[position]
        raise ValueError(
            f"op {op.name} writes to its input `{name}`, which autograd and vmap would not notice. Write to "
            f"an output instead: `outputs` may return {name}.clone().\n{quote_line(*line)}"
        )
    if batch.levels:
        with Samples(batch) as samples:
            first = outputs[0][(0,) * batch.levels]
            blocks, threads, shared_bytes = op.launch_shape(samples.hide(inputs) if op.grid else (), first)
    else:
        blocks, threads, shared_bytes = op.launch_shape(inputs, outputs[0])
    arrays = [*inputs, *outputs]
    for position, value in enumerate(arrays):
        if isinstance(value, Tensor) and (value.dtype in SIXTEEN_BIT or not value.is_contiguous()):
            arrays[position] = _as_kernel_needs(op, position, value, batch.levels)
    try:
        batch.launch(op.frozen, blocks, threads, *arrays, shared_bytes=shared_bytes)
        op.has_run = True
    finally:
        if not op.has_run:
            op.thaw()
    for output, array in zip(outputs, arrays[len(inputs) :], strict=True):
        if array is not output:
            output.copy_(array)


def _as_kernel_needs(op: "Op", position: int, tensor: Tensor, levels: int) -> Tensor:
    for level in range(levels):
        if tensor.stride(level) == 0:  # An expanded tensor is shared after all.
            tensor = tensor.narrow(level, 0, 1)
    if tensor.dtype in SIXTEEN_BIT:
        uses = list(op.uses.values())[position : position + 1]
        # numba has no bfloat16 arrays, and no 16-bit atomics.
        if op.widen or tensor.dtype == torch.bfloat16 or any(use.has_atomics for use in uses):
            tensor = tensor.float()
    return tensor.contiguous()
