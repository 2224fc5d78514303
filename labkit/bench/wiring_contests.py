"""What `labkit.op` costs: its vmap rule against a kernel folded by hand, and a call against a bare launch."""

# mypy: allow-untyped-defs

from collections.abc import Callable, Iterator

import numpy as np
import torch
from numba import cuda
from torch import Tensor

from labkit import ops
from labkit.bench.contest import LABKIT, Contest, Entry, Setup, total_bytes
from labkit.bench.derivative_contests import lookup
from labkit.runtime import launch
from labkit.wiring import covering
from labkit.workloads.encoders import encoder_parameters
from labkit.workloads.lookup import locate
from labkit_kernels import encode, pair_energy, piecewise, segment_reduce


@cuda.jit
def _folded(tables, x, out):
    i, b = cuda.grid(1), cuda.blockIdx.y
    if i < x.size:
        left, weight = locate(x[i], tables.shape[1])
        out[b, i] = (1 - weight) * tables[b, left] + weight * tables[b, left + 1]


class _FoldedByHand(torch.autograd.Function):
    """The rule that lesson 2 writes, for a batch of tables."""

    @staticmethod
    def forward(tables, x):
        out = x.new_empty(len(tables), len(x))
        blocks, threads = covering(len(x))
        launch(_folded, (blocks, len(tables)), threads, tables, x, out)
        return out

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def vmap(info, in_dims, tables, x):
        return _FoldedByHand.apply(tables.movedim(in_dims[0], 0), x), 0


def generated_rule(setup: Setup) -> Iterator[Contest]:
    for models, points in [(64, setup.past_cache(2**16)), (4096, setup.past_cache(2**8))]:
        tables, x = torch.randn(models, 256, device=setup.device), torch.rand(points, device=setup.device)
        count = models * points
        name = f"op under vmap, {models:,} tables, {count:,} lookups"
        contest = Contest(name, count, "lookups", least_bytes=total_bytes(tables, x) + 4 * count)
        contest.add(LABKIT, torch.vmap(lookup, (0, None)), tables, x)
        yield contest.add("folded by hand", torch.vmap(_FoldedByHand.apply, (0, None)), tables, x)


def _against_launch(
    name: str, call: tuple, kernel: Callable, args: tuple, result: Callable[[], Tensor]
) -> Contest:
    """The baseline launches the op's own CUDA kernel into an output that is already there."""
    contest = Contest(f"{name}, one call on 4 elements", 4, "elements").add(LABKIT, *call)
    contest.entries["bare launch"] = Entry(lambda: launch(kernel, 1, 32, *args), lambda _: result())
    return contest


def small_calls(setup: Setup) -> Iterator[Contest]:
    with setup.device:
        (table, x, out), points, knots = torch.rand(3, 4), 2 * torch.eye(4, 3), torch.arange(4.0)[None]
        labels, offsets, pair = torch.zeros(4, dtype=torch.int64), torch.tensor([0, 1, 4]), torch.zeros(2)
        encoder = points / 4, *encoder_parameters(1, 1, 4)
    yield _against_launch("a user's op", (lookup, table, x), lookup.kernel, (table, x, out), lambda: out)
    args = *encoder, True, out[None]
    yield _against_launch("encode", (ops.encode, *encoder), encode.encode, args, lambda: out[:, None])
    args = x, labels, knots, table[None]
    yield _against_launch("piecewise", (ops.piecewise, *args), piecewise.piecewise, (*args, out), lambda: out)
    # This kernel adds to its output, so the result is that of one more launch on zeros.
    args = points, offsets, np.float32(1), np.float32(1), pair

    def energies() -> Tensor:
        launch(pair_energy.pair_energy, 1, 32, *args[:-1], pair.zero_())
        return pair

    yield _against_launch(
        "pair_energy", (ops.pair_energy, points, offsets), pair_energy.pair_energy, args, energies
    )
    call, sums = (ops.segment_reduce, x[:, None], offsets), pair[:, None]
    kernel = segment_reduce.segment_reduce
    yield _against_launch("segment_reduce", call, kernel, (*call[1:], segment_reduce.SUM, sums), lambda: sums)
