"""Checks that combine gradients with vmap. Their oracle is ordinary autograd in a plain loop."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from labkit.checking.autodiff import func_gradient_of, gradient_of, weighted_sum, weights_for
from labkit.checking.batches import batch, looped, main_patterns, on_last_axes, vmapped, with_smallest_batch
from labkit.checking.flat import Tensors
from labkit.checking.subject import InDims, Subject
from labkit.checking.verdicts import require_same


def _for_each_pattern(subject: Subject, attempt: Callable[[InDims, int], None], cases: list[InDims]) -> None:
    for dims in dict.fromkeys([*cases, on_last_axes(subject, cases[-1])]):
        with subject.past_refusals():
            with_smallest_batch(subject, partial(attempt, dims))


def backward_through_vmap(subject: Subject) -> None:
    def attempt(dims: InDims, size: int) -> None:
        inputs = batch(subject, dims, size)
        through, oracle = (
            gradient_of(over(subject.smooth, dims), subject.floats) for over in (vmapped, looped)
        )
        text = f"{subject.text(subject.vmap_text(dims), inputs)}.backward(grad)"
        require_same(through, oracle, inputs, subject.gradient_names(), "vmap-gradient", text)

    _for_each_pattern(subject, attempt, subject.patterns)


def func_grad(subject: Subject) -> None:
    weights = weights_for(subject.smooth(*subject.samples[0]))
    by_func, oracle = (
        way(subject.smooth, subject.floats, weights) for way in (func_gradient_of, gradient_of)
    )
    text = subject.text(f"grad({subject.name})")
    require_same(by_func, oracle, subject.samples[0], subject.gradient_names(), "func-gradient", text)


def grad_of_vmap(subject: Subject) -> None:
    def attempt(dims: InDims, size: int) -> None:
        inputs = batch(subject, dims, size)
        weights = weights_for(looped(subject.smooth, dims)(*inputs))
        by_func = func_gradient_of(vmapped(subject.smooth, dims), subject.floats, weights)
        oracle = gradient_of(looped(subject.smooth, dims), subject.floats, weights)
        text = subject.text(f"grad({subject.vmap_text(dims)})", inputs)
        require_same(by_func, oracle, inputs, subject.gradient_names(), "vmap-gradient", text)

    _for_each_pattern(subject, attempt, main_patterns(subject))


def vmap_of_grad(subject: Subject) -> None:
    def gradients(way: Callable[..., Callable[..., Tensors]], *tensors: Tensor) -> Tensors:
        """The incoming gradients follow the inputs, so that they can be batched or shared."""
        count = len(subject.inputs)
        return way(subject.smooth, subject.floats, tensors[count:])(*tensors[:count])

    def attempt(dims: InDims, size: int) -> None:
        inputs = batch(subject, dims, size)
        batched = weights_for(looped(subject.smooth, dims)(*inputs))
        for weights, axis in ((batched, 0), ([weight[0] for weight in batched], None)):
            all_dims = (*dims, *[axis] * len(weights))
            by_func = vmapped(partial(gradients, func_gradient_of), all_dims)
            oracle = looped(partial(gradients, gradient_of), all_dims)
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
