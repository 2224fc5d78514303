"""What `labkit.op` costs: its vmap rule against a kernel folded by hand, and a call against a bare launch."""

# mypy: allow-untyped-defs

from collections.abc import Iterator

import numpy as np
import torch
from numba import cuda
from torch import Tensor

from labkit.bench.contest import LABKIT, Contest, Setup, total_bytes
from labkit.runtime import launch
from labkit.wiring import covering, op


@op(outputs=lambda table, x: torch.empty_like(x))
@cuda.jit
def _lookup(table, x, out):
    i = cuda.grid(1)
    if i < x.size:
        position = x[i] * np.float32(table.size - 1)
        left = min(max(int(position), 0), table.size - 2)
        out[i] = table[left] + (position - np.float32(left)) * (table[left + 1] - table[left])


@cuda.jit
def _folded(tables, x, out):
    i, b = cuda.grid(1), cuda.blockIdx.y
    if i < x.size:
        position = x[i] * np.float32(tables.shape[1] - 1)
        left = min(max(int(position), 0), tables.shape[1] - 2)
        out[b, i] = tables[b, left] + (position - np.float32(left)) * (tables[b, left + 1] - tables[b, left])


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
        contest.add(LABKIT, torch.vmap(_lookup, (0, None)), tables, x)
        yield contest.add("folded by hand", torch.vmap(_FoldedByHand.apply, (0, None)), tables, x)


def _launched(table: Tensor, x: Tensor, out: Tensor) -> Tensor:
    launch(_lookup.kernel, 1, 32, table, x, out)
    return out


def small_call(setup: Setup) -> Iterator[Contest]:
    table, x, out = torch.rand(3, 4, device=setup.device)
    contest = Contest("op, one call on 4 elements", 4, "elements").add(LABKIT, _lookup, table, x)
    yield contest.add("bare launch", _launched, table, x, out)


GROUPS = {"op": [generated_rule, small_call]}
