"""What a warp's way of running shows on the clock: coalescing, divergence, and a batch under vmap."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from numba import cuda, float32
from torch import Tensor

from labkit.bench.contest import LABKIT, Contest, Entry, Setup
from labkit.bench.launch_contests import after_launch
from labkit.bench.launch_kernels import multiply_add
from labkit.bench.race_kernels import gelu
from labkit.wiring import covering, op
from labkit_kernels.annotations import Floats, Integers


@cuda.jit
def _along_rows(matrix: Floats, out: Floats) -> None:
    column, row = cuda.grid(2)
    out[row, column] = matrix[row, column] + matrix[row, column]


@cuda.jit
def _down_columns(matrix: Floats, out: Floats) -> None:
    row, column = cuda.grid(2)
    out[row, column] = matrix[row, column] + matrix[row, column]


def coalescing(setup: Setup) -> Iterator[Contest]:
    # With a power of two in a row, a column's elements would also fight over one cache set.
    rows, columns = 32 * setup.past_cache(32), 32 * 33
    matrix, out, other_out = torch.rand(3, rows, columns, device=setup.device)
    contest = Contest(
        f"coalesced access, {rows:,} x {columns:,}", out.numel(), "elements", least_bytes=2 * out.nbytes
    )
    contest.add(LABKIT, after_launch, _along_rows, (columns // 32, rows // 8), (32, 8), matrix, out)
    yield contest.add(
        "strided", after_launch, _down_columns, (rows // 32, columns // 8), (32, 8), matrix, other_out
    )


@cuda.jit
def _four_ways(ways: Integers, x: Floats, out: Floats) -> None:
    i = cuda.grid(1)
    way, value = ways[i], x[i]
    for _ in range(4):
        if way == 0:
            value = math.exp(-value)
        elif way == 1:
            value = math.log(value + float32(2))
        elif way == 2:
            value = math.tanh(value)
        else:
            value = math.cos(value)
    out[i] = value


def divergence(setup: Setup) -> Iterator[Contest]:
    count = setup.past_cache(2**20)
    x, out, other_out = torch.rand(3, count, device=setup.device)
    ways = torch.randint(4, (count,), dtype=torch.int32, device=setup.device)
    order, launched = ways.argsort(), (_four_ways, *covering(count))
    contest = Contest(f"uniform branches, 4 ways, {count:,} threads", count, "threads")
    contest.add(LABKIT, after_launch, *launched, ways[order], x[order], out)
    contest.entries["divergent"] = Entry(
        lambda: after_launch(*launched, ways, x, other_out), lambda found: found[order]
    )
    yield contest


def _like_first(x: Tensor, *others: Tensor) -> Tensor:
    return torch.empty_like(x)


def batches(setup: Setup) -> Iterator[Contest]:
    count = setup.past_cache(2**22)
    for kernel, inputs in (multiply_add, 2), (gelu, 1):
        call, whole = op(outputs=_like_first)(kernel), torch.rand(inputs, count, device=setup.device)
        for length in 2**14, 2**8:
            name = f"{kernel.__name__} under vmap, {count // length:,} samples of {length:,}"
            contest = Contest(name, count, "elements", least_bytes=4 * count * (inputs + 1))
            contest.add(LABKIT, torch.vmap(call), *whole.view(inputs, -1, length))
            contest.entries["one plain launch"] = Entry(
                partial(call, *whole), partial(torch.reshape, shape=(-1, length))
            )
            yield contest
