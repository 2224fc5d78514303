"""The race's kernels on Intel's OpenCL runtime for CPUs, which checks no index. It needs pyopencl."""

import functools
import warnings
from pathlib import Path

import numpy as np
import pyopencl as cl
import torch
from torch import Tensor

from labkit.bench.contest import Entry


@functools.cache
def context() -> cl.Context | None:
    """None without the runtime."""
    try:
        platforms = [platform for platform in cl.get_platforms() if "Intel" in platform.name]
    except cl.LogicError:  # There is no platform at all.
        return None
    devices = [
        each for platform in platforms for each in platform.get_devices() if each.type & cl.device_type.CPU
    ]
    return cl.Context(devices[:1]) if devices else None


@functools.cache
def _program() -> cl.Program:
    source = Path(__file__).with_name("race_kernels.cl").read_text(encoding="utf-8")
    # The compiler reports each kernel that it vectorises.
    with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
        return cl.Program(context(), source).build()


def launched(
    name: str,
    blocks: tuple[int, ...],
    threads: tuple[int, ...],
    tensors: list[Tensor],
    sizes: tuple[int, ...],
) -> Entry:
    """The last tensor is the output. Copying to and from the runtime's buffers is not timed."""
    kernel = cl.Kernel(_program(), name)
    queue, flags = cl.CommandQueue(context()), cl.mem_flags.COPY_HOST_PTR
    buffers = [cl.Buffer(context(), flags, hostbuf=tensor.numpy()) for tensor in tensors]
    kernel.set_args(*buffers, *map(np.int32, sizes))
    grid = tuple(map(int, np.multiply(blocks, threads)))

    def fetch(_: object) -> Tensor:
        out = torch.empty_like(tensors[-1])
        cl.enqueue_copy(queue, out.numpy(), buffers[-1])
        return out

    return Entry(
        lambda: cl.enqueue_nd_range_kernel(queue, kernel, grid, threads).wait(),
        fetch,
        memory_is_visible=False,
    )
