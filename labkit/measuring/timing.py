"""Timing calls: a wall clock, which on CUDA runs until the device is idle."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from labkit.measuring.gpu_activity import gpu_events, synchronize

# A sample repeats a quick call until it is long beside the cost of the clock and of synchronising.
SAMPLE_SECONDS = 0.002
MIN_SAMPLES = 5
MAX_SAMPLES = 1000
_PROFILED_CALLS = 3


@dataclass(frozen=True)
class Timing:
    """Seconds per call, one value per sample."""

    samples: tuple[float, ...]

    @property
    def seconds(self) -> float:
        """The median."""
        return statistics.median(self.samples)

    @property
    def quartiles(self) -> tuple[float, float]:
        """The lower and upper quartile: half the samples lie between them."""
        if len(self.samples) == 1:
            return self.samples[0], self.samples[0]
        lower, _, upper = statistics.quantiles(self.samples, method="inclusive")
        return lower, upper

    @property
    def spread(self) -> float:
        """The distance between the quartiles, in seconds."""
        lower, upper = self.quartiles
        return upper - lower


def _elapsed(call: Callable[[], object], repeats: int, device: torch.device) -> float:
    synchronize(device)  # Work that was queued before is not this call's.
    began = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize(device)
    return time.perf_counter() - began


def kernel_seconds(call: Callable[[], object], device: torch.device | str) -> float | None:
    """How long a GPU is busy with one warm call: its kernels and copies, without the gaps between them.

    None on the CPU, and where torch's profiler is already running or cannot see the GPU.
    """
    if (device := torch.device(device)).type != "cuda":
        return None
    synchronize(device)
    events = gpu_events(lambda: _elapsed(call, _PROFILED_CALLS, device))
    spans = sorted((event.time_range.start, event.time_range.end) for event in events)
    busy, reached = 0.0, -math.inf
    for start, end in spans:  # Work on several streams overlaps, and each microsecond counts once.
        busy, reached = busy + max(0, end - max(start, reached)), max(reached, end)
    return busy / 1e6 / _PROFILED_CALLS if spans else None


def host_seconds(call: Callable[[], object], device: torch.device | str) -> float | None:
    """How long one warm call takes to return when the GPU is idle at its start. None on the CPU."""
    if (device := torch.device(device)).type != "cuda":
        return None
    samples = []
    for _ in range(MIN_SAMPLES):
        synchronize(device)
        samples.append(_elapsed(call, 1, torch.device("cpu")))
    synchronize(device)
    return statistics.median(samples)


class Stopwatch:
    """Times a call that is already warm, one sample at a time, so that other work can go between."""

    def __init__(self, call: Callable[[], object], device: torch.device) -> None:
        self._call, self._device = call, device
        self._repeats = 1
        self._samples: list[float] = []
        self._spent = 0.0

    def sample(self) -> None:
        elapsed = max(_elapsed(self._call, self._repeats, self._device), 1e-9)
        if not self._samples and elapsed < SAMPLE_SECONDS / 2:
            self._repeats = math.ceil(self._repeats * min(SAMPLE_SECONDS / elapsed, 100))
            return
        self._samples.append(elapsed / self._repeats)
        self._spent += elapsed

    def has_enough(self, min_seconds: float, min_samples: int = MIN_SAMPLES) -> bool:
        count = len(self._samples)
        return count >= max(1, min_samples) and (self._spent >= min_seconds or count >= MAX_SAMPLES)

    @property
    def timing(self) -> Timing:
        return Timing(tuple(self._samples))


def time_call(call: Callable[[], object], device: torch.device, min_seconds: float) -> Timing:
    """Time a call that is already warm, until there are `MIN_SAMPLES` samples and `min_seconds` in total."""
    watch = Stopwatch(call, device)
    while not watch.has_enough(min_seconds):
        watch.sample()
    return watch.timing
