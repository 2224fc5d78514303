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
            # Right functions may disagree at a tie, so one is risked only as a last resort.
            is_safe = digits == 3 or len(short.unique()) == len(tensor.unique())
            if is_safe and still_fails(candidate := replaced(best, {index: short})):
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
    if not largest:
        return tensor

    def truncate(buffer: Tensor) -> Tensor:
        values = buffer.double() * (1 + 1e-7)  # 0.7 is stored as 0.69999999, and must not become 0.6.
        # A small value keeps its first digit, and does not become a zero.
        last_place = values.abs().log10().floor().clamp(max=math.floor(math.log10(largest)) + 1 - digits)
        scale = 10.0**-last_place
        short = (values * scale).trunc() / scale
        return torch.where(short.isfinite(), short.to(buffer), buffer)

    return map_buffer(truncate, tensor)
