"""Threads, machine limits, the disk cache, and the numba internals that the runtime leans on."""

import gc
import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from llvmlite import binding as llvm
from numba import cuda, njit

from labkit import cpu_backend, launch, ops
from labkit.base import machine
from labkit.base.disk_cache import DiskCache
from labkit.base.numba_internals import functions
from labkit.base.numba_internals.caching import cache_folder
from labkit.kernel import cuda_path
from labkit.runtime import jobs, tuned, workers
from labkit.runtime.cpu import building
from labkit.runtime.cpu.machine_code import Module


@pytest.fixture(params=["openmp", "python threads"])
def pool(request, monkeypatch):
    monkeypatch.setattr(workers, "worker_count", lambda: 2)
    if request.param == "python threads":
        monkeypatch.setattr(workers, "_openmp_parallel", lambda: None)


@pytest.mark.parametrize("count", [1, 2, 7, 1000])
@pytest.mark.parametrize("seconds", [0, 5e-4, 100])
def test_ranges_cover_every_job_once(pool, count, seconds):
    seen = []
    workers.run_ranges(lambda first, last: seen.extend(range(first, last)), count, seconds)
    assert sorted(seen) == list(range(count))


def test_an_interrupt_in_a_worker_reaches_the_caller(pool):
    def run(first, last):
        if first <= 50 < last:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        workers.run_ranges(run, 100, 1.0)


@pytest.mark.parametrize(
    ("files", "cores", "memory"),
    [
        ({"cpu.max": "150000 100000", "memory.max": "3000", "memory.stat": "anon 1000\nfile 1500"}, 2, 2000),
        (
            {
                "cpu/cpu.cfs_quota_us": "50000",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "700",
            },
            1,
            700,
        ),
        ({"cpu.max": "max 100000", "memory.max": "max", "cpu/cpu.cfs_quota_us": "-1"}, 8, 10**6),
    ],
)
def test_container_limits(tmp_path, monkeypatch, files, cores, memory):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    monkeypatch.setattr(
        machine, "os", mock.Mock(spec=["cpu_count", "environ"], cpu_count=lambda: 8, environ={})
    )
    monkeypatch.setattr(machine.psutil, "virtual_memory", lambda: mock.Mock(available=10**6))
    assert (machine.usable_cores.__wrapped__(), machine.available_memory()) == (cores, memory)


def test_numba_internals():
    @cuda.jit(device=True, fastmath=True)
    def first(x):
        return x[0]

    function = functions.python_function(first)
    assert function([5]) == 5 and functions.python_function(function) is None
    assert functions.jit_option(first, "device") and functions.jit_option(first, "fastmath")
    assert [cuda_path(v) for v in (cuda, cuda.grid, cuda.atomic.add, torch)] == [
        "cuda",
        "cuda.grid",
        "cuda.atomic.add",
        None,
    ]


def test_no_folder_is_writable():
    with mock.patch("tempfile.TemporaryFile", side_effect=PermissionError):
        assert cache_folder() is None
        kernel = tuned(njit(lambda x: x + 1))
    assert kernel(1) == 2 and kernel.stats.cache_path is None


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:-1] + b"?"])
def test_a_damaged_cache_file_is_as_good_as_absent(tmp_path, damage):
    cache = DiskCache(tmp_path, "new")
    cache.save("key", ["code", "cell 1"], ["cell 1"])
    (path,) = tmp_path.iterdir()
    assert cache.load("key", ["cell 2"]) == ["code", "cell 2"]
    assert cache.load("other") is DiskCache(tmp_path, "old").load("key") is None
    path.write_bytes(damage(path.read_bytes()))
    assert cache.load("key") is None


def test_the_cache_drops_what_was_used_longest_ago(tmp_path, monkeypatch):
    monkeypatch.setattr("labkit.base.disk_cache.MAX_BYTES", 2500)
    cache = DiskCache(tmp_path, "")
    for key in "ab":
        cache.save(key, bytes(1000))
    for path in tmp_path.iterdir():
        os.utime(path, (0, 0))
    cache.load("a")
    cache.save("c", bytes(1000))
    assert [cache.load(key) is not None for key in "abc"] == [True, False, True]
    DiskCache(tmp_path / "gone", "").save("key", "code")


@pytest.mark.slow
def test_a_second_process_compiles_nothing():
    script = """
import torch, labkit
from labkit.base.numba_internals.njit import Pipeline
from labkit.runtime.cpu import building
Pipeline.compile_extra = building.compile_kernel = None
for backend in ("tuned", "source"):
    with labkit.cpu_backend(backend):
        assert labkit.ops.segment_reduce(torch.ones(3), torch.tensor([0, 3])).item() == 3
"""
    for backend in ("tuned", "source"):
        with cpu_backend(backend):
            ops.segment_reduce(torch.ones(3), torch.tensor([0, 3]))
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("is_tuned", [True, False])
def test_a_kernel_is_compiled_again_only_if_its_cache_file_is_damaged(tmp_path, monkeypatch, is_tuned):
    for module in (jobs, building):
        monkeypatch.setattr(module, "disk_cache", lambda: DiskCache(tmp_path, ""))
    monkeypatch.setattr(building, "_key", lambda arg: object())  # Nothing is found in memory.

    def compiles():
        def bump(x):
            x[0] += 1

        x = np.zeros(1)
        with mock.patch.object(DiskCache, "save", autospec=True, side_effect=DiskCache.save) as save:
            tuned(njit(bump))(x) if is_tuned else launch(cuda.jit(bump), 1, 1, x)
        assert x == 1
        return save.called

    assert (compiles(), compiles()) == (True, False)
    (path,) = tmp_path.iterdir()
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2] + bytes(64) + data[len(data) // 2 + 64 :][::-1])
    assert (compiles(), compiles()) == (True, False)


def test_a_module_in_a_cycle_is_freed_before_its_context(monkeypatch):
    freed = []
    for kind in (llvm.ModuleRef, llvm.context.ContextRef):
        monkeypatch.setattr(kind, "_dispose", lambda self, kind=kind: freed.append(kind))
    gc.collect()
    freed.clear()
    module = Module(0)
    module.link([""])
    module.itself = module
    del module
    gc.collect()
    assert freed == [llvm.ModuleRef, llvm.context.ContextRef]
