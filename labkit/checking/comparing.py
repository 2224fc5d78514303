"""Deciding whether two results differ by more than rounding."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Tensors = Sequence[Tensor]
TensorFunction = Callable[..., Tensors]

_TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class Mismatch:
    text: str
    detail: str = ""
    all_zero: bool = False


def coarsest(tensors: Iterable[Tensor]) -> torch.dtype:
    dtypes = [tensor.dtype for tensor in tensors if tensor.dtype in _TOLERANCES]
    return max(dtypes, key=_TOLERANCES.__getitem__, default=torch.float64)


def wide(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().double()


def finite_part(tensor: Tensor) -> Tensor:
    return wide(tensor).nan_to_num(0.0, 0.0, 0.0)


def identical(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool(((first == second) | (first.isnan() & second.isnan())).all())


def same_shapes(first: Tensors, second: Tensors) -> bool:
    return [tensor.shape for tensor in first] == [tensor.shape for tensor in second]


def copies(tensors: Tensors) -> list[Tensor]:
    return [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in tensors]


def typical_size(tensors: Tensors) -> float:
    return max((float(finite_part(t).abs().mean()) for t in tensors if t.numel()), default=0.0)


def far_apart(
    low: TensorFunction, high: TensorFunction, cases: list[list[Tensor]], names: list[str], limit: float
) -> str | None:
    """The first result that is far off in most cases. One case alone may cancel, or sit on a kink."""
    pairs = [(low(*copies(case)), high(*copies(case))) for case in cases]
    pairs = [pair for pair in pairs if same_shapes(*pair)]
    if not pairs:
        return None
    floats = [index for index, result in enumerate(pairs[0][1]) if result.is_floating_point()]
    largest = typical_size([pairs[0][1][index] for index in floats])
    for index in floats:
        cancels = typical_size([pairs[0][1][index]]) <= 1e-5 * max(largest, typical_size(cases[0]))
        if not cancels and statistics.median(_relative_error(a[index], b[index]) for a, b in pairs) > limit:
            return names[index]
    return None


def _relative_error(got: Tensor, expected: Tensor) -> float:
    """The error in norm, over the elements where `expected` is finite."""
    finite = wide(expected).isfinite()
    error = (wide(got) - wide(expected))[finite].norm().nan_to_num(torch.inf)
    return float(error / finite_part(expected).norm().clamp(min=1e-30))


def compare(
    got: Tensors,
    oracle: TensorFunction,
    inputs: Tensors,
    names: Sequence[str],
    *,
    slack: float = 1.0,
    floor: float = 0.0,
) -> Mismatch | None:
    """The first difference between `got` and `oracle(*inputs)` that rounding does not explain.

    `floor` is the size of the terms behind a result that may cancel to zero.
    """
    expected = oracle(*copies(inputs))
    if len(got) != len(expected):
        return Mismatch(f"there are {len(got)} output tensors instead of {len(expected)}")
    for name, actual, wanted in zip(names, got, expected, strict=False):
        if actual.shape != wanted.shape:
            return Mismatch(f"{name} has shape {list(actual.shape)} instead of {list(wanted.shape)}")

    dtype = coarsest([*inputs, *got, *expected])
    sizes = [finite_part(tensor).abs() for tensor in expected]
    typical = [float(size.mean()) if size.numel() else 0.0 for size in sizes]
    largest = max([floor, *(t for t, e in zip(typical, expected, strict=True) if e.is_floating_point())])
    rounding = min(16 * torch.finfo(dtype).eps, _TOLERANCES[dtype]) * largest
    noise = None
    for index, (name, actual, wanted) in enumerate(zip(names, got, expected, strict=False)):
        allowed = slack * _TOLERANCES[dtype] * (sizes[index] + typical[index]) + rounding
        if not wanted.is_floating_point():
            allowed = torch.zeros_like(allowed)
        if not _outside(actual, wanted, allowed).any():
            continue
        noise = noise or _rounding_noise(oracle, inputs, expected)
        bad = _outside(actual, wanted, allowed + 4 * (noise[index] + noise[index].median()))
        if bad.any():
            return _describe(name, wide(actual), wide(wanted), bad)
    return None


def _outside(actual: Tensor, wanted: Tensor, allowed: Tensor) -> Tensor:
    actual, wanted = wide(actual), wide(wanted)
    return ~(((actual - wanted).abs() <= allowed) | (actual == wanted) | (actual.isnan() & wanted.isnan()))


def _rounding_noise(oracle: TensorFunction, inputs: Tensors, expected: Tensors) -> list[Tensor]:
    """How far each element moves when the inputs move in their last bit: its conditioning, measured."""
    noise = [torch.zeros_like(wide(tensor)) for tensor in expected]
    for seed, sign in ((0, 1), (0, -1), (1, 1), (1, -1)):
        generator = torch.Generator().manual_seed(seed)
        moved = copies(inputs)
        for tensor in moved:
            if tensor.dtype in _TOLERANCES:
                signs = torch.randint(2, tensor.shape, generator=generator, device="cpu") * 2.0 - 1
                tensor += tensor * (sign * torch.finfo(tensor.dtype).eps * signs).to(tensor)
        try:
            results = oracle(*moved)
        except Exception:
            continue  # The moved inputs are not valid, so they say nothing about rounding.
        if same_shapes(results, expected):
            shifts = [finite_part(wide(a) - wide(b)).abs() for a, b in zip(results, expected, strict=True)]
            noise = [torch.maximum(old, new) for old, new in zip(noise, shifts, strict=True)]
    return noise


def _describe(name: str, actual: Tensor, wanted: Tensor, bad: Tensor) -> Mismatch:
    first = tuple(bad.nonzero()[0].tolist())
    detail = (
        f"{int(bad.sum())} of {bad.numel()} elements differ; "
        f"at {list(first)}, got {float(actual[first]):.6g} and expected {float(wanted[first]):.6g}"
    )
    if not actual.any():
        return Mismatch(f"{name} is all zeros", detail, all_zero=True)
    return Mismatch(f"{name} {'has NaNs' if actual[bad].isnan().any() else 'has other values'}", detail)
