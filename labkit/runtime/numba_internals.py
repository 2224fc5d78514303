"""Every name that the runtime takes from outside numba's documented interface."""

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import numpy as np
from numba.core import cgutils, ir
from numba.core.compiler import Compiler, run_frontend
from numba.core.ir_utils import build_definitions
from numba.core.typing.npydecl import parse_dtype, parse_shape
from numba.np.arrayobj import populate_array

__all__ = ["build_definitions", "cgutils", "ir", "parse_dtype", "parse_shape", "populate_array"]

# A kernel cannot allocate, and reference counting would cost an atomic per array per thread.
NO_ALLOCATOR = {"_nrt": False}


def python_function(jitted: Any) -> FunctionType | None:
    """The Python function behind a `@cuda.jit` or `@njit` object."""
    if not type(jitted).__module__.startswith("numba"):
        return None
    function = getattr(jitted, "py_func", None)
    return function if isinstance(function, FunctionType) else None


def jit_option(jitted: Any, name: str) -> Any:
    return getattr(jitted, "targetoptions", {}).get(name, False)


def intermediate_form(function: FunctionType) -> Any:
    """numba's untyped form of a function. It comes from bytecode, so no source file is needed."""
    return run_frontend(function, inline_closures=True)


def refresh_definitions(form: Any) -> None:
    form._definitions = build_definitions(form.blocks)


def array_value(array: Any) -> Any:
    return array._getvalue()


def pipeline_from(build: Callable[[], Any]) -> type:
    """A `pipeline_class` that compiles the intermediate form `build()` in place of the decorated function."""

    class Pipeline(Compiler):
        def compile_extra(self, func: FunctionType) -> Any:
            return self.compile_ir(build())

    return Pipeline


def simulate(
    function: Callable[..., None], grid: Sequence[int], block: Sequence[int], args: Sequence[Any]
) -> None:
    from numba.cuda.simulator.cudadrv.devicearray import FakeCUDAArray
    from numba.cuda.simulator.kernel import FakeCUDAKernel

    # Bare arrays would be copied in and out, which loses strides and aliasing.
    views = [FakeCUDAArray(arg) if isinstance(arg, np.ndarray) else arg for arg in args]
    FakeCUDAKernel(function, device=False)[tuple(grid), tuple(block)](*views)


def simulated_cuda_module() -> Any:
    """What `cuda` means inside the simulated launch that is running now."""
    from numba.cuda.simulator.kernel import _get_kernel_context

    return _get_kernel_context()
