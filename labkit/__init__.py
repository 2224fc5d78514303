"""Custom kernels under torch.vmap: run them anywhere, batch them, check them and measure them."""

import importlib
from typing import Any

__version__ = "0.3.0"

# Names load on first use, so that `labkit doctor` can explain a broken torch or numba
# and a training script never imports the plotting stack.
_HOMES = {
    "launch": "runtime",
    "count_launches": "runtime",
    "cpu_backend": "runtime",
    "emulate_gpu": "runtime.emulation",
    "op": "wiring",
    "switch": "batching",
    "ragged_vmap": "batching",
    "chunked_vmap": "batching",
    "map_blocks": "batching",
    "offsets_from": "batching",
    "offsets_from_lengths": "batching",
    "lengths_from": "batching",
    "batch_index_from": "batching",
    "to_jagged": "batching",
    "from_jagged": "batching",
    "measure": "measuring",
    "sweep": "widgets",
    "plot_benchmarks": "widgets.benchmarks",
    "check": "checking",
    "trace": "inspecting",
    "inspect_kernel": "inspecting",
}
__all__ = ["ops", *_HOMES]


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module("labkit.ops")
    if name not in _HOMES:
        raise AttributeError(f"module 'labkit' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"labkit.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
