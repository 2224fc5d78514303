"""The smallest and plainest inputs that still show a fault."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from labkit.checking.tensors import Tensors, finite_part, map_buffer, replaced

Predicate = Callable[[list[Tensor]], object]


def smallest(tensors: Tensors, fails: Predicate, sizes: Iterable[int] = ()) -> list[Tensor]:
    """Tensors like these for which `fails` is still true. If it raises, they are taken to be invalid.

    All the axes that have one of the `sizes` are cut together, and then floats lose their last digits.

    >>> import torch
    >>> from labkit.checking import smallest
    >>> smallest([torch.linspace(0, 9, 100)], lambda tensors: tensors[0].max() > 4, sizes=[100])
    [tensor([4.0900])]
    """

    def still_fails(candidate: list[Tensor]) -> bool:
        with suppress(Exception):
            return bool(fails(candidate))
        return False

    best = list(tensors)
    for size in sorted(set(sizes), reverse=True):
        axes = [[axis for axis, length in enumerate(t.shape) if length == size] for t in tensors]
        # The shortest head ends at the element to blame, and the shortest tail of that starts near it.
        for from_end in (False, True):
            cut = partial(_cut, best, axes, from_end)
            length = _least(lambda length: still_fails(cut(length)), size)  # noqa: B023
            best, size = cut(length) if length < size else best, length
    for index, tensor in enumerate(best):
        for digits in (1, 2, 3) if tensor.is_floating_point() else ():
            short = truncated(tensor, digits)
            if _same_pattern(short, tensor) and still_fails(candidate := replaced(best, {index: short})):
                best = candidate
                break
    return best


def _least(holds: Callable[[int], bool], most: int) -> int:
    """The least length that holds, given that `most` does. Short ones are cheap, so they are tried first."""
    low, high = 1, 1
    while high < most and not holds(high):
        low, high = high + 1, 2 * high
    return bisect_left(range(most), True, low, min(high, most), key=holds)


def _cut(tensors: Tensors, axes: list[list[int]], from_end: bool, length: int) -> list[Tensor]:
    parts = []
    for tensor, own in zip(tensors, axes, strict=True):
        part = tensor
        for axis in own:
            part = part.narrow(axis, -length if from_end else 0, length)
        # A plain layout stays plain, and an unusual one, which may be the fault, stays unusual.
        is_plain = tensor.is_contiguous() and not tensor.storage_offset()
        parts.append(part.clone(memory_format=torch.contiguous_format) if is_plain else part)
    return parts


def truncated(tensor: Tensor, digits: int) -> Tensor:
    """With that many digits of its largest value. Rounding up could leave a range such as 0 <= x < 1."""
    largest = float(finite_part(tensor).abs().max()) if tensor.numel() else 0.0
    if largest < 1e-300:
        return tensor
    scale = 10.0 ** (digits - 1 - math.floor(math.log10(largest)))
    # 0.7 is stored as 0.69999999, and must not become 0.6.
    return map_buffer(
        lambda buffer: ((buffer.double() * scale * (1 + 1e-7)).trunc() / scale).to(buffer), tensor
    )


def _same_pattern(short: Tensor, tensor: Tensor) -> bool:
    """Whether no new zeros or ties were made. Right functions may disagree at those."""
    return torch.equal(short == 0, tensor == 0) and len(short.unique()) == len(tensor.unique())
