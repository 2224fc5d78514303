"""Optional transforms. An error here means "unsupported"; only a wrong value fails."""

from functools import partial
from types import FunctionType

import torch
from torch import Tensor

from labkit.checking.agreement import OracleTrial, first_inaccurate
from labkit.checking.autodiff import as_leaves, func_gradient_of, gradient_of, vjp, weights_for
from labkit.checking.batches import batch, batch_size, vmapped
from labkit.checking.counterexample import Counterexample
from labkit.checking.differences import Directions, FiniteDifferences
from labkit.checking.locating import gradient_mismatch, tangent_mismatch
from labkit.checking.shrinking import truncated
from labkit.checking.subject import Subject
from labkit.checking.tensors import TensorFunction, Tensors, cast, copies, replaced, typical_size
from labkit.checking.variation import spread
from labkit.checking.verdicts import (
    Reproducer,
    Verdict,
    already_shown,
    errors_fail,
    inaccurate,
    require_same,
    skipped,
)

_AUTOCAST_VALUE_LIMIT = 0.1
_AUTOCAST_GRADIENT_LIMIT = 0.3  # Rounding moves some inputs across kinks, where gradients jump.


def _tangents(function: TensorFunction, index: int, direction: Tensor) -> TensorFunction:
    def tangents(*tensors: Tensor) -> Tensors:
        def of_one(tensor: Tensor) -> Tensors:
            return function(*replaced(tensors, {index: tensor}))

        return torch.func.jvp(of_one, (tensors[index],), (direction.to(tensors[index]),))[1]

    return tangents


def _derivative(subject: Subject, order: int, index: int, direction: Tensor) -> TensorFunction:
    """The function whose jvp is the derivative of that order."""
    return subject.smooth if order == 1 else _tangents(subject.smooth, index, direction)


def _judge_tangents(subject: Subject, order: int) -> None:
    point = subject.generic_points[-1]
    weights = weights_for(subject.smooth(*point))
    name = f"jvp({subject.name})" if order == 1 else f"jvp(jvp({subject.name}))"
    for index in subject.floats:
        text = f"{subject.text(name, point)} along {subject.names[index]}"
        direction = Directions(point[index]).random(1)
        function = _derivative(subject, order, index, direction)
        with subject.deferring_refusals(), errors_fail(None, text):
            tangents = _tangents(function, index, direction)(*copies(point))
            slopes = FiniteDifferences(function, point, weights, index)
            for part in (slopes, *(slopes.faint_parts() if order == 1 else ())):
                if (judgement := part.judge_tangents(direction, tangents)).wrong:
                    fault = "wrong" if any(map(torch.any, tangents)) else "zero"
                    cause = "nested-jvp" if order == 2 else "wrong-jvp" if fault == "wrong" else "jvp-zeros"
                    evidence = f"Compared with finite differences, the tangent is {fault}."
                    attempt = partial(_wrong_tangent, subject, order, index)
                    reproducer = Reproducer(point, attempt, quick_attempt=partial(attempt, first_only=True))
                    raise Verdict("fail", cause, evidence, text, judgement.detail, reproducer=reproducer)


def _wrong_tangent(
    subject: Subject, order: int, index: int, point: Tensors, first_only: bool = False
) -> Counterexample | None:
    direction = truncated(Directions(point[index]).random(1), 2)
    function = _derivative(subject, order, index, direction)
    tangents = _tangents(function, index, direction)(*copies(point))
    slopes = FiniteDifferences(function, point, weights_for(tangents), index)
    names = [f"the tangent of {subject.output_names[output]}" for output in subject.smooth_outputs]
    mismatch = tangent_mismatch(slopes, direction, tangents, names, first_only)
    return Counterexample(mismatch, {f"d_{subject.names[index]}": direction}) if mismatch else None


forward_mode = partial(_judge_tangents, order=1)
forward_mode_twice = partial(_judge_tangents, order=2)


