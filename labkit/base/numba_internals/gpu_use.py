"""What numba does on a GPU during a call, which torch knows nothing of."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

from numba import cuda


@dataclass
class GpuUse:
    devices: set[int] = field(default_factory=set)  # Those that it launched on, or allocated on.
    peak_bytes: int = 0  # Of new device arrays.


def has_used_a_gpu() -> bool:
    """Unlike `cuda.is_available`, this does not start the driver, which forked workers need fresh."""
    return getattr(cuda.cudadrv.driver.driver, "pid", None) is not None


@contextmanager
def watch_gpu_use() -> Iterator[GpuUse]:
    """Covers `kernel[blocks, threads](...)` as well as `launch`, on any thread."""
    use = GpuUse()
    if not has_used_a_gpu():
        yield use
        return
    kernel_class, context_class = cuda.dispatcher._Kernel, cuda.cudadrv.driver.Context
    launch, memalloc, sizes = kernel_class.launch, context_class.memalloc, dict[object, int]()

    def watched_launch(*args: object, **options: object) -> None:
        use.devices.add(int(cuda.get_current_device().id))
        launch(*args, **options)

    def watched_memalloc(context: Any, size: int) -> object:
        pointer = memalloc(context, size)
        sizes[pointer.device_pointer] = size
        live = getattr(context.memory_manager, "allocations", sizes)
        use.peak_bytes = max(use.peak_bytes, sum(sizes.get(address, 0) for address in live))
        use.devices.add(int(context.device.id))
        return pointer

    with (
        patch.object(kernel_class, "launch", watched_launch),
        patch.object(context_class, "memalloc", watched_memalloc),
    ):
        yield use
