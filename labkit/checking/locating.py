"""Which elements of a derivative are wrong, by finite differences over ever smaller groups of them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from labkit.base.comparing import Mismatch
from labkit.checking.differences import FiniteDifferences, Judgement
from labkit.checking.tensors import Tensors, as_float64, finite_part, replaced

_MAX_WRONG, _MAX_JUDGEMENTS = 24, 200
_SMALLEST_GROUP = 16

# Judges the elements that a mask selects. For a single one, the judgement's slope is that element's.
Judge = Callable[[Tensor], Judgement]


def gradient_mismatch(
    slopes: FiniteDifferences, gradient: Tensor, name: str, first_only: bool = False
) -> Mismatch | None:
    values, mixture = finite_part(gradient), slopes.directions.random(1)

    def judge(mask: Tensor) -> Judgement:
        is_single = int(mask.sum()) == 1
        direction = slopes.directions.nearest(mask.double()) if is_single else mixture * mask
        terms, faint = values * direction, bool(slopes.faintest_slope)
        typical = 0.0 if faint else float(values.abs().mean() * direction.abs().max())
        found = slopes.judge(direction, float(terms.sum()), max(float(terms.norm()), typical), faint)
        return (
            replace(found, slope=found.slope / float(direction.sum())) if found.wrong and is_single else found
        )

    return _search(name, as_float64(gradient), judge, first_only)


def tangent_mismatch(
    slopes: FiniteDifferences, direction: Tensor, tangents: Tensors, names: Sequence[str], first_only: bool
) -> Mismatch | None:
    zeros = [torch.zeros_like(weight) for weight in slopes.weights]

    def judge(output: int, mask: Tensor) -> Judgement:
        weight = slopes.weights[output]
        chosen = mask.to(weight) * (1 if mask.sum() == 1 else weight)
        part = slopes.part(replaced(zeros, {output: chosen}), faint=bool(slopes.faintest_slope))
        return part.judge_tangents(direction, tangents)

    found = (
        _search(names[n], as_float64(tangent), partial(judge, n), first_only)
        for n, tangent in enumerate(tangents)
    )
    return next(filter(None, found), None)


def _search(name: str, got: Tensor, judge: Judge, first_only: bool) -> Mismatch | None:
    """Elements that are not shown to be wrong are expected as they are."""
    expected, wrong = got.contiguous().clone(), torch.zeros(got.shape, dtype=torch.bool)
    positions = torch.arange(got.numel()).view(got.shape)
    groups = [range(got.numel())]
    for _ in range(_MAX_JUDGEMENTS):
        if not groups or wrong.sum() >= (1 if first_only else _MAX_WRONG):
            break
        group = groups.pop()
        mask = (positions >= group.start) & (positions < group.stop)
        if len(group) == 1:
            if (found := judge(mask)).wrong:
                expected[mask], wrong[mask] = found.slope, True
        elif len(group) <= _SMALLEST_GROUP:  # In a sum, a large element could hide a wrong small one.
            groups += [range(position, position + 1) for position in reversed(group)]
        elif not judge(mask).right:
            groups += [group[len(group) // 2 :], group[: len(group) // 2]]
    return Mismatch(name, got, expected, wrong, groups[-1].start if groups else None) if wrong.any() else None
