"""Judging a claimed derivative by finite differences that know their own error.

A kink, a jump or rounding inside a step shows up as a gap between the two one-sided slopes, or between
two step sizes. A claim is wrong only if it lies well outside those gaps, so kinks need no loose tolerance.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from labkit.checking.comparing import (
    TensorFunction,
    Tensors,
    coarsest,
    copies,
    finite_part,
    same_shapes,
    wide,
)
from labkit.checking.subject import Subject, replaced
from labkit.checking.variation import is_symmetric, nudge, spread

# Steps, as fractions of an argument's spread. The first usually settles the matter.
_STEPS = {
    torch.float64: (1e-6, 1e-8, 1e-7, 1e-5, 1e-4, 1e-3, 3e-3, 1e-2),
    torch.float32: (3e-3, 1e-4, 3e-4, 1e-3, 1e-2, 3e-2),
}
_COARSE_STEPS = (3e-2, 1e-2, 1e-1)
_TOLERANCES = {torch.float64: 1e-5, torch.float32: 3e-3}
_COARSE_TOLERANCE = 5e-2
_SINGLE_ELEMENTS = 8
_ULPS = 16


@dataclass(frozen=True)
class _Estimate:
    step: float
    slope: float
    error: float


@dataclass(frozen=True)
class Judgement:
    agrees: bool | None  # None: too rough or too noisy here to tell.
    slope: float = math.nan


def generic_points(subject: Subject) -> list[list[Tensor]]:
    """Inputs near the given ones and near a varied row, in float64 if possible, and off any exact kink."""
    generator = torch.Generator().manual_seed(0)
    points = []
    for start in (subject.inputs, subject.rows[0]):
        point = subject.cast(start, torch.float64) if subject.takes_float64 else list(start)
        for index in subject.floats:
            for size in (2e-2, 1e-3, 1e-5):
                moved = replaced(point, {index: nudge(point[index], size, generator)})
                if subject.accepts(moved):
                    point = moved
                    break
        points.append(point)
    return points


def random_direction(tensor: Tensor, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return _admissible(
        torch.randn(tensor.shape, generator=generator, dtype=torch.float64, device="cpu"), tensor
    )


def directions(tensor: Tensor) -> Iterator[Tensor]:
    """Two projections that see every element, then single elements, which cross far fewer kinks."""
    yield from (random_direction(tensor, seed) for seed in (1, 2))
    count = tensor.numel()
    picks = torch.randperm(count, generator=torch.Generator().manual_seed(0), device="cpu")
    for position in sorted({0, count - 1, *picks[:_SINGLE_ELEMENTS].tolist()}):
        direction = torch.zeros(count, dtype=torch.float64, device="cpu")
        direction[position] = 1.0
        yield _admissible(direction.view(tensor.shape), tensor)


def _admissible(direction: Tensor, tensor: Tensor) -> Tensor:
    # Functions of a symmetric matrix may read one triangle, and spread the gradient over both.
    direction = (direction + direction.mT) / 2 if is_symmetric(tensor) else direction
    return direction * spread(tensor) * wide(tensor).isfinite()


class Slopes:
    """Finite differences of `sum(weights * function(*point))`.

    `floor` is the size of the terms behind results that may cancel to zero.
    """

    def __init__(
        self, function: TensorFunction, point: Tensors, weights: Tensors, floor: float = 0.0
    ) -> None:
        self.function, self.point, self.floor = function, point, floor
        self.results = function(*copies(point))
        self.dtype = coarsest([*point, *self.results])
        self.weights = _flat(weights)
        self.centre = _flat(self.results)

    def judge(self, index: int, direction: Tensor, claim: float, size: float) -> Judgement:
        """Test the claimed slope along `direction` in input `index`. `size` is that of the claim's terms."""
        tolerance = _TOLERANCES.get(self.dtype, _COARSE_TOLERANCE)
        size = max(size, _ULPS * torch.finfo(self.dtype).eps * self.floor / tolerance)
        estimates = []
        for step in _STEPS.get(self.dtype, _COARSE_STEPS):
            if estimate := self._estimate(index, direction, step, size):
                if abs(estimate.slope - claim) <= tolerance * size:
                    return Judgement(True, estimate.slope)
                estimates.append(estimate)
        if (best := _best_of(estimates)) is None:
            return Judgement(None)
        error, slope = best
        size = max(size, abs(slope))
        if not abs(slope - claim) <= 5 * error + 3 * tolerance * size:
            return Judgement(False, slope)
        return Judgement(True if error <= 0.05 * size else None, slope)

    def _estimate(self, index: int, direction: Tensor, step: float, size: float) -> _Estimate | None:
        tensor = self.point[index]
        sides = []
        for sign in (1, -1):
            moved = (wide(tensor) + sign * step * direction).to(tensor)
            try:
                results = self.function(*copies(replaced(self.point, {index: moved})))
            except Exception:
                return None  # The step left the function's domain.
            if not same_shapes(results, self.results):
                return None
            change = torch.where(self.centre.isfinite(), _flat(results) - self.centre, 0.0)
            sides.append(self.weights * change / step)
        ahead, behind = sides
        slope = float((ahead - behind).sum()) / 2
        eps = torch.finfo(self.dtype).eps
        terms = finite_part(self.weights * self.centre)
        touched = (ahead != 0) | (behind != 0)
        rounded_results = eps * float((terms[touched] if touched.any() else terms).norm()) / step
        moved_part = finite_part(tensor)[direction != 0]
        rounded_step = size * eps * float(moved_part.norm() / direction.norm().clamp(min=1e-300)) / step
        bend = max(float((ahead + behind).norm()), abs(float((ahead + behind).sum()))) / 2
        error = bend + rounded_results + rounded_step
        return _Estimate(step, slope, error) if math.isfinite(slope + error) else None

    def judge_gradient(self, index: int, gradient: Tensor) -> tuple[bool | None, str]:
        """Test a whole gradient. Also returns the numbers behind a disagreement."""
        agrees = None
        gradient = wide(gradient)
        for direction in directions(self.point[index]):
            if not gradient[direction != 0].isfinite().all():
                continue
            terms = finite_part(gradient) * direction
            typical = float(finite_part(gradient).abs().mean() * direction.abs().max())
            claim = float(terms.sum())
            judgement = self.judge(index, direction, claim, max(float(terms.norm()), typical))
            if judgement.agrees is False:
                return False, f"along one direction, got {claim:.6g} and expected {judgement.slope:.6g}"
            agrees = agrees or judgement.agrees
        return agrees, ""


def _best_of(estimates: list[_Estimate]) -> tuple[float, float] | None:
    """The error and slope from the two neighbouring step sizes that agree best."""
    estimates = sorted(estimates, key=lambda estimate: estimate.step)
    # A float64 function may have a float32 stage. What the finest steps disagree by is its true rounding,
    # and a step that vanishes in that stage only looks flat.
    rounding = max(
        (a.step * (abs(a.slope - b.slope) + a.error) for a, b in pairwise(estimates) if a.step <= 1e-6),
        default=0.0,
    )
    moving = [estimate for estimate in estimates if estimate.slope] or estimates
    return min(
        (
            (max(a.error, b.error) + abs(a.slope - b.slope) + rounding / a.step, a.slope)
            for a, b in pairwise(moving)
        ),
        default=None,
    )


def _flat(tensors: Tensors) -> Tensor:
    return torch.cat([wide(tensor).flatten() for tensor in tensors])
