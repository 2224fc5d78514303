"""Checks that look for a loop hidden under vmap, by counting work at three batch sizes."""

import re

from labkit.base.torch_internals import FALLBACK_ERROR, OpCounter, vmap_fallback_raises
from labkit.checking.autodiff import func_gradient_of, gradient_of, weights_for
from labkit.checking.batches import batch, main_patterns, vmapped
from labkit.checking.subject import SAMPLES, InDims, Subject
from labkit.checking.tensors import TensorFunction, Tensors
from labkit.checking.verdicts import Verdict, errors_fail
from labkit.runtime import count_launches

# Every size repeats the same samples, so work that depends on the data (one call a label) stays level.
_SIZES = (SAMPLES, 2 * SAMPLES, 3 * SAMPLES)


def forward_loops(subject: Subject) -> None:
    for dims in subject.patterns:
        _reject_loops(subject, dims, vmapped(subject.call, dims), subject.vmap_text(dims))


def backward_loops(subject: Subject) -> None:
    function = subject.smooth
    per_sample = func_gradient_of(function, subject.floats, weights_for(function(*subject.inputs)))
    for dims in main_patterns(subject):
        through = gradient_of(vmapped(function, dims), subject.floats)
        with subject.deferring_refusals():
            _reject_loops(subject, dims, through, subject.vmap_text(dims), ".backward(grad)")
            _reject_loops(
                subject, dims, vmapped(per_sample, dims), subject.vmap_text(dims, f"grad({subject.name})")
            )


def _reject_loops(
    subject: Subject, dims: InDims, function: TensorFunction, name: str, suffix: str = ""
) -> None:
    text = subject.text(name, batch(subject, dims, _SIZES[0])) + suffix
    with errors_fail("wrong-vmap-rule", text):
        if op := _op_without_rule(function, batch(subject, dims, _SIZES[0])):
            raise Verdict("fail", "vmap-fallback", f"{op} has no batching rule.", text)
        counts = [_count(function, batch(subject, dims, size)) for size in _SIZES[:2]]
        if counts[0] == counts[1]:
            return
        counts.append(_count(function, batch(subject, dims, _SIZES[2])))
    launches, ops = zip(*counts, strict=True)
    if launches[0] < launches[1] < launches[2]:
        evidence = (
            f"{_SIZES[0]} samples take {launches[0]} launches, and {_SIZES[1]} samples take {launches[1]}."
        )
        raise Verdict("fail", "launch-loop", evidence, text)
    if ops[0] < ops[1] < ops[2]:
        detail = f"{ops} ops at batch sizes {_SIZES}"
        raise Verdict("fail", "python-loop", "The number of torch ops grows with the batch.", text, detail)


def _op_without_rule(function: TensorFunction, inputs: Tensors) -> str | None:
    try:
        with vmap_fallback_raises():
            function(*inputs)
    except RuntimeError as error:
        if match := re.search(FALLBACK_ERROR, str(error)):
            return match[1]
        raise
    return None


def _count(function: TensorFunction, inputs: Tensors) -> tuple[int, int]:
    with count_launches() as launches, OpCounter() as ops:
        function(*inputs)
    return launches.count, ops.count
