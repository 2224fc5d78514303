"""The choice of what runs on CPU tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

CPU_BACKENDS = ("tuned", "source", "simulator")

chosen_backend: ContextVar[str] = ContextVar("labkit_cpu_backend", default="tuned")


@contextmanager
def cpu_backend(name: str) -> Iterator[None]:
    """Choose what this thread runs on CPU tensors inside the block, backward passes included.

    "tuned" (the default) lets ops use their CPU kernels, "source" compiles their CUDA kernels for the CPU,
    and "simulator" sends every launch to numba's simulator.

    >>> import labkit, torch
    >>> with labkit.cpu_backend("source"):
    ...     labkit.ops.segment_reduce(torch.ones(3), torch.tensor([0, 1, 3]))
    tensor([1., 2.])
    """
    if name not in CPU_BACKENDS:
        raise ValueError(f"name must be one of {CPU_BACKENDS}, but is {name!r}.")
    token = chosen_backend.set(name)
    try:
        yield
    finally:
        chosen_backend.reset(token)
