"""Running a translated kernel: threads one after another, blocks spread over cores."""

import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import njit
from numba.core.errors import NumbaError

from labkit.runtime import geometry
from labkit.runtime.cpu.bounds import FAULT_FIELDS, OutOfRange, all_reach, describe_fault, promise_inside
from labkit.runtime.cpu.complaints import expect_none, explain
from labkit.runtime.cpu.thread import Dim3, Thread
from labkit.runtime.cpu.translating import translate
from labkit.runtime.numba_internals import NO_ALLOCATOR
from labkit.runtime.rebinding import rebind
from labkit.runtime.workers import run_ranges
from labkit_kernels.caching import cache_on_disk

# Each kernel gets a copy of the driver, with itself in this place.
_KERNEL: Any = object()
_FIRST_GUESS_SECONDS = 2e-8


@njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)
def _thread(index: Dim3, registers: tuple[Dim3, Dim3, Dim3], fault_address: int) -> Thread:
    block_idx, block_dim, grid_dim = registers
    lane = ((index.z * block_dim.y + index.y) * block_dim.x + index.x) & 31
    return Thread(index, block_idx, block_dim, grid_dim, lane, 32, fault_address)


def _run_blocks(first: int, last: int, fault: Any, grid: Any, block: Any, args: Any) -> None:
    # The masks change no value. They tell LLVM that indices are small and not negative.
    grid_dim = Dim3(grid[0] & 0x7FFFFFFF, grid[1] & 0xFFFF, grid[2] & 0xFFFF)
    block_dim = Dim3(block[0] & 0x7FF, block[1] & 0x7FF, block[2] & 0x7F)
    address: Any = np.int64(fault.ctypes.data)
    # Counted up like an odometer: dividing for each block would cost as much as a vectorised block's work.
    row, next_x = divmod(first, grid_dim.x)
    next_z, next_y = divmod(row, grid_dim.y)
    for _ in range(first, last):
        block_idx = Dim3(next_x & 0x7FFFFFFF, next_y & 0xFFFF, next_z & 0xFFFF)
        next_x += 1
        if next_x == grid_dim.x:
            next_x, next_y = 0, next_y + 1
            if next_y == grid_dim.y:
                next_y, next_z = 0, next_z + 1
        registers, start = (block_idx, block_dim, grid_dim), block_idx.x * block_dim.x
        elementwise = all_reach(args, start + block_dim.x)
        for z in range(block_dim.z):
            for y in range(block_dim.y):
                # The same loop twice. In the first, `if i < x.size` and the checks on `x[i]` fold away,
                # which lets LLVM vectorise an elementwise kernel. Every other index is still checked.
                if elementwise:
                    for x in range(block_dim.x):
                        promise_inside(args, start + x)
                        expect_none(_KERNEL(_thread(Dim3(x, y, z), registers, address), *args))
                else:
                    for x in range(block_dim.x):
                        expect_none(_KERNEL(_thread(Dim3(x, y, z), registers, address), *args))


class CompiledKernel:
    def __init__(self, kernel: Any) -> None:
        self.name: str = kernel.py_func.__name__
        self.parameters = kernel.py_func.__code__.co_varnames[: kernel.py_func.__code__.co_argcount]
        body = translate(kernel)
        driver = rebind(_run_blocks, lambda value: body if value is _KERNEL else value)
        driver.__qualname__ = f"blocks_of_{self.name}"
        self.run_blocks = njit(driver, nogil=True, error_model="numpy", no_cfunc_wrapper=True, **NO_ALLOCATOR)
        # A learner's kernel can change through any global, so only the library's are safe to cache.
        if (kernel.py_func.__module__ or "").startswith("labkit_kernels."):
            cache_on_disk(self.run_blocks, kernel.py_func.__module__)
        self.seconds_per_thread = 0.0

    def __call__(self, grid: geometry.Dim3, block: geometry.Dim3, args: Sequence[Any]) -> None:
        packed, paces = tuple(args), []

        def run(first: int, last: int) -> None:
            fault, start = np.empty(FAULT_FIELDS, np.int64), time.perf_counter()
            try:
                self.run_blocks(first, last, fault, grid, block, packed)
            except OutOfRange as error:
                raise IndexError(describe_fault(self.name, error.args[0], fault)) from None
            except NumbaError as error:
                raise TypeError(explain(self.name, self.parameters, packed, error)) from None
            paces.append((time.perf_counter() - start) / max(last - first, 1))

        blocks, block_size = math.prod(grid), math.prod(block)
        if not self.seconds_per_thread:
            run(0, 0)  # Compile on this thread.
            paces.clear()
        run_ranges(run, blocks, (self.seconds_per_thread or _FIRST_GUESS_SECONDS) * blocks * block_size)
        # The quickest range, not the whole launch: on a busy machine, waiting for a core would pass for work,
        # and even tiny launches would go on being shared.
        self.seconds_per_thread = max(min(paces) / block_size, 1e-12)
