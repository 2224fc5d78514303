"""Whether two results agree: the one comparator, for sweeps, benchmarks, exercises and `check`."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from labkit.base.trees import named_leaves

# Relative error that a different order of operations explains, and a wrong formula does not.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# Widening to float64 a piece at a time keeps a comparison from using more memory than the results do.
_PIECE_ELEMENTS = 2**18


@dataclass(frozen=True, eq=False)
class Mismatch:
    """Two tensors of one shape, and a mask of the elements in which they differ.

    `judged` is how many elements were looked at, in row-major order, if that was not all.
    """

    name: str
    got: Tensor
    expected: Tensor
    wrong: Tensor
    judged: int | None = None

    @property
    def index(self) -> tuple[int, ...]:
        """The first wrong element."""
        return tuple(self.wrong.nonzero()[0].tolist())

    @property
    def digits(self) -> int:
        """The fewest significant digits, from four, that tell that element from what was expected."""
        got, expected = self.got[self.index].item(), self.expected[self.index].item()
        return next((n for n in range(4, 17) if number_text(got, n) != number_text(expected, n)), 17)

    def __str__(self) -> str:
        got, expected = (number_text(t[self.index].item(), self.digits) for t in (self.got, self.expected))
        numbers = f"got {got} and expected {expected}"
        if self.wrong.numel() == 1:
            return numbers
        among = self.wrong.numel() if self.judged is None else f"the first {self.judged}"
        return f"{int(self.wrong.sum())} of {among} elements differ; at {list(self.index)}, {numbers}"


@dataclass(frozen=True)
class Comparison:
    """`error` is the largest relative error in norm among the parts; `problem` is empty if they agree.

    After an elementwise comparison, `mismatch` holds the first part whose values differ.
    """

    error: float
    problem: str = ""
    mismatch: Mismatch | None = None

    @property
    def ok(self) -> bool:
        return not self.problem

    @property
    def detail(self) -> str:
        return str(self.mismatch or "")


def number_text(value: complex, digits: int = 4) -> str:
    """A number to that many significant digits. Integers, and whole parts under a million, are in full."""
    if isinstance(value, int):
        return str(value)
    whole_digits = len(str(round(abs(value)))) if abs(value) < 1e6 else 0
    return f"{value + 0:.{max(digits, whole_digits)}g}"  # Adding 0 turns -0 into 0.


def default_tolerance(*dtypes: torch.dtype) -> float:
    """The tolerance of the coarsest floating dtype. Integers and booleans must be equal."""
    return max((TOLERANCES.get(dtype.to_real(), 0.0) for dtype in dtypes), default=0.0)


def identical(first: Tensor, second: Tensor) -> bool:
    """Whether shapes and values are exactly equal. NaN equals NaN."""
    return first.shape == second.shape and bool(_equal(first, second).all())


def compare(
    got: object,
    expected: object,
    tolerance: float | None = None,
    *,
    name: str = "the result",
    names: Sequence[str] | None = None,
    margin: Tensor | float | Sequence[Tensor | float] | None = None,
    same_dtype: bool = False,
) -> Comparison:
    """Compare tensors, arrays or numbers, nested in tuples, lists and dicts. Dicts pair by key.

    Shapes must match; strides, layouts and devices need not. NaN and infinity must be in the same places.

    Args:
        tolerance: The relative error allowed in each part's norm. By default it follows the coarser dtype.
        name: What messages call the whole.
        names: What they call each item of a tuple or list, such as "the gradient of x".
        margin: Judge each element on its own, and allow it `tolerance * abs(expected) + margin`.
            One number, or one for each leaf of `expected`. Integers and booleans must be equal.
        same_dtype: Whether dtypes must match too.

    >>> import torch
    >>> from labkit.base.comparing import compare
    >>> compare([torch.ones(2)], [torch.ones(3)], names=["the gradient of x"]).problem
    'the gradient of x has shape [2] instead of [3]'
    """
    mine, theirs = _parts(got, name, names), _parts(expected, name, names)
    if mine.keys() != theirs.keys():
        return Comparison(math.inf, f"{name} is {_outline(mine, name)} instead of {_outline(theirs, name)}")
    margins = margin if isinstance(margin, Sequence) else [margin] * len(theirs)
    each = [
        _compare_part(path, mine[path], theirs[path], tolerance, own_margin, same_dtype)
        for path, own_margin in zip(theirs, margins, strict=True)
    ]
    first = next((part for part in each if part.problem), Comparison(0.0))
    return Comparison(max((part.error for part in each), default=0.0), first.problem, first.mismatch)


def _parts(tree: object, name: str, names: Sequence[str] | None) -> dict[str, object]:
    if names is None or not isinstance(tree, tuple | list):
        return dict(named_leaves(tree, name))
    labels = [*names, *(f"{name}[{position}]" for position in range(len(names), len(tree)))]
    return dict(leaf for item, label in zip(tree, labels, strict=False) for leaf in named_leaves(item, label))


def _outline(parts: dict[str, object], name: str) -> str:
    if list(parts) == [name]:
        return "a single value"
    paths = ", ".join(path.removeprefix(name) for path in list(parts)[:8]) + ", ..." * (len(parts) > 8)
    return f"{len(parts)} value{'s' * (len(parts) != 1)} ({paths})"


def _as_tensor(leaf: object) -> Tensor | None:
    if isinstance(leaf, Tensor):
        return torch.cat(leaf.detach().unbind()) if leaf.is_nested else leaf.detach().to_dense()
    if isinstance(leaf, numbers.Number) or hasattr(leaf, "__array__"):
        return torch.from_numpy(np.array(leaf))
    return None


def _compare_part(
    path: str,
    mine: object,
    theirs: object,
    tolerance: float | None,
    margin: Tensor | float | None,
    same_dtype: bool,
) -> Comparison:
    got, wanted = _as_tensor(mine), _as_tensor(theirs)
    if got is None or wanted is None:
        if got is None and wanted is None and mine == theirs:
            return Comparison(0.0)
        return Comparison(math.inf, f"{path} is {_brief(mine)} instead of {_brief(theirs)}")
    if got.shape != wanted.shape:
        return Comparison(math.inf, f"{path} has shape {list(got.shape)} instead of {list(wanted.shape)}")
    if same_dtype and got.dtype != wanted.dtype:
        dtypes = f"{got.dtype} instead of {wanted.dtype}".replace("torch.", "")
        return Comparison(math.inf, f"{path} has dtype {dtypes}")
    if tolerance is None:
        tolerance = default_tolerance(got.dtype, wanted.dtype)
    difference, size = _norms(got, wanted)
    error = 0.0 if difference == 0 else difference / size if size > 0 else math.inf
    if margin is not None:
        return _by_element(path, got.to(wanted.device), wanted, tolerance, margin, error)
    if math.isnan(difference):
        return Comparison(error, f"{path} has NaN or infinity in other places")
    if error > tolerance:
        return Comparison(error, f"{path} has relative error {error:.2g}, over the tolerance {tolerance:.2g}")
    return Comparison(error)


def _by_element(
    path: str, got: Tensor, wanted: Tensor, tolerance: float, margin: Tensor | float, error: float
) -> Comparison:
    wrong = ~_equal(got, wanted)
    if wanted.is_floating_point() or wanted.is_complex():
        got, wanted = _widened(got, wanted)
        allowed = tolerance * wanted.abs() + torch.as_tensor(margin, dtype=torch.float64, device=got.device)
        wrong &= ~(((got - wanted).abs() <= allowed) & wanted.isfinite())
    if not wrong.any():
        return Comparison(error)
    fault = (
        "is all zeros" if not got.any() else "has NaNs" if got[wrong].isnan().any() else "has other values"
    )
    return Comparison(error, f"{path} {fault}", Mismatch(path, got, wanted, wrong))


def _brief(leaf: object) -> str:
    return f"a {type(leaf).__name__}" if hasattr(leaf, "shape") else f"{leaf!r:.40}"


def _equal(first: Tensor, second: Tensor) -> Tensor:
    return (first == second) | (first.isnan() & second.isnan())


def _widened(got: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    wide = torch.complex128 if got.is_complex() or wanted.is_complex() else torch.float64
    return got.to(wanted.device, wide), wanted.to(wide)


def _norms(got: Tensor, wanted: Tensor) -> tuple[float, float]:
    """The norms of `got - wanted` and of `wanted`, or NaNs if they differ in a value that is not finite."""
    if got.numel() > _PIECE_ELEMENTS:
        # Halving the longest axis makes views, where flattening a transposed result would copy it.
        axis = got.shape.index(max(got.shape))
        differences, sizes = zip(*map(_norms, got.chunk(2, axis), wanted.chunk(2, axis)), strict=True)
        return math.hypot(*differences), math.hypot(*sizes)
    got, wanted = _widened(got, wanted)
    norm = torch.linalg.vector_norm
    difference, size = norm(got - wanted).item(), norm(wanted).item()
    if math.isfinite(difference) and math.isfinite(size):
        return difference, size
    finite = got.isfinite() & wanted.isfinite()
    if not (finite | _equal(got, wanted)).all():
        return math.nan, math.nan
    return norm(got[finite] - wanted[finite]).item(), norm(wanted[finite]).item()
