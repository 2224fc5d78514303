"""Whether two variants computed the same thing."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from labkit.measuring.tensors import leaves

# Relative error in norm that a different order of operations explains, and a wrong formula does not.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# Widening to float64 a piece at a time keeps a comparison from using more memory than the variants.
PIECE_ELEMENTS = 2**18


@dataclass(frozen=True)
class Comparison:
    """`error` is the largest relative error in norm among the outputs; `problem` is empty if they agree."""

    error: float
    problem: str = ""

    @property
    def ok(self) -> bool:
        return not self.problem


def default_tolerance(*dtypes: torch.dtype) -> float:
    """The tolerance of the coarsest floating dtype. Integers and booleans must be equal."""
    return max(TOLERANCES.get(dtype.to_real(), 0.0) for dtype in dtypes)


def compare(result: Any, expected: Any, tolerance: float | None = None) -> Comparison:
    """Compare tensors, arrays or numbers, nested in tuples, lists and dicts, by relative error in norm.

    Shapes must match; dtypes, strides and devices need not. NaN and infinity must be in the same places.
    """
    got, wanted = dict(leaves(result, "result")), dict(leaves(expected, "result"))
    if got.keys() != wanted.keys():
        return Comparison(math.inf, f"it returns {_outline(got)}, not {_outline(wanted)}")
    each = [_compare_leaf(path, got[path], wanted[path], tolerance) for path in got]
    problem = next((leaf.problem for leaf in each if leaf.problem), "")
    return Comparison(max((leaf.error for leaf in each), default=0.0), problem)


def _outline(found: dict[str, Any]) -> str:
    if list(found) == ["result"]:
        return "a single value"
    return f"{len(found)} values ({', '.join(list(found)[:3])}{', ...' * (len(found) > 3)})"


def _as_tensor(leaf: Any) -> torch.Tensor | None:
    if isinstance(leaf, torch.Tensor):
        return torch.cat(leaf.detach().unbind()) if leaf.is_nested else leaf.detach().to_dense()
    if isinstance(leaf, numbers.Number) or hasattr(leaf, "__array__"):
        return torch.from_numpy(np.array(leaf))
    return None


def _compare_leaf(path: str, result: Any, expected: Any, tolerance: float | None) -> Comparison:
    got, wanted = _as_tensor(result), _as_tensor(expected)
    if got is None or wanted is None:
        if got is None and wanted is None and result == expected:
            return Comparison(0.0)
        return Comparison(math.inf, f"{path} is {_brief(result)}, not {_brief(expected)}")
    if got.shape != wanted.shape:
        return Comparison(math.inf, f"{path} has shape {tuple(got.shape)}, not {tuple(wanted.shape)}")
    if tolerance is None:
        tolerance = default_tolerance(got.dtype, wanted.dtype)
    error = _relative_error(got, wanted)
    if math.isnan(error):
        return Comparison(math.inf, f"{path} has NaN or infinity in other places")
    if error > tolerance:
        return Comparison(error, f"{path} has relative error {error:.2g}, over the tolerance {tolerance:.2g}")
    return Comparison(error)


def _brief(leaf: Any) -> str:
    return f"a {type(leaf).__name__}" if hasattr(leaf, "shape") else f"{leaf!r:.40}"


def _relative_error(got: torch.Tensor, wanted: torch.Tensor) -> float:
    """NaN if the two differ in a value that is not finite."""
    difference, size = _norms(got, wanted)
    if not difference > 0:
        return difference
    return difference / size if size else math.inf


def _norms(got: torch.Tensor, wanted: torch.Tensor) -> tuple[float, float]:
    """The norms of `got - wanted` and of `wanted`."""
    if got.numel() > PIECE_ELEMENTS:
        # Halving the longest axis makes views, where flattening a transposed result would copy it.
        axis = got.shape.index(max(got.shape))
        differences, sizes = zip(*map(_norms, got.chunk(2, axis), wanted.chunk(2, axis)), strict=True)
        return math.hypot(*differences), math.hypot(*sizes)
    wide = torch.complex128 if got.is_complex() or wanted.is_complex() else torch.float64
    got, wanted = got.to(wanted.device, wide), wanted.to(wide)
    norm = torch.linalg.vector_norm
    difference, size = norm(got - wanted).item(), norm(wanted).item()
    if math.isfinite(difference) and math.isfinite(size):
        return difference, size
    finite = got.isfinite() & wanted.isfinite()
    if not (finite | (got == wanted) | (got.isnan() & wanted.isnan())).all():
        return math.nan, math.nan
    return norm(got[finite] - wanted[finite]).item(), norm(wanted[finite]).item()
