"""`launch`: one call for three back ends."""

import inspect
import warnings
import weakref
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from labkit.runtime.arguments import host_arguments, launch_device
from labkit.runtime.backends import chosen_backend
from labkit.runtime.counting import record_launch
from labkit.runtime.cpu.running import CompiledKernel
from labkit.runtime.cpu.translating import NeedsSimulator
from labkit.runtime.geometry import Extent, launch_shape
from labkit.runtime.gpu import launch_on_gpu
from labkit.runtime.numba_internals import jit_option, python_function
from labkit.runtime.simulator import launch_in_simulator

_FLOAT16 = np.dtype(np.float16)


@dataclass
class _Known:
    """What earlier launches found out about a kernel."""

    name: str
    parameters: tuple[str, ...]
    takes_any_number: bool
    compiled: CompiledKernel | None = None
    needs_simulator_for: str | None = None
    warned_of: set[str] = field(default_factory=set)


_known: weakref.WeakKeyDictionary[Any, _Known] = weakref.WeakKeyDictionary()


def _recognise(kernel: Any) -> _Known:
    function = python_function(kernel)
    if function is None or "cuda" not in type(kernel).__module__:
        raise TypeError(f"kernel must be a function decorated with @cuda.jit, but is {kernel!r}.")
    if jit_option(kernel, "device"):
        raise TypeError(f"{function.__name__} is a device function: call it from a kernel.")
    spec = inspect.getfullargspec(function)
    return _known.setdefault(kernel, _Known(function.__name__, tuple(spec.args), spec.varargs is not None))


def _reason_to_simulate(kernel: Any, known: _Known, arrays: list[Any]) -> str | None:
    if known.compiled is None and known.needs_simulator_for is None:
        try:
            known.compiled = CompiledKernel(kernel)
        except NeedsSimulator as feature:
            known.needs_simulator_for = str(feature)
    for array in arrays:
        if type(array) is np.ndarray and array.dtype == _FLOAT16:
            return "float16 arrays"
    return known.needs_simulator_for


@torch.compiler.disable  # Dynamo would trace into numba, and turn NumPy scalars into arrays.
def launch(kernel: Any, blocks: Extent, threads: Extent, *args: Any) -> None:
    """Run a `@cuda.jit` kernel on whatever its tensors are on.

    CUDA tensors use their GPU and torch's current stream. CPU tensors use the same source, compiled
    with bounds checks, or numba's simulator if the kernel has barriers, shared memory or float16 arrays.
    `blocks` and `threads` are ints or tuples of up to three; `args` are tensors and numbers.
    """
    try:
        known = _known[kernel]
    except (KeyError, TypeError):
        known = _recognise(kernel)
    grid, block = launch_shape(blocks, threads)
    if len(args) != len(known.parameters) and not known.takes_any_number:
        raise TypeError(
            f"kernel {known.name} takes {len(known.parameters)} arguments ({', '.join(known.parameters)}), "
            f"but launch passed it {len(args)}."
        )
    if device := launch_device(known.name, args):
        launch_on_gpu(kernel, grid, block, args, device)
    else:
        arrays = host_arguments(known.name, args)
        if chosen_backend.get() == "simulator":
            launch_in_simulator(kernel, grid, block, arrays)
        elif reason := _reason_to_simulate(kernel, known, arrays):
            if reason not in known.warned_of:
                known.warned_of.add(reason)
                warnings.warn(
                    f"kernel {known.name} uses {reason}, so on CPU tensors it runs in numba's simulator. "
                    "That is very slow: keep inputs small, and do not time it.",
                    RuntimeWarning,
                    stacklevel=3,
                )
            launch_in_simulator(kernel, grid, block, arrays)
        else:
            assert known.compiled is not None
            known.compiled(grid, block, arrays)
    record_launch()
