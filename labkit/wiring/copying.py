"""Copies of kernels and device functions that keep their options."""

from types import FunctionType
from typing import Any

import numpy as np
from numba import cuda

from labkit.base.explaining import is_users_file
from labkit.base.numba_internals.functions import jit_option, python_function
from labkit.base.rebinding import rebind

KERNEL_OPTIONS = ("fastmath", "launch_bounds", "max_registers", "link", "lineinfo")
DEVICE_OPTIONS = ("fastmath", "inline", "forceinline")


def options_of(jitted: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name in names if (value := jit_option(jitted, name))}


def jit_like(original: Any, function: FunctionType, *, device: bool, **more: Any) -> Any:
    options = options_of(original, DEVICE_OPTIONS if device else KERNEL_OPTIONS) | more
    copy = cuda.jit(device=device, **options)(function)
    if hasattr(original, "labkit_signatures"):
        copy.labkit_signatures = original.labkit_signatures
    return copy


def with_todays_globals(kernel: Any) -> Any:
    """A user's kernel, bound for good to the globals and device functions that it names now.

    numba reads those whenever it compiles. An op's batched form and its derivatives compile later than the
    op does, so without this they could belong to another function.
    """
    copies: dict[FunctionType, Any] = {}

    def fixed(value: Any) -> Any:
        function = python_function(value)
        if function is None or not is_users_file(function.__code__.co_filename):
            return value.copy() if isinstance(value, np.ndarray) else value
        if function not in copies:
            copies[function] = value  # A recursive function keeps calling its original.
            copies[function] = jit_like(value, rebind(function, fixed), device=value is not kernel)
        return copies[function]

    return fixed(kernel)
