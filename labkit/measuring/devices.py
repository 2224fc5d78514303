"""Which device a call runs on, its name, and how much it holds and moves."""

import functools
import re
from collections.abc import Callable, Iterable

import torch
from numba import cuda

from labkit.base.machine import available_memory, cpu_name, usable_cores
from labkit.base.numba_internals.gpu_use import watch_gpu_use
from labkit.base.trees import named_leaves
from labkit.measuring.gpu_activity import gpu_events
from labkit.measuring.tensors import tensors_used
from labkit.measuring.timing import time_call

# Larger than the last-level cache of most CPUs and GPUs.
BANDWIDTH_BUFFER_BYTES = 128 * 2**20


def device_of(*trees: object, gpus: Iterable[int] = ()) -> torch.device:
    """The CUDA device in `gpus`, or that of any tensor or device array in `trees`, or else the CPU."""
    devices = {tensor.device for tensor in tensors_used(trees)} - {torch.device("cpu")}
    devices |= {torch.device("cuda", index) for index in gpus}
    if not devices and any(_is_device_array(leaf) for _, leaf in named_leaves(trees)):
        return torch.device("cuda", int(cuda.get_current_device().id))
    if len(devices) > 1 or any(device.type != "cuda" for device in devices):
        raise ValueError(
            "Only calls on the CPU or on one CUDA device can be measured, but the tensors are on "
            f"{', '.join(sorted(map(str, devices)))}. Move them with .to(device)."
        )
    return devices.pop() if devices else torch.device("cpu")


def _is_device_array(value: object) -> bool:
    # An array of `emulate_gpu` has the interface too, but lives on the host.
    kind = type(value)
    return hasattr(kind, "__cuda_array_interface__") and not (
        issubclass(kind, torch.Tensor) or hasattr(kind, "labkit_array")
    )


def result_and_device(call: Callable[[], object], *inputs: object) -> tuple[object, torch.device]:
    """Call once, and see where it ran. A closure may work on a GPU with no input or result that says so."""
    results: list[object] = []
    with watch_gpu_use() as numbas:
        events = gpu_events(lambda: results.append(call()))
    gpus = numbas.devices | {event.device_index for event in events}
    return results[0], device_of(inputs, results, gpus=gpus)


def device_label(device: torch.device | str = "cpu") -> str:
    """The hardware's name, for a plot's title or a table's heading."""
    if (device := torch.device(device)).type == "cuda":
        has_cuda = torch.cuda.is_available()
        return f"GPU: {torch.cuda.get_device_name(device) if has_cuda else cuda.gpus[device.index or 0].name}"
    name = " ".join(re.sub(r"\((R|TM)\)|\b(CPU|Processor)\b|\d+-Core|@.*", "", cpu_name()).split())
    threads = min(torch.get_num_threads(), usable_cores())
    return f"CPU: {name}, {threads} thread{'s' * (threads > 1)}"


def free_memory(device: torch.device | str = "cpu") -> int:
    """Bytes that can still be allocated on `device`."""
    if torch.device(device).type != "cuda":
        return available_memory()
    if not torch.cuda.is_available():
        return cuda.current_context().get_memory_info().free
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def memory_bandwidth(device: torch.device | str = "cpu") -> float:
    """Bytes per second, read plus written, of a large copy. Measured once per device and thread count."""
    return _copy_bandwidth(torch.device(device), torch.get_num_threads())


@functools.cache
def _copy_bandwidth(device: torch.device, threads: int) -> float:
    count = min(BANDWIDTH_BUFFER_BYTES, free_memory(device) // 8) // 4
    source = torch.ones(count, dtype=torch.float32, device=device)
    target = source.clone()  # Its pages are in place before the first timed copy.
    timing = time_call(lambda: target.copy_(source), device, min_seconds=0.3)
    # Other work on the machine only slows a copy, so the fastest sample is nearest the hardware's limit.
    return 2 * source.nbytes / min(timing.samples)