def second_order(subject: Subject) -> None:
    function, indices, point = subject.smooth, subject.floats, subject.generic_points[-1]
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
        inputs = as_leaves(copies(point), indices)
        leaves = [inputs[index] for index in indices]
        gradients = vjp(curved(*inputs), leaves, weights, create_graph=True)
        pairs = zip(gradients, second_weights, strict=True)
        # Not vjp: a gradient with no graph must raise here, as it would for the user.
        return torch.autograd.grad(sum((g * w).sum() for g, w in pairs), leaves)  # type: ignore[arg-type]

    routes = {
        subject.text(f"grad(grad({subject.name}))", point): by_func,
        f"{subject.text(tensors=point)}, then autograd.grad twice with create_graph=True": by_autograd,
    }
    floor = scale / max(spread(point[index]) for index in indices)
    judged: Tensors = []
    for text, route in routes.items():
        with subject.deferring_refusals(), errors_fail(None, text):
            results = route()
            if judged and not OracleTrial(route, partial(list, judged), [], results).plain_difference(
                [], False
            ):
                continue
            for index, result in zip(indices, results, strict=True):
                slopes = FiniteDifferences(first, point, second_weights, index, floor)
                if (judgement := slopes.judge_gradient(result.to_dense())).wrong:
                    name = f"the second derivative in {subject.names[index]}"
                    evidence = (
                        f"Compared with finite differences, {name} is {'wrong' if result.any() else 'zero'}."
                    )
                    mismatch = gradient_mismatch(slopes, result.to_dense(), name)
                    reproducer = already_shown(point, mismatch)
                    raise Verdict(
                        "fail", "second-order", evidence, text, judgement.detail, reproducer=reproducer
                    )
            judged = results
    if judged:  # One route is enough.
        subject.refusals.clear()


def autocast(subject: Subject) -> None:
    cases = [cast(sample, torch.float32) for sample in subject.samples[:5]]
    if not any(tensor.is_floating_point() for tensor in subject.inputs) or not subject.accepts(cases[0]):
        raise skipped("It takes no float32 arguments.")
    for dtype in (torch.bfloat16, torch.float16):
        text = f"{subject.text(tensors=cases[0])} under autocast(dtype={dtype})"
        with subject.deferring_refusals(), errors_fail(None, text):
            _against_float32(subject, cases, dtype, text)


def _against_float32(subject: Subject, cases: list[list[Tensor]], dtype: torch.dtype, text: str) -> None:
    # The cache would hand bfloat16 copies of a module's weights to the float16 run.
    mixed = torch.autocast(subject.device.type, dtype, cache_enabled=False)

    def rounded(*tensors: Tensor) -> Tensors:
        return subject.call(*cast(cast(tensors, dtype), torch.float32))

    cause, limit = "autocast-values", _AUTOCAST_VALUE_LIMIT
    if found := first_inaccurate(mixed(subject.call), subject.call, cases, subject.output_names, limit):
        if not first_inaccurate(mixed(subject.call), rounded, cases, subject.output_names, limit / 2):
            cause = "autocast-rounds-inputs"
    elif subject.backward_works:
        low, limit = gradient_of(mixed(subject.smooth), subject.floats), _AUTOCAST_GRADIENT_LIMIT
        found = first_inaccurate(low, subject.gradients, cases, subject.gradient_names(), limit)
    if found:
        raise inaccurate(cause, "float32", *found, limit, text)


def compiled(subject: Subject) -> None:
    _against_eager(subject, subject.call, subject.samples[0], f"compile({subject.name})")


def compiled_vmap(subject: Subject) -> None:
    dims = subject.patterns[-1]
    inputs = batch(subject, dims, batch_size(subject))
    _against_eager(subject, vmapped(subject.call, dims), inputs, f"compile({subject.vmap_text(dims)})")


def _compile(function: TensorFunction, backend: str) -> TensorFunction:
    def entry(*tensors: Tensor) -> Tensors:
        return function(*tensors)

    # torch counts recompilations per code object and gives up after eight, so each audit needs its own.
    fresh = FunctionType(entry.__code__.replace(), entry.__globals__, closure=entry.__closure__)
    return torch.compile(fresh, fullgraph=True, dynamic=False, backend=backend)


def _against_eager(subject: Subject, function: TensorFunction, inputs: Tensors, name: str) -> None:
    text = subject.text(name, inputs)
    fast = _compile(function, subject.backend)

    def gradients(of: TensorFunction) -> TensorFunction:
        return gradient_of(lambda *tensors: subject.with_gradients(of(*tensors)), subject.floats)

    require_same(fast, function, inputs, subject.output_names, "compile-values", text)
    if subject.backward_works:
        names, text = subject.gradient_names(), f"{text}.backward(grad)"
        require_same(gradients(fast), gradients(function), inputs, names, "compile-gradient", text)
