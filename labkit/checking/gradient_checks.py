"""Checks of ordinary autograd."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from labkit.base.comparing import identical
from labkit.base.trees import tensors_in
from labkit.checking.agreement import OracleTrial
from labkit.checking.autodiff import as_leaves, gradient_of, vjp, weights_for
from labkit.checking.counterexample import Counterexample
from labkit.checking.differences import FiniteDifferences
from labkit.checking.locating import gradient_mismatch
from labkit.checking.naming import named_gradients
from labkit.checking.shrinking import truncated
from labkit.checking.subject import Subject
from labkit.checking.tensors import Tensors, coarsest, copies, replaced, typical_size
from labkit.checking.value_checks import (
    require_initialised,
    require_near_float64,
    require_own_buffers,
    strided_inputs,
)
from labkit.checking.variation import one_value_expanded, strided_views
from labkit.checking.verdicts import Reproducer, Verdict, errors_fail, require_same, skipped
from labkit.runtime import count_launches


def _text(subject: Subject, inputs: Tensors | None = None) -> str:
    return f"{subject.text(tensors=inputs)}.backward(grad)"


def backward(subject: Subject) -> None:
    """Backward runs, returns numbers, and neither changes nor shares what it works from."""
    if subject.differentiable is False:
        raise skipped("differentiable=False.")
    if not subject.floats or not any(output.is_floating_point() for output in subject.outputs):
        raise skipped("It needs a floating-point argument and a floating-point result.")
    try:
        with errors_fail("backward-raises", _text(subject)):
            _run_backward(subject)
    except Verdict as verdict:
        if verdict.status == "unsupported" and _must_differentiate(subject):
            verdict.status, verdict.cause = "fail", "not-differentiable"
        raise
    names = subject.gradient_names()
    require_initialised(lambda: subject.gradients(*copies(subject.inputs)), names, _text(subject))
    require_own_buffers(subject.gradients, subject, _text(subject))
    _reject_nan_gradients(subject)
    _reject_fragile_state(subject)
    subject.backward_works = True


def _run_backward(subject: Subject) -> None:
    inputs = as_leaves(copies(subject.inputs), subject.floats)
    outputs = subject.call(*inputs)
    subject.smooth_outputs = [index for index, output in enumerate(outputs) if output.requires_grad]
    if not subject.smooth_outputs:
        raise Verdict("unsupported", "not-differentiable", "No output requires grad.", _text(subject))
    outputs = subject.with_gradients(outputs)
    weights = weights_for(outputs)
    watched = [*weights, *inputs, *outputs]
    names = ["the incoming gradient"] * len(weights) + subject.names + ["the output"] * len(outputs)
    before = copies(watched)
    with count_launches() as launches:
        found = torch.autograd.grad(outputs, [inputs[i] for i in subject.floats], weights, allow_unused=True)
    subject.launches_kernels |= launches.count > 0
    subject.has_sparse_gradient = any(g is not None and g.layout != torch.strided for g in found)
    for name, old, new in zip(names, before, watched, strict=True):
        if not identical(old, new):
            raise Verdict("fail", "backward-mutates", f"Backward changed {name}.", _text(subject))


def _must_differentiate(subject: Subject) -> bool:
    if subject.differentiable or subject.reference is None:
        return bool(subject.differentiable)
    try:
        result = subject.reference(*subject.arguments(as_leaves(copies(subject.inputs), subject.floats)))
    except Exception:
        return False  # A NumPy reference refuses tensors that require grad.
    return not subject.smooth_outputs and any(tensor.requires_grad for tensor in tensors_in(result))


def _reject_nan_gradients(subject: Subject) -> None:
    for inputs in (subject.inputs, subject.samples[0]):
        outputs = subject.smooth(*copies(inputs))
        if not all(output.isfinite().all() for output in outputs):
            continue
        gradients = subject.gradients(*copies(inputs))
        for index, name, gradient in zip(subject.floats, subject.gradient_names(), gradients, strict=True):
            if not (bad := gradient.isnan().cpu()).any():
                continue
            # At the edge of a domain, as for sqrt at 0, there is no slope to expect.
            slopes = FiniteDifferences(subject.smooth, inputs, weights_for(outputs), index)
            if slopes.judge(slopes.directions.random(0) * bad, torch.nan, 0.0).wrong:
                evidence = f"The output is finite, but {name} has NaNs."
                raise Verdict("fail", "nan-gradient", evidence, _text(subject))


def _reject_fragile_state(subject: Subject) -> None:
    """What backward works from must outlast other calls, and backward itself."""

    def call_forward(outputs: Tensors, leaves: Tensors) -> None:
        for arguments in _other_calls(subject):
            with suppress(Exception):
                subject.fn(*arguments)

    def call_backward(outputs: Tensors, leaves: Tensors) -> None:
        vjp(outputs, leaves, weights_for(outputs, seed=1), retain_graph=True)

    inputs, names = subject.samples[0], subject.gradient_names()
    floor = typical_size(subject.gradients(*inputs))
    for between, cause, when in (
        (call_forward, "shared-state", "after other calls of forward"),
        (call_backward, "spoils-saved-state", "for the second time, with retain_graph=True"),
    ):
        function = gradient_of(subject.smooth, subject.floats, before_backward=between)
        try:
            require_same(function, subject.gradients, inputs, names, cause, f"{_text(subject)} {when}", floor)
        except Verdict as verdict:
            # torch.compile, and a backward that calls autograd itself, may free their buffers and say so.
            if verdict.status == "fail" and "retain_graph" not in str(verdict.error):
                raise
            subject.notes.append(f"Backward cannot run {when}.")


def _other_calls(subject: Subject) -> Iterator[tuple[object, ...]]:
    """Arguments with other values, then with another size and other Python floats too."""
    inputs = as_leaves(copies(subject.samples[1]), subject.floats)
    yield subject.arguments(inputs)
    # A kernel may trust its sizes, so only tensors that all have one shape grow, and integers stay.
    if len({tensor.shape for tensor in inputs}) == 1 and inputs[0].ndim and len(subject.free) == len(inputs):
        inputs = [torch.cat([tensor, tensor]) for tensor in inputs]
    pairs = zip(subject.argument_names, subject.arguments(inputs), strict=True)
    yield tuple(
        0.75 * arg if type(arg) is float and name not in subject.fixed else arg for name, arg in pairs
    )


def finite_differences(subject: Subject) -> None:
    confirmed = False
    for point in subject.generic_points:
        weights = weights_for(subject.smooth(*copies(point)))
        try:
            gradients = gradient_of(subject.smooth, subject.floats, weights)(*copies(point))
        except Exception:
            if not subject.takes_float64:
                raise
            subject.takes_float64 = False  # Only forward does.
            del subject.generic_points
            return finite_differences(subject)
        for position, (index, gradient) in enumerate(zip(subject.floats, gradients, strict=True)):
            slopes = FiniteDifferences(subject.smooth, point, weights, index)
            judgement = slopes.judge_gradient(gradient)
            for faint in slopes.faint_parts() if judgement.right else ():
                part = gradient_of(subject.smooth, subject.floats, faint.weights)(*copies(point))[position]
                judgement = judgement if judgement.wrong else faint.judge_gradient(part)
            if judgement.wrong:
                cause, fault = ("wrong-gradient", "wrong") if gradient.any() else ("missing-gradient", "zero")
                name = subject.gradient_names()[position]
                evidence = f"Compared with finite differences, {name} is {fault}."
                reproducer = _reproducer(subject, point, index)
                raise Verdict(
                    "fail", cause, evidence, _text(subject, point), judgement.detail, reproducer=reproducer
                )
            confirmed = confirmed or judgement.right
    if not confirmed:
        raise Verdict("skipped", "inconclusive", "The function is too rough or too noisy here. Try float64.")
    _one_gradient_at_a_time(subject)
    # Finite differences vouch for float64, which may be another kernel.
    if subject.takes_float64 and coarsest(subject.inputs) != torch.float64:
        require_near_float64(subject, subject.gradients, subject.gradient_names(), _text(subject), slack=3)


def _reproducer(subject: Subject, point: Tensors, index: int) -> Reproducer:
    def run(tensors: Tensors) -> tuple[Tensors, Tensor]:
        weights = [truncated(weight, 2) for weight in weights_for(subject.smooth(*copies(tensors)))]
        gradients = gradient_of(subject.smooth, subject.floats, weights)(*copies(tensors))
        return weights, gradients[subject.floats.index(index)]

    def attempt(tensors: Tensors, first_only: bool = False) -> Counterexample | None:
        weights, gradient = run(tensors)
        slopes = FiniteDifferences(subject.smooth, tensors, weights, index)
        mismatch = gradient_mismatch(slopes, gradient, subject.gradient_names([index])[0], first_only)
        return Counterexample(mismatch, named_gradients(weights)) if mismatch else None

    return Reproducer(point, attempt, run, quick_attempt=partial(attempt, first_only=True))


def _one_gradient_at_a_time(subject: Subject) -> None:
    inputs = subject.samples[0]
    floor = typical_size(subject.gradients(*inputs))
    for position, index in enumerate(subject.floats):
        oracle = partial(lambda at, *tensors: [subject.gradients(*tensors)[at]], position)
        text = f"{_text(subject)} when only {subject.names[index]} requires grad"
        alone, names = gradient_of(subject.smooth, [index]), subject.gradient_names([index])
        require_same(alone, oracle, inputs, names, "needs-input-grad", text, floor)


def gradient_strides(subject: Subject) -> None:
    inputs, names = subject.samples[0], subject.gradient_names()
    weights = weights_for(subject.smooth(*inputs))
    gradients = partial(subject.weighted_gradients, gradient_of)
    same = partial(require_same, gradients, gradients, floor=typical_size(gradients(*inputs, *weights)))
    for position, weight in enumerate(weights):
        for view in (one_value_expanded(weight), *strided_views(weight)):
            text = f"{_text(subject)} where grad has strides {view.stride()}"
            same([*inputs, *replaced(weights, {position: view})], names, "gradient-strides", text)
    for strided in strided_inputs(subject):
        # With stride 0 all values tie, and rounding picks the gradient.
        if all(0 not in tensor.stride() for tensor in strided) and _forward_is_right(subject, strided):
            text = _text(subject, strided)
            same([*strided, *weights], names, "saved-strides", text)


def _forward_is_right(subject: Subject, strided: Tensors) -> bool:
    """Faults in forward belong to the check "input strides"."""
    with suppress(Exception):
        trial = OracleTrial(subject.call, subject.call, strided, subject.call(*strided))
        return not trial.plain_difference([], same_dtype=True)
    return False
