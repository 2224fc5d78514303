"""Checks of one plain call."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from labkit.base.comparing import Comparison, identical
from labkit.base.explaining import explain
from labkit.base.trees import named_leaves, named_tensors
from labkit.checking.agreement import OracleTrial, first_inaccurate, hidden_difference
from labkit.checking.counterexample import Counterexample
from labkit.checking.isolation import first_uninitialised, random_state
from labkit.checking.subject import Subject, real_and_dense, require_small
from labkit.checking.tensors import TensorFunction, Tensors, cast, coarsest, copies, replaced, typical_size
from labkit.checking.variation import strided_views
from labkit.checking.verdicts import (
    BadCall,
    Reproducer,
    Verdict,
    inaccurate,
    require_same,
    shown_by,
    skipped,
    wrong,
)
from labkit.runtime import count_launches


def call(subject: Subject) -> None:
    with count_launches() as launches:
        result = subject.fn(*subject.arguments(copies(subject.inputs)))
    subject.launches_kernels = launches.count > 0
    if not (outputs := named_tensors(result, "the output")):
        raise Verdict("fail", "no-output", f"It returned {type(result).__name__}.", subject.text())
    require_small(list(outputs.values()), "The results")
    subject.output_names, subject.outputs = list(outputs), copies(real_and_dense(outputs.values()))
    for name, output in zip(subject.output_names, subject.outputs, strict=True):
        if output.numel() and output.isnan().all():
            subject.notes.append(f"All of {name} is NaN, so little about it can be checked.")


def repeatable(subject: Subject) -> None:
    def run() -> Tensors:
        return copies(subject.call(*copies(subject.inputs)))

    state = random_state(subject.device)
    for _ in range(3):
        # A trial of no inputs: measured noise would excuse the very thing sought here.
        trial = OracleTrial(run, lambda: subject.outputs, [], run())
        if comparison := trial.plain_difference(subject.output_names, same_dtype=True, slack=10):
            cause = "not-repeatable" if random_state(subject.device) == state else "random"
            evidence = "Two equal calls gave different results."
            raise Verdict("fail", cause, evidence, subject.text(), comparison.detail)
    require_initialised(run, subject.output_names, subject.text())
    require_own_buffers(subject.call, subject, subject.text())


def require_initialised(run: Callable[[], Tensors], names: Sequence[str], call: str) -> None:
    if (index := first_uninitialised(run)) is not None:
        raise Verdict("fail", "uninitialised", f"Part of {names[index]} is never given a value.", call)


def require_own_buffers(function: TensorFunction, subject: Subject, call: str) -> None:
    first = function(*copies(subject.inputs))
    kept = copies(first)
    function(*copies(subject.samples[0]))
    if not all(map(identical, first, kept)):
        raise Verdict("fail", "reused-buffer", "A later call changed an earlier result.", call)


def mutation(subject: Subject) -> None:
    for given in (subject.inputs, subject.samples[0]):
        inputs = copies(given)
        subject.call(*inputs)
        for name, before, after in zip(subject.names, given, inputs, strict=True):
            if not identical(before, after):
                raise Verdict("fail", "mutates-input", f"The call changed {name}.", subject.text())


def reference(subject: Subject) -> None:
    if (function := subject.reference) is None:
        raise skipped("No reference was given.")

    def oracle(*tensors: Tensor) -> Tensors:
        return _paired(subject, function(*subject.arguments(tensors)))

    def attempt(tensors: Tensors) -> Counterexample | None:
        trial = OracleTrial(subject.call, oracle, tensors, subject.call(*copies(tensors)))
        return shown_by(trial.difference(subject.output_names, same_dtype=False))

    def failure(comparison: Comparison, inputs: Tensors, remark: str = "") -> Verdict:
        reproducer = Reproducer(inputs, attempt, lambda tensors: subject.call(*tensors))
        return wrong("wrong-values", comparison, subject.text(), "the reference" + remark, reproducer)

    trials: list[OracleTrial] = []
    for inputs in (subject.inputs, *subject.samples):
        got = subject.call(*copies(inputs))
        try:
            trials.append(OracleTrial(subject.call, oracle, inputs, got))
        except Verdict:
            raise
        except Exception as error:
            if not trials:
                raise BadCall(f"reference must accept fn's arguments, but raised {explain(error)}") from error
        if comparison := trials[-1].plain_difference(subject.output_names, same_dtype=False):
            raise failure(comparison, inputs, " on other values like the given ones" * (len(trials) > 1))
    if comparison := hidden_difference(trials, subject.output_names):
        raise failure(comparison, next((t.inputs for t in trials if attempt(t.inputs)), subject.inputs))


def _paired(subject: Subject, result: object) -> Tensors:
    """The reference's tensors in the order of the subject's: by key if both have dicts, else by position."""
    found = {
        name: leaf if isinstance(leaf, Tensor) else torch.from_numpy(np.array(leaf))
        for name, leaf in named_leaves(result, "the output")
        if isinstance(leaf, Tensor | np.ndarray | np.generic)
    }
    if found.keys() == set(subject.output_names):
        return real_and_dense(found[name] for name in subject.output_names)
    if all(any("['" in name for name in names) for names in (found, subject.output_names)):
        mine, theirs = (", ".join(names).replace("the output", "") for names in (subject.output_names, found))
        evidence = f"The output has the parts {mine}, where the reference has {theirs}."
        raise Verdict("fail", "wrong-values", evidence, subject.text())
    return real_and_dense(found.values())


def strided_inputs(subject: Subject) -> list[list[Tensor]]:
    """Valid sets of inputs in which one tensor is not contiguous, or does not start its buffer."""
    cases = []
    for index, tensor in enumerate(subject.samples[0]):
        for view in strided_views(tensor):
            inputs = replaced(subject.samples[0], {index: view})
            if identical(view, tensor) or (index in subject.free and subject.accepts(inputs)):
                cases.append(inputs)
    return cases


def input_strides(subject: Subject) -> None:
    if not (cases := strided_inputs(subject)):
        raise skipped("No argument has two elements.")
    # With stride 0 all values are equal, so a variance cancels.
    names, floor = subject.output_names, typical_size(subject.outputs)
    for inputs in cases:
        with subject.deferring_refusals():
            text = subject.text(tensors=inputs)
            require_same(subject.call, subject.call, inputs, names, "input-strides", text, floor)


def precision(subject: Subject) -> None:
    if coarsest(subject.inputs) == torch.float64 or not subject.takes_float64:
        raise skipped("There is no wider type to compare with.")
    require_near_float64(subject, subject.call, subject.output_names, subject.text())


def require_near_float64(
    subject: Subject, function: TensorFunction, names: list[str], call: str, slack: int = 1
) -> None:
    def wider(*tensors: Tensor) -> Tensors:
        return function(*cast(tensors, torch.float64))

    limit = slack * (0.01 if coarsest(subject.inputs) == torch.float32 else 0.1)
    if found := first_inaccurate(function, wider, [subject.inputs, *subject.samples[:4]], names, limit):
        raise inaccurate("low-precision", "the same call in float64", *found, limit, call)
