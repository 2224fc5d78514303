"""`emulate_gpu`: numba's own host code, over a pretend device whose memory is the host's.

Only the lowest layer is replaced. So `to_device`, slices, `cuda.reduce` and `vectorize` are numba's, with
numba's checks and messages. Every private name that this takes is in `_replacements`.
"""

from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from numba import cuda


class Emulation(ExitStack):
    """Undoes `emulate_gpu` when a `with` block ends, or on `close()`."""

    def __init__(self, outcome: str) -> None:
        super().__init__()
        self._outcome = outcome

    def __repr__(self) -> str:
        return f"<{self._outcome}>"


def emulate_gpu() -> Emulation:
    """Make `numba.cuda`'s host calls work with no GPU, so that other people's code runs as written.

    `kernel[blocks, threads](...)`, signatures, device arrays, streams and events then use the CPU engine.
    It acts when called, for the whole process. In a `with` block it is undone on leaving. Where there is a
    GPU it changes nothing.

    >>> import numpy as np
    >>> from numba import cuda
    >>> import labkit
    >>> with labkit.emulate_gpu():
    ...     @cuda.jit("void(int32[:])")
    ...     def count(out):
    ...         out[cuda.grid(1)] = cuda.grid(1)
    ...     out = cuda.device_array(4, np.int32)
    ...     count[2, 2](out)
    ...     print(out.copy_to_host())
    [0 1 2 3]
    """
    if cuda.is_available() or torch.cuda.is_available():
        return Emulation("numba.cuda already has a device, real or emulated: nothing has changed")
    emulation = Emulation("numba.cuda now runs on the CPU, so its timings say nothing about a GPU")
    for owner, replacements in _replacements():
        for name, replacement in replacements.items():
            if name in vars(owner):
                emulation.callback(setattr, owner, name, vars(owner)[name])
            else:
                emulation.callback(delattr, owner, name)
            setattr(owner, name, replacement)
    return emulation


def _replacements() -> list[tuple[Any, dict[str, Any]]]:
    """These names are the same in numba-cuda and in the `numba.cuda` that numba itself has, as on macOS."""
    from numba.cuda import api, dispatcher
    from numba.cuda.cudadrv import devicearray, devices, driver, nvvm

    from labkit.runtime.emulation import device, kernels, memory

    context = device.Context()
    public = {"as_cuda_array": memory.as_cuda_array, "event_elapsed_time": device.Event.elapsed_time}
    return [
        (cuda, public),
        (api, public),
        (nvvm, {"is_available": lambda: True}),
        (driver.Driver, {"is_available": True, "get_device": lambda self, devnum=0: context.device}),
        (driver.Driver, dict.fromkeys(("cuProfilerStart", "cuProfilerStop"), lambda self: None)),
        (devices._DeviceList, {"lst": [context.device], "current": context.device}),
        (
            devices._Runtime,
            {"get_or_create_context": context.select, "ensure_context": nullcontext, "reset": context.reset},
        ),
        (driver, dict.fromkeys(("host_to_device", "device_to_host", "device_to_device"), memory.copy_bytes)),
        (devicearray, {"DeviceNDArray": memory.DeviceNDArray}),
        (
            dispatcher.CUDADispatcher,
            {
                "configure": kernels.configure,
                "forall": kernels.forall,
                "compile": kernels.declare_kernel,
                "compile_device": kernels.declare_device_function,
            },
        ),
    ]
