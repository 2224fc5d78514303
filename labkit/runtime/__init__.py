"""Running one `@cuda.jit` kernel on a GPU, compiled for the CPU, or in numba's simulator."""

from labkit.runtime.backends import cpu_backend
from labkit.runtime.counting import count_launches
from labkit.runtime.launching import launch

__all__ = ["count_launches", "cpu_backend", "launch"]
