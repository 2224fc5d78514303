"""The autograd.Function behind every op: its vmap rule, its backward and its forward mode."""

import functools
import inspect
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from labkit.base import torch_internals as internals
from labkit.kernel import as_read_by
from labkit.wiring import summing
from labkit.wiring.batch import Batch
from labkit.wiring.definition import Call, Definition, Values
from labkit.wiring.execution import execute
from labkit.wiring.library import dispatch
from labkit.wiring.samples import Samples


def is_differentiable(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def apply(call: Call, inputs: Values) -> tuple[Tensor, ...]:
    if internals.call_is_plain(inputs):
        return execute(call, inputs)
    level = internals.innermost_vmap()
    if not level or internals.is_tracing():
        return _named(call.op.name).run(call, inputs)
    # What torch would do with the vmap rule below. Its general way takes as long as the rest of a small call.
    dims = [
        internals.batch_dim_of(value)
        if isinstance(value, Tensor) and internals.is_batched(value) and internals.level_of(value) == level
        else None
        for value in inputs
    ]
    if dims.count(None) == len(dims):
        return internals.outside_innermost(apply, call, inputs)
    plain = [v if dim is None else internals.unwrap_once(v) for v, dim in zip(inputs, dims, strict=True)]
    outputs = internals.outside_innermost(_apply_to_batch, call, plain, dims)
    return tuple([internals.add_batch_dim(output, 0, level) for output in outputs])


def _apply_to_batch(call: Call, inputs: Values, dims: Sequence[int | None]) -> tuple[Tensor, ...]:
    stacked = list(inputs)
    for position, (value, dim) in enumerate(zip(inputs, dims, strict=True)):
        if dim != 0 and isinstance(value, Tensor):
            stacked[position] = value[None] if dim is None else value.movedim(dim, 0)
    # Through `apply`, not the kernel, so that autograd and any outer vmap see the call.
    return apply(Call(call.op, call.validate, call.levels + 1, call.summed), stacked)


@functools.cache
def _named(name: str) -> type["KernelFunction"]:
    """Autograd's graph shows the name of a Function's class."""
    return type(name, (KernelFunction,), {})


class _Held:
    """Hides a call from torch.func, which would take a named tuple apart."""

    def __init__(self, call: Call) -> None:
        self.call = call


class _OutputType(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    def or_zeros(self, change: Tensor | None) -> Tensor:
        return torch.zeros(self.shape, dtype=self.dtype, device=self.device) if change is None else change


class KernelFunction(torch.autograd.Function):
    @classmethod
    def run(cls, call: Call, inputs: Values) -> tuple[Tensor, ...]:
        """`jacobian(vectorize=True)` and `is_grads_batched` use an older vmap, which asks for no rule."""
        level = 0
        while any(isinstance(value, Tensor) and internals.is_legacy_batched(value) for value in inputs):
            level += 1
            inputs = [
                internals.remove_legacy_batch_dim(value, level, 1, 0) if isinstance(value, Tensor) else value
                for value in inputs
            ]
        outputs = cls.apply(_Held(call._replace(levels=call.levels + level) if level else call), *inputs)
        for put_back in range(level, 0, -1):
            outputs = tuple(
                t.squeeze(0) if t.shape[0] == 1 else internals.add_legacy_batch_dim(t, 0, put_back)
                for t in outputs
            )
        return outputs

    @staticmethod
    def forward(*args: Any) -> tuple[Tensor, ...]:
        return dispatch(args[0].call, args[1:])

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], held: _Held, *inputs: Any) -> tuple[Any, Any]:
        outputs = _apply_to_batch(held.call, inputs, in_dims[1:])
        return outputs, (0,) * len(outputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        held, *values = inputs
        ctx.call = held.call
        ctx.numbers = [None if isinstance(value, Tensor) else value for value in values]
        ctx.outputs = [
            _OutputType(t.shape, t.dtype, t.device) if is_differentiable(t) else None for t in output
        ]
        saved = [value for value in values if isinstance(value, Tensor)]
        saved += output if held.call.op.rules.reads_outputs else ()
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)
        ctx.mark_non_differentiable(*(t for t in output if not is_differentiable(t)))
        ctx.set_materialize_grads(False)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        inputs, outputs = _restore(ctx, ctx.saved_tensors)
        needs, batch = tuple(ctx.needs_input_grad[1:]), Batch(ctx.call.levels, inputs)
        if batch.size == 0:
            return None, *(torch.zeros_like(inputs[k]) if need else None for k, need in enumerate(needs))
        grads = tuple(like and like.or_zeros(grad) for grad, like in zip(grads, ctx.outputs, strict=True))
        op = ctx.call.op
        with _without_autocast(inputs), as_read_by(op.bindings), Samples(batch) as samples:
            gradients = functools.partial(_gradients, op, samples, (inputs, outputs, grads), needs)
            if batch.levels and op.found.backward_may_sum:
                attempt = summing.Summing(samples, inputs, needs)
                try:
                    return None, *gradients(attempt)
                except Exception:
                    if not attempt.made_a_sum:
                        raise
                    # The backward did arithmetic on a `Sum`, so it needs each sample's own gradient.
                    op.found.backward_may_sum = False
            return None, *gradients(None)

    @staticmethod
    @torch.compiler.disable
    def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        op = ctx.call.op
        # torch turns forward mode off here, which would hide this code from an outer jvp and give it zeros.
        with internals.forward_mode_enabled(True):
            inputs, outputs = _restore(ctx, [forward_ad.unpack_dual(t).primal for t in ctx.saved_tensors])
            moves = [t if is_differentiable(v) else None for t, v in zip(tangents, inputs, strict=True)]
            batch = Batch(ctx.call.levels, inputs)
            found: Values = [None] * len(ctx.outputs)
            with _without_autocast(inputs), Samples(batch) as samples:
                if batch.size != 0:
                    found = op.derivatives.jvp(op, *map(samples.hide, (inputs, outputs, moves)))
                names = op.names(len(inputs) + len(found))[len(inputs) :]
                for name, tangent, like in zip(names, found, ctx.outputs, strict=True):
                    if op.rules.jvp and like and tangent is not None:
                        op.rules.jvp.require_shape(tangent, name, like.shape[batch.levels :])
                shown = list(samples.show(found))
            for k, like in enumerate(ctx.outputs):
                if like and shown[k] is not None:
                    shown[k] = samples.total(shown[k], like.shape[: batch.levels]).to(like.dtype).contiguous()
            return tuple(like and like.or_zeros(each) for each, like in zip(shown, ctx.outputs, strict=True))


