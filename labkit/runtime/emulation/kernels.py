"""`kernel[blocks, threads](...)`, `forall` and signatures, as methods for numba's dispatcher."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import cuda
from numba.core.sigutils import normalize_signature
from numba.core.typing import signature
from numba.cuda.args import ArgHint
from numba.cuda.dispatcher import CUDADispatcher

from labkit.runtime.emulation.memory import as_cuda_array, host_view
from labkit.runtime.geometry import Extent, launch_shape
from labkit.runtime.launching import launch

_FORALL_THREADS = 256
_compile_device_for_gpu = CUDADispatcher.compile_device


@dataclass(frozen=True)
class _Declared:
    """Takes a compiled kernel's place in `overloads`. The engine compiles at the first launch instead."""

    signature: Any
    entry_point = None
    objectmode = False

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"An emulated kernel has no {name}: that needs a GPU. Try labkit.inspect_kernel."
        )

    def max_cooperative_grid_blocks(self, blockdim: Extent, dynsmemsize: int = 0) -> int:
        device, threads = cuda.get_current_device(), math.prod(launch_shape(1, blockdim)[1])
        return device.MULTIPROCESSOR_COUNT * min(32, device.MAX_THREADS_PER_MULTIPROCESSOR // threads)


def _declare(jitted: Any, argument_types: tuple, return_type: Any) -> _Declared:
    declared = jitted.overloads[argument_types] = _Declared(signature(return_type, *argument_types))
    vars(jitted).setdefault("labkit_signatures", []).append(declared.signature)
    return declared


def declare_kernel(kernel: Any, sig: Any) -> _Declared:
    return _declare(kernel, *normalize_signature(sig))


def declare_device_function(function: Any, args: tuple, *return_type: Any) -> Any:
    """`cuda.jit(signature)` passes a return type. NVIDIA's compiler, as in `inspect_kernel`, passes none."""
    return _declare(function, args, *return_type) if return_type else _compile_device_for_gpu(function, args)


def configure(
    kernel: Any, griddim: Extent, blockdim: Extent, stream: Any = 0, sharedmem: int = 0
) -> Callable[..., None]:
    grid, block = launch_shape(griddim, blockdim)

    def configured(*args: Any) -> None:
        launch(kernel, grid, block, *map(_on_host, args), shared_bytes=sharedmem)

    return configured


def forall(
    kernel: Any, ntasks: int, tpb: int = 0, stream: Any = 0, sharedmem: int = 0
) -> Callable[..., None]:
    if ntasks < 0:
        raise ValueError(f"Can't create ForAll with negative task count: {ntasks}")
    if ntasks == 0:
        return lambda *args: None
    threads = tpb or _FORALL_THREADS
    return configure(kernel, -(-ntasks // threads), threads, stream, sharedmem)


def _on_host(arg: Any) -> Any:
    if hasattr(arg, "labkit_array"):
        return arg.labkit_array
    if isinstance(arg, ArgHint):
        is_copied_in_only = isinstance(arg, cuda.In) and isinstance(arg.value, np.ndarray | np.void)
        return arg.value.copy() if is_copied_in_only else _on_host(arg.value)
    if isinstance(arg, np.ndarray):  # Mapped and managed arrays too.
        return np.asarray(arg)
    if isinstance(arg, cuda.devicearray.DeviceRecord):
        return host_view(arg)[()]
    if cuda.is_cuda_array(arg):
        return as_cuda_array(arg).labkit_array
    if isinstance(arg, tuple):
        return getattr(arg, "_make", tuple)(map(_on_host, arg))
    return arg
