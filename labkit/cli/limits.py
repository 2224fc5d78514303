"""Keeping torch within the machine's limits, without importing it."""

import os

import psutil

from labkit.base import machine


def thread_settings() -> dict[str, str]:
    """The environment that keeps torch within a container's CPU limit. The user's own setting wins.

    Left alone, torch starts a thread for each of the host's physical cores.
    """
    cores = machine.usable_cores()
    if os.environ.get("OMP_NUM_THREADS") or cores >= (psutil.cpu_count(logical=False) or cores + 1):
        return {}
    return {"OMP_NUM_THREADS": str(cores)}
