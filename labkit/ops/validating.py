"""The checks and casts that the ops share."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from labkit.base.offsets import require_offsets

SIXTEEN_BIT = (torch.float16, torch.bfloat16)


def require_tensors(**named: Any) -> None:
    """All are plain dense tensors, on the CPU or on one CUDA device."""
    first_name = next(iter(named))
    first = named[first_name]
    for name, value in named.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, but is a {type(value).__name__}. Use torch.as_tensor.")
        if value.is_nested:
            raise TypeError(f"{name} must be a dense tensor, but is nested. Use labkit.from_jagged({name}).")
        if value.layout is not torch.strided:
            raise TypeError(f"{name} must be a dense tensor, but has layout {value.layout}. Use .to_dense().")
        if not (value.is_cpu and first.is_cpu) and value.device != first.device:
            raise ValueError(
                f"{name} is on {value.device}, but {first_name} is on {first.device}. Use one device."
            )
    if not (first.is_cpu or first.is_cuda):
        raise ValueError(f"{first_name} must be on the CPU or a CUDA device, but is on {first.device}.")


def require_shape(name: str, tensor: Tensor, *axes: int | str, **known: int) -> None:
    """Each axis is a size, or a letter that is free unless `known` gives its size."""
    shape = tensor.shape
    fits = len(shape) == len(axes)
    for axis, size in zip(axes, shape, strict=False):
        fits = fits and size == (known.get(axis, size) if isinstance(axis, str) else axis)
    if not fits:
        wanted = ", ".join(map(str, axes)) + ("," if len(axes) == 1 else "")
        where = "".join(f" with {letter} = {size}" for letter, size in known.items())
        advice = " For a batch, use torch.vmap." if tensor.dim() == len(axes) + 1 else ""
        raise ValueError(f"{name} must have shape ({wanted}){where}, but has {tuple(tensor.shape)}.{advice}")


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    kind = "cuda" if tensor.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def full_precision(**named: Tensor) -> list[Tensor]:
    """The tensors, which must all be float32 or all float64. Under autocast, 16-bit ones become float32."""
    tensors: list[Tensor] = []
    for name, tensor in named.items():
        if tensor.dtype in SIXTEEN_BIT and autocast_dtype(tensor):
            tensor = tensor.float()
        if tensor.dtype not in (torch.float32, torch.float64):
            raise TypeError(f"{name} must be float32 or float64, but is {tensor.dtype}. Use {name}.float().")
        if tensors and tensor.dtype != tensors[0].dtype:
            raise TypeError(
                f"{name} is {tensor.dtype}, but {next(iter(named))} is {tensors[0].dtype}. Use one dtype."
            )
        tensors.append(tensor)
    return tensors


def finite_number(name: str, value: Any, *, positive: bool = False) -> float:
    is_scalar = hasattr(value, "__float__") and not getattr(value, "ndim", 0)
    if not is_scalar or isinstance(value, (str, bytes, bool)):
        raise TypeError(f"{name} must be a number, but is {value!r}.")
    number = float(value)
    if not math.isfinite(number) or (positive and number <= 0):
        raise ValueError(f"{name} must be {'positive and ' if positive else ''}finite, but is {number}.")
    return number


def number_like(tensor: Tensor, number: float) -> np.floating:
    """`number` in the tensor's precision. A Python float would make a float32 kernel compute in float64."""
    return np.float32(number) if tensor.dtype == torch.float32 else np.float64(number)


def kept_offsets(offsets: Tensor, values: Tensor, name: str) -> Tensor:
    """The offsets as int64. Backward gets a copy, since a data loader may reuse their memory unnoticed."""
    if offsets.shape[0] == 1 and values.shape[0] > 0:
        raise ValueError(f"offsets must end at len({name}) = {values.shape[0]}, but has no segment.")
    if values.requires_grad or offsets.dtype != torch.int64:
        return offsets.to(torch.int64, copy=True)
    return offsets


def require_each_offsets(offsets: Tensor, total: int, name: str) -> None:
    """`require_offsets` for each sample. It reads values, so it belongs in `register_validation`."""
    if offsets.dim() == 1:
        return require_offsets(offsets, total, name)
    rows = offsets.cpu().flatten(0, -2)
    bad = (rows[:, 0] != 0) | (rows[:, -1] != total) | (rows.diff() < 0).any(1)
    return require_offsets(rows[bad][0], total, name) if bad.any() else None
