"""Second derivatives through a registered backward whose own kernels have no backward.

Autograd cannot go back through such a kernel, one with shared memory for instance. But forward mode applies
to any kernel, and second derivatives are symmetric, so forward mode gives the same numbers.
"""

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from labkit.base import torch_internals as internals
from labkit.wiring import generated
from labkit.wiring.calling import Calls, collecting_calls
from labkit.wiring.definition import Definition, Values


def watching() -> AbstractContextManager[Calls]:
    """Collect the ops that a backward calls, if its result may be differentiated in reverse mode."""
    return collecting_calls(torch.is_grad_enabled() and not internals.forward_mode_is_on())


def differentiable(op: Definition, inputs: Values, grads: Values, gradients: Values, seen: Values) -> Values:
    """The gradients that a backward returned. If autograd cannot go back through them, forward mode will."""
    if all(generated.has_backward(*call) for call in seen):
        return gradients
    found = generated.positions([isinstance(gradient, Tensor) for gradient in gradients])
    rule = functools.partial(_second_order, op, len(inputs), found)
    new = iter(_BySymmetry.apply(rule, len(found), *inputs, *grads, *(gradients[k].detach() for k in found)))
    return [next(new) if k in found else gradient for k, gradient in enumerate(gradients)]


def _second_order(
    op: Definition, count: int, found: Sequence[int], args: Values, cotangents: Values, needs: Sequence[bool]
) -> list[Any]:
    inputs, grads, along = args[:count], args[count:], generated.placed(cotangents, found, count)
    _, to_inputs = generated.changes_of_backward(op, inputs, grads, needs[:count], along)
    return to_inputs + (generated.jvp(op, inputs, along) if any(needs[count:]) else [None] * len(grads))


class _BySymmetry(torch.autograd.Function):
    """Returns its last `count` arguments, as functions of the others whose backward is `rule`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(rule: Any, count: int, *args: Any) -> tuple[Tensor, ...]:
        return tuple(gradient.clone() for gradient in args[len(args) - count :])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.rule, args = inputs[0], inputs[2 : len(inputs) - len(output)]
        ctx.numbers = [None if isinstance(value, Tensor) else value for value in args]
        ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in args))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Any, ...]:
        args = [n if t is None else t for t, n in zip(ctx.saved_tensors, ctx.numbers, strict=True)]
        needs = ctx.needs_input_grad[2 : 2 + len(args)]
        return None, None, *ctx.rule(args, cotangents, needs), *[None] * len(cotangents)
