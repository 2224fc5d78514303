"""numba's simulator, run for one launch."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


def simulate(
    function: Callable[..., None],
    grid: Sequence[int],
    block: Sequence[int],
    args: Sequence[object],
    shared_bytes: int,
) -> None:
    from numba.cuda.simulator.cudadrv.devicearray import FakeCUDAArray
    from numba.cuda.simulator.kernel import BlockThread, FakeCUDAKernel

    # Bare arrays would be copied in and out, which loses strides and aliasing.
    views = [FakeCUDAArray(arg) if isinstance(arg, np.ndarray) else arg for arg in args]
    try:
        FakeCUDAKernel(function, device=False)[tuple(grid), tuple(block), 0, shared_bytes](*views)
    finally:
        # After an error or an interrupt, the simulator leaves threads waiting at barriers, or still looping.
        left = [thread for thread in threading.enumerate() if isinstance(thread, BlockThread)]
        for thread in left:
            thread.abort = True
            thread.syncthreads_event.set()
        while left := [thread for thread in left if thread.is_alive()]:
            left[0].join(0.2)
            for thread in left if left[0].is_alive() else ():
                stop = ctypes.c_ulong(thread.ident or 0), ctypes.py_object(RuntimeError)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(*stop)


def simulated_cuda_module() -> Any:
    """What `cuda` means inside the simulated launch that is running now."""
    from numba.cuda.simulator.kernel import _get_kernel_context

    return _get_kernel_context()
