"""Rows that combine gradients with vmap. Their oracle is ordinary autograd in a plain loop."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from labkit.checking.batches import (
    batch,
    batch_size,
    looped,
    main_patterns,
    on_last_axes,
    vmapped,
    with_smallest_batch,
)
from labkit.checking.comparing import Tensors, compare, copies
from labkit.checking.derivatives import func_gradient_of, gradient_of, smooth, weighted_sum, weights_for
from labkit.checking.subject import InDims, Subject, replaced
from labkit.checking.verdicts import Verdict, errors_fail, noting_unsupported, wrong


def _for_each_pattern(subject: Subject, attempt: Callable[[InDims, int], None], cases: list[InDims]) -> None:
    refusals: list[Verdict] = []
    for dims in dict.fromkeys([*cases, on_last_axes(subject, cases[-1])]):
        with noting_unsupported(refusals):
            with_smallest_batch(partial(attempt, dims), batch_size(subject))
    if refusals:
        raise refusals[0]


def backward_through_vmap(subject: Subject) -> None:
    function = smooth(subject)

    def attempt(dims: InDims, size: int) -> None:
        inputs = batch(subject, dims, size)
        text = f"{subject.text(subject.vmap_text(dims), inputs)}.backward(grad)"
        with errors_fail("vmap-gradient", text):
            got = gradient_of(vmapped(function, dims), subject.floats)(*copies(inputs))
        oracle = gradient_of(looped(function, dims), subject.floats)
        if mismatch := compare(got, oracle, inputs, subject.gradient_names()):
            cause = "rule-drops-gradient" if mismatch.all_zero else "vmap-gradient"
            raise wrong(cause, mismatch, "a loop over the rows", text)

    _for_each_pattern(subject, attempt, subject.patterns)


def func_grad(subject: Subject) -> None:
    function, inputs = smooth(subject), subject.rows[0]
    weights = weights_for(function(*inputs))
    text = subject.text(f"grad({subject.name})")
    with errors_fail("func-gradient", text, no_memory="kernel-in-backward"):
        got = func_gradient_of(function, subject.floats, weights)(*copies(inputs))
    oracle = gradient_of(function, subject.floats, weights)
    if mismatch := compare(got, oracle, inputs, subject.gradient_names()):
        raise wrong("func-gradient", mismatch, ".backward()", text)


def grad_of_vmap(subject: Subject) -> None:
    function = smooth(subject)

    def attempt(dims: InDims, size: int) -> None:
        inputs = batch(subject, dims, size)
        weights = weights_for(looped(function, dims)(*inputs))
        text = subject.text(f"grad({subject.vmap_text(dims)})", inputs)
        with errors_fail("vmap-gradient", text, no_memory="rule-drops-gradient"):
            got = func_gradient_of(vmapped(function, dims), subject.floats, weights)(*copies(inputs))
        oracle = gradient_of(looped(function, dims), subject.floats, weights)
        if mismatch := compare(got, oracle, inputs, subject.gradient_names()):
            raise wrong("vmap-gradient", mismatch, "a loop over the rows", text)

    _for_each_pattern(subject, attempt, main_patterns(subject))


def vmap_of_grad(subject: Subject) -> None:
    function, count = smooth(subject), len(subject.inputs)

    # The weights follow the inputs as arguments, so that the incoming gradient can be batched or shared.
    def by_func(*tensors: Tensor) -> Tensors:
        return func_gradient_of(function, subject.floats, tensors[count:])(*tensors[:count])

    def by_autograd(*tensors: Tensor) -> Tensors:
        return gradient_of(function, subject.floats, tensors[count:])(*tensors[:count])

    def attempt(dims: InDims, size: int) -> None:
        inputs = batch(subject, dims, size)
        batched = weights_for(looped(function, dims)(*inputs))
        text = subject.text(subject.vmap_text(dims, f"grad({subject.name})"), inputs)
        for weights, axis in ((batched, 0), ([weight[0] for weight in batched], None)):
            all_dims, tensors = (*dims, *[axis] * len(weights)), [*inputs, *weights]
            with errors_fail("backward-rule", text, no_memory="kernel-in-backward"):
                got = vmapped(by_func, all_dims)(*copies(tensors))
            if mismatch := compare(got, looped(by_autograd, all_dims), tensors, subject.gradient_names()):
                raise wrong("backward-rule", mismatch, "one .backward() for each row", text)

    _blame_backward(partial(_for_each_pattern, subject, attempt, subject.patterns))


def jacrev(subject: Subject) -> None:
    function, inputs = smooth(subject), subject.rows[0]
    # Three random mixtures of the outputs stand in for a Jacobian that may have a million rows.
    mixtures = [weights_for(function(*inputs), seed) for seed in range(3)]
    text = subject.text(f"jacrev({subject.name})")

    def mixed(*tensors: Tensor) -> Tensor:
        outputs = function(*replaced(inputs, dict(zip(subject.floats, tensors, strict=True))))
        return torch.stack([weighted_sum(outputs, weights) for weights in mixtures])

    def oracle(*tensors: Tensor) -> Tensors:
        rows = [gradient_of(function, subject.floats, weights)(*tensors) for weights in mixtures]
        return [torch.stack(column) for column in zip(*rows, strict=True)]

    def attempt() -> None:
        with errors_fail("backward-rule", text, no_memory="kernel-in-backward"):
            floats = copies([inputs[index] for index in subject.floats])
            got = torch.func.jacrev(mixed, tuple(range(len(floats))))(*floats)
        if mismatch := compare(got, oracle, inputs, subject.gradient_names()):
            raise wrong("backward-rule", mismatch, "one .backward() for each row of the Jacobian", text)

    _blame_backward(attempt)


def _blame_backward(attempt: Callable[[], None]) -> None:
    """Forward is known to have a rule by now, so a missing one is backward's."""
    try:
        attempt()
    except Verdict as verdict:
        if verdict.cause == "no-vmap-rule":
            verdict.cause = "backward-rule"
        raise
