"""Turning a launch's arguments into what a kernel takes."""

import enum
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from labkit.kernel import Rank

_SCALARS = (int, float, complex, np.number, np.bool_, np.datetime64, np.void, enum.Enum, type(None))
_ON_THE_HOST = (np.ndarray, *_SCALARS)


def _leaves(args: Sequence[object]) -> Iterator[tuple[int, object]]:
    for position, arg in enumerate(args):
        if isinstance(arg, tuple):
            yield from ((position, leaf) for _, leaf in _leaves(arg))
        else:
            yield position, arg


def tensors_in(arg: object) -> list[torch.Tensor]:
    return [leaf for _, leaf in _leaves([arg]) if isinstance(leaf, torch.Tensor)]


def ranks_of(args: Sequence[object], levels: int = 0) -> tuple[Rank, ...]:
    """Each array's number of axes after the first `levels`, and None for a number."""
    return tuple([arg.ndim - levels if isinstance(arg, torch.Tensor) else _rank(arg, levels) for arg in args])


def _rank(arg: object, levels: int) -> Rank:
    if isinstance(arg, tuple):
        return ranks_of(arg, levels)
    return None if isinstance(arg, _SCALARS) else getattr(arg, "ndim", None)


def _is_device_array(arg: object) -> bool:
    # An array of `emulate_gpu` has the interface too, but lives on the host.
    return not hasattr(arg, "labkit_array") and hasattr(arg, "__cuda_array_interface__")


def _is_on_the_host(arg: object) -> bool:
    return all(map(_is_on_the_host, arg)) if isinstance(arg, tuple) else isinstance(arg, _ON_THE_HOST)


def launch_device(kernel_name: str, args: Sequence[object]) -> tuple[bool, torch.device | None]:
    """Whether a launch needs a GPU, and which one, if a tensor says."""
    for arg in args:
        if not (arg.is_cpu if isinstance(arg, torch.Tensor) else _is_on_the_host(arg)):
            break
    else:
        return False, None
    leaves = list(_leaves(args))
    devices = {arg.device for _, arg in leaves if isinstance(arg, torch.Tensor)}
    others = [
        position for position, arg in leaves if not isinstance(arg, torch.Tensor) and _is_device_array(arg)
    ]
    if not others and all(device.type == "cpu" for device in devices):
        return False, None
    if len(devices) > 1 or any(device.type != "cuda" for device in devices):
        places = [f"argument {n} is on {arg.device}" for n, arg in leaves if isinstance(arg, torch.Tensor)]
        places += [f"argument {position} is a device array" for position in others]
        raise ValueError(
            f"{kernel_name} needs all its tensors on the CPU or on one CUDA device, but {', '.join(places)}."
        )
    return True, next(iter(devices), None)


def _converted(kernel_name: str, position: int, arg: Any, as_array: Callable[[torch.Tensor], object]) -> Any:
    if isinstance(arg, torch.Tensor):
        if arg.dtype is torch.bfloat16:
            raise TypeError(
                f"argument {position} of {kernel_name} is bfloat16, which NumPy and numba lack. "
                "Pass tensor.view(torch.int16) and widen the bits in the kernel."
            )
        try:
            return as_array(arg.detach() if arg.requires_grad else arg)
        except (RuntimeError, TypeError) as error:
            raise RuntimeError(
                f"argument {position} of {kernel_name} has no plain memory for a kernel ({error}). "
                "Under vmap or torch.func.grad a tensor is a wrapper: launch from the forward of an "
                "autograd.Function, give it a vmap rule, and give its backward kernel a Function too."
            ) from None
    if isinstance(arg, _SCALARS):
        return arg
    if isinstance(arg, tuple):
        items = [_converted(kernel_name, position, item, as_array) for item in arg]
        return type(arg)(*items) if hasattr(arg, "_fields") else tuple(items)
    arg = getattr(arg, "labkit_array", arg)
    if isinstance(arg, np.ndarray) and not isinstance(arg, np.ma.MaskedArray):
        dtype = arg.dtype
        holds_numbers = dtype.kind in "biufcmM" and dtype.char not in "gG"  # numba has no long double.
        if dtype.hasobject or not dtype.isnative or not (holds_numbers or dtype.names):
            raise TypeError(
                f"argument {position} of {kernel_name} must hold numbers or records in native byte order, "
                f"but its dtype is {dtype}."
            )
        return np.asarray(arg)
    if as_array is not torch.Tensor.numpy and _is_device_array(arg):
        return arg
    way_out = " Use torch.tensor or np.array." * isinstance(arg, list)
    raise TypeError(
        f"argument {position} of {kernel_name} must be a tensor, an array, a number or a tuple of those, "
        f"but is a {type(arg).__name__}.{way_out}"
    )


def convert_arguments(
    kernel_name: str, args: Sequence[object], as_array: Callable[[torch.Tensor], object]
) -> list[Any]:
    return [_converted(kernel_name, position, arg, as_array) for position, arg in enumerate(args)]


def host_arguments(kernel_name: str, args: Sequence[object]) -> list[Any]:
    """CPU tensors as NumPy views of the same memory; arrays and numbers as they are."""
    try:  # The usual case without a Python call for each argument, which would be a tenth of a small launch.
        return [
            arg.numpy()
            if type(arg) is torch.Tensor and not arg.requires_grad
            else _converted(kernel_name, position, arg, torch.Tensor.numpy)
            for position, arg in enumerate(args)
        ]
    except (RuntimeError, TypeError):
        pass  # Converting again says which argument it was.
    return convert_arguments(kernel_name, args, torch.Tensor.numpy)
