"""Running one launch in numba's simulator, beside the real target."""

import functools
import math
import re
import threading
from collections.abc import Sequence
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from labkit.base.numba_internals.functions import python_function
from labkit.base.numba_internals.simulator import simulate, simulated_cuda_module
from labkit.base.rebinding import names_used, rebind
from labkit.kernel import cuda_path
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

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._find()(*args, **kwargs)


class _SimulatedModule:
    """For names such as `numba.cuda.grid` and `helpers.device_function`."""

    def __init__(self, module: ModuleType) -> None:
        self.__module = module

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, value := _for_simulator(getattr(self.__module, name)))
        return value


def _for_simulator(value: Any) -> Any:
    if path := cuda_path(value):
        return _Simulated(path)
    if isinstance(value, ModuleType):
        return _SimulatedModule(value)
    if function := python_function(value):
        # Rebound on first call, so that a recursive device function does not recurse here.
        rebound = functools.cache(lambda: rebind(function, _for_simulator))
        return lambda *args, **kwargs: rebound()(*args, **kwargs)
    return value


def launch_in_simulator(kernel: Any, grid: Dim3, block: Dim3, args: Sequence[Any], shared_bytes: int) -> None:
    name = kernel.py_func.__name__
    if (threads := math.prod(grid) * math.prod(block)) > MAX_SIMULATED_THREADS:
        raise ValueError(
            f"kernel {name} would run {threads:,} threads in numba's simulator, and the limit is "
            f"{MAX_SIMULATED_THREADS:,}. Use a smaller input, or CUDA tensors."
        )
    body = rebind(kernel.py_func, _for_simulator)

    def quietly(*args: Any) -> None:
        with np.errstate(all="ignore"):  # A GPU overflows and divides by zero without a word.
            body(*args)

    with _one_at_a_time:
        try:
            simulate(quietly, grid, block, args, shared_bytes)
        except IndexError as error:
            place = r"tid=\[(.*?)\] ctaid=\[(.*?)\]"
            message = re.sub(place, r"thread (\1) of block (\2)", str(error))
            raise IndexError(f"kernel {name}, {message}") from None


def _names_a_barrier(function: FunctionType, seen: set[FunctionType]) -> bool:
    seen.add(function)
    names = set(names_used(function.__code__))
    values = [function.__globals__.get(name) for name in names]
    values += [cell.cell_contents for cell in function.__closure__ or ()]
    values += [vars(value).get(name) for value in values if isinstance(value, ModuleType) for name in names]
    if any((cuda_path(value) or "").startswith(("cuda.shared", "cuda.syncthreads")) for value in values):
        return True
    return any(_names_a_barrier(f, seen) for f in map(python_function, values) if f and f not in seen)


def rescue(kernel: Any, grid: Dim3, block: Dim3, args: Sequence[Any], shared_bytes: int) -> bool:
    """Try the simulator on a kernel that does not compile, and say whether it ran.

    The first release sent it every kernel with barriers, shared memory or float16, and it takes any Python.
    Programs from then must go on working.
    """
    arrays = [arg for arg in args if isinstance(arg, np.ndarray)]
    if not (any(array.dtype == np.float16 for array in arrays) or _names_a_barrier(kernel.py_func, set())):
        return False
    before = [(array, array.copy()) for array in arrays if array.flags.writeable]
    try:
        launch_in_simulator(kernel, grid, block, args, shared_bytes)
    except Exception:
        for array, values in before:
            array[...] = values
        return False
    return True
