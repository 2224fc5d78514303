"""What `launch` costs: for each call, and against hand-written parallel loops and the simulator."""

from collections.abc import Callable, Iterator
from typing import Any

import numba
import torch
from torch import Tensor

from labkit.bench import launch_kernels as kernels
from labkit.bench.contest import EAGER, LABKIT, Contest, Setup
from labkit.bench.cooperating_ops import soft_dtw
from labkit.runtime import cpu_backend, launch
from labkit.wiring import covering

SIMULATOR = "simulator"
Size = int | tuple[int, ...]


def after_launch(kernel: Callable[..., None], blocks: Size, threads: Size, *args: Tensor) -> Tensor:
    launch(kernel, blocks, threads, *args)
    return args[-1]


def _in_simulator(*launched: Any) -> Tensor:
    with cpu_backend("simulator"):
        return after_launch(*launched)


def _add_by_hand(contest: Contest, loop: Callable[..., object], *args: Tensor) -> Contest:
    numba.set_num_threads(min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS))
    return contest.add("prange by hand", loop, *(tensor.numpy() for tensor in args))


def elementwise(setup: Setup) -> Iterator[Contest]:
    def start(name: str, count: int) -> tuple[Contest, list[Tensor]]:
        x, y, own_out, peer_out = (torch.rand(count, device=setup.device) for _ in range(4))
        contest = Contest(f"launch, {name}, {count:,} elements", count, "elements", least_bytes=3 * x.nbytes)
        contest.add(LABKIT, after_launch, kernels.multiply_add, *covering(count), x, y, own_out)
        return contest, [x, y, peer_out]

    def eager(x: Tensor, y: Tensor, out: Tensor) -> Tensor:
        return torch.addcmul(x, x, y, out=out)

    contest, args = start("one call's overhead", 32)
    yield contest.add(EAGER, eager, *args)
    if setup.device.type != "cpu":
        contest, args = start("from memory", setup.past_cache(2**22))
        yield contest.add(EAGER, eager, *args)
        return
    for name, count in [("in cache", 2**20), ("from memory", 2**25)]:
        contest, args = start(name, setup.sized(count))
        yield _add_by_hand(contest, kernels.multiply_add_by_hand, *args)
    contest, args = start("against the simulator", setup.sized(2048))
    yield contest.add(SIMULATOR, _in_simulator, kernels.multiply_add, *covering(contest.items), *args)


def _matmul(setup: Setup, rows: int, inner: int, note: str = "") -> tuple[Contest, list[Any]]:
    """A contest with the tiled kernel entered, and the arguments of the same launch for a rival."""
    a, b = torch.rand(rows, inner, device=setup.device), torch.rand(inner, rows, device=setup.device)
    shape = [(rows // kernels.TILE,) * 2, (kernels.TILE,) * 2, a, b]
    contest = Contest(f"launch, tiled matmul{note}, {rows} x {inner} x {rows}", rows * rows, "threads")
    contest.add(LABKIT, after_launch, kernels.tiled_matmul, *shape, a.new_empty(rows, rows))
    return contest, [*shape, a.new_empty(rows, rows)]


def matmul(setup: Setup) -> Iterator[Contest]:
    size = kernels.TILE * setup.sized(16 if setup.device.type == "cpu" else 128)
    contest, rival = _matmul(setup, size, size)
    yield contest.add("plain kernel", after_launch, kernels.plain_matmul, *rival)
    if setup.device.type == "cpu":
        # One block of that launch, each thread with the same work: the simulator would need minutes for all.
        contest, rival = _matmul(setup, kernels.TILE, size, " against the simulator")
        yield contest.add(SIMULATOR, _in_simulator, kernels.tiled_matmul, *rival)


def reductions(setup: Setup) -> Iterator[Contest]:
    count = 8 * setup.past_cache(128)
    rows = torch.rand(count, 4096, device=setup.device)
    for name, kernel, blocks in ("block", kernels.block_sums, count), ("warp", kernels.warp_sums, count // 8):
        contest = Contest(f"launch, {name} reduction, {count:,} x 4,096", rows.numel(), "elements")
        contest.least_bytes, contest.tolerance = rows.nbytes, 1e-4
        contest.add(LABKIT, after_launch, kernel, blocks, kernels.BLOCK, rows, rows.new_empty(count))
        if setup.device.type == "cpu":
            yield _add_by_hand(contest, kernels.sums_by_hand, rows, torch.empty(count))
        else:
            yield contest.add(EAGER, torch.sum, rows, 1)


def wavefront(setup: Setup) -> Iterator[Contest]:
    if setup.device.type == "cpu":
        pairs, size = setup.sized(64), 128
        table = soft_dtw.outputs(costs := torch.rand(pairs, size, size))
        contest = Contest(f"launch, soft-DTW wavefront, {pairs} x {size} x {size}", costs.numel(), "cells")
        contest.add(LABKIT, after_launch, soft_dtw.kernel, pairs, size, costs, table.clone())
        yield _add_by_hand(contest, kernels.soft_dtw_by_hand, costs, table)
