"""`measure`: time, peak memory and launches of one function on one input."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from labkit.measuring.devices import device_of
from labkit.measuring.memory import peak_bytes
from labkit.measuring.tensors import fresh_gradients
from labkit.measuring.timing import Timing, time_interleaved
from labkit.measuring.units import format_bytes, format_seconds
from labkit.runtime.counting import count_launches


@dataclass(frozen=True, repr=False)
class Measurement(Timing):
    """What one call costs. `.seconds`, `.spread` and `.quartiles` summarise `.samples`."""

    peak_bytes: int
    launches: int
    device: torch.device

    def __repr__(self) -> str:
        return (
            f"{format_seconds(self.seconds)} (spread {format_seconds(self.spread)}), "
            f"peak {format_bytes(self.peak_bytes)}, "
            f"{self.launches} launch{'es' * (self.launches != 1)}, on {self.device}"
        )


def measure(fn: Callable[..., Any], *args: Any, min_seconds: float = 0.2) -> Measurement:
    """Measure `fn(*args)` on the device that its arguments or its result are on.

    The result has `.seconds` (the median), `.spread` (the distance between the `.quartiles`), `.peak_bytes`
    above the starting level, `.launches` and `.device`. Two untimed calls come first, so compilation is left
    out. Timing takes at least five samples and `min_seconds`; memory is measured in a call of its own.
    Each call starts with no `.grad` on the arguments, which get their own gradients back afterwards.
    """
    if not callable(fn):
        raise TypeError(
            f"fn must be a function, but got {type(fn).__name__}. Write measure(f, x), not measure(f(x))."
        )
    if not isinstance(min_seconds, int | float) or not 0 <= min_seconds < math.inf:
        raise ValueError(f"min_seconds must be a finite number of 0 or more, but got {min_seconds!r}.")
    with fresh_gradients(fn, args) as call:
        device = device_of(fn, args, call())
        with count_launches() as launches:
            call()
        timing = time_interleaved({"fn": call}, device=device, min_seconds=min_seconds, warm_up=0)["fn"]
    return Measurement(timing.samples, peak_bytes(fn, *args, device=device), launches.count, device)
