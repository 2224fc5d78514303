"""The pretend device, with its context, streams and events. All work is done before its call returns."""

import time
from contextlib import AbstractContextManager, nullcontext
from typing import NoReturn

import numpy as np
import psutil
from numba import cuda

from labkit.base.numba_internals.device_arrays import HostPointer
from labkit.base.numba_internals.driver import Stream
from labkit.runtime.geometry import MAX_BLOCKS, MAX_SHARED_BYTES, MAX_THREADS, MAX_THREADS_PER_BLOCK


class _Name(str):
    def decode(self, encoding: str = "utf-8") -> str:
        """Older numbas give bytes, so older tutorials decode the name."""
        return str(self)


class Device(nullcontext):
    """The limits are those of `launch`. The name keeps a timing from passing for a GPU's."""

    id = 0
    name = _Name("CPU (emulated by labkit, not a GPU)")
    uuid = "none"
    compute_capability = COMPUTE_CAPABILITY = (8, 0)
    supports_float16, supports_bfloat16, supports_fp8 = True, False, False

    WARP_SIZE = 32
    MAX_THREADS_PER_BLOCK = MAX_THREADS_PER_BLOCK
    MAX_BLOCK_DIM_X, MAX_BLOCK_DIM_Y, MAX_BLOCK_DIM_Z = MAX_THREADS
    MAX_GRID_DIM_X, MAX_GRID_DIM_Y, MAX_GRID_DIM_Z = MAX_BLOCKS
    MAX_SHARED_MEMORY_PER_BLOCK = MAX_SHARED_BYTES
    MAX_REGISTERS_PER_BLOCK = TOTAL_CONSTANT_MEMORY = 64 * 1024
    MAX_THREADS_PER_MULTI_PROCESSOR = MAX_THREADS_PER_MULTIPROCESSOR = 2048
    MULTIPROCESSOR_COUNT = 8  # Fixed, so that a grid sized from it is the same on every machine.
    COOPERATIVE_LAUNCH = CAN_MAP_HOST_MEMORY = MANAGED_MEMORY = UNIFIED_ADDRESSING = 1
    ASYNC_ENGINE_COUNT = CONCURRENT_KERNELS = KERNEL_EXEC_TIMEOUT = TCC_DRIVER = 0
    PCI_BUS_ID = PCI_DEVICE_ID = 0
    SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO = 2

    def reset(self) -> None:
        pass

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"The emulated device has no {name}: that needs a GPU.")

    def __repr__(self) -> str:
        return f"<CUDA device 0 {self.name!r}>"


class Event:
    def __init__(self) -> None:
        self._seconds: float | None = None

    def record(self, stream: Stream | int = 0) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, evtend: "Event") -> float:
        """Milliseconds on the CPU's clock."""
        if self._seconds is None or evtend._seconds is None:
            raise RuntimeError("Call record() on both events before asking for the time between them.")
        return 1e3 * (evtend._seconds - self._seconds)

    def query(self) -> bool:
        return True

    def wait(self, stream: Stream | int = 0) -> None:
        pass

    synchronize = wait


class Context:
    """What `cuda.current_context()` gives. numba's host functions get all their resources from it."""

    def __init__(self) -> None:
        self.device = Device()
        self.deallocations: list[object] = []  # Scripts clear this to free memory.

    def select(self, devnum: int | None) -> "Context":
        if devnum:
            raise IndexError(f"The emulated GPU is device 0, and there is no device {devnum}.")
        return self

    def memalloc(self, bytesize: int) -> HostPointer:
        return HostPointer.of(np.zeros(bytesize, np.uint8))

    def memhostalloc(self, bytesize: int, **options: bool) -> np.ndarray:
        return np.zeros(bytesize, np.uint8)

    memallocmanaged = memhostalloc

    def mempin(self, owner: object, pointer: int, size: int, mapped: bool = False) -> HostPointer:
        return HostPointer(pointer, size, owner)

    def get_memory_info(self) -> tuple[int, int]:
        host = psutil.virtual_memory()
        return cuda.MemoryInfo(free=host.available, total=host.total)

    def create_stream(self, handle: int = 0) -> Stream:
        return Stream()

    create_external_stream = get_default_stream = create_stream
    get_legacy_default_stream = get_per_thread_default_stream = create_stream

    def create_event(self, timing: bool = True) -> Event:
        return Event()

    def defer_cleanup(self) -> AbstractContextManager:
        return nullcontext()

    def synchronize(self) -> None:
        pass

    reset = synchronize

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"The emulated context has no {name}: that needs a GPU.")
