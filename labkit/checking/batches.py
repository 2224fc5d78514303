"""Batches of a subject's samples, and the plain loop that vmap must equal."""

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations

import torch
from torch import Tensor

from labkit.checking.subject import SAMPLES, InDims, Subject
from labkit.checking.tensors import TensorFunction, Tensors
from labkit.checking.verdicts import Verdict

_ALL_SUBSETS_UP_TO = 5


def batch_size(subject: Subject) -> int:
    """A size that no axis has, if possible, so that mixing up two axes changes a shape."""
    taken = {size for tensor in (*subject.inputs, *subject.outputs) for size in tensor.shape}
    return next((size for size in (3, 4, 5, 6) if size not in taken), 3)


def patterns(subject: Subject) -> Iterator[InDims]:
    """Each choice of arguments to batch on axis 0, fewest first."""
    count = len(subject.free)
    sizes = range(1, count + 1) if count <= _ALL_SUBSETS_UP_TO else (1, count - 1, count)
    for size in sizes:
        for chosen in combinations(subject.free, size):
            yield tuple(0 if index in chosen else None for index in range(len(subject.inputs)))


def batched_indices(dims: InDims) -> list[int]:
    return [index for index, dim in enumerate(dims) if dim is not None]


def main_patterns(subject: Subject) -> list[InDims]:
    """Of the patterns that work, those with one batched argument and the one with the most."""
    singles = [dims for dims in subject.patterns if len(batched_indices(dims)) == 1]
    return list(dict.fromkeys([*singles, subject.patterns[-1]]))


def on_last_axes(subject: Subject, dims: InDims) -> InDims:
    return tuple(None if dim is None else t.ndim for dim, t in zip(dims, subject.inputs, strict=True))


def batch(subject: Subject, dims: InDims, size: int, first: int = 0) -> list[Tensor]:
    samples = [subject.samples[(first + step) % SAMPLES] for step in range(max(size, 1))]
    return [
        given.clone() if dim is None else torch.stack([s[index] for s in samples], dim).narrow(dim, 0, size)
        for index, (given, dim) in enumerate(zip(subject.inputs, dims, strict=True))
    ]


def vmapped(function: TensorFunction, dims: InDims) -> TensorFunction:
    return torch.vmap(lambda *tensors: tuple(function(*tensors)), in_dims=dims)


def looped(function: TensorFunction, dims: InDims) -> TensorFunction:
    def loop(*tensors: Tensor) -> Tensors:
        pairs = list(zip(tensors, dims, strict=True))
        size = next(tensor.shape[dim] for tensor, dim in pairs if dim is not None)
        results = []
        for sample in range(size):
            inputs = [tensor if dim is None else tensor.select(dim, sample) for tensor, dim in pairs]
            results.append(function(*(t.clone(memory_format=torch.contiguous_format) for t in inputs)))
        return [torch.stack(column) for column in zip(*results, strict=True)]

    return loop


def has_loop(subject: Subject, dims: Sequence[InDims], inputs: Tensors) -> bool:
    """Whether the plain loop accepts this mix of samples: without it, nothing can be said about vmap."""
    function: TensorFunction = subject.call
    for level in dims:
        function = looped(function, level)
    try:
        function(*inputs)
    except Exception:
        return False
    return True


def verdict_of(attempt: Callable[[int], None], size: int) -> Verdict | None:
    try:
        attempt(size)
    except Verdict as verdict:
        return verdict
    return None


def with_smallest_batch(subject: Subject, attempt: Callable[[int], None]) -> None:
    """Run `attempt`, and if it fails, report the same failure at the smallest batch that shows it."""
    size = batch_size(subject)
    if verdict := verdict_of(attempt, size):
        for smaller in range(2, size):
            if (again := verdict_of(attempt, smaller)) and again.cause == verdict.cause:
                raise again
        raise verdict
