"""Ctrl-C stops any kernel, and kernels run from threads and forked processes."""

import gc
import math
import multiprocessing
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numba import cuda

from labkit import cpu_backend, launch
from labkit.runtime import workers
from labkit.runtime.cpu.building import build_for
from tests.runtime.test_cooperation import TILE, tiled_matmul

pytestmark = pytest.mark.slow


@cuda.jit(device=True)
def branching(depth):
    return 1.0 if depth == 0 else branching(depth - 1) * 0.5 + branching(depth - 1) * 0.25


WHILE, LAST_BLOCK, LONG_RANGE, SHORT_RANGES, RECURSION, MANY_BLOCKS = range(6)


@cuda.jit
def endless(started, way, n):
    started[0], value = 1, 0.0
    if way == WHILE:
        while n: pass  # fmt: skip  # noqa: E701
    elif way == LAST_BLOCK:
        while n and cuda.blockIdx.x == cuda.gridDim.x - 1:
            value += 1
    elif way == LONG_RANGE:
        for k in range(n):
            value = value * 0.5 + k
    elif way == SHORT_RANGES:
        for _ in range(n):
            for _ in range(n):
                for k in range(n):
                    value = math.sin(value + k)
    elif way == RECURSION:
        value = branching(n)
    started[1] = value


@cuda.jit
def endless_barriers(started, n):
    started[0] = 1
    while n:
        cuda.syncthreads()


@cuda.jit
def endless_grid_syncs(started, n):
    started[0] = 1
    while n:
        cuda.cg.this_grid().sync()


def interrupted(kernel, blocks, threads, *args):
    """Launch, press Ctrl-C once the kernel runs, and give the CPU seconds used after that."""
    started, pressed = np.zeros(2), []

    def press():
        while not started[0]:
            time.sleep(0.005)
        time.sleep(0.05)
        pressed.append(time.process_time())
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    presser = threading.Thread(target=press, daemon=True)
    try:
        with pytest.raises(KeyboardInterrupt):
            presser.start()
            launch(kernel, blocks, threads, started, *args)
    finally:
        signal.signal(signal.SIGINT, handler)
    presser.join()
    return time.process_time() - pressed[0]


@pytest.mark.parametrize("pool", ["openmp", "python threads"])
@pytest.mark.parametrize(
    ("way", "blocks", "n"),
    [
        (WHILE, 1, 1),
        (LAST_BLOCK, 2**14, 1),
        (LONG_RANGE, 2**14, 2**62),
        (SHORT_RANGES, 1, 1000),
        (RECURSION, 1, 60),
        (MANY_BLOCKS, (2**31 - 1, 1000), 0),
    ],
)
def test_ctrl_c_stops_a_launch_that_follows_a_cheap_one(monkeypatch, pool, way, blocks, n):
    monkeypatch.setattr(workers, "worker_count", lambda: 2)
    if pool == "python threads":
        monkeypatch.setattr(workers, "_openmp_parallel", lambda: None)
    launch(endless, 1, 256, np.zeros(2), way, 0)
    assert interrupted(endless, blocks, 256, way, n) < 4  # Two seconds, on two cores.
    launch(endless, 1, 1, out := np.zeros(2), RECURSION, 1)
    assert out[1] == 0.75


@pytest.mark.parametrize(
    ("kernel", "backend"),
    [(endless_barriers, "source"), (endless_grid_syncs, "source"), (endless_barriers, "simulator")],
)
def test_ctrl_c_stops_threads_that_wait_and_leaves_none_behind(kernel, backend):
    before = set(threading.enumerate())
    with cpu_backend(backend):
        assert interrupted(kernel, 4, 16, 1) < 4
        launch(kernel, 1, 2, started := np.zeros(2), 0)
    assert started[0] == 1 and set(threading.enumerate()) <= before


def test_an_error_in_one_block_stops_an_endless_other(monkeypatch):
    @cuda.jit
    def one_fails(flag):
        if cuda.blockIdx.x == cuda.gridDim.x - 1:
            flag[1] = 0
        while cuda.blockIdx.x == 0:
            pass

    monkeypatch.setattr(workers, "worker_count", lambda: 2)
    with pytest.raises(IndexError):
        launch(one_fails, 1000, 1000, np.zeros(1))


def matmul_is_right(seed):
    a, b = np.random.default_rng(seed).integers(9, size=(2, 64, 64)).astype(np.float32)
    launch(tiled_matmul, (8, 8), (TILE, TILE), a, b, c := np.empty_like(a))
    return bool((c == a @ b).all())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_launches_from_threads_and_from_a_forked_process():
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(matmul_is_right, range(40)))
    with multiprocessing.get_context("fork").Pool(1) as processes:
        assert processes.apply_async(matmul_is_right, [0]).get(300)


def test_a_kernels_machine_code_goes_when_the_kernel_does():
    @cuda.jit
    def short_lived(x):
        x[0] = branching(1)

    launch(short_lived, 1, 1, x := np.zeros(1))
    build = weakref.ref(build_for(short_lived.labkit_reading, (x,), (1, 1, 1)))
    del short_lived
    gc.collect()
    assert build() is None
