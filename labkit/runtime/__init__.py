"""Running one `@cuda.jit` kernel on a GPU, compiled for the CPU, or in numba's simulator."""

from labkit.runtime.counting import count_launches

__all__ = ["count_launches"]
