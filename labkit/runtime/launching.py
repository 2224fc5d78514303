"""`launch`, one call for a GPU and the CPU, and `record`, the CPU engine's account of a launch."""

import inspect
import math
from collections.abc import Sequence

import torch
from torch.autograd.graph import increment_version

from labkit.base.numba_internals.functions import Jitted, declared_signatures, jit_option, python_function
from labkit.kernel import Reading, effects_of, first_reading, forget_reading
from labkit.runtime.arguments import host_arguments, launch_device, ranks_of, tensors_in
from labkit.runtime.backends import chosen_backend
from labkit.runtime.counting import observers, record_launch
from labkit.runtime.cpu.building import Build, build_for, report_on_widening
from labkit.runtime.cpu.compiling import WideningReport
from labkit.runtime.cpu.recording import Record, Recorder
from labkit.runtime.cpu.running import check_launch, run
from labkit.runtime.errors import CompileError
from labkit.runtime.geometry import Dim3, Extent, dynamic_shared_bytes, launch_shape
from labkit.runtime.gpu import launch_on_gpu
from labkit.runtime.simulator import launch_in_simulator


class _Launchable:
    """What each launch of a kernel needs to know about it."""

    def __init__(self, reading: Reading) -> None:
        function, bounds = reading.kernel.py_func, jit_option(reading.kernel, "launch_bounds")
        spec = inspect.getfullargspec(function)
        self.reading, self.name = reading, function.__name__
        self.parameters, self.takes_any_number = spec.args, spec.varargs is not None
        self.max_threads = bounds[0] if isinstance(bounds, tuple) else bounds
        self.has_signature = any(map(declared_signatures, reading.functions))
        self._written: dict[Build | None, list[int]] = {}

    def checked(self, blocks: Extent, threads: Extent, args: Sequence[object]) -> tuple[Dim3, Dim3]:
        """The grid and the block, or the error that stands in for a GPU's refusal."""
        count = len(self.parameters)
        if len(args) != count and not (self.takes_any_number and len(args) > count):
            raise TypeError(
                f"kernel {self.name} takes {count} arguments ({', '.join(self.parameters)}), "
                f"but launch passed it {len(args)}."
            )
        grid, block = launch_shape(blocks, threads)
        if self.max_threads and (size := math.prod(block)) > self.max_threads:
            raise ValueError(
                f"kernel {self.name} has launch_bounds={self.max_threads}, so a GPU refuses blocks of "
                f"{size} threads. Use fewer threads, or raise the bound."
            )
        return grid, block

    def raise_versions(self, args: Sequence[object], build: Build | None = None) -> None:
        """As torch's in-place ops do, so that autograd refuses a saved tensor that has been overwritten."""
        if (places := self._written.get(build)) is None:
            uses = effects_of(self.reading, ranks_of(args)).uses
            places = [place for place, use in enumerate(uses) if use.write]
            if build:  # It is for one set of types.
                self._written[build] = places
        for place in places:
            arg = args[place]
            increment_version((arg,) if isinstance(arg, torch.Tensor) else tensors_in(arg))


def _launchable(kernel: Jitted) -> _Launchable:
    try:
        return kernel.labkit_reading.kept[_Launchable]
    except (AttributeError, KeyError):
        function = python_function(kernel)
    if function is None or "cuda" not in type(kernel).__module__:
        raise TypeError(f"kernel must be a function decorated with @cuda.jit, but is {kernel!r}.")
    if jit_option(kernel, "device"):
        raise TypeError(f"{function.__name__} is a device function: call it from a kernel.")
    reading = first_reading(kernel)
    return reading.derived(_Launchable, lambda: _Launchable(reading))


def _build(
    kernel: Jitted, block: Dim3, args: Sequence[object], shared_bytes: int, recording: bool = False
) -> Build:
    try:
        build = build_for(kernel.labkit_reading, args, block, recording)
    except CompileError as error:
        forget_reading(kernel)
        raise error.with_traceback(None) from None
    check_launch(build, shared_bytes, stacklevel=4)
    return build


