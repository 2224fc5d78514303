"""Checks that compare vmap with a plain loop."""

from functools import partial

import torch

from labkit.base.comparing import compare
from labkit.base.torch_internals import CUSTOM_OP_MODULES, CUSTOM_RULE_MODULES
from labkit.checking.batches import (
    batch,
    batch_size,
    batched_indices,
    has_loop,
    looped,
    main_patterns,
    on_last_axes,
    patterns,
    verdict_of,
    vmapped,
    with_smallest_batch,
)
from labkit.checking.subject import InDims, Subject
from labkit.checking.tensors import Tensors, cast, coarsest
from labkit.checking.verdicts import Verdict, errors_fail, passed_through, require_same, skipped, wrong


def _against_loop(subject: Subject, dims: InDims, cause: str, size: int, batch_major: bool = False) -> None:
    inputs = batch(subject, dims, size)
    if batch_major:
        pairs = zip(inputs, dims, strict=True)
        inputs = [t if d is None else t.movedim(d, 0).contiguous().movedim(0, d) for t, d in pairs]
    _require_loop(subject, dims, cause, inputs)


def _require_loop(subject: Subject, dims: InDims, cause: str, inputs: Tensors) -> None:
    text = subject.text(subject.vmap_text(dims), inputs)
    function, oracle = vmapped(subject.call, dims), looped(subject.call, dims)
    require_same(function, oracle, inputs, subject.output_names, cause, text)


def in_dims(subject: Subject) -> None:
    size = batch_size(subject)
    verdicts = {
        dims: verdict_of(partial(_against_loop, subject, dims, "wrong-vmap-rule"), size)
        for dims in patterns(subject)
        if has_loop(subject, [dims], batch(subject, dims, size))
    }
    if not verdicts:
        raise skipped("No argument can be batched.")
    subject.patterns = [dims for dims, verdict in verdicts.items() if verdict is None]
    failing = {dims: verdict for dims, verdict in verdicts.items() if verdict and verdict.status == "fail"}
    if failing:
        first = next(iter(failing))
        cause = _cause_from_patterns(subject.patterns, list(failing), list(verdicts)[-1])
        if subject.is_plain_torch:  # There is no rule to blame.
            in_place = "doesn't match the broadcast shape" in failing[first].evidence
            cause = "in-place-under-vmap" if in_place else "not-batchable"
        with_smallest_batch(subject, partial(_against_loop, subject, first, cause))
        raise failing[first]
    subject.refusals += filter(None, verdicts.values())
    if subject.patterns:
        _in_another_dtype(subject, subject.patterns[-1])


def _in_another_dtype(subject: Subject, dims: InDims) -> None:
    """A rule that always returns one dtype looks right as long as the example has that dtype."""
    inputs = batch(subject, dims, 2)
    inputs = cast(inputs, torch.float32 if coarsest(inputs) == torch.float64 else torch.float64)
    if has_loop(subject, [dims], inputs):
        try:
            _require_loop(subject, dims, "wrong-vmap-rule", inputs)
        except Verdict as verdict:
            if verdict.cause == "rule-dtype":
                raise


def _cause_from_patterns(passing: list[InDims], failing: list[InDims], fullest: InDims) -> str:
    if fullest in passing:
        return "shared-argument"
    # An argument whose batching always fails, while the rule works without it.
    never_batched = set(batched_indices(fullest)).difference(*map(batched_indices, passing))
    explained = all(never_batched.intersection(batched_indices(dims)) for dims in failing)
    return "batched-argument" if passing and explained else "wrong-vmap-rule"


def batch_axes(subject: Subject) -> None:
    cases: list[InDims] = []
    fullest = subject.patterns[-1]
    for index in batched_indices(fullest):
        smallest = next(dims for dims in subject.patterns if dims[index] is not None)
        for axis in range(1, subject.inputs[index].ndim + 1):
            cases += [(*dims[:index], axis, *dims[index + 1 :]) for dims in (smallest, fullest)]
    if not cases:
        raise skipped("Every batched argument is 0-d.")
    cases.append(on_last_axes(subject, fullest))
    size = batch_size(subject)
    for dims in sorted(dict.fromkeys(cases), key=lambda dims: len(batched_indices(dims))):
        attempt = partial(_against_loop, subject, dims, "ignores-in-dims")
        if verdict_of(attempt, size):
            # The same call, laid out so that moving the batch axis to the front gives contiguous memory.
            still = verdict_of(partial(attempt, batch_major=True), size)
            cause = "ignores-in-dims" if still else "rule-strides"
            with subject.deferring_refusals():
                with_smallest_batch(subject, partial(_against_loop, subject, dims, cause))


def nested(subject: Subject) -> None:
    main = main_patterns(subject)
    singles, fullest = main[:-1], main[-1]
    pairs = [(dims, dims) for dims in main]
    pairs += zip(singles, singles[1:] + singles[:1], strict=True)
    pairs += [pair for dims in singles[:2] for pair in ((dims, fullest), (fullest, dims))]
    pairs.append((on_last_axes(subject, fullest), fullest))
    for inner, outer in dict.fromkeys(pairs):
        halves = [batch(subject, inner, 3, first) for first in (0, 3)]
        inputs = []
        for index, (inner_dim, outer_dim) in enumerate(zip(inner, outer, strict=True)):
            parts = subject.samples[:2] if inner_dim is None else halves
            inputs.append(halves[0][index] if outer_dim is None else torch.stack([p[index] for p in parts]))
        if not has_loop(subject, [inner, outer], inputs):
            continue
        twice, oracle = (over(over(subject.call, inner), outer) for over in (vmapped, looped))
        with subject.deferring_refusals():
            text = subject.text(subject.vmap_text(outer, subject.vmap_text(inner)), inputs)
            require_same(twice, oracle, inputs, subject.output_names, "nested-vmap", text)


def batch_of_one(subject: Subject) -> None:
    for dims in main_patterns(subject):
        _against_loop(subject, dims, "batch-of-one", 1)


def empty_batch(subject: Subject) -> None:
    for dims in main_patterns(subject):
        inputs = batch(subject, dims, 0)
        text = subject.text(subject.vmap_text(dims), inputs)
        try:
            with errors_fail("empty-batch", text):
                got = vmapped(subject.call, dims)(*inputs)
        except Verdict as verdict:
            assert verdict.error is not None
            if verdict.status == "fail":
                in_rule = passed_through(verdict.error, *CUSTOM_RULE_MODULES, *CUSTOM_OP_MODULES)
                if in_rule and "fallback" not in str(verdict.error):
                    raise
                # Several of torch's own rules, and its fallback, cannot take an empty batch.
                verdict.status, verdict.cause = "unsupported", "not-implemented"
            subject.refusals.append(verdict)
            continue
        expected = [output.new_zeros((0, *output.shape)) for output in subject.outputs]
        if not (comparison := compare(got, expected, names=subject.output_names)).ok:
            raise wrong("empty-batch", comparison, text)
