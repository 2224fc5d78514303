"""What this process may use: cores and memory, within a container's limits."""

import functools
import math
import os
import platform
import subprocess
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")


def _words(name: str) -> list[str]:
    try:
        return (CGROUP / name).read_text().split()
    except OSError:
        return []


def _number(words: list[str]) -> float | None:
    """The first word as a positive number. "max", -1 and a missing file all mean no limit."""
    try:
        return float(words[0]) if float(words[0]) > 0 else None
    except (IndexError, ValueError):
        return None


@functools.cache
def usable_cores() -> int:
    """Cores after affinity, a cgroup quota (which torch and numba ignore) and JupyterHub's CPU_LIMIT."""
    limits: list[float | None] = [os.cpu_count() or 1, _number([os.environ.get("CPU_LIMIT", "")])]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for words in (_words("cpu.max"), _words("cpu/cpu.cfs_quota_us") + _words("cpu/cpu.cfs_period_us")):
        quota, period = _number(words), _number(words[1:])
        if quota and period:
            limits.append(quota / period)
    return max(1, math.ceil(min(limit for limit in limits if limit)))


def available_memory() -> int:
    """Bytes that can still be allocated before swapping, or before a container kills the process."""
    room = [float(psutil.virtual_memory().available)]
    for limit_file, stat_file, key in (
        ("memory.max", "memory.stat", "anon"),
        ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
    ):
        if limit := _number(_words(limit_file)):
            # Page cache is given back under pressure, so only anonymous memory counts as used.
            stat = _words(stat_file)
            room.append(limit - (float(stat[stat.index(key) + 1]) if key in stat else 0))
    if limit := _number([os.environ.get("MEM_LIMIT", "")]):
        room.append(limit - psutil.Process().memory_info().rss)
    return max(0, int(min(room)))


@functools.cache
def cpu_name() -> str:
    try:
        if platform.system() == "Darwin":
            return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    except (OSError, subprocess.SubprocessError):
        pass
    return platform.processor() or platform.machine()
