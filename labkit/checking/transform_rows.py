"""Optional transforms. An error here means "unsupported"; only a wrong value fails."""

from collections.abc import Callable
from functools import partial
from types import FunctionType

import torch
from torch import Tensor

from labkit.checking.batches import batch, batch_size, vmapped
from labkit.checking.comparing import (
    TensorFunction,
    Tensors,
    compare,
    copies,
    far_apart,
    finite_part,
    typical_size,
)
from labkit.checking.derivatives import (
    func_gradient_of,
    gradient_of,
    of_one_input,
    pull_back,
    smooth,
    tracked,
    weights_for,
)
from labkit.checking.differences import Slopes, generic_points, random_direction
from labkit.checking.subject import Subject
from labkit.checking.variation import spread
from labkit.checking.verdicts import Verdict, errors_are_unsupported, noting_unsupported, skipped, wrong

_AUTOCAST_VALUE_LIMIT = 0.1
_AUTOCAST_GRADIENT_LIMIT = 0.3  # Rounding moves some inputs across kinks, where gradients jump.


def _tangents(function: TensorFunction, index: int, direction: Tensor) -> TensorFunction:
    def tangents(*tensors: Tensor) -> Tensors:
        along = direction.to(tensors[index].device, tensors[index].dtype)
        return torch.func.jvp(of_one_input(function, tensors, index), (tensors[index],), (along,))[1]

    return tangents


def _judge_tangents(subject: Subject, order: int) -> None:
    point = generic_points(subject)[-1]
    weights = weights_for(smooth(subject)(*point))
    name = f"jvp({subject.name})" if order == 1 else f"jvp(jvp({subject.name}))"
    refusals: list[Verdict] = []
    for index in subject.floats:
        text = f"{subject.text(name, point)} along {subject.names[index]}"
        direction = random_direction(point[index], 1)
        function = smooth(subject) if order == 1 else _tangents(smooth(subject), index, direction)
        with noting_unsupported(refusals), errors_are_unsupported(text):
            tangents = _tangents(function, index, direction)(*copies(point))
            terms = torch.cat([finite_part(t * w).flatten() for t, w in zip(tangents, weights, strict=True)])
            claim = float(terms.sum())
            judgement = Slopes(function, point, weights).judge(index, direction, claim, float(terms.norm()))
            if judgement.agrees is False:
                cause = "nested-jvp" if order == 2 else "wrong-jvp" if terms.any() else "jvp-zeros"
                evidence = (
                    f"Compared with finite differences, the tangent is {'wrong' if terms.any() else 'zero'}."
                )
                raise Verdict(
                    "fail", cause, evidence, text, f"got {claim:.6g}, expected {judgement.slope:.6g}"
                )
    if refusals:
        raise refusals[0]


forward_mode = partial(_judge_tangents, order=1)
forward_mode_twice = partial(_judge_tangents, order=2)


def second_order(subject: Subject) -> None:
    function, indices, point = smooth(subject), subject.floats, generic_points(subject)[-1]
    outputs = function(*point)
    weights, scale = weights_for(outputs), typical_size(outputs) or 1.0

    def curved(*tensors: Tensor) -> Tensors:
        # With a square in the loss, the incoming gradient depends on the inputs too.
        finite = [torch.where(output.isfinite(), output, 0.0) for output in function(*tensors)]
        return [output + output * output / (4 * scale) for output in finite]

    first = gradient_of(curved, indices, weights)
    second_weights = weights_for(first(*point), seed=1)

    def by_func() -> Tensors:
        return func_gradient_of(func_gradient_of(curved, indices, weights), indices, second_weights)(*point)

    def by_autograd() -> Tensors:
        inputs = tracked(copies(point), indices)
        leaves = [inputs[index] for index in indices]
        gradients = pull_back(curved(*inputs), leaves, weights, create_graph=True)
        pairs = zip(gradients, second_weights, strict=True)
        # Not pull_back: a gradient with no graph must raise here, as it would for the user.
        return torch.autograd.grad(sum((g * w).sum() for g, w in pairs), leaves)  # type: ignore[arg-type]

    routes = {
        subject.text(f"grad(grad({subject.name}))", point): by_func,
        f"{subject.text(tensors=point)}, then autograd.grad twice with create_graph=True": by_autograd,
    }
    slopes = Slopes(first, point, second_weights, floor=scale / max(spread(point[i]) for i in indices))
    refusals: list[Verdict] = []
    judged: Tensors = []
    for text, route in routes.items():
        with noting_unsupported(refusals), errors_are_unsupported(text):
            results = route()
            if judged and not compare(results, partial(list, judged), [], subject.names):
                continue
            for index, result in zip(indices, results, strict=True):
                agrees, detail = slopes.judge_gradient(index, result)
                if agrees is False:
                    evidence = (
                        f"Compared with finite differences, the second derivative in {subject.names[index]} "
                        f"is {'wrong' if result.any() else 'zero'}."
                    )
                    raise Verdict("fail", "second-order", evidence, text, detail)
            judged = results
    if refusals and not judged:
        raise refusals[0]


