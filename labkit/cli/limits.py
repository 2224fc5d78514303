"""The machine's limits, found without importing torch."""

import functools
import importlib.util
import os
from types import ModuleType

import psutil

from labkit.cli.shipped import PACKAGE


@functools.cache
def machine() -> ModuleType:
    """`labkit.runtime.machine` alone. Its package loads torch, which a Jupyter server should not hold."""
    spec = importlib.util.spec_from_file_location("labkit_machine", PACKAGE / "runtime" / "machine.py")
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def thread_settings() -> dict[str, str]:
    """The environment that keeps torch within a container's CPU limit. The user's own setting wins.

    Left alone, torch starts a thread for each of the host's physical cores.
    """
    cores = machine().usable_cores()
    if os.environ.get("OMP_NUM_THREADS") or cores >= (psutil.cpu_count(logical=False) or cores + 1):
        return {}
    return {"OMP_NUM_THREADS": str(cores)}
