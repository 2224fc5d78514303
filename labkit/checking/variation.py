"""New values for an argument that keep whatever made the given ones valid, and new memory layouts."""

import re
from collections.abc import Callable, Iterator

import torch
from torch import Generator, Tensor

from labkit.checking.tensors import Tensors, as_float64, finite_part

Variation = Callable[[Tensor, Generator], Tensor]


def describes_segments(name: str, tensor: Tensor, others: Tensors) -> bool:
    """Whether an argument looks like offsets or lengths, which fix the shape of the problem."""
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool or tensor.ndim != 1:
        return False
    if re.search("offsets|lengths|ptr|seqlens", name):
        return True
    totals = {len(other) for other in others if other.ndim and other is not tensor}
    return len(tensor) > 1 and int(tensor[0]) == 0 and _rises(tensor) and int(tensor[-1]) in totals


def variations(tensor: Tensor) -> list[Variation]:
    """Ways to vary a CPU tensor, boldest first. The caller keeps the first that the function accepts."""
    if tensor.numel() == 0:
        return []
    constant = bool((tensor == tensor.flatten()[0]).all())
    if tensor.is_floating_point():
        if constant:
            return [_scatter, _shrink]
        keeps_order = _rises(tensor) or _rises(-tensor) or is_symmetric(tensor)
        return [_warp, _shrink] if keeps_order else [_shuffle_and_warp, _warp, _shrink]
    if constant:
        return [_lower] if tensor.dtype != torch.bool and int(tensor.flatten()[0]) > 0 else []
    if tensor.ndim == 1 and len(tensor) > 2 and tensor.dtype != torch.bool and _rises(tensor):
        return [_resample_sorted, _shuffle]
    return [_shuffle]


def strided_views(tensor: Tensor) -> Iterator[Tensor]:
    """Transposed, gapped and offset views that hold `tensor`'s values, then one with a stride of 0.

    Each lies in a buffer that is at least as large as `tensor` and holds only its values,
    so a kernel that ignores strides gets wrong answers without reading outside the buffer.
    """
    if tensor.ndim == 0 or tensor.numel() < 2:
        return
    tensor = tensor.detach()
    backwards = list(reversed(range(tensor.ndim)))
    transposed = tensor.permute(backwards).contiguous().permute(backwards)
    if not transposed.is_contiguous():
        yield transposed
    decoy = tensor.flatten().roll(1).view(tensor.shape)
    yield torch.stack([tensor, decoy], dim=-1)[..., 0]
    yield torch.cat([decoy, tensor], dim=-1)[..., tensor.shape[-1] :]
    if len(tensor) > 1:
        yield tensor.clone()[:1].expand(tensor.shape)


def one_value_expanded(tensor: Tensor) -> Tensor:
    """What `.sum()` sends backward: one element, with every stride 0."""
    return tensor.detach().clone().as_strided(tensor.shape, [0] * tensor.ndim)


def is_symmetric(tensor: Tensor) -> bool:
    square = tensor.ndim >= 2 and tensor.shape[-1] == tensor.shape[-2] > 1 and tensor.numel() > 0
    return square and bool(tensor.min() < tensor.max()) and torch.allclose(tensor, tensor.mT)


def spread(tensor: Tensor) -> float:
    """The distance over which a function of this tensor is likely to change."""
    values = finite_part(tensor)
    return float((values - values.median()).abs().median()) or float(values.abs().max()) or 1.0


def nudge(tensor: Tensor, size: float, generator: Generator) -> Tensor:
    """Move each element a little towards the middle, off ties and zeros, where derivatives do not exist."""
    values = as_float64(tensor)
    amounts = _uniform(0.2, 1.0, generator, tensor.shape)
    if is_symmetric(tensor):
        amounts = (amounts + amounts.mT) / 2
    inwards = torch.where(values > finite_part(values).mean(), -1.0, 1.0)
    return (values + inwards * amounts * size * spread(values)).to(tensor)


def _uniform(low: float, high: float, generator: Generator, shape: tuple[int, ...] = ()) -> Tensor:
    return low + (high - low) * torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu")


def _rises(tensor: Tensor) -> bool:
    return tensor.ndim > 0 and bool((tensor[1:] >= tensor[:-1]).all())


def _shuffle(tensor: Tensor, generator: Generator) -> Tensor:
    # Whole rows move, so each keeps its own order, norm or sum.
    return tensor[torch.randperm(len(tensor), generator=generator, device="cpu")]


def _warp(tensor: Tensor, generator: Generator) -> Tensor:
    """A rising map of the values into their own range: it keeps order, ties, signs and zeros."""
    values = tensor.double().clone()
    for sign in (1, -1):
        side = (sign * values > 0) & values.isfinite()
        sizes = values[side].abs()
        if sizes.numel() and sizes.min() < sizes.max():
            low, width = sizes.min(), sizes.max() - sizes.min()
            start, stop = _uniform(0.0, 0.15, generator), _uniform(0.85, 1.0, generator)
            position = ((sizes - low) / width) ** _uniform(0.8, 1.25, generator)
            values[side] = sign * (low + width * (start + (stop - start) * position))
        else:
            values[side] *= _uniform(0.7, 1.0, generator)
    return values.to(tensor.dtype)


def _shuffle_and_warp(tensor: Tensor, generator: Generator) -> Tensor:
    return _warp(_shuffle(tensor, generator), generator)


def _shrink(tensor: Tensor, generator: Generator) -> Tensor:
    return (tensor.double() * _uniform(0.95, 1.0, generator)).to(tensor.dtype)


def _scatter(tensor: Tensor, generator: Generator) -> Tensor:
    factors = _uniform(0.6, 1.0, generator, tensor.shape)
    return (tensor.double() * factors if tensor.any() else 1 - factors).to(tensor.dtype)


def _lower(tensor: Tensor, generator: Generator) -> Tensor:
    # If label k is valid, so are 0 to k.
    return (_uniform(0, 1, generator, tensor.shape) * (tensor.double() + 1)).floor().to(tensor.dtype)


def _resample_sorted(tensor: Tensor, generator: Generator) -> Tensor:
    picks = torch.randint(len(tensor), tensor.shape, generator=generator, device="cpu").sort().values
    picks[0], picks[-1] = 0, len(tensor) - 1
    return tensor[picks]
