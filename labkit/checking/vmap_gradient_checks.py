"""Checks that combine gradients with vmap. Their oracle is ordinary autograd in a plain loop."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from labkit.checking.autodiff import func_gradient_of, gradient_of, weighted_sum, weights_for
from labkit.checking.batches import batch, looped, main_patterns, on_last_axes, vmapped, with_smallest_batch
from labkit.checking.subject import InDims, Subject
from labkit.checking.tensors import Tensors
from labkit.checking.verdicts import require_same


def _for_each_pattern(subject: Subject, attempt: Callable[[InDims, int], None], cases: list[InDims]) -> None:
    for dims in dict.fromkeys([*cases, on_last_axes(subject, cases[-1])]):
        with subject.deferring_refusals():
            with_smallest_batch(subject, partial(attempt, dims))


def _through_vmap(subject: Subject, by_func: bool, dims: InDims, size: int) -> None:
    inputs, name = batch(subject, dims, size), subject.vmap_text(dims)
    through, loop = vmapped(subject.smooth, dims), looped(subject.smooth, dims)
    if by_func:
        gradients, text = func_gradient_of(through, subject.floats), subject.text(f"grad({name})", inputs)
    else:
        gradients, text = gradient_of(through, subject.floats), f"{subject.text(name, inputs)}.backward(grad)"
    oracle = gradient_of(loop, subject.floats)
    require_same(gradients, oracle, inputs, subject.gradient_names(), "vmap-gradient", text)


def backward_through_vmap(subject: Subject) -> None:
    _for_each_pattern(subject, partial(_through_vmap, subject, False), subject.patterns)


def grad_of_vmap(subject: Subject) -> None:
    _for_each_pattern(subject, partial(_through_vmap, subject, True), main_patterns(subject))


def func_grad(subject: Subject) -> None:
    by_func, names = func_gradient_of(subject.smooth, subject.floats), subject.gradient_names()
    text = subject.text(f"grad({subject.name})")
    require_same(by_func, subject.gradients, subject.samples[0], names, "func-gradient", text)


def vmap_of_grad(subject: Subject) -> None:
    def attempt(dims: InDims, size: int) -> None:
        inputs = batch(subject, dims, size)
        batched = weights_for(looped(subject.smooth, dims)(*inputs))
        for weights, axis in ((batched, 0), ([weight[0] for weight in batched], None)):
            all_dims = (*dims, *[axis] * len(weights))
            by_func = vmapped(partial(subject.weighted_gradients, func_gradient_of), all_dims)
            oracle = looped(partial(subject.weighted_gradients, gradient_of), all_dims)
            text = subject.text(subject.vmap_text(dims, f"grad({subject.name})"), inputs)
            require_same(
                by_func, oracle, [*inputs, *weights], subject.gradient_names(), "backward-rule", text
            )

    _for_each_pattern(subject, attempt, subject.patterns)


def jacrev(subject: Subject) -> None:
    # Three random mixtures of the outputs stand in for a Jacobian that may have a million rows.
    mixtures = [weights_for(subject.smooth(*subject.samples[0]), seed) for seed in range(3)]

    def mixed(*tensors: Tensor) -> Tensor:
        outputs = subject.smooth(*tensors)
        return torch.stack([weighted_sum(outputs, weights) for weights in mixtures])

    def oracle(*tensors: Tensor) -> Tensors:
        rows = [gradient_of(subject.smooth, subject.floats, weights)(*tensors) for weights in mixtures]
        return [torch.stack(column) for column in zip(*rows, strict=True)]

    text = subject.text(f"jacrev({subject.name})")
    by_func = torch.func.jacrev(mixed, tuple(subject.floats))
    require_same(by_func, oracle, subject.samples[0], subject.gradient_names(), "backward-rule", text)
