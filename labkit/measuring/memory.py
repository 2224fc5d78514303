"""Peak memory of one call, from allocation events. Sampling resident memory can be several times off."""

import os
import re
import sys
import tempfile
import threading
import tracemalloc
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from labkit.base.torch_internals import profiler_is_on
from labkit.measuring.devices import device_of
from labkit.measuring.tensors import fresh_gradients

# Below this, what tracemalloc sees is the interpreter's own objects and not arrays.
TRACED_FLOOR_BYTES = 64 * 1024
PROFILER_CHATTER = re.compile(
    rb"^.*(Memory block of unknown size|^[A-Z]+:\d{4}-\d\d-\d\d .*\.cpp:\d+\]).*\n?", re.M
)

# The profiler, tracemalloc and the CUDA peak counter each exist once in a process.
_one_at_a_time = threading.RLock()


def peak_bytes(fn: Callable[..., Any], *args: Any, device: torch.device | str | None = None) -> int:
    """The most memory that one call of `fn(*args)` holds above the starting level, its result included.

    Call `fn` once beforehand if it compiles or fills a cache. `device` defaults to the arguments' device.
    """
    device = device_of(fn, args) if device is None else torch.device(device)
    with _one_at_a_time, fresh_gradients(fn, args) as call:
        if device.type == "cuda":
            return _cuda_peak(call, device)
        with _without_profiler_chatter():
            return _cpu_peak(call)


def _cuda_peak(call: Callable[[], Any], device: torch.device) -> int:
    torch.cuda.synchronize(device)
    torch.cuda.reset_peak_memory_stats(device)
    start = torch.cuda.memory_allocated(device)
    call()
    torch.cuda.synchronize(device)
    return torch.cuda.max_memory_allocated(device) - start


def _cpu_peak(call: Callable[[], Any]) -> int:
    """torch's peak plus that of NumPy and numba: exact for either, an upper bound when a call uses both."""
    if profiler_is_on():
        raise RuntimeError(
            "Peak memory on the CPU comes from torch's profiler, which is already running. "
            "Measure outside the profiled block, and not from inside a measured function."
        )
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        # Allocations are still reported, and a long Python loop is profiled three times as fast.
        torch.autograd._enable_record_function(False)
        try:
            traced = _traced_peak(call)
        finally:
            torch.autograd._enable_record_function(True)
    assert profile is not None and profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return _highest_level(event.nbytes() for event in events) + (
        traced if traced >= TRACED_FLOOR_BYTES else 0
    )


def _highest_level(changes: Iterable[int]) -> int:
    live: Counter[int] = Counter()
    level = peak = 0
    for change in changes:
        # The release of an older block is reported only if an earlier profile saw it, so none is counted.
        if change > 0 or live[-change]:
            live[abs(change)] += 1 if change > 0 else -1
            level += change
            peak = max(peak, level)
    return peak


def _traced_peak(call: Callable[[], Any]) -> int:
    was_tracing = tracemalloc.is_tracing()
    if not was_tracing:
        tracemalloc.start()
    try:
        tracemalloc.reset_peak()
        start, _ = tracemalloc.get_traced_memory()
        call()
        return tracemalloc.get_traced_memory()[1] - start
    finally:
        if not was_tracing:
            tracemalloc.stop()


@contextmanager
def _without_profiler_chatter() -> Iterator[None]:
    """Drop the lines that the profiler's C++ writes to the process's stderr, and pass on the rest."""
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
            stderr.write(PROFILER_CHATTER.sub(b"", captured.read()))
