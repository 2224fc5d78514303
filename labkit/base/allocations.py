"""The memory that a call takes, from allocation events. Sampling resident memory can be several times off."""

import contextvars
import ctypes
import tracemalloc
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import torch

from labkit.base import torch_internals as internals

# Python has three allocators, and each is described by five pointers (PyMemAllocatorEx).
_RAW, _BUFFERS, _OBJECTS = range(3)
_Allocator = ctypes.c_void_p * 5


def allocations(run: Callable[[], object], device: torch.device | str = "cpu") -> list[int]:
    """The bytes of tensors that `run` allocates (+) and frees (-) on `device`, in order.

    Other threads' tensors are not counted, nor is the release of one that existed before.

    >>> import torch
    >>> from labkit.base.allocations import allocations
    >>> allocations(lambda: torch.empty(100).shape)
    [400, -400]
    """
    device = torch.device(device)
    if internals.profiler_is_on():  # Profilers do not nest, but each thread can have its own.
        return _on_another_thread(lambda: allocations(run, device), device)
    live: Counter[int] = Counter()
    changes = []
    for change in internals.allocations(run, on_gpu=device.type == "cuda"):
        if change > 0 or live[-change]:
            live[abs(change)] += 1 if change > 0 else -1
            changes.append(change)
    return changes


def _on_another_thread(run: Callable[[], list[int]], device: torch.device) -> list[int]:
    """Call `run` on a new thread, with the settings that torch keeps for each thread."""
    kind, default_device = device.type, torch.get_default_device()
    inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    autocast = torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
    stream = torch.cuda.current_stream(device) if kind == "cuda" else None

    def with_settings() -> list[int]:
        with (
            torch.inference_mode(inference),
            torch.set_grad_enabled(grad),
            autocast,
            nullcontext() if default_device.type == "cpu" else default_device,
            nullcontext() if stream is None else torch.cuda.stream(stream),
        ):
            return run()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(contextvars.copy_context().run, with_settings).result()


def array_peak(run: Callable[[], object], with_numba: bool = False) -> int:
    """The most bytes of NumPy arrays that `run` holds at once. Only one thread may call this at a time.

    NumPy reports its arrays to tracemalloc by itself, so tracemalloc's hooks on Python's allocators are
    taken off again. Compiled numba code allocates through the raw one, which `with_numba` leaves hooked:
    Python's blocks over 512 bytes then count too. If the caller is tracing already, every object counts.
    """
    was_tracing = tracemalloc.is_tracing()
    if not was_tracing:
        plain = {kind: _Allocator() for kind in (_BUFFERS, _OBJECTS, *([] if with_numba else [_RAW]))}
        for kind, allocator in plain.items():
            ctypes.pythonapi.PyMem_GetAllocator(kind, allocator)
        tracemalloc.start()
        for kind, allocator in plain.items():
            ctypes.pythonapi.PyMem_SetAllocator(kind, allocator)
        tracemalloc.clear_traces()
    try:
        tracemalloc.reset_peak()
        start, _ = tracemalloc.get_traced_memory()
        run()
        return tracemalloc.get_traced_memory()[1] - start
    finally:
        if not was_tracing:
            tracemalloc.stop()
