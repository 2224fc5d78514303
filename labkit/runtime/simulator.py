"""Running one launch in numba's simulator, beside the real target."""

import functools
import math
import re
import threading
from collections.abc import Sequence
from types import FunctionType, SimpleNamespace
from typing import Any

import numba
import numpy as np

from labkit.base.numba_internals.functions import Jitted, python_function
from labkit.base.numba_internals.reshaping import view_at
from labkit.base.numba_internals.simulator import simulate, simulated_cuda_module
from labkit.kernel import copy_kernel, cuda_path
from labkit.runtime.geometry import Dim3

# Each simulated thread is a Python thread and takes up to a millisecond or so.
MAX_SIMULATED_THREADS = 131_072

# The simulator keeps the running launch in a global.
_one_at_a_time = threading.Lock()


class _Simulated:
    """Stands for a part of `numba.cuda`, and finds the simulator's version on each use."""

    def __init__(self, path: str) -> None:
        self._names = path.split(".")[1:]

    def _find(self) -> Any:
        return functools.reduce(getattr, self._names, simulated_cuda_module())

    def __getattr__(self, name: str) -> Any:
        try:
            return getattr(self._find(), name)
        except AttributeError:
            path = ".".join(["cuda", *self._names, name])
            raise NotImplementedError(f"numba's simulator has no {path}; it needs CUDA tensors.") from None

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self._find()(*args, **kwargs)


def _simulated(value: object) -> object:
    """What a name stands for in the simulator, if that is not what `copy_kernel` makes of it."""
    if path := cuda_path(value):
        return _Simulated(path)
    if value is view_at:
        return lambda vector, start, shape: vector[start : start + math.prod(shape)].reshape(shape)
    if value is numba:
        return SimpleNamespace(**vars(numba) | {"cuda": _Simulated("cuda")})
    function = python_function(value)
    return _as_python(value) if function and function.__module__.startswith("numba.") else value


def _as_python(jitted: Jitted) -> FunctionType:
    return copy_kernel(jitted, replace=_simulated, wrap=lambda original, function: function)


def launch_in_simulator(
    kernel: Jitted, grid: Dim3, block: Dim3, args: Sequence[object], shared_bytes: int
) -> None:
    name = kernel.py_func.__name__
    if (threads := math.prod(grid) * math.prod(block)) > MAX_SIMULATED_THREADS:
        raise ValueError(
            f"kernel {name} would run {threads:,} threads in numba's simulator, and the limit is "
            f"{MAX_SIMULATED_THREADS:,}. Use a smaller input, or CUDA tensors."
        )
    body = _as_python(kernel)

    def quietly(*args: object) -> None:
        with np.errstate(all="ignore"):  # A GPU overflows and divides by zero without a word.
            body(*args)

    with _one_at_a_time:
        try:
            simulate(quietly, grid, block, args, shared_bytes)
        except IndexError as error:
            place = r"tid=\[(.*?)\] ctaid=\[(.*?)\]"
            message = re.sub(place, r"thread (\1) of block (\2)", str(error))
            raise IndexError(f"kernel {name}, {message}") from None
