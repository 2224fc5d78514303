"""`measure`: time, peak memory and launches of one function on one input."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from labkit.measuring.devices import result_and_device
from labkit.measuring.memory import peak_bytes
from labkit.measuring.tensors import fresh_gradients
from labkit.measuring.timing import Timing, host_seconds, kernel_seconds, time_call
from labkit.measuring.units import format_bytes, format_seconds
from labkit.runtime import count_launches


@dataclass(frozen=True, repr=False)
class Measurement(Timing):
    """What one call costs. `.seconds`, `.spread` and `.quartiles` summarise `.samples`."""

    peak_bytes: int
    launches: int
    device: torch.device
    kernel_seconds: float | None = None
    host_seconds: float | None = None

    def __repr__(self) -> str:
        times = {"spread": self.spread, "kernels": self.kernel_seconds, "host": self.host_seconds}
        parts = ", ".join(
            f"{name} {format_seconds(time)}" for name, time in times.items() if time is not None
        )
        return (
            f"{format_seconds(self.seconds)} ({parts}), "
            f"peak {format_bytes(self.peak_bytes)}, "
            f"{self.launches} launch{'es' * (self.launches != 1)}, on {self.device}"
        )


def measure(fn: Callable[..., object], *args: object, min_seconds: float = 0.2) -> Measurement:
    """Measure `fn(*args)` on the device where it does its work.

    Two untimed calls come first, so compilation is left out. Memory is measured in a call of its own.
    Each call starts with no `.grad` on the arguments, which get their own gradients back afterwards.

    Args:
        min_seconds: Timing goes on for this long, and for at least five samples.

    Returns:
        `.seconds` (the median), `.spread` (the distance between the `.quartiles`), `.peak_bytes` of tensors
        and arrays, `.launches` and `.device`. On CUDA, `.kernel_seconds` is the time for which the GPU is
        busy and `.host_seconds` the time until `fn` returns; on the CPU both are None.

    >>> import torch
    >>> import labkit
    >>> labkit.measure(torch.sin, torch.ones(1000), min_seconds=0).peak_bytes
    4000
    """
    if not callable(fn):
        raise TypeError(
            f"fn must be a function, but got {type(fn).__name__}. Write measure(f, x), not measure(f(x))."
        )
    if not isinstance(min_seconds, int | float) or not 0 <= min_seconds < math.inf:
        raise ValueError(f"min_seconds must be a finite number of 0 or more, but got {min_seconds!r}.")
    with fresh_gradients(fn, args) as call:
        call()
        with count_launches() as launches:
            device = result_and_device(call, fn, args)[1]
        timing = time_call(call, device, min_seconds)
        split = kernel_seconds(call, device), host_seconds(call, device)
    return Measurement(timing.samples, peak_bytes(fn, *args, device=device), launches.count, device, *split)
