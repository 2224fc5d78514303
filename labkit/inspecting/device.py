"""A stand-in for the `cuda` module, and a kernel's Python function rebound to it."""

import math
import operator
import re
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numba
import numpy as np
from numba import cuda

from labkit.inspecting.arrays import ALLOCATION_SPACING, TracedArray, traced
from labkit.inspecting.records import WARP_SIZE, Dim3, Recording, Site, unravel
from labkit.inspecting.scalars import DEVICE_MATH, Cast, to_int
from labkit.runtime.numba_internals import python_function
from labkit.runtime.rebinding import rebind

_ATOMICS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "and_": operator.and_,
    "or_": operator.or_,
    "xor": operator.xor,
    "max": max,
    "min": min,
    "nanmax": np.fmax,
    "nanmin": np.fmin,
    "exch": lambda old, new: new,
    "inc": lambda old, limit: 0 if old >= limit else old + 1,
    "dec": lambda old, limit: limit if old == 0 or old > limit else old - 1,
    "cas": lambda old, expected, new: new if old == expected else old,
}
_UNSUPPORTED = re.compile(r"\w+_sync|syncwarp|activemask|lanemask_lt|cg|libdevice|fp16")
_MAX_SCRATCH_BYTES = 512 * 1024  # CUDA's limit for a thread's local memory; shared memory is smaller still.
_FIRST_SHARED_ALLOCATION = 2**10


class _Register:
    """threadIdx and its like: `read()` gives the running thread's (x, y, z)."""

    def __init__(self, read: Callable[[], Dim3]) -> None:
        self._read = read

    x = property(lambda self: self._read()[0])
    y = property(lambda self: self._read()[1])
    z = property(lambda self: self._read()[2])


class _Unsupported:
    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"The tracer does not support {self._name}.")

    def __getattr__(self, name: str) -> "_Unsupported":
        return _Unsupported(f"{self._name}.{name}")


def _atomic(name: str) -> Callable[..., Any]:
    def operation(array: TracedArray, index: Any, *operands: Any) -> Any:
        if array.itemsize < 4:
            raise TypeError(f"cuda.atomic.{name} needs 32-bit or 64-bit elements, not {array.dtype}")
        cast = Cast(array.dtype)
        return array.update(index, lambda old: _ATOMICS[name](old, *map(cast, operands)))

    return operation


