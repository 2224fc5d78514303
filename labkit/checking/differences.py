"""Judging a claimed derivative by finite differences that know their own error.

A kink, a jump or rounding inside a step shows up as a gap between the two one-sided slopes, or between
two step sizes. A claim is wrong only if it lies well outside those gaps, so kinks need no loose tolerance.
A large slope would drown a wrong small one in the same sum, so the faint parts are also judged alone.
"""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor

from labkit.checking.agreement import computes_in_float64
from labkit.checking.tensors import (
    TensorFunction,
    Tensors,
    as_float64,
    coarsest,
    copies,
    finite_part,
    replaced,
    same_shapes,
    seeded,
)
from labkit.checking.variation import is_symmetric, spread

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
_FAINT_LEVELS = 4


@dataclass(frozen=True)
class _Estimate:
    step: float
    slope: float
    error: float


@dataclass(frozen=True)
class Judgement:
    """Neither right nor wrong means that the function is too rough or too noisy here to tell."""

    right: bool = False
    wrong: bool = False
    claim: float = math.nan
    slope: float = math.nan

    @property
    def detail(self) -> str:
        return f"along one direction, got {self.claim:.6g} and expected {self.slope:.6g}"


class Directions:
    """Those in which a tensor may be moved. Their size is the tensor's spread."""

    def __init__(self, tensor: Tensor) -> None:
        self._scale = as_float64(tensor).isfinite().double() * spread(tensor)
        self.is_symmetric = is_symmetric(tensor)

    def nearest(self, direction: Tensor) -> Tensor:
        # Functions of a symmetric matrix may read one triangle, and spread the gradient over both.
        return ((direction + direction.mT) / 2 if self.is_symmetric else direction) * self._scale

    def random(self, seed: int) -> Tensor:
        return self.nearest(self._scale.new_empty(self._scale.shape).normal_(generator=seeded(seed)))

    def single_elements(self) -> Iterator[Tensor]:
        """These cross far fewer kinks than a random one."""
        count = self._scale.numel()
        picks = torch.randperm(count, generator=seeded(0), device="cpu")
        for position in sorted({0, count - 1, *picks[:_SINGLE_ELEMENTS].tolist()}):
            yield self.nearest(
                (torch.arange(count, device="cpu") == position).double().view(self._scale.shape)
            )


