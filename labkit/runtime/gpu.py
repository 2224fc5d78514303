"""Launching on the tensors' GPU and torch's current stream."""

import functools
import warnings
from collections.abc import Sequence

import torch
from numba import cuda

from labkit.base.numba_internals.functions import Jitted
from labkit.base.numba_internals.launcher import TensorArgument, allow_none
from labkit.runtime.arguments import convert_arguments
from labkit.runtime.geometry import Dim3


@functools.lru_cache(256)
def _numba_stream(device_index: int, handle: int) -> object:
    # Kept, because numba files its launch configurations under the stream object.
    return cuda.external_stream(handle)


def _holds_none(args: Sequence[object]) -> bool:
    return any(arg is None or (isinstance(arg, tuple) and _holds_none(arg)) for arg in args)


def launch_on_gpu(
    kernel: Jitted,
    grid: Dim3,
    block: Dim3,
    args: Sequence[object],
    device: torch.device | None,
    shared_bytes: int = 0,
) -> None:
    """With no tensor to name a `device`, numba's device arrays use numba's device and default stream."""
    arrays = convert_arguments(kernel.py_func.__name__, args, TensorArgument)
    if _holds_none(arrays):
        allow_none(kernel)
    if device is None:
        kernel[grid, block, 0, shared_bytes](*arrays)
        return
    # numba would use device 0 and stream 0, and backward runs on a thread where neither was ever chosen.
    with cuda.gpus[device.index]:
        stream = _numba_stream(device.index, torch.cuda.current_stream(device.index).cuda_stream)
        kernel[grid, block, stream, shared_bytes](*arrays)


# Small launches are what the lessons measure, and numba warns at each one.
warnings.filterwarnings("ignore", message=r".*Grid size \d+ will likely result in GPU under-utilization")
