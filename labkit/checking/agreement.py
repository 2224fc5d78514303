"""Whether a function and its oracle differ by more than rounding.

Rounding is set by the terms behind a value, not by the value, so each element is first allowed a share of
its neighbours' size. That would let a large value hide a wrong small one, so small values get a second look.
"""

import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from labkit.base.comparing import Comparison, Mismatch, compare, default_tolerance
from labkit.checking.tensors import (
    TensorFunction,
    Tensors,
    as_float64,
    cast,
    coarsest,
    copies,
    finite_part,
    map_buffer,
    same_shapes,
    seeded,
    typical_size,
)

_FINEST_TOLERANCE = 1e-6  # A float64 function may have a float32 stage.
_SMALL_VALUE_TOLERANCE = 1e-3


@dataclass
class OracleTrial:
    """What `function` gave on some inputs, beside what `oracle` gives.

    `floor` is the size of the terms behind results that may cancel to zero.
    """

    function: TensorFunction
    oracle: TensorFunction
    inputs: Tensors
    got: Tensors
    floor: float = 0.0

    def __post_init__(self) -> None:
        self.got, self.expected = list(self.got), list(self.oracle(*copies(self.inputs)))
        self.dtype = coarsest([*self.inputs, *self.got, *self.expected])
        self.tolerance = max(default_tolerance(self.dtype), _FINEST_TOLERANCE)

    @cached_property
    def is_plainly_right(self) -> bool:
        """Whether each element is close with no allowance for rounding. Most are, and it is quick to see."""
        return len(self.got) == len(self.expected) and all(
            _is_close(*pair, self.tolerance / 2) for pair in zip(self.got, self.expected, strict=True)
        )

    def difference(self, names: Sequence[str], same_dtype: bool = True) -> Comparison | None:
        return self.plain_difference(names, same_dtype) or hidden_difference([self], names)

    def plain_difference(self, names: Sequence[str], same_dtype: bool, slack: float = 1) -> Comparison | None:
        """A difference that is large beside the typical element."""
        if self.is_plainly_right:
            return None
        if len(self.got) != len(self.expected):
            counts = f"{len(self.got)} output tensors instead of {len(self.expected)}"
            return Comparison(torch.inf, f"there are {counts}")
        terms, tolerance = max(self.floor, typical_size(self.expected)), slack * self.tolerance
        rounding = terms * min(16 * torch.finfo(self.dtype).eps, self.tolerance)
        margins = [tolerance * typical_size([result]) + rounding for result in self.expected]
        compared = partial(compare, self.got, self.expected, tolerance, names=names, same_dtype=same_dtype)
        if (comparison := compared(margin=margins)).detail:
            noise = _noise(self, finest=torch.float64)
            comparison = compared(
                margin=[m + 4 * (n + n.median()) for m, n in zip(margins, noise, strict=True)]
            )
        return None if comparison.ok else comparison

    @cached_property
    def float32_noise(self) -> list[Tensor]:
        return _noise(self, finest=torch.float32)

    @cached_property
    def in_float64(self) -> "OracleTrial | None":
        """The same trial in float64, if both functions take it."""
        with suppress(Exception):
            inputs = [map_buffer(Tensor.double, t) if t.is_floating_point() else t for t in self.inputs]
            trial = OracleTrial(self.function, self.oracle, inputs, self.function(*inputs), self.floor)
            if same_shapes(trial.got, self.expected) and same_shapes(trial.expected, self.expected):
                return trial
        return None

    def gap(self, index: int) -> Tensor:
        """By how much each element of one result misses a tolerance that is relative to itself alone."""
        got, expected = as_float64(self.got[index]), as_float64(self.expected[index])
        tolerance = max(_SMALL_VALUE_TOLERANCE, self.tolerance)
        return finite_part((got - expected).abs() - tolerance * expected.abs())


def _is_close(got: Tensor, expected: Tensor, tolerance: float) -> bool:
    kinds = [(t.shape, t.dtype, t.device) for t in (got, expected) if t.layout == torch.strided]
    if len(kinds) < 2 or kinds[0] != kinds[1]:
        return False
    return got.equal(expected) or (got.is_floating_point() and got.allclose(expected, tolerance, atol=0))


def hidden_difference(trials: Sequence[OracleTrial], names: Sequence[str]) -> Comparison | None:
    """A small element that is wrong in most trials. One trial alone may meet it as it crosses zero."""
    if all(trial.is_plainly_right for trial in trials):
        return None
    for index, result in enumerate(trials[0].expected):
        if not result.is_floating_point() or not _most([trial.gap(index) > 0 for trial in trials]).any():
            continue
        precise = all(trial.in_float64 for trial in trials) and all(
            computes_in_float64(partial(_one_result, function, index), cast(trials[0].inputs, torch.float64))
            for function in (trials[0].function, trials[0].oracle)
        )
        marks = [_wrong_and_small(trial, index, trial.in_float64 if precise else None) for trial in trials]
        wrong = _most(marks)
        if not precise:  # Rounding cannot be ruled out element by element.
            wrong &= _in_wrong_slice(torch.stack(marks))
        for trial, mark in zip(trials, marks, strict=True):
            if (wrong & mark).any():
                margin = torch.where(wrong & mark, 0.0, torch.inf)
                return compare(trial.got[index], trial.expected[index], 0, name=names[index], margin=margin)
    return None


