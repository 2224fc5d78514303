"""A launch's arguments as the tracer and the compiler need them: named, and on the host."""

import inspect
from collections.abc import Sequence
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.array_utils import byte_bounds

from labkit.runtime.arguments import host_arguments
from labkit.runtime.numba_internals import python_function


class HostArray(NamedTuple):
    values: np.ndarray
    storage_start: int  # Address of the allocation that `values` is a view of.


def kernel_function(kernel: Any) -> FunctionType:
    function = python_function(kernel)
    if function is None:
        raise TypeError(f"kernel must be a function decorated with @cuda.jit, but it is {kernel!r}.")
    return function


def named_arguments(function: FunctionType, args: Sequence[Any]) -> dict[str, Any]:
    """Parameter name -> a scalar or a `HostArray`. CPU data is viewed, not copied."""
    names = list(inspect.signature(function).parameters)
    if len(args) != len(names):
        raise TypeError(
            f"{function.__name__}({', '.join(names)}) takes {len(names)} arguments, but got {len(args)}."
        )
    storages: dict[int, torch.UntypedStorage] = {}
    # NumPy arrays need no conversion, so a 0 holds their place while the rest are validated.
    on_cpu = [0 if isinstance(arg, np.ndarray) else _on_cpu(arg, storages) for arg in args]
    named = {}
    for name, arg, moved, value in zip(
        names, args, on_cpu, host_arguments(function.__name__, tuple(on_cpu)), strict=True
    ):
        if isinstance(arg, np.ndarray):
            if arg.dtype.kind not in "biufc" or not arg.dtype.isnative:
                raise TypeError(
                    f"{name} must hold numbers in native byte order, but its dtype is {arg.dtype}."
                )
            value = HostArray(arg, byte_bounds(_owner(arg))[0])
        elif isinstance(moved, torch.Tensor):
            value = HostArray(value, value.ctypes.data - int(moved.storage_offset()) * value.itemsize)
        named[name] = value
    return named


def _on_cpu(arg: Any, storages: dict[int, torch.UntypedStorage]) -> Any:
    """Move a CUDA tensor's whole storage, once, so that strides and aliasing survive."""
    if not (isinstance(arg, torch.Tensor) and arg.is_cuda):
        return arg
    storage = arg.untyped_storage()
    if storage.data_ptr() not in storages:
        storages[storage.data_ptr()] = storage.cpu()
    view = torch.empty(0, dtype=arg.dtype)
    return view.set_(storages[storage.data_ptr()], arg.storage_offset(), arg.shape, arg.stride())


def _owner(array: np.ndarray) -> np.ndarray:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array