# `apply` looks up this signature on every call, and building it takes longer than a small launch.
KernelFunction.forward.__signature__ = inspect.signature(KernelFunction.forward)  # type: ignore[attr-defined]


def _restore(ctx: Any, saved: Sequence[Tensor]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The inputs and the outputs. An output that was not saved is None."""
    left = iter(saved)
    inputs = tuple(next(left) if number is None else number for number in ctx.numbers)
    return inputs, tuple(next(left, None) for _ in ctx.outputs)


def _without_autocast(inputs: Values) -> AbstractContextManager[object]:
    """A derivative runs in the dtypes that the op ran in, also when it is taken inside the region."""
    kind = next(value.device.type for value in inputs if isinstance(value, Tensor))
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()


def _gradients(
    op: Definition, samples: Samples, arguments: Values, needs: Values, attempt: summing.Summing | None
) -> list[Tensor | None]:
    """`arguments` are the inputs, the outputs and their gradients."""
    token = summing.attempt.set(attempt)
    try:
        inputs, outputs, grads = map(samples.hide, arguments)
        found = op.derivatives.backward(op, inputs, outputs, grads, needs)
    finally:
        summing.attempt.reset(token)
    gradients: list[Tensor | None] = []
    for value, needed, gradient in zip(arguments[0], needs, found, strict=True):
        if not needed or gradient is None:
            gradients.append(None)
        elif isinstance(gradient, summing.Sum):
            gradients.append(gradient.tensor.sum_to_size(value.shape))
        else:
            gradients.append(samples.total(samples.show([gradient])[0], value.shape[: samples.batch.levels]))
    return gradients
