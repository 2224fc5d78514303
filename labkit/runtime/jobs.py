"""Running the ops' tuned CPU kernels over ranges of jobs."""

import ctypes
import functools
import mmap
import sys
from collections.abc import Callable, Sequence
from types import FunctionType

import numba
import torch

from labkit.base.disk_cache import disk_cache
from labkit.base.numba_internals.caching import file_builds
from labkit.base.numba_internals.functions import Jitted, jit_option, jit_options
from labkit.base.numba_internals.njit import Pipeline
from labkit.kernel import copy_kernel
from labkit.runtime.backends import chosen_backend
from labkit.runtime.workers import run_ranges
from labkit_kernels.compiling import cpu_helper

_HUGE_PAGE = 2 * 1024 * 1024


def runs_tuned(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and chosen_backend.get() == "tuned"


@functools.cache
def tuned(original: Jitted) -> Jitted:
    """One of the library's `@njit` functions, able to call device functions, and cached on disk."""

    def for_the_cpu(jitted: object, function: FunctionType) -> Jitted:
        options = jit_options(cpu_helper(function) if jit_option(jitted, "device") else jitted)
        return numba.jit(function, pipeline_class=Pipeline, **options)

    kernel = copy_kernel(original, wrap=for_the_cpu)
    if cache := disk_cache():
        function = kernel.py_func
        name = function.__module__, function.__qualname__, function.__code__.co_firstlineno
        file_builds(
            kernel, lambda key: cache.load((name, key)), lambda key, data: cache.save((name, key), data)
        )
    return kernel


def run_jobs(kernel: Jitted, jobs: int, *args: object, nanoseconds: float) -> None:
    """Run a tuned kernel on all its jobs. `nanoseconds` is a rough total, used to decide on threads."""
    if jobs:
        kernel = tuned(kernel)
        arrays = [arg.detach().numpy() if isinstance(arg, torch.Tensor) else arg for arg in args]
        run_ranges(lambda first, last: kernel(first, last, *arrays), jobs, nanoseconds * 1e-9)


@functools.cache
def _madvise() -> Callable[[int, int, int], int]:
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return madvise


def use_huge_pages(tensors: Sequence[torch.Tensor]) -> None:
    """Ask Linux for 2 MiB pages behind large fresh tensors, as NumPy does for its arrays.

    With 4 KiB pages, the first write to an output costs more than the encoder's arithmetic.
    """
    if sys.platform == "linux":
        for tensor in tensors:
            if tensor.is_cpu and tensor.nbytes >= 2 * _HUGE_PAGE:
                skipped = -tensor.data_ptr() % mmap.PAGESIZE
                _madvise()(tensor.data_ptr() + skipped, tensor.nbytes - skipped, mmap.MADV_HUGEPAGE)
