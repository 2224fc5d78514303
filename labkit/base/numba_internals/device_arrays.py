"""Device memory that lies on the host, and numba's device array over it."""

import ctypes
import functools
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numba import cuda
from numba.cuda.args import ArgHint
from numba.cuda.cudadrv import devicearray, driver


@dataclass(frozen=True, eq=False)
class HostPointer:
    """Stands for numba's `MemoryPointer`. `owner` keeps the bytes alive."""

    device_pointer: int
    size: int
    owner: object

    __cuda_memory__ = True

    @classmethod
    def of(cls, array: np.ndarray) -> "HostPointer":
        return cls(array.ctypes.data, array.nbytes, array)

    @property
    def device_ctypes_pointer(self) -> ctypes.c_void_p:
        return ctypes.c_void_p(self.device_pointer)

    @property
    def _cuda_memsize_(self) -> int:
        return self.size

    def view(self, start: int, stop: int | None = None) -> "HostPointer":
        return HostPointer(
            self.device_pointer + start, (self.size if stop is None else stop) - start, self.owner
        )

    def free(self) -> None:
        pass


def copy_bytes(dst: Any, src: Any, size: int, stream: object = 0) -> None:
    """All three of the driver's copies: to the device, from it, and within it."""

    def address(memory: Any, readonly: bool) -> int:
        if driver.is_device_memory(memory):
            return memory.device_ctypes_pointer.value
        return driver.host_pointer(memory, readonly=readonly)

    ctypes.memmove(address(dst, readonly=False), address(src, readonly=True), size)


def host_view(array: devicearray.DeviceNDArrayBase) -> np.ndarray:
    """A device array or record as a NumPy array on the same memory."""
    if not array.size:
        return np.empty(array.shape, array.dtype)
    interface = {
        "version": 3,
        "data": (array.device_ctypes_pointer.value, False),
        "shape": array.shape,
        "strides": array.strides,
        "typestr": f"|V{array.dtype.itemsize}",  # A string cannot describe a record's fields.
    }
    # `base` keeps the allocation alive, and tells `trace` where it starts.
    exposed = SimpleNamespace(__array_interface__=interface, base=array.gpu_data.owner)
    return np.asarray(exposed).view(array.dtype)


class DeviceNDArray(devicearray.DeviceNDArray):
    """numba's array. `launch` and `trace` know it by its `labkit_array`."""

    labkit_array = functools.cached_property(host_view)

    def copy_to_host(self, ary: np.ndarray | None = None, stream: object = 0) -> np.ndarray:
        # With no need of a context, results can still be fetched after the emulation has ended.
        return self.labkit_array.copy(order="K") if ary is None else super().copy_to_host(ary, stream)

    def _do_setitem(self, key: Any, value: Any, stream: object = 0) -> None:
        # numba would compile a kernel for this.
        self.labkit_array[key] = getattr(value, "labkit_array", value)


def as_cuda_array(obj: Any, sync: bool = True) -> DeviceNDArray:
    """A view of `obj`, for which a CPU tensor counts as being on the device."""
    if isinstance(obj, torch.Tensor):
        view = obj.numpy()
    elif isinstance(obj, DeviceNDArray):
        view = obj.labkit_array
    elif cuda.is_cuda_array(obj):
        return cuda.from_cuda_array_interface(obj.__cuda_array_interface__, owner=obj)
    else:
        raise TypeError(
            f"as_cuda_array takes a tensor or a device array, but got a {type(obj).__name__}, which doesn't "
            "implement the cuda array interface. Use cuda.to_device."
        )
    return DeviceNDArray(view.shape, view.strides, view.dtype, gpu_data=HostPointer.of(view))


def on_host(arg: Any) -> Any:
    """A launch's argument, with NumPy views in place of device arrays."""
    if hasattr(arg, "labkit_array"):
        return arg.labkit_array
    if isinstance(arg, ArgHint):
        is_copied_in_only = isinstance(arg, cuda.In) and isinstance(arg.value, np.ndarray | np.void)
        return arg.value.copy() if is_copied_in_only else on_host(arg.value)
    if isinstance(arg, np.ndarray):  # Mapped and managed arrays too.
        return np.asarray(arg)
    if isinstance(arg, devicearray.DeviceRecord):
        return host_view(arg)[()]
    if cuda.is_cuda_array(arg):
        return as_cuda_array(arg).labkit_array
    if isinstance(arg, tuple):
        return getattr(arg, "_make", tuple)(map(on_host, arg))
    return arg
