"""`kernel[blocks, threads](...)` and `forall`, as methods for numba's dispatcher."""

from collections.abc import Callable

from labkit.base.numba_internals.device_arrays import on_host
from labkit.runtime.geometry import Extent, launch_shape
from labkit.runtime.launching import launch

_FORALL_THREADS = 256


def configure(
    kernel: object, griddim: Extent, blockdim: Extent, stream: object = 0, sharedmem: int = 0
) -> Callable[..., None]:
    grid, block = launch_shape(griddim, blockdim)

    def configured(*args: object) -> None:
        launch(kernel, grid, block, *map(on_host, args), shared_bytes=sharedmem)

    return configured


def forall(
    kernel: object, ntasks: int, tpb: int = 0, stream: object = 0, sharedmem: int = 0
) -> Callable[..., None]:
    if ntasks < 0:
        raise ValueError(f"Can't create ForAll with negative task count: {ntasks}")
    if ntasks == 0:
        return lambda *args: None
    threads = tpb or _FORALL_THREADS
    return configure(kernel, -(-ntasks // threads), threads, stream, sharedmem)
