"""`launch`, one call for a GPU and the CPU, and `record`, the CPU engine's account of a launch."""

import inspect
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from labkit.base.numba_internals.functions import jit_option, python_function
from labkit.runtime import simulator
from labkit.runtime.arguments import host_arguments, launch_device
from labkit.runtime.backends import chosen_backend
from labkit.runtime.counting import record_launch
from labkit.runtime.cpu.building import build_for
from labkit.runtime.cpu.recording import Record, Recorder
from labkit.runtime.cpu.running import check_launch, run, warn_of_rejection
from labkit.runtime.errors import CompileError
from labkit.runtime.geometry import Extent, dynamic_shared_bytes, launch_shape
from labkit.runtime.gpu import launch_on_gpu


class _Known(NamedTuple):
    name: str
    parameters: tuple[str, ...]
    takes_any_number: bool


_known: weakref.WeakKeyDictionary[Any, _Known] = weakref.WeakKeyDictionary()


def _recognise(kernel: Any) -> _Known:
    function = python_function(kernel)
    if function is None or "cuda" not in type(kernel).__module__:
        raise TypeError(f"kernel must be a function decorated with @cuda.jit, but is {kernel!r}.")
    if jit_option(kernel, "device"):
        raise TypeError(f"{function.__name__} is a device function: call it from a kernel.")
    spec = inspect.getfullargspec(function)
    return _known.setdefault(kernel, _Known(function.__name__, tuple(spec.args), spec.varargs is not None))


def _checked_name(kernel: Any, args: Sequence[Any]) -> str:
    try:
        name, parameters, takes_any_number = _known[kernel]
    except (KeyError, TypeError):
        name, parameters, takes_any_number = _recognise(kernel)
    if len(args) != len(parameters) and not (takes_any_number and len(args) > len(parameters)):
        raise TypeError(
            f"kernel {name} takes {len(parameters)} arguments ({', '.join(parameters)}), "
            f"but launch passed it {len(args)}."
        )
    return name


@torch.compiler.disable  # Dynamo would trace into numba, and turn NumPy scalars into arrays.
def launch(kernel: Any, blocks: Extent, threads: Extent, *args: Any, shared_bytes: int = 0) -> None:
    """Run a `@cuda.jit` kernel on whatever its arrays are on.

    CUDA tensors use their GPU and torch's current stream. CPU tensors and NumPy arrays use the same source,
    compiled for the CPU with bounds checks. Ctrl-C stops it there.

    Args:
        kernel: A function decorated with `@cuda.jit`.
        blocks, threads: The grid and each block, as ints or tuples of up to three.
        args: Tensors, NumPy arrays, device arrays, numbers, records, and tuples of those.
        shared_bytes: Each block's dynamic shared memory, which `cuda.shared.array(0, dtype)` views.

    >>> import labkit, torch
    >>> from numba import cuda, float32
    >>> @cuda.jit
    ... def reverse(x):
    ...     staged, i = cuda.shared.array(0, float32), cuda.threadIdx.x
    ...     staged[i] = x[i]
    ...     cuda.syncthreads()
    ...     x[i] = staged[x.size - 1 - i]
    >>> x = torch.arange(4.0)
    >>> labkit.launch(reverse, 1, 4, x, shared_bytes=x.nbytes)
    >>> x.tolist()
    [3.0, 2.0, 1.0, 0.0]
    """
    name = _checked_name(kernel, args)
    grid, block = launch_shape(blocks, threads)
    shared_bytes = dynamic_shared_bytes(shared_bytes)
    on_gpu, device = launch_device(name, args)
    if on_gpu:
        launch_on_gpu(kernel, grid, block, args, device, shared_bytes)
    elif chosen_backend.get() == "simulator":
        simulator.launch_in_simulator(kernel, grid, block, host_arguments(name, args), shared_bytes)
    else:
        arrays = tuple(host_arguments(name, args))
        try:
            build = build_for(kernel, arrays)
        except CompileError as error:
            if not simulator.rescue(kernel, grid, block, arrays, shared_bytes):
                raise error.with_traceback(None) from None
            warn_of_rejection(name, f"It ran in numba's simulator, which is very slow. {error}", stacklevel=3)
        else:
            check_launch(build, shared_bytes, stacklevel=3)
            run(build, grid, block, shared_bytes, arrays)
    record_launch()


def record(
    kernel: Any,
    blocks: Extent,
    threads: Extent,
    *args: Any,
    shared_bytes: int = 0,
    max_accesses: int = 500_000,
    max_steps: int = 5_000_000,
) -> Record:
    """Launch on one CPU core, in place, and log every access, barrier and branch. `trace` is built on this.

    A bad index is logged and skipped. A deadlock, an exception or a passed limit ends the run, and is the
    record's `failure`. A step is a test of a branch or a turn of a loop. Shared and local memory start
    as zeros.
    """
    name = _checked_name(kernel, args)
    grid, block = launch_shape(blocks, threads)
    shared_bytes, arrays = dynamic_shared_bytes(shared_bytes), tuple(host_arguments(name, args))
    build = build_for(kernel, arrays, recording=True)
    check_launch(build, shared_bytes, stacklevel=3)
    return Recorder(build, grid, block, shared_bytes, (max_accesses, max_steps)).record_launch(
        kernel.py_func, arrays
    )
