"""The autograd.Function behind every op: its vmap rule, its backward and its forward mode."""

import contextlib
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from labkit.base import torch_internals as internals
from labkit.wiring import generated, second_order, summing
from labkit.wiring.batch import Batch
from labkit.wiring.execution import Call
from labkit.wiring.library import dispatch
from labkit.wiring.samples import Samples


def _is_differentiable(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


class _Held:
    """Hides a call from torch.func, which would take a named tuple apart."""

    def __init__(self, call: Call) -> None:
        self.call = call


class KernelFunction(torch.autograd.Function):
    """Each op has a subclass of its own name, which is the name that autograd's graph shows."""

    @classmethod
    def run(cls, call: Call, inputs: Sequence[Any]) -> tuple[Tensor, ...]:
        if any(isinstance(value, Tensor) and internals.is_legacy_batched(value) for value in inputs):
            return cls._run_under_legacy_vmap(call, inputs)
        return cls.apply(_Held(call), *inputs)

    @classmethod
    def _run_under_legacy_vmap(cls, call: Call, inputs: Sequence[Any]) -> tuple[Tensor, ...]:
        """`jacobian(vectorize=True)` and `is_grads_batched` use an older vmap, which asks for no rule."""
        level = 0
        while any(isinstance(value, Tensor) and internals.is_legacy_batched(value) for value in inputs):
            level += 1
            inputs = [
                internals.remove_legacy_batch_dim(value, level, 1, 0) if isinstance(value, Tensor) else value
                for value in inputs
            ]
        outputs = cls.apply(_Held(call._replace(levels=call.levels + level)), *inputs)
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
        stacked = [
            value if not isinstance(value, Tensor) else value[None] if dim is None else value.movedim(dim, 0)
            for value, dim in zip(inputs, in_dims[1:], strict=True)
        ]
        # Through `apply`, not the kernel, so that autograd and any outer vmap see the call.
        call = held.call
        outputs = call.op.apply(call._replace(levels=call.levels + 1), stacked)
        return outputs, (0,) * len(outputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        held, *values = inputs
        ctx.call, ctx.rules = held.call, held.call.op.rules
        ctx.numbers = [None if isinstance(value, Tensor) else value for value in values]
        ctx.outputs = [(t.shape, t.dtype, t.device) if _is_differentiable(t) else None for t in output]
        saved = [value for value in values if isinstance(value, Tensor)]
        saved += output if ctx.rules.reads_outputs else ()
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)
        ctx.mark_non_differentiable(*(t for t in output if not _is_differentiable(t)))
        ctx.set_materialize_grads(False)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        inputs, outputs = _restore(ctx, ctx.saved_tensors)
        needs, batch = tuple(ctx.needs_input_grad[1:]), Batch(ctx.call.levels, inputs)
        if batch.size == 0:
            return None, *(
                torch.zeros_like(v) if need else None for v, need in zip(inputs, needs, strict=True)
            )
        grads = tuple(
            like and (torch.zeros(like[0], dtype=like[1], device=like[2]) if grad is None else grad)
            for grad, like in zip(grads, ctx.outputs, strict=True)
        )
        with _without_autocast(inputs), Samples(batch) as samples:
            op, arguments = ctx.call.op, (ctx, samples, inputs, outputs, grads, needs)
            if batch.levels and op.backward_may_sum:
                attempt = summing.Summing(samples, inputs, needs)
                try:
                    return None, *_gradients(*arguments, attempt)
                except Exception:
                    if not attempt.made_a_sum:
                        raise
                    op.backward_may_sum = False  # It computes with what its ops return.
            return None, *_gradients(*arguments, None)

    @staticmethod
    @torch.compiler.disable
    def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        op, rule = ctx.call.op, ctx.rules.jvp
        # torch turns forward mode off here, which would hide this code from an outer jvp and give it zeros.
        with internals.forward_mode_enabled(True):
            inputs, outputs = _restore(ctx, [forward_ad.unpack_dual(t).primal for t in ctx.saved_tensors])
            tangents = tuple(
                t if _is_differentiable(v) else None for t, v in zip(tangents, inputs, strict=True)
            )
            batch = Batch(ctx.call.levels, inputs)
            found: Sequence[Any] = [None] * len(ctx.outputs)
            with _without_autocast(inputs), Samples(batch) as samples:
                if batch.size != 0:
                    hidden = samples.hide(inputs), samples.hide(outputs), samples.hide(tangents)
                    found = _registered_jvp(ctx, batch, *hidden) if rule else generated.jvp(op, *hidden[::2])
                found = samples.show(found)
            return tuple(
                like
                and (
                    torch.zeros(like[0], dtype=like[1], device=like[2])
                    if tangent is None
                    else samples.total(tangent, like[0][: batch.levels]).to(like[1]).contiguous()
                )
                for tangent, like in zip(found, ctx.outputs, strict=True)
            )


# `apply` looks up this signature on every call, and building it takes longer than a small launch.
KernelFunction.forward.__signature__ = inspect.signature(KernelFunction.forward)  # type: ignore[attr-defined]


def _restore(ctx: Any, saved: Sequence[Tensor]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The inputs and the outputs. An output that was not saved is None."""
    left = iter(saved)
    inputs = tuple(next(left) if number is None else number for number in ctx.numbers)
    return inputs, tuple(next(left, None) for _ in ctx.outputs)


def _without_autocast(inputs: Sequence[Any]) -> Any:
    """A derivative runs in the dtypes that the op ran in, also when it is taken inside the region."""
    kind = next(value.device.type for value in inputs if isinstance(value, Tensor))
    return (
        torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else contextlib.nullcontext()
    )


def _gradients(
    ctx: Any,
    samples: Samples,
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    grads: Sequence[Any],
    needs: Sequence[bool],
    attempt: summing.Summing | None,
) -> list[Tensor | None]:
    op, rule, batch = ctx.call.op, ctx.rules.backward, samples.batch
    names = op.names(len(inputs))
    token = summing.attempt.set(attempt)
    try:
        if rule:
            keywords = {"needs": needs} if rule.takes_needs else {}
            hidden = [samples.hide(values) for values in (inputs, outputs, grads)]
            with second_order.watching() as seen:
                found = rule.results(rule.function(*hidden, **keywords), names, "gradient")
            found = second_order.differentiable(op, hidden[0], hidden[2], found, seen)
        else:
            found = generated.backward(op, samples.hide(inputs), samples.hide(grads), needs)
    finally:
        summing.attempt.reset(token)
    gradients: list[Tensor | None] = []
    for name, value, needed, gradient in zip(names, inputs, needs, found, strict=True):
        if not needed or gradient is None:
            gradients.append(None)
        elif isinstance(gradient, summing.Sum):
            gradients.append(gradient.tensor.sum_to_size(value.shape))
        else:
            if rule:
                rule.require_shape(gradient, name, batch.sample_shape(value))
            gradients.append(samples.total(samples.show([gradient])[0], value.shape[: batch.levels]))
    return gradients


def _registered_jvp(
    ctx: Any, batch: Batch, inputs: Sequence[Any], outputs: Sequence[Any], tangents: Sequence[Any]
) -> Sequence[Any]:
    rule, names = ctx.rules.jvp, ctx.call.op.names(len(inputs) + len(outputs))[len(inputs) :]
    tangents = tuple(
        torch.zeros_like(value) if tangent is None and _is_differentiable(value) else tangent
        for tangent, value in zip(tangents, inputs, strict=True)
    )
    found = rule.results(rule.function(inputs, outputs, tangents), names, "tangent")
    for name, tangent, like in zip(names, found, ctx.outputs, strict=True):
        if like and tangent is not None:
            rule.require_shape(tangent, name, like[0][batch.levels :])
    return found
