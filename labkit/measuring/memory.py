"""Peak memory of one call: tensors and arrays, and none of Python's own objects."""

import itertools
import os
import re
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from labkit.base.allocations import allocations, array_peak
from labkit.base.numba_internals.allocator import allocates
from labkit.base.numba_internals.gpu_use import has_used_a_gpu, watch_gpu_use
from labkit.base.torch_internals import profiler_is_on
from labkit.measuring.devices import device_of, result_and_device
from labkit.measuring.gpu_activity import synchronize
from labkit.measuring.tensors import fresh_gradients

_PROFILER_WARNING = re.compile(rb"^.*Memory block of unknown size.*\n?", re.MULTILINE)

# tracemalloc and the CUDA peak counter each exist once in a process.
_one_at_a_time = threading.RLock()


def peak_bytes(fn: Callable[..., object], *args: object, device: torch.device | str | None = None) -> int:
    """The most bytes of tensors and arrays that `fn(*args)` holds at once, its result included.

    Call `fn` once beforehand if it compiles or fills a cache. `device` defaults to where it works.
    `fn` is called once, and again if its `@njit` code allocates, or to see whether a closure uses a GPU.

    >>> import torch
    >>> from labkit.measuring import peak_bytes
    >>> peak_bytes(lambda x: x.sin().cos(), torch.ones(100))
    800
    """
    with _one_at_a_time, fresh_gradients(fn, args) as call:
        if device is None:
            device = device_of(fn, args)
            if device.type == "cpu" and (torch.cuda.is_initialized() or has_used_a_gpu()):
                device = result_and_device(call)[1]
        device = torch.device(device)
        return _cuda_peak(call, device) if device.type == "cuda" else _cpu_peak(call)


def _cuda_peak(call: Callable[[], object], device: torch.device) -> int:
    """torch's peak plus that of numba's device arrays."""
    with watch_gpu_use() as numbas:
        if not torch.cuda.is_available():
            call()
            return numbas.peak_bytes
        synchronize(device)
        torch.cuda.reset_peak_memory_stats(device)
        start = torch.cuda.memory_allocated(device)
        call()
        synchronize(device)
    return torch.cuda.max_memory_allocated(device) - start + numbas.peak_bytes


def _cpu_peak(call: Callable[[], object]) -> int:
    """The tensors' peak plus the arrays': exact for either, and an upper bound for a call with both."""
    if profiler_is_on():
        raise RuntimeError(
            "Peak memory on the CPU comes from torch's profiler, which is already running. "
            "Measure outside the profiled block, and not from inside a measured function."
        )
    arrays: list[int] = []
    changes: list[int] = []
    with _without_profiler_warning():
        if allocates(lambda: changes.extend(allocations(lambda: arrays.append(array_peak(call))))):
            arrays.append(array_peak(call, with_numba=True))
    return max(itertools.accumulate(changes), default=0) + max(arrays)


@contextmanager
def _without_profiler_warning() -> Iterator[None]:
    """Drop a line that torch's C++ writes to the process's stderr, and pass on the rest."""
    if sys.__stderr__ is None:
        yield
        return
    with tempfile.TemporaryFile() as captured, open(os.dup(2), "wb") as stderr:
        os.dup2(captured.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            captured.seek(0)
            stderr.write(_PROFILER_WARNING.sub(b"", captured.read()))
