"""Trying an answer on each case, so that a complaint is about the plainest input that shows it."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch import Tensor

from labkit.base.trees import map_tensors, tensors_in
from labkit.checking import smallest
from labkit.lessons.task import WrongAnswer

Cases = Callable[[], Iterable[tuple]]
Result = TypeVar("Result")


def on_each_case(cases: Cases, attempt: Callable[..., Result], may_cut: bool = False) -> list[Result]:
    """`attempt(*case)` for each, the smallest first. The results are in the order of the cases.

    A case that gives wrong values gets shorter numbers and, with `may_cut`, shorter axes.
    """
    listed = list(cases())
    sizes = [sum(tensor.numel() for tensor in tensors_in(case)) for case in listed]
    results = {}
    for position in sorted(range(len(listed)), key=sizes.__getitem__):
        try:
            results[position] = _seeded(attempt, listed[position])
        except WrongAnswer as wrong:
            if wrong.example:
                _seeded(attempt, _plainest(listed[position], attempt, wrong.example.mismatch.name, may_cut))
            raise
    return [results[position] for position in range(len(listed))]


def _seeded(attempt: Callable[..., Result], case: tuple) -> Result:
    """Each attempt draws the same numbers, so one that failed in the search fails again."""
    with torch.random.fork_rng(devices=[]):
        return attempt(*case)


def _plainest(case: tuple, attempt: Callable[..., object], wrong_part: str, may_cut: bool) -> tuple:
    tensors = tensors_in(case)

    def case_of(others: list[Tensor]) -> tuple:
        remaining = iter(others)
        return map_tensors(lambda _: next(remaining), case)

    def fails(others: list[Tensor]) -> bool:
        # A table of one entry, or a point with no neighbour, may have no right answer.
        if any(new.shape.count(1) > old.shape.count(1) for new, old in zip(others, tensors, strict=True)):
            return False
        try:
            _seeded(attempt, case_of(others))
        except WrongAnswer as wrong:
            return wrong.example is not None and wrong.example.mismatch.name == wrong_part
        return False

    if any(tensor.itemsize < 4 and tensor.is_floating_point() for tensor in tensors):
        return case  # Short decimals are not exact in 16 bits, and would read worse.
    # Offsets and labels would no longer fit what was cut.
    may_cut = may_cut and all(tensor.is_floating_point() for tensor in tensors)
    return case_of(smallest(tensors, fails, {size for tensor in tensors for size in tensor.shape if may_cut}))
