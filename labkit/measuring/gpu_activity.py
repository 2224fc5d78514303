"""Waiting for a GPU, and seeing what ran on it, whichever library started the work."""

from collections.abc import Callable

import torch
from numba import cuda
from torch.autograd.profiler_util import FunctionEvent

from labkit.base.torch_internals import profiler_is_on


def synchronize(device: torch.device) -> None:
    """Wait for every stream of a GPU. numba can use one even if torch is built without CUDA."""
    if device.type == "cuda" and torch.cuda.is_available():
        torch.cuda.synchronize(device)
    elif device.type == "cuda":
        with cuda.gpus[device.index or 0]:
            cuda.synchronize()


def gpu_events(run: Callable[[], object]) -> list[FunctionEvent]:
    """The kernels and copies that `run` starts. None are seen where torch's profiler is busy, or is blind."""
    if not torch.cuda.is_initialized() or profiler_is_on():
        run()
        return []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    return [
        event
        for event in profile.events() or ()
        if event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation
    ]
