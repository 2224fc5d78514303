"""`inspect_kernel`: a trace's counts beside the compiler's report and the occupancy that follows from it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NoReturn

from labkit.base.numba_internals.functions import Jitted
from labkit.inspecting import compiling
from labkit.inspecting.banks import Banks
from labkit.inspecting.compiling import CompileReport
from labkit.inspecting.copies import named_arguments
from labkit.inspecting.display import TextReport
from labkit.inspecting.divergence import Divergence
from labkit.inspecting.launches import KernelLaunch, launch_of
from labkit.inspecting.occupancy import MULTIPROCESSORS, Occupancy, occupancy
from labkit.inspecting.problems import DoesNotCompile
from labkit.inspecting.records import TraceTooLong
from labkit.inspecting.sectors import Sectors
from labkit.inspecting.tracing import Trace, trace_launch
from labkit.inspecting.vector_code import VectorCode
from labkit.runtime import CompileError, widening_report
from labkit.wiring import Op


class Missing(TextReport):
    """Takes the place of a part that could not be made. It is false, and shows why."""

    def __init__(self, why: str) -> None:
        self._why = why

    def __bool__(self) -> bool:
        return False

    def __repr__(self) -> str:
        return self._why

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"There is no {name}. {vars(self).get('_why')}")


@dataclass(frozen=True, repr=False)
class Inspection(TextReport):
    _launch: KernelLaunch
    trace: Trace | Missing
    compiled: CompileReport | Missing
    occupancy: Occupancy | Missing

    @property
    def sectors(self) -> Sectors | Missing:
        return self.trace if isinstance(self.trace, Missing) else self.trace.sectors

    @property
    def banks(self) -> Banks | Missing:
        return self.trace if isinstance(self.trace, Missing) else self.trace.banks

    @property
    def divergence(self) -> Divergence | Missing:
        return self.trace if isinstance(self.trace, Missing) else self.trace.divergence

    @cached_property
    def vectors(self) -> VectorCode | Missing:
        """It takes a compilation of its own, so it waits until it is asked for."""
        kernel = self._launch.kernel
        args = [value for _, value in named_arguments(kernel.py_func, self._launch.args)]
        try:
            return VectorCode(kernel.py_func.__name__, *widening_report(kernel, self._launch.threads, *args))
        except CompileError:
            return Missing("It does not compile for the CPU, so no line is widened.")

    @property
    def ptx(self) -> str:
        return self.compiled.ptx

    def __repr__(self) -> str:
        counts = (self.sectors, self.banks, self.divergence) if self.trace and self.trace.accesses else ()
        # A part that is missing gives its reason once.
        return "\n\n".join(
            dict.fromkeys(map(repr, (self.trace, *counts, self.vectors, self.compiled, self.occupancy)))
        )


def inspect_kernel(
    kernel: Jitted | Op,
    blocks: object = ...,
    threads: object = ...,
    /,
    *args: object,
    cc: tuple[int, int] = (8, 0),
    outputs: Iterable[str] | None = None,
    shared_bytes: int = 0,
    **inputs: object,
) -> Inspection:
    """Trace a launch and compile its kernel for compute capability `cc`. Neither needs a GPU.

    The other arguments are `trace`'s, so it takes an op too. If the launch is too large to trace, or NVIDIA's
    compiler is not installed, that half of the report is false and says why. The other half is still there.

    >>> import torch
    >>> from numba import cuda
    >>> import labkit
    >>> @cuda.jit
    ... def clear_odd(x):
    ...     if cuda.grid(1) % 2:
    ...         x[cuda.grid(1)] = 0
    >>> report = labkit.inspect_kernel(clear_odd, 2, 32, torch.ones(64), outputs=())
    >>> report.sectors.total().efficiency, report.divergence.total().divergent
    (0.5, 2)
    """
    compiling.validate_capability(cc)
    launch = launch_of(kernel, (blocks, threads, *args), inputs, shared_bytes)
    traced: Trace | Missing
    try:
        traced = trace_launch(launch, outputs)
    except TraceTooLong as limit:
        traced = Missing(f"No trace was made. {limit}")
    if not compiling.compiler_available():
        return Inspection(launch, traced, *[Missing(compiling.HOW_TO_GET_THE_COMPILER)] * 2)
    try:
        compiled = compiling.compile_report(launch.kernel, launch.args, cc)
    except Exception as error:
        # The engine names a mistake more plainly than NVIDIA's compiler does.
        if traced and traced.problems and isinstance(traced.problems[0], DoesNotCompile):
            error.args = (traced.problems[0].message,)
        raise
    if cc not in MULTIPROCESSORS:
        unknown = Missing(f"Occupancy is known only for cc in {[*MULTIPROCESSORS]}.")
        return Inspection(launch, traced, compiled, unknown)
    block_size, shared = math.prod(launch.threads), compiled.shared_bytes + launch.shared_bytes
    return Inspection(launch, traced, compiled, occupancy(cc, block_size, compiled.registers, shared))
