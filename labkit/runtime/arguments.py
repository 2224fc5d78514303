"""Turning a launch's arguments into what a kernel takes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

_SCALARS = (int, float, complex, np.number, np.bool_)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, _SCALARS) or (isinstance(value, tuple) and all(map(_is_scalar, value)))


def launch_device(kernel_name: str, args: Sequence[Any]) -> torch.device | None:
    """The CUDA device that holds every tensor, or None for the CPU."""
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    if all(tensor.is_cpu for tensor in tensors):
        return None
    device = tensors[0].device
    if device.type != "cuda" or any(tensor.device != device for tensor in tensors):
        places = ", ".join(
            f"argument {position} is on {arg.device}"
            for position, arg in enumerate(args)
            if isinstance(arg, torch.Tensor)
        )
        raise ValueError(
            f"{kernel_name} needs all its tensors on the CPU or on one CUDA device, but {places}."
        )
    return device


def convert_arguments(
    kernel_name: str, args: Sequence[Any], as_array: Callable[[torch.Tensor], Any]
) -> list[Any]:
    converted = []
    for position, arg in enumerate(args):
        if isinstance(arg, torch.Tensor):
            if arg.dtype is torch.bfloat16:
                raise TypeError(
                    f"argument {position} of {kernel_name} is bfloat16, which NumPy and numba lack. "
                    "Pass tensor.view(torch.int16) and widen the bits in the kernel."
                )
            try:
                arg = as_array(arg.detach())
            except (RuntimeError, TypeError) as error:
                raise RuntimeError(
                    f"argument {position} of {kernel_name} has no plain memory for a kernel ({error}). "
                    "Under vmap or torch.func.grad a tensor is a wrapper: launch from the forward of an "
                    "autograd.Function, give it a vmap rule, and give its backward kernel a Function too."
                ) from None
        elif not _is_scalar(arg):
            way_out = " Use torch.from_numpy." if isinstance(arg, np.ndarray) else ""
            raise TypeError(
                f"argument {position} of {kernel_name} must be a tensor, a number or a tuple of numbers, "
                f"but is a {type(arg).__name__}.{way_out}"
            )
        converted.append(arg)
    return converted


def host_arguments(kernel_name: str, args: Sequence[Any]) -> list[Any]:
    """CPU tensors as NumPy views of the same memory; scalars as they are."""
    return convert_arguments(kernel_name, args, torch.Tensor.numpy)
