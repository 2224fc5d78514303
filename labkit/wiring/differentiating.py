"""An op's derivatives for one sample: those that were registered, or else generated ones."""

from collections.abc import Sequence

import torch

from labkit.wiring import generated, summing
from labkit.wiring.definition import Definition, Values
from labkit.wiring.function import is_differentiable


def backward(op: Definition, inputs: Values, outputs: Values, grads: Values, needs: Sequence[bool]) -> Values:
    if not (rule := op.rules.backward):
        return generated.backward(op, inputs, grads, needs)
    names = op.names(len(inputs))
    found = rule.call(inputs, outputs, grads, names, needs)
    for name, value, needed, gradient in zip(names, inputs, needs, found, strict=True):
        if needed and gradient is not None and not isinstance(gradient, summing.Sum):
            rule.require_shape(gradient, name, value.shape)
    return found


def jvp(op: Definition, inputs: Values, outputs: Values, tangents: Values) -> Values:
    if not (rule := op.rules.jvp):
        return generated.jvp(op, inputs, tangents)
    tangents = [
        torch.zeros_like(value) if tangent is None and is_differentiable(value) else tangent
        for tangent, value in zip(tangents, inputs, strict=True)
    ]
    return rule.call(inputs, outputs, tangents, op.names(len(inputs) + len(outputs))[len(inputs) :])