class Device:
    """What `cuda` means inside a traced kernel. `barrier(vote)` returns the votes of the whole block."""

    warpsize = WARP_SIZE

    def __init__(self, recording: Recording, barrier: Callable[[bool], list[bool]]) -> None:
        self._recording = recording
        self._shared_arrays: dict[tuple[int, Site], TracedArray] = {}
        self._shared_names: dict[Site, str] = {}
        self.threadIdx, self.blockDim = _Register(self._thread_index), _Register(lambda: recording.threads)
        self.blockIdx, self.gridDim = _Register(self._block_index), _Register(lambda: recording.blocks)
        self.atomic = SimpleNamespace(**{name: _atomic(name) for name in _ATOMICS})
        self.atomic.compare_and_swap = lambda array, expected, new: self.atomic.cas(array, 0, expected, new)
        self.local = SimpleNamespace(array=self._local_array)
        self.shared = SimpleNamespace(array=self._shared_array)
        self.const = SimpleNamespace(array_like=lambda array: array)
        self.syncthreads = lambda: barrier(True)
        self.syncthreads_count = lambda vote: sum(barrier(bool(vote)))
        self.syncthreads_and = lambda vote: int(all(barrier(bool(vote))))
        self.syncthreads_or = lambda vote: int(any(barrier(bool(vote))))
        self.threadfence = self.threadfence_block = self.threadfence_system = lambda: None
        self.selp = lambda condition, a, b: a if condition else b
        self.fma = lambda a, b, c: a * b + c

    def __getattr__(self, name: str) -> Any:
        value = getattr(cuda, name)
        return Cast(str(value)) if isinstance(value, numba.types.Number) else _Unsupported(f"cuda.{name}")

    @property
    def laneid(self) -> int:
        return self._recording.thread % self._recording.block_size % WARP_SIZE

    def grid(self, ndim: int) -> Any:
        axes = zip(self._block_index(), self._recording.threads, self._thread_index(), strict=True)
        position = tuple(block * size + thread for block, size, thread in axes)
        return position[0] if ndim == 1 else position[:ndim]

    def gridsize(self, ndim: int) -> Any:
        size = tuple(map(operator.mul, self._recording.blocks, self._recording.threads))
        return size[0] if ndim == 1 else size[:ndim]

    def _thread_index(self) -> Dim3:
        return unravel(self._recording.thread % self._recording.block_size, self._recording.threads)

    def _block_index(self) -> Dim3:
        return unravel(self._recording.thread // self._recording.block_size, self._recording.blocks)

    def _local_array(self, shape: Any, dtype: Any, alignment: int | None = None) -> TracedArray:
        name = _assigned_name(self._recording.site(), "local")
        return traced(self._recording, name, _scratch(shape, dtype), None)

    def _shared_array(self, shape: Any, dtype: Any, alignment: int | None = None) -> TracedArray:
        if shape == 0:
            raise NotImplementedError(
                "The tracer does not support dynamic shared memory; give the array a size."
            )
        recording = self._recording
        site = recording.site()
        key = (recording.thread // recording.block_size, site)
        if key not in self._shared_arrays:
            values = _scratch(shape, dtype)
            if site not in self._shared_names:
                name = _assigned_name(site, "shared")
                while name in recording.shapes:
                    name += "'"
                self._shared_names[site], recording.shapes[name] = name, values.shape
                recording.shared.add(name)
            address = (_FIRST_SHARED_ALLOCATION + len(self._shared_arrays)) * ALLOCATION_SPACING
            self._shared_arrays[key] = traced(recording, self._shared_names[site], values, address)
        return self._shared_arrays[key]


def _scratch(shape: Any, dtype: Any) -> np.ndarray:
    if np.prod(shape, dtype=float) * np.dtype(dtype).itemsize > _MAX_SCRATCH_BYTES:
        raise ValueError(f"a local or shared array of shape {shape} does not fit on a GPU")
    return np.zeros(shape, dtype)


def _assigned_name(site: Site, default: str) -> str:
    match = re.match(r"(\w+)\s*=", site.source)
    return match[1] if match else default


class _ModuleView:
    """A module whose attributes are rebound as they are read, for `helpers.lerp(...)` and `nb.float32`."""

    def __init__(self, module: ModuleType, replace: Callable[[Any], Any]) -> None:
        self.__module, self.__replace = module, replace

    def __getattr__(self, name: str) -> Any:
        value = self.__replace(getattr(self.__module, name))
        setattr(self, name, value)
        return value


class Rebinder:
    """Copies a kernel and the device functions it reaches, with every CUDA name pointing at `device`."""

    def __init__(self, device: Device) -> None:
        self.codes: set[CodeType] = set()
        self._stand_ins: dict[int, Any] = {id(cuda): device, id(math): DEVICE_MATH}
        self._stand_ins |= {id(v): getattr(DEVICE_MATH, k) for k, v in vars(math).items() if callable(v)}
        for name, value in vars(cuda).items():
            if not name.startswith("_") and (name in dir(device) or _UNSUPPORTED.fullmatch(name)):
                self._stand_ins[id(value)] = getattr(device, name)

    def copy(self, function: FunctionType) -> FunctionType:
        self.codes.add(function.__code__)
        copy = rebind(function, self._replace)
        copy.__globals__.setdefault("int", to_int)
        return copy

    def _replace(self, value: Any) -> Any:
        if id(value) in self._stand_ins:
            return self._stand_ins[id(value)]
        if isinstance(value, ModuleType):
            return _ModuleView(value, self._replace)
        if isinstance(value, numba.types.Number | numba.types.Boolean):
            return Cast(str(value))
        if isinstance(value, type) and issubclass(value, np.integer) and value.__name__[-1].isdigit():
            return Cast(value)
        function = python_function(value)
        if isinstance(value, FunctionType) and "cuda" in value.__code__.co_names:
            function = value  # A plain helper that numba compiles through register_jitable.
        if function is None:
            return value
        # Registered before it is copied, so that a function that calls itself ends up at its copy.
        self._stand_ins[id(value)] = lambda *args, **kwargs: self._stand_ins[id(value)](*args, **kwargs)
        self._stand_ins[id(value)] = self.copy(function)
        return self._stand_ins[id(value)]
