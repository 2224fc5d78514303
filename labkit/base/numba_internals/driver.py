"""The places where numba's host code reaches for a GPU, and what `emulate_gpu` puts there.

These names are the same in numba-cuda and in the `numba.cuda` that numba itself has, as on macOS.
"""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any, NoReturn
from unittest.mock import patch

import numpy as np
from numba import cuda
from numba.core import sigutils, types, typing
from numba.cuda import api
from numba.cuda.cudadrv import devicearray, devices, driver, nvvm
from numba.cuda.dispatcher import CUDADispatcher

from labkit.base.numba_internals.device_arrays import DeviceNDArray, as_cuda_array, copy_bytes

_compile_device_for_gpu = CUDADispatcher.compile_device


class Stream(driver.Stream):
    def __init__(self) -> None:
        self.handle = 1

    def __int__(self) -> int:
        return self.handle

    def __repr__(self) -> str:
        return "<Emulated CUDA stream>"

    def synchronize(self) -> None:
        pass

    def add_callback(self, callback: Callable[["Stream", int, object], None], arg: object = None) -> None:
        callback(self, 0, arg)


@dataclass(frozen=True)
class _Declared:
    """Takes a compiled kernel's place in `overloads`. The engine compiles at the first launch instead."""

    signature: typing.Signature
    entry_point = None
    objectmode = False

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"An emulated kernel has no {name}: that needs a GPU. Try labkit.inspect_kernel."
        )

    def max_cooperative_grid_blocks(self, blockdim: int | tuple[int, ...], dynsmemsize: int = 0) -> int:
        device, threads = cuda.get_current_device(), int(np.prod(blockdim))
        return device.MULTIPROCESSOR_COUNT * min(32, device.MAX_THREADS_PER_MULTIPROCESSOR // threads)


def _declare(jitted: CUDADispatcher, argument_types: tuple, return_type: types.Type) -> _Declared:
    declared = jitted.overloads[argument_types] = _Declared(typing.signature(return_type, *argument_types))
    vars(jitted).setdefault("labkit_signatures", []).append(declared.signature)
    return declared


def _declare_device_function(function: CUDADispatcher, args: tuple, *return_type: types.Type) -> object:
    """`cuda.jit(signature)` passes a return type. NVIDIA's compiler, as in `inspect_kernel`, passes none."""
    return _declare(function, args, *return_type) if return_type else _compile_device_for_gpu(function, args)


def replace_driver(undo: ExitStack, context: Any, configure: Callable, forall: Callable) -> None:
    """Until `undo` closes, resources come from `context`, and kernels launch through the two methods."""

    def replace(owner: object, **replacements: Any) -> None:
        undo.enter_context(patch.multiple(owner, create=True, **replacements))

    for module in (cuda, api):
        replace(module, as_cuda_array=as_cuda_array, event_elapsed_time=lambda a, b: a.elapsed_time(b))
    replace(nvvm, is_available=lambda: True)
    replace(driver.Driver, is_available=True, get_device=lambda self, devnum=0: context.device)
    replace(driver.Driver, cuProfilerStart=lambda self: None, cuProfilerStop=lambda self: None)
    replace(devices._DeviceList, lst=[context.device], current=context.device)
    replace(devices._Runtime, get_or_create_context=context.select, ensure_context=nullcontext)
    replace(devices._Runtime, reset=context.reset)
    replace(driver, host_to_device=copy_bytes, device_to_host=copy_bytes, device_to_device=copy_bytes)
    replace(devicearray, DeviceNDArray=DeviceNDArray)
    replace(CUDADispatcher, configure=configure, forall=forall, compile_device=_declare_device_function)
    replace(CUDADispatcher, compile=lambda kernel, sig: _declare(kernel, *sigutils.normalize_signature(sig)))
