"""Rows about one plain call."""

import numpy as np
import torch
from torch import Tensor

from labkit.checking.comparing import (
    TensorFunction,
    Tensors,
    coarsest,
    compare,
    copies,
    far_apart,
    identical,
    typical_size,
)
from labkit.checking.isolation import first_uninitialised, random_state
from labkit.checking.layouts import strided_views
from labkit.checking.structure import leaves, named_tensors
from labkit.checking.subject import Subject, real_outputs, replaced, require_small
from labkit.checking.verdicts import Verdict, errors_fail, noting_unsupported, quote, skipped, wrong


class BadReference(ValueError):
    pass


def call(subject: Subject) -> None:
    with errors_fail("raises", subject.text()):
        result = subject.fn(*subject.arguments(copies(subject.inputs)))
    outputs = real_outputs(result)
    if not outputs:
        raise Verdict("fail", "no-output", f"It returned {type(result).__name__}.", subject.text())
    require_small(outputs, "The results")
    subject.outputs = copies(outputs)
    subject.output_names = [name for name, _ in named_tensors(result, "the output")]
    for name, output in zip(subject.output_names, outputs, strict=True):
        if output.numel() and output.isnan().all():
            subject.notes.append(f"All of {name} is NaN, so little about it can be checked.")


def mutation(subject: Subject) -> None:
    for given in (subject.inputs, subject.rows[0]):
        inputs = copies(given)
        subject.call(*inputs)
        for name, before, after in zip(subject.names, given, inputs, strict=True):
            if not identical(before, after):
                raise Verdict("fail", "mutates-input", f"The call changed {name}.", subject.text())


def repeatable(subject: Subject) -> None:
    def run() -> Tensors:
        return copies(subject.call(*copies(subject.inputs)))

    state = random_state(subject.device)
    for _ in range(3):
        # Compared as functions of no inputs: measured noise would excuse the very thing sought here.
        if mismatch := compare(run(), lambda: subject.outputs, [], subject.output_names, slack=10):
            cause = "not-repeatable" if random_state(subject.device) == state else "random"
            evidence = "Two equal calls gave different results."
            raise Verdict("fail", cause, evidence, subject.text(), mismatch.detail)
    if (index := first_uninitialised(run)) is not None:
        evidence = f"Part of {subject.output_names[index]} is never given a value."
        raise Verdict("fail", "uninitialised", evidence, subject.text())
    first = subject.call(*copies(subject.inputs))
    kept = copies(first)
    subject.call(*copies(subject.rows[0]))
    if not all(map(identical, first, kept)):
        raise Verdict("fail", "reused-buffer", "A later call changed an earlier result.", subject.text())


def reference(subject: Subject) -> None:
    function = subject.reference
    if function is None:
        raise skipped("No reference was given.")

    def oracle(*tensors: Tensor) -> Tensors:
        results = [leaf for _, leaf in leaves(function(*subject.arguments(tensors)), "")]
        arrays = (np.ndarray, np.generic)
        return real_outputs([torch.from_numpy(np.array(r)) if isinstance(r, arrays) else r for r in results])

    for inputs in (subject.inputs, *subject.rows):
        try:
            oracle(*copies(inputs))
        except Exception as error:
            if inputs is subject.inputs:
                raise BadReference(
                    f"reference must accept fn's arguments, but raised {quote(error)}"
                ) from error
            continue
        if mismatch := compare(subject.call(*copies(inputs)), oracle, inputs, subject.output_names):
            varied = "" if inputs is subject.inputs else " on other values like the given ones"
            raise wrong("wrong-values", mismatch, "the reference" + varied, subject.text())


def strided_inputs(subject: Subject) -> list[list[Tensor]]:
    """Valid sets of inputs in which one tensor is not contiguous, or does not start its buffer."""
    cases = []
    row = subject.rows[0]
    for index, tensor in enumerate(row):
        for view in strided_views(tensor):
            inputs = replaced(row, {index: view})
            if identical(view, tensor) or (index in subject.free and subject.accepts(inputs)):
                cases.append(inputs)
    return cases


def input_strides(subject: Subject) -> None:
    cases = strided_inputs(subject)
    if not cases:
        raise skipped("No argument has two elements.")
    floor = typical_size(subject.outputs)  # With stride 0 all values are equal, so a variance cancels.
    refusals: list[Verdict] = []
    for inputs in cases:
        text = subject.text(tensors=inputs)
        with noting_unsupported(refusals), errors_fail("input-strides", text):
            got = subject.call(*inputs)
            if mismatch := compare(got, subject.call, inputs, subject.output_names, floor=floor):
                raise wrong("input-strides", mismatch, "contiguous copies of the same values", text)
    if refusals:
        raise refusals[0]


def precision_limit(subject: Subject) -> float | None:
    """The relative error allowed against float64, if the subject is narrower and takes it."""
    dtype = coarsest(subject.inputs)
    if dtype == torch.float64 or not subject.takes_float64:
        return None
    return 0.01 if dtype == torch.float32 else 0.1


def in_float64(subject: Subject, function: TensorFunction) -> TensorFunction:
    return lambda *tensors: function(*subject.cast(tensors, torch.float64))


def precision(subject: Subject) -> None:
    if (limit := precision_limit(subject)) is None:
        raise skipped("There is no wider type to compare with.")
    cases, wider = [subject.inputs, *subject.rows[:4]], in_float64(subject, subject.call)
    if name := far_apart(subject.call, wider, cases, subject.output_names, limit):
        evidence = f"Compared with the same call in float64, {name} is off by more than {limit:.0%}."
        raise Verdict("fail", "low-precision", evidence, subject.text())