class FiniteDifferences:
    """Finite differences of `sum(weights * function(*point))` in input `index`.

    `floor` is the size of the terms behind results that may cancel to zero.
    """

    def __init__(
        self, function: TensorFunction, point: Tensors, weights: Tensors, index: int, floor: float = 0.0
    ) -> None:
        self.function, self.point, self.weights = function, point, weights
        self.index, self.floor = index, floor
        self.results = function(*copies(point))
        self.centre, self._flat_weights = _flat(self.results), _flat(weights)
        self._start, self._is_finite = as_float64(point[index]), self.centre.isfinite()
        self.directions = Directions(point[index])
        self.dtype = coarsest([*point, *self.results])
        if self.dtype == torch.float64 and not computes_in_float64(function, point, [index]):
            self.dtype = torch.float32
        self.whole: FiniteDifferences | None = None  # Set if this is one of its faint parts.

    def judge(self, direction: Tensor, claim: float, size: float, faint: bool = False) -> Judgement:
        """Test the claimed slope along `direction`. `size` is that of the claim's terms."""
        tolerance = _TOLERANCES.get(self.dtype, _COARSE_TOLERANCE)
        size = max(size, _ULPS * torch.finfo(self.dtype).eps * self.floor / tolerance)
        faint = faint or self.whole is not None
        # Far out in a tail, rounding makes a function flat where its true slope is merely tiny.
        unseen = (self.whole or self).faintest_slope if faint else 0.0
        estimates = []
        for step in _STEPS.get(self.dtype, _COARSE_STEPS):
            ahead, behind = self._change(step * direction), self._change(-step * direction)
            if ahead is None or behind is None:
                continue
            ahead, behind = self._flat_weights * ahead / step, self._flat_weights * behind / step
            slope = float((ahead - behind).sum()) / 2
            if abs(slope - claim) <= tolerance * size + unseen:
                return Judgement(right=True)
            error = self._error(ahead, behind, direction, step, size)
            if math.isfinite(slope + error):
                estimates.append(_Estimate(step, slope, error))
        if (best := _best_of(estimates)) is None:
            return Judgement()
        error, slope = best
        size = max(size, abs(slope))
        # A faint float32 slope counts only if it is far off, and shows at every step size.
        unsure = faint and not unseen
        if abs(slope - claim) <= 5 * error + (0.25 if unsure else 3 * tolerance) * size:
            return Judgement(right=error <= 0.05 * size)
        if unsure and not all(estimate.slope for estimate in estimates):
            return Judgement()
        return Judgement(wrong=True, claim=claim, slope=slope)

    def judge_tangents(self, direction: Tensor, tangents: Tensors) -> Judgement:
        terms = finite_part(_flat(tangents) * self._flat_weights)
        return self.judge(direction, float(terms.sum()), float(terms.norm()))

    def judge_gradient(self, gradient: Tensor) -> Judgement:
        """Test a gradient along two random directions, then in single elements and in its faint parts."""
        values, is_finite = finite_part(gradient), as_float64(gradient).isfinite()
        sizes = values.abs()
        cases = [(self.directions.random(seed), False) for seed in (1, 2)]
        if self.whole is None:
            cases += [(direction, False) for direction in self.directions.single_elements()]
            for mask in _fainter_and_fainter(sizes, 1e-2) if self.faintest_slope else ():
                cases.append((cases[0][0] * (mask & mask.mT if self.directions.is_symmetric else mask), True))
        right = False
        for direction, faint in cases:
            if not is_finite[direction != 0].all():
                continue
            terms = values * direction
            typical = 0.0 if faint else float(sizes.mean() * direction.abs().max())
            judgement = self.judge(direction, float(terms.sum()), max(float(terms.norm()), typical), faint)
            if judgement.wrong:
                return judgement
            right = right or judgement.right
        return Judgement(right)

    def faint_parts(self) -> Iterator["FiniteDifferences"]:
        """The same sum, over only those results that this input moves far less than it moves others."""
        moves = torch.zeros_like(self.centre)
        for seed in (1, 2, 3):
            change = self._change(self.directions.random(seed) * 1e-2)
            moves = moves if change is None else moves.maximum(finite_part(change).abs())
        counts = [result.numel() for result in self.results]
        # In float32, rounding spoils single elements, but whole columns and results still stand out.
        if not self.faintest_slope:
            moves = _flat(list(map(_largest_in_column, moves.split(counts), self.results)))
        for mask in _fainter_and_fainter(moves, 1e-2 if self.faintest_slope else 1e-1):
            pairs = zip(self.weights, mask.split(counts), strict=True)
            yield self.part([w * m.view(w.shape).to(w) for w, m in pairs])

    def part(self, weights: Tensors, faint: bool = True) -> "FiniteDifferences":
        part = copy.copy(self)
        part.whole, part.weights, part._flat_weights = self if faint else None, weights, _flat(weights)
        return part

    @cached_property
    def faintest_slope(self) -> float:
        """The least slope that shows through rounding, or 0 unless the function is float64 throughout."""
        direction, weights = self.directions.random(1), self._flat_weights
        change = self._change(1e-6 * direction)
        if change is None or self.dtype != torch.float64:
            return 0.0
        terms = (weights * change / 1e-6, weights * self.centre, direction)
        return 1000 * torch.finfo(torch.float64).eps * max(float(finite_part(part).norm()) for part in terms)

    def _change(self, step: Tensor) -> Tensor | None:
        """How each result changes with a step, unless that leaves the function's domain."""
        moved = (self._start + step).to(self.point[self.index])
        try:
            results = self.function(*copies(replaced(self.point, {self.index: moved})))
        except Exception:
            return None
        if not same_shapes(results, self.results):
            return None
        return torch.where(self._is_finite, _flat(results) - self.centre, 0.0)

    def _error(self, ahead: Tensor, behind: Tensor, direction: Tensor, step: float, size: float) -> float:
        """How far off the slope may be, given the terms of the two one-sided ones."""
        eps = torch.finfo(self.dtype).eps
        terms = finite_part(self._flat_weights * self.centre)
        touched = (ahead != 0) | (behind != 0)
        rounded_results = eps * float((terms[touched] if touched.any() else terms).norm()) / step
        moved_part = finite_part(self.point[self.index])[direction != 0]
        rounded_step = size * eps * float(moved_part.norm() / direction.norm().clamp(min=1e-300)) / step
        bend = max(float((ahead + behind).norm()), abs(float((ahead + behind).sum()))) / 2
        return bend + rounded_results + rounded_step


def _fainter_and_fainter(sizes: Tensor, ratio: float) -> Iterator[Tensor]:
    """Masks, each of the elements that are under `ratio` times the largest in the one before."""
    mask = torch.ones_like(sizes, dtype=torch.bool)
    for _ in range(_FAINT_LEVELS):
        if not mask.any() or not (mask := sizes < ratio * sizes[mask].max()).any():
            return
        yield mask


def _largest_in_column(sizes: Tensor, like: Tensor) -> Tensor:
    """Each size replaced by the largest in its column, or in the whole if few in the column are above 0."""
    if not like.numel():
        return sizes
    table = sizes.view(-1, like.shape[-1] if like.ndim else 1)
    return torch.where((table > 0).sum(0) > 3, table.amax(0), table.max()).expand_as(table)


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
    gaps = [(max(a.error, b.error) + abs(a.slope - b.slope), a) for a, b in pairwise(moving)]
    return min(((gap + rounding / finer.step, finer.slope) for gap, finer in gaps), default=None)


def _flat(tensors: Tensors) -> Tensor:
    return torch.cat([as_float64(tensor).flatten() for tensor in tensors])
