"""From a check that found a wrong value to the smallest counterexample."""

from contextlib import suppress
from dataclasses import replace

import torch

from labkit.base.comparing import Mismatch, compare, identical
from labkit.base.trees import named_leaves
from labkit.checking.counterexample import Counterexample
from labkit.checking.naming import named_gradients
from labkit.checking.shrinking import smallest
from labkit.checking.subject import Subject
from labkit.checking.tensors import Tensors, copies
from labkit.checking.thread_checks import tracing
from labkit.checking.verdicts import Reproducer
from labkit.inspecting import Trace


def counterexample(subject: Subject, reproducer: Reproducer) -> Counterexample | None:
    """None if the fault does not show a second time."""
    inputs, example = reproducer.inputs, None
    with suppress(Exception):  # The finding stands, however far the explanation gets.
        quick_attempt = reproducer.quick_attempt or reproducer.attempt
        if (example := quick_attempt(inputs)) is None:
            return None
        kind = _kind(example.mismatch)

        def fails_alike(tensors: Tensors) -> bool:
            fixed = set(range(len(subject.inputs))) - set(subject.free)
            found = all(identical(tensors[i], inputs[i]) for i in fixed) and quick_attempt(tensors)
            return isinstance(found, Counterexample) and _kind(found.mismatch) == kind

        if reproducer.can_shrink:
            small = smallest(inputs, fails_alike, _free_sizes(subject))
            if found := reproducer.attempt(small):
                inputs, example = small, found
        if (run := reproducer.run) and subject.launches_kernels:
            with tracing() as launches:
                run(copies(inputs))
            example = _with_trace(example, [launch.trace for launch in launches if launch.trace])
    return example and replace(example, inputs={**_named(subject, inputs), **example.inputs})


def _kind(mismatch: Mismatch) -> tuple[str, bool]:
    """On very few elements, right functions disagree on what is NaN: the variance of one, say."""
    pair = torch.stack([mismatch.got[mismatch.index].double(), mismatch.expected[mismatch.index].double()])
    return mismatch.name, bool(pair.isfinite().all())


def _free_sizes(subject: Subject) -> set[int]:
    """The sizes that can be cut with no risk that a kernel strays outside its arrays."""
    tensors = subject.inputs
    sizes = {size for tensor in tensors for size in tensor.shape}
    is_checked = subject.launches_kernels or subject.is_plain_torch
    if subject.device.type != "cpu" or not is_checked:
        # Such code may take a short or an inner axis on trust, and an integer may be an index.
        if not all(tensor.is_floating_point() for tensor in tensors):
            return set()
        sizes -= {*range(5), *(size for tensor in tensors for size in tensor.shape[1:])}
    return sizes - {argument for argument in subject.args if type(argument) is int}


def _named(subject: Subject, tensors: Tensors) -> dict[str, object]:
    count = len(subject.inputs)
    pairs = zip(subject.arguments(tensors[:count]), subject.argument_names, strict=True)
    return dict(leaf for pair in pairs for leaf in named_leaves(*pair)) | named_gradients(tensors[count:])


def _with_trace(example: Counterexample, traces: list[Trace]) -> Counterexample:
    """With the last launch that left the wrong result in an array which is not only read."""
    got = example.mismatch.got.flatten()
    for trace in reversed(traces):
        for name, array in reversed(trace.arrays.items()):
            is_input = trace.counts(name).total == trace.counts(name, "load").total > 0
            if trace.complete and not is_input and compare(array.reshape(-1), got, 1e-5).ok:
                return replace(example, trace=trace, array=name)
    return example