def autocast(subject: Subject) -> None:
    cases = [subject.cast(row, torch.float32) for row in subject.rows[:5]]
    if not any(tensor.is_floating_point() for tensor in subject.inputs) or not subject.accepts(cases[0]):
        raise skipped("It takes no float32 arguments.")
    refusals: list[Verdict] = []
    for dtype in (torch.bfloat16, torch.float16):
        text = f"{subject.text(tensors=cases[0])} under autocast(dtype={dtype})"
        mixed = partial(_under_autocast, subject, dtype)
        with noting_unsupported(refusals), errors_are_unsupported(text):
            if name := far_apart(mixed, subject.call, cases, subject.output_names, _AUTOCAST_VALUE_LIMIT):
                rounded = partial(_with_rounded_inputs, subject, dtype)
                other = far_apart(mixed, rounded, cases, subject.output_names, _AUTOCAST_VALUE_LIMIT / 2)
                evidence = f"Compared with float32, {name} is off by more than {_AUTOCAST_VALUE_LIMIT:.0%}."
                raise Verdict(
                    "fail", "autocast-values" if other else "autocast-rounds-inputs", evidence, text
                )
            if subject.backward_works:
                low, high = (gradient_of(smooth(subject, f), subject.floats) for f in (mixed, subject.call))
                if name := far_apart(low, high, cases, subject.gradient_names(), _AUTOCAST_GRADIENT_LIMIT):
                    evidence = (
                        f"Compared with float32, {name} is off by more than {_AUTOCAST_GRADIENT_LIMIT:.0%}."
                    )
                    raise Verdict("fail", "autocast-values", evidence, text)
    if refusals:
        raise refusals[0]


def _under_autocast(subject: Subject, dtype: torch.dtype, *tensors: Tensor) -> Tensors:
    # The cache would hand bfloat16 copies of a module's weights to the float16 run.
    with torch.autocast(subject.device.type, dtype, cache_enabled=False):
        return subject.call(*tensors)


def _with_rounded_inputs(subject: Subject, dtype: torch.dtype, *tensors: Tensor) -> Tensors:
    return subject.call(*subject.cast(subject.cast(tensors, dtype), torch.float32))


def compiled(subject: Subject) -> None:
    _against_eager(subject, subject.call, subject.rows[0], f"compile({subject.name})")


def compiled_vmap(subject: Subject) -> None:
    dims = subject.patterns[-1]
    inputs = batch(subject, dims, batch_size(subject))
    _against_eager(subject, vmapped(subject.call, dims), inputs, f"compile({subject.vmap_text(dims)})")


def _compile(function: TensorFunction, backend: str) -> Callable[..., Tensors]:
    def entry(*tensors: Tensor) -> Tensors:
        return function(*tensors)

    # torch counts recompilations per code object and gives up after eight, so each audit needs its own.
    fresh = FunctionType(entry.__code__.replace(), entry.__globals__, closure=entry.__closure__)
    return torch.compile(fresh, fullgraph=True, dynamic=False, backend=backend)


def _against_eager(subject: Subject, function: TensorFunction, inputs: Tensors, name: str) -> None:
    text = subject.text(name, inputs)
    fast = _compile(function, subject.backend)
    with errors_are_unsupported(text):
        if mismatch := compare(fast(*copies(inputs)), function, inputs, subject.output_names):
            raise wrong("compile-values", mismatch, "eager mode", text)
        if subject.backward_works:
            got = gradient_of(smooth(subject, fast), subject.floats)(*copies(inputs))
            oracle = gradient_of(smooth(subject, function), subject.floats)
            if mismatch := compare(got, oracle, inputs, subject.gradient_names()):
                raise wrong("compile-gradient", mismatch, "eager mode", f"{text}.backward(grad)")
