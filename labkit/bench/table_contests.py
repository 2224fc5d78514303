"""`piecewise` and `switch` against one flat search, and against the per-sample loop."""

from collections.abc import Iterator

import torch
from torch import Tensor

from labkit.batching import switch
from labkit.bench.contest import JAX, LABKIT, Contest, Setup, total_bytes
from labkit.ops import piecewise

LABELS, KNOTS = 16, 256
# Knots lie in [0, 1], so rows shifted by this much make one sorted list.
ROW_SPACING = 1.5
BRANCHES = [torch.sin, torch.cos, torch.tanh, torch.sigmoid, torch.exp, torch.square, torch.abs, torch.erf]


def table_inputs(setup: Setup, count: int) -> list[Tensor]:
    knots = (0.5 + torch.rand(LABELS, KNOTS)).cumsum(1)
    knots = knots / knots[:, -1:]
    values = torch.sin(6 * knots + torch.randn(LABELS, 1))
    return [t.to(setup.device) for t in (torch.rand(count), torch.randint(LABELS, (count,)), knots, values)]


def _flat_search(x: Tensor, labels: Tensor, knots: Tensor, values: Tensor, keys: Tensor) -> Tensor:
    found = torch.searchsorted(keys, x + labels * ROW_SPACING, right=True) - 1
    i = found.clamp(labels * KNOTS, labels * KNOTS + KNOTS - 2)
    left, right = knots.index_select(0, i), knots[1:].index_select(0, i)
    return values.index_select(0, i).lerp(values[1:].index_select(0, i), (x - left) / (right - left))


def against_search(setup: Setup) -> Iterator[Contest]:
    x, labels, knots, values = args = table_inputs(setup, setup.past_cache(2**20))
    keys = (knots + ROW_SPACING * torch.arange(LABELS, device=setup.device)[:, None]).flatten()
    name = f"piecewise, {len(x):,} samples, {LABELS} labels, {KNOTS} knots"
    contest = Contest(name, len(x), "samples", least_bytes=total_bytes(x, *args))
    contest.least_flops = (8 + 6) * len(x)  # Comparisons, then the line.
    contest.add(LABKIT, piecewise, *args)
    contest.add_torch(setup, _flat_search, x, labels, knots.flatten(), values.flatten(), keys)
    if setup.jax:
        contest.entries[JAX] = setup.jax.piecewise(x, labels, knots, values, keys, ROW_SPACING)
    yield contest


def _one_sample(x: Tensor, knots: Tensor, values: Tensor) -> Tensor:
    i = min(max(int(torch.searchsorted(knots, x, right=True)) - 1, 0), KNOTS - 2)
    left = knots[i]
    return values[i].lerp(values[i + 1], (x - left) / (knots[i + 1] - left))


def against_loops(setup: Setup) -> Iterator[Contest]:
    x, labels, knots, values = args = table_inputs(setup, setup.sized(10_000))
    rows = list(zip(knots, values, strict=True))
    contest = Contest(f"piecewise under vmap, {len(x):,} samples", len(x), "samples")
    contest.add(LABKIT, torch.vmap(piecewise, (0, 0, None, None)), *args)
    yield contest.add(
        "loop",
        lambda: torch.stack([_one_sample(s, *rows[k]) for s, k in zip(x, labels.tolist(), strict=True)]),
    )
    picks = labels % len(BRANCHES)
    contest = Contest(f"switch under vmap, {len(x):,} samples, {len(BRANCHES)} branches", len(x), "samples")
    contest.add(LABKIT, torch.vmap(lambda pick, sample: switch(pick, BRANCHES, sample)), picks, x)
    yield contest.add(
        "loop", lambda: torch.stack([BRANCHES[k](s) for s, k in zip(x, picks.tolist(), strict=True)])
    )
