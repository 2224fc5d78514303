"""Time, peak memory and launches of a call. Only `measure` is public; the rest serves the kit itself."""

from labkit.measuring.comparison import Comparison, compare, default_tolerance
from labkit.measuring.devices import device_label, device_of, memory_bandwidth
from labkit.measuring.measurement import Measurement, measure
from labkit.measuring.memory import peak_bytes
from labkit.measuring.timing import Timing, time_interleaved
from labkit.measuring.units import format_bytes, format_seconds

__all__ = [
    "Comparison",
    "Measurement",
    "Timing",
    "compare",
    "default_tolerance",
    "device_label",
    "device_of",
    "format_bytes",
    "format_seconds",
    "measure",
    "memory_bandwidth",
    "peak_bytes",
    "time_interleaved",
]