@torch.compiler.disable  # Dynamo would trace into numba, and turn NumPy scalars into arrays.
def launch(kernel: Jitted, blocks: Extent, threads: Extent, *args: object, shared_bytes: int = 0) -> None:
    """Run a `@cuda.jit` kernel on whatever its arrays are on.

    CUDA tensors use their GPU and torch's current stream. CPU tensors and NumPy arrays use the same source,
    compiled for the CPU with bounds checks. Ctrl-C stops it there.
    A tensor that the kernel writes counts as changed in place, so autograd will not use a stale copy of it.

    Args:
        kernel: A function decorated with `@cuda.jit`.
        blocks, threads: The grid and each block, as ints or tuples of up to three.
        args: Tensors, NumPy arrays, device arrays, numbers, records, and tuples of those.
        shared_bytes: Each block's dynamic shared memory, which `cuda.shared.array(0, dtype)` views.

    >>> import labkit, torch
    >>> from numba import cuda, float32
    >>> @cuda.jit
    ... def reverse(x):
    ...     staged, i = cuda.shared.array(0, float32), cuda.threadIdx.x
    ...     staged[i] = x[i]
    ...     cuda.syncthreads()
    ...     x[i] = staged[x.size - 1 - i]
    >>> x = torch.arange(4.0)
    >>> labkit.launch(reverse, 1, 4, x, shared_bytes=x.nbytes)
    >>> x.tolist()
    [3.0, 2.0, 1.0, 0.0]
    """
    known = _launchable(kernel)
    grid, block = known.checked(blocks, threads, args)
    shared_bytes = dynamic_shared_bytes(shared_bytes)
    on_gpu, device = launch_device(known.name, args)
    for observer in observers:
        observer(kernel, grid, block, *args, shared_bytes=shared_bytes)
    if on_gpu:
        known.raise_versions(args)
        # With a signature, numba has already compiled the kernel or its device function.
        launch_on_gpu(
            kernel if known.has_signature else known.reading.kernel, grid, block, args, device, shared_bytes
        )
    elif chosen_backend.get() == "simulator":
        arrays = host_arguments(known.name, args)
        known.raise_versions(args)
        launch_in_simulator(kernel, grid, block, arrays, shared_bytes)
    else:
        arrays = host_arguments(known.name, args)
        build = _build(kernel, block, arrays, shared_bytes)
        known.raise_versions(args, build)
        run(build, grid, block, shared_bytes, tuple(arrays))
    record_launch()


# For ops, which Dynamo never traces into. Keeping it out is a fifth of a small launch.
launch_eagerly = inspect.unwrap(launch)


def record(
    kernel: Jitted,
    blocks: Extent,
    threads: Extent,
    *args: object,
    shared_bytes: int = 0,
    **options: int | None,
) -> Record:
    """Launch on one CPU core, in place, and log every access, barrier and branch. `trace` is built on this.

    A bad index is logged and skipped. A deadlock, an exception or a passed limit ends the run, and is the
    record's `failure`. The options are those of `cpu.recording.Options`.
    """
    known = _launchable(kernel)
    grid, block = known.checked(blocks, threads, args)
    shared_bytes, arrays = dynamic_shared_bytes(shared_bytes), tuple(host_arguments(known.name, args))
    build = _build(kernel, block, arrays, shared_bytes, recording=True)
    return Recorder(build, grid, block, shared_bytes, **options).record_launch(kernel.py_func, arrays)


def widening_report(kernel: Jitted, threads: Extent, *args: object) -> WideningReport:
    """What becomes of a kernel when the CPU engine runs its warps as vectors. Nothing is launched."""
    known = _launchable(kernel)
    block = known.checked(1, threads, args)[1]
    return report_on_widening(known.reading, tuple(host_arguments(known.name, args)), block)
