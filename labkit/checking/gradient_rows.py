"""Rows about ordinary autograd."""

from functools import partial

import torch

from labkit.checking.comparing import compare, copies, far_apart, identical, typical_size
from labkit.checking.derivatives import gradient_of, pull_back, smooth, tracked, weights_for
from labkit.checking.differences import Slopes, generic_points, random_direction
from labkit.checking.isolation import first_uninitialised
from labkit.checking.layouts import one_value_expanded, strided_views
from labkit.checking.structure import named_tensors
from labkit.checking.subject import Subject, replaced
from labkit.checking.value_rows import in_float64, precision_limit, strided_inputs
from labkit.checking.verdicts import Verdict, errors_fail, skipped, wrong


def _text(subject: Subject, inputs: list[torch.Tensor] | None = None) -> str:
    return f"{subject.text(tensors=inputs)}.backward(grad)"


def backward(subject: Subject) -> None:
    """Backward runs, leaves its inputs alone and returns numbers."""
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
    gradients = gradient_of(smooth(subject), subject.floats)
    if (position := first_uninitialised(lambda: gradients(*copies(subject.inputs)))) is not None:
        evidence = f"Part of {subject.gradient_names()[position]} is never given a value."
        raise Verdict("fail", "uninitialised", evidence, _text(subject))
    _reject_nan_gradients(subject)
    subject.backward_works = True


def _run_backward(subject: Subject) -> None:
    inputs = tracked(copies(subject.inputs), subject.floats)
    outputs = subject.call(*inputs)
    subject.smooth_outputs = [index for index, output in enumerate(outputs) if output.requires_grad]
    if not subject.smooth_outputs:
        raise Verdict("unsupported", "not-differentiable", "No output requires grad.", _text(subject))
    outputs = tuple(outputs[index] for index in subject.smooth_outputs)
    weights = weights_for(outputs)
    watched = [*weights, *inputs, *outputs]
    names = ["the incoming gradient"] * len(weights) + subject.names + ["the output"] * len(outputs)
    before = copies(watched)
    pull_back(outputs, [inputs[index] for index in subject.floats], weights)
    for name, old, new in zip(names, before, watched, strict=True):
        if not identical(old, new):
            raise Verdict("fail", "backward-mutates", f"Backward changed {name}.", _text(subject))


def _must_differentiate(subject: Subject) -> bool:
    if subject.differentiable or subject.reference is None:
        return bool(subject.differentiable)
    try:
        result = subject.reference(*subject.arguments(tracked(copies(subject.inputs), subject.floats)))
    except Exception:
        return False  # A NumPy reference refuses tensors that require grad.
    return not subject.smooth_outputs and any(tensor.requires_grad for _, tensor in named_tensors(result))


def _reject_nan_gradients(subject: Subject) -> None:
    function = smooth(subject)
    for inputs in (subject.inputs, subject.rows[0]):
        outputs = function(*copies(inputs))
        if not all(output.isfinite().all() for output in outputs):
            continue
        gradients = gradient_of(function, subject.floats)(*copies(inputs))
        for index, name, gradient in zip(subject.floats, subject.gradient_names(), gradients, strict=True):
            bad = gradient.isnan().cpu()
            if not bad.any():
                continue
            # At the edge of a domain, as for sqrt at 0, there is no slope to expect.
            direction = random_direction(inputs[index], 0) * bad
            slopes = Slopes(function, inputs, weights_for(outputs))
            if slopes.judge(index, direction, torch.nan, 0.0).agrees is False:
                evidence = f"The output is finite, but {name} has NaNs."
                raise Verdict("fail", "nan-gradient", evidence, _text(subject))


def finite_differences(subject: Subject) -> None:
    function = smooth(subject)
    confirmed = False
    for point in generic_points(subject):
        weights = weights_for(function(*copies(point)))
        try:
            gradients = gradient_of(function, subject.floats, weights)(*copies(point))
        except Exception:
            if not subject.takes_float64:
                raise
            subject.takes_float64 = False  # Only forward does.
            return finite_differences(subject)
        slopes = Slopes(function, point, weights)
        for index, name, gradient in zip(subject.floats, subject.gradient_names(), gradients, strict=True):
            agrees, detail = slopes.judge_gradient(index, gradient)
            if agrees is False:
                cause, fault = ("wrong-gradient", "wrong") if gradient.any() else ("missing-gradient", "zero")
                evidence = f"Compared with finite differences, {name} is {fault}."
                raise Verdict("fail", cause, evidence, _text(subject, point), detail)
            confirmed = confirmed or bool(agrees)
    if not confirmed:
        raise Verdict("skipped", "inconclusive", "The function is too rough or too noisy here. Try float64.")
    _one_gradient_at_a_time(subject)
    _in_the_given_type(subject)


def _in_the_given_type(subject: Subject) -> None:
    """Finite differences vouch for float64, which may be another kernel."""
    if (limit := precision_limit(subject)) is None:
        return
    gradients = gradient_of(smooth(subject), subject.floats)
    wider = in_float64(subject, gradients)
    if name := far_apart(gradients, wider, subject.rows[:5], subject.gradient_names(), 3 * limit):
        evidence = f"Compared with the same call in float64, {name} is off by more than {3 * limit:.0%}."
        raise Verdict("fail", "low-precision", evidence, _text(subject))


def _one_gradient_at_a_time(subject: Subject) -> None:
    function, inputs = smooth(subject), subject.rows[0]
    together = gradient_of(function, subject.floats)
    floor = typical_size(together(*copies(inputs)))
    for position, index in enumerate(subject.floats):
        text = f"{_text(subject)} when only {subject.names[index]} requires grad"
        with errors_fail("needs-input-grad", text):
            alone = gradient_of(function, [index])(*copies(inputs))
        oracle = partial(lambda at, *tensors: [together(*tensors)[at]], position)
        if mismatch := compare(alone, oracle, inputs, subject.gradient_names([index]), floor=floor):
            raise wrong("needs-input-grad", mismatch, "asking for every gradient", text)


def gradient_strides(subject: Subject) -> None:
    function, inputs, names = smooth(subject), subject.rows[0], subject.gradient_names()
    weights = weights_for(function(*copies(inputs)))
    floor = typical_size(gradient_of(function, subject.floats, weights)(*copies(inputs)))
    for position, weight in enumerate(weights):
        for view in (one_value_expanded(weight), *strided_views(weight)):
            text = f"{_text(subject)} where grad has strides {view.stride()}"
            incoming = replaced(copies(weights), {position: view})
            oracle = gradient_of(function, subject.floats, copies(incoming))
            leaves = tracked(copies(inputs), subject.floats)
            with errors_fail("gradient-strides", text):
                got = pull_back(function(*leaves), [leaves[index] for index in subject.floats], incoming)
            if mismatch := compare(got, oracle, inputs, names, floor=floor):
                raise wrong("gradient-strides", mismatch, "a contiguous copy of the same gradient", text)

    gradients = gradient_of(function, subject.floats, weights)
    for strided in strided_inputs(subject):
        if any(0 in tensor.stride() for tensor in strided):
            continue  # Equal values are ties, where rounding picks the gradient.
        try:
            if compare(function(*strided), function, strided, subject.output_names):
                continue
        except Exception:
            continue  # Faults in forward belong to the row "input strides".
        with errors_fail("saved-strides", _text(subject, strided)):
            got = gradients(*strided)
        if mismatch := compare(got, gradients, strided, names, floor=floor):
            raise wrong("saved-strides", mismatch, "contiguous inputs", _text(subject, strided))
