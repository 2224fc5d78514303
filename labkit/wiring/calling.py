"""Calling an op on tensors and numbers, by the shortest way that every transform and tracer still sees."""

from typing import Any

import torch
from torch import Tensor

from labkit.base import torch_internals as internals
from labkit.wiring import library, summing
from labkit.wiring.batch import ONE_SAMPLE
from labkit.wiring.definition import Call, Definition, Values
from labkit.wiring.execution import fill
from labkit.wiring.function import apply
from labkit.wiring.starts import settle_starts, with_starts


def call_op(op: Definition, inputs: Values, validate: bool = True) -> tuple[Any, ...]:
    op, inputs = settle_starts(op, inputs)
    call, attempt = Call(op, validate), summing.attempt.get()
    if internals.jit_is_tracing():
        # It would record a Function as Python, which cannot be saved.
        return library.call_entry(call, inputs)
    return attempt.call(call, inputs, apply) if attempt else apply(call, inputs)


def call_plain(op: Definition, inputs: Values, validate: bool) -> tuple[Tensor, ...]:
    """What `call_op` comes to, sooner, where the inputs need nothing from torch."""
    if validate and op.rules.validation:
        op.rules.validation(*inputs)
    starts = op.starting_outputs(inputs)
    if not op.outputs_is_pure and torch.is_grad_enabled() and any(start.requires_grad for start in starts):
        return call_op(with_starts(op, len(inputs), len(starts)), (*inputs, *starts), False)
    return fill(op, ONE_SAMPLE, inputs, starts)
