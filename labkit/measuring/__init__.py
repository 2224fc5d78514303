"""Time, peak memory and launches of a call. `measure` is public; the rest serves the kit and its lessons."""

from labkit.measuring.devices import device_label, device_of, free_memory, memory_bandwidth, result_and_device
from labkit.measuring.forecast import Forecast
from labkit.measuring.measurement import Measurement, measure
from labkit.measuring.memory import peak_bytes
from labkit.measuring.tensors import bytes_in, fresh_gradients
from labkit.measuring.timing import Stopwatch, Timing, host_seconds, kernel_seconds
from labkit.measuring.units import format_bytes, format_count, format_seconds

__all__ = [
    "Forecast",
    "Measurement",
    "Stopwatch",
    "Timing",
    "bytes_in",
    "device_label",
    "device_of",
    "format_bytes",
    "format_count",
    "format_seconds",
    "free_memory",
    "fresh_gradients",
    "host_seconds",
    "kernel_seconds",
    "measure",
    "memory_bandwidth",
    "peak_bytes",
    "result_and_device",
]
