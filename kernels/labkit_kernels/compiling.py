"""The decorators that the kernels share."""

from collections.abc import Callable

from numba import cuda, njit

device_function = cuda.jit(device=True, inline="always")


def cpu_helper(function: Callable, *, reorder_sums: bool = False) -> Callable:
    """A function for CPU kernels to call. `labkit` makes one of each device function that they call."""
    return njit(
        function,
        error_model="numpy",
        fastmath={"contract", "reassoc"} if reorder_sums else {"contract"},
        forceinline=True,
        no_cpython_wrapper=True,
        no_cfunc_wrapper=True,
    )


def cpu_reduction(function: Callable) -> Callable:
    """A helper whose sums may be reordered, which lets LLVM vectorise them."""
    return cpu_helper(function, reorder_sums=True)


def cpu_kernel(function: Callable) -> Callable:
    """A serial kernel `(first, last, *args)` over a range of jobs. Callers share the ranges among threads."""
    return njit(function, nogil=True, error_model="numpy", fastmath={"contract"}, no_cfunc_wrapper=True)
