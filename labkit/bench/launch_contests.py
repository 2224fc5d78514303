"""What `launch` costs on a CPU: against a hand-written parallel loop, the simulator, and per call."""

from collections.abc import Iterator
from typing import Any

import numba
import torch
from numba import cuda
from torch import Tensor

from labkit.bench.contest import EAGER, LABKIT, Contest, Setup
from labkit.runtime import cpu_backend, launch

SIMULATOR = "simulator"


@cuda.jit
def _multiply_add(x: Any, y: Any, out: Any) -> None:
    i = cuda.grid(1)
    if i < out.size:
        out[i] = x[i] * y[i] + x[i]


@numba.njit(parallel=True)
def _multiply_add_by_hand(x: Any, y: Any, out: Any) -> Any:
    for i in numba.prange(out.size):
        out[i] = x[i] * y[i] + x[i]
    return out


def _launched(x: Tensor, y: Tensor, out: Tensor) -> Tensor:
    launch(_multiply_add, (x.numel() + 255) // 256, 256, x, y, out)
    return out


def _simulated(x: Tensor, y: Tensor, out: Tensor) -> Tensor:
    with cpu_backend("simulator"):
        return _launched(x, y, out)


def _start(setup: Setup, name: str, count: int) -> tuple[Contest, list[Tensor]]:
    x, y, own_out, peer_out = (torch.rand(count, device=setup.device) for _ in range(4))
    contest = Contest(f"launch, {name}, {count:,} elements", count, "elements", least_bytes=3 * x.nbytes)
    return contest.add(LABKIT, _launched, x, y, own_out), [x, y, peer_out]


def elementwise(setup: Setup) -> Iterator[Contest]:
    contest, args = _start(setup, "one call's overhead", 32)
    yield contest.add(EAGER, lambda x, y, out: torch.addcmul(x, x, y, out=out), *args)
    if setup.device.type == "cpu":
        for name, count in [("in cache", 2**20), ("from memory", 2**25)]:
            contest, args = _start(setup, name, setup.sized(count))
            numba.set_num_threads(min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS))
            yield contest.add("prange by hand", _multiply_add_by_hand, *(tensor.numpy() for tensor in args))
        contest, args = _start(setup, "against the simulator", setup.sized(2048))
        yield contest.add(SIMULATOR, _simulated, *args)


GROUPS = {"launch": [elementwise]}