def _one_result(function: TensorFunction, index: int, *tensors: Tensor) -> Tensors:
    return function(*tensors)[index : index + 1]


def _wrong_and_small(trial: OracleTrial, index: int, wider: OracleTrial | None) -> Tensor:
    """The elements whose gap is not rounding: it outlasts the inputs' noise, and a change to float64."""
    expected, noise = finite_part(trial.expected[index]), 16 * trial.float32_noise[index]
    # Formulas hold constants near 1, whose rounding is all that is left far out in a tail.
    terms = max(1.0, trial.floor, float(expected.abs().max()))
    if wider:
        rounding = 1000 * torch.finfo(torch.float64).eps * max(terms, typical_size(trial.expected))
        outlasts = wider.gap(index) > noise + rounding
        # At an exact zero, an epsilon that guards a root or a quotient is all that shows: allow for one.
        guard = torch.where((expected == 0) & expected.any(), _SMALL_VALUE_TOLERANCE, 0.0)
        return (trial.gap(index) > noise + guard) & outlasts
    eps = max(torch.finfo(trial.dtype).eps, torch.finfo(torch.float32).eps)
    return (trial.gap(index) > noise + 4 * eps * terms) & (expected != 0)


def _most(marks: Tensors) -> Tensor:
    return torch.stack(list(marks)).double().mean(0) > 0.5


def _in_wrong_slice(marks: Tensor) -> Tensor:
    """The elements of each row or column that is mostly marked. Axis 0 of `marks` counts the trials."""
    found = marks.double().mean() > 0.5
    for axis in range(1, marks.ndim):
        if marks.numel() >= 3 * marks.shape[axis]:
            others = [other for other in range(marks.ndim) if other != axis]
            found = found | (marks.double().mean(others, keepdim=True)[0] > 0.5)
    return found


def _noise(trial: OracleTrial, finest: torch.dtype) -> list[Tensor]:
    """How far each element moves when the inputs move in their last bit: its conditioning, measured."""
    noise = [torch.zeros_like(as_float64(tensor)) for tensor in trial.expected]
    generator = seeded(0)
    for turn in range(32):
        # A sum that cancels rounds to one of a few values, and can land on the same one many times in a row.
        if turn >= 8 and all(most.any() for most in noise):
            break
        moved = copies(trial.inputs)
        for tensor in filter(torch.is_floating_point, moved):
            signs = torch.randint(2, tensor.shape, generator=generator, device="cpu") * 2.0 - 1
            eps = max(torch.finfo(tensor.dtype).eps, torch.finfo(finest).eps)
            tensor += tensor * (eps * signs).to(tensor)
        with suppress(Exception):  # Moved inputs that are not valid say nothing about rounding.
            if same_shapes(results := trial.oracle(*moved), trial.expected):
                for most, result, expected in zip(noise, results, trial.expected, strict=True):
                    most.clamp_(min=finite_part(as_float64(result) - as_float64(expected)).abs())
    return noise


def computes_in_float64(function: TensorFunction, inputs: Tensors, indices: Sequence[int] = ()) -> bool:
    """Whether results follow a change that float32 would round away, in the inputs at `indices` or in all."""

    def results(step: float) -> Tensors:
        generator, moved = seeded(0), copies(inputs)
        for tensor in filter(torch.is_floating_point, [moved[index] for index in indices] or moved):
            tensor += tensor * step * torch.rand(tensor.shape, generator=generator, device="cpu").to(tensor)
        return function(*moved)

    with suppress(Exception):
        for centre, fine, usual in zip(results(0), results(1e-10), results(1e-6), strict=True):
            change, fine_change = finite_part(usual - centre), finite_part(fine - centre)
            allowed = 1e-2 * change.norm() + 1e-10 * max(finite_part(centre).norm(), typical_size(inputs))
            if coarsest([centre]) != torch.float64 or (1e4 * fine_change - change).norm() > allowed:
                return False
        return True
    return False


def first_inaccurate(
    low: TensorFunction, high: TensorFunction, cases: list[list[Tensor]], names: list[str], limit: float
) -> tuple[Tensors, Mismatch] | None:
    """The first result that is far off in most cases, with a case. One alone may cancel, or sit on a kink."""
    runs = [(case, low(*copies(case)), high(*copies(case))) for case in cases]
    if not (runs := [run for run in runs if same_shapes(*run[1:])]):
        return None
    largest = max(typical_size(runs[0][2]), typical_size(cases[0]))
    for index, result in enumerate(runs[0][2]):
        if typical_size([result]) > 1e-5 * largest:  # Anything smaller may be what is left of a cancellation.
            finite = [(a[index][b[index].isfinite()], b[index][b[index].isfinite()]) for _, a, b in runs]
            errors = [compare(*pair).error for pair in finite]
            if statistics.median(errors) > limit:
                case, got, expected = next(
                    run for run, error in zip(runs, errors, strict=True) if not error <= limit
                )
                mismatch = compare(got[index], expected[index], limit, name=names[index], margin=0).mismatch
                return (case, mismatch) if mismatch else None
    return None
