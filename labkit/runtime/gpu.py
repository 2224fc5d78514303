"""Launching on the tensors' GPU and torch's current stream."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from numba import cuda

from labkit.runtime.arguments import convert_arguments
from labkit.runtime.geometry import Dim3


def _device_array(tensor: torch.Tensor) -> Any:
    # No wait is needed: the kernel goes on the stream that produced the tensor.
    return cuda.as_cuda_array(tensor, sync=False)


@functools.lru_cache(256)
def _numba_stream(device_index: int, handle: int) -> Any:
    # Kept, because numba files its launch configurations under the stream object.
    return cuda.external_stream(handle)


def launch_on_gpu(kernel: Any, grid: Dim3, block: Dim3, args: Sequence[Any], device: torch.device) -> None:
    # numba would use device 0 and stream 0, and backward runs on a thread where neither was ever chosen.
    with torch.cuda.device(device), cuda.gpus[device.index]:
        stream = _numba_stream(device.index, torch.cuda.current_stream(device).cuda_stream)
        arrays = convert_arguments(kernel.py_func.__name__, args, _device_array)
        kernel[grid, block, stream](*arrays)


# Small launches are what the lessons measure, and numba warns at each one.
warnings.filterwarnings("ignore", message=r".*Grid size \d+ will likely result in GPU under-utilization")
