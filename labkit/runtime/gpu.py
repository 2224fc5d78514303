"""Launching on the tensors' GPU and torch's current stream."""

import functools
import warnings
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numba import cuda
from numba.cuda.args import ArgHint

from labkit.runtime.arguments import convert_arguments
from labkit.runtime.geometry import Dim3


class _TensorArgument(ArgHint):
    """A tensor as numba's launcher reads it: a type, then a pointer, a shape and strides.

    `cuda.as_cuda_array` would cost more for each tensor than the whole launch does, since it enters a
    context, parses an interface and works out a type. Here all but the pointer is looked up.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        if tensor.is_conj() or tensor.is_neg():
            raise TypeError("its sign is applied lazily; call resolve_conj() or resolve_neg()")
        self.value, self.ptr = tensor, tensor.data_ptr()
        self.__dict__.update(_describe(tensor.shape, tensor.stride(), tensor.dtype))

    def to_device(self, retr: list, stream: Any = 0) -> "_TensorArgument":
        return self


@functools.lru_cache(4096)
def _describe(shape: tuple[int, ...], steps: tuple[int, ...], dtype: torch.dtype) -> dict[str, Any]:
    from numba.cuda.np.numpy_support import from_dtype  # Only numba-cuda has this, and only a GPU needs it.

    element = np.dtype(str(dtype).removeprefix("torch."))
    strides = tuple(step * element.itemsize for step in steps)
    view = np.lib.stride_tricks.as_strided(np.empty(0, element), shape, strides)  # Never read.
    order = "C" if view.flags.c_contiguous else "F" if view.flags.f_contiguous else "A"
    return {
        "_numba_type_": cuda.types.Array(from_dtype(element), view.ndim, order),
        "_layout": SimpleNamespace(
            strides_in_bytes=strides, is_contiguous_c=order == "C", is_contiguous_f=order == "F"
        ),
        "shape": view.shape,
        "size": view.size,
        "dtype": element,
    }


@functools.lru_cache(256)
def _numba_stream(device_index: int, handle: int) -> Any:
    # Kept, because numba files its launch configurations under the stream object.
    return cuda.external_stream(handle)


def launch_on_gpu(
    kernel: Any,
    grid: Dim3,
    block: Dim3,
    args: Sequence[Any],
    device: torch.device | None,
    shared_bytes: int = 0,
) -> None:
    """With no tensor to name a `device`, numba's device arrays use numba's device and default stream."""
    arrays = convert_arguments(kernel.py_func.__name__, args, _TensorArgument)
    if device is None:
        kernel[grid, block, 0, shared_bytes](*arrays)
        return
    # numba would use device 0 and stream 0, and backward runs on a thread where neither was ever chosen.
    with cuda.gpus[device.index]:
        stream = _numba_stream(device.index, torch.cuda.current_stream(device.index).cuda_stream)
        kernel[grid, block, stream, shared_bytes](*arrays)


# Small launches are what the lessons measure, and numba warns at each one.
warnings.filterwarnings("ignore", message=r".*Grid size \d+ will likely result in GPU under-utilization")
