# mypy: allow-untyped-defs
"""Exercises for lesson 5: blocks that know where they start, and a backward pass in bounded memory."""

import torch
from torch.utils.checkpoint import checkpoint

import labkit
from labkit.lessons.checks import all_of, function_check, require
from labkit.lessons.task import Task, Wrong


def nearest_neighbour(points, block_size):
    # begin solution
    results = []
    for start in range(0, len(points), block_size):
        squared = (points[start : start + block_size, None] - points).square().sum(-1)
        squared.diagonal(start).fill_(torch.inf)
        results.append(squared.argmin(1))
    return torch.cat(results)
    # end solution


def nearest_all_at_once(points, block_size):
    squared = (points[:, None] - points).square().sum(-1)
    return squared.fill_diagonal_(torch.inf).argmin(1)


def _neighbour_cases():
    for rows, block_size in ((23, 5), (12, 4), (5, 10), (7, 1)):
        points = torch.randn(rows, 3)
        # Two points coincide, far enough away that they tie for no other point.
        points[[0, -1]] = 50
        yield points, block_size


def _require_less_memory(call, whole_bytes, advice):
    peak = labkit.measure(call, min_seconds=0).peak_bytes
    require(
        peak < whole_bytes / 2,
        f"The values are right, but memory peaks at {peak / 1e6:.1f} MB, and the limit is "
        f"{whole_bytes / 2e6:.1f} MB. {advice}",
    )


def _check_forward_memory(answer, specification):
    points = torch.randn(1000, 3)
    _require_less_memory(lambda: answer(points, 20), 1000 * 1000 * 4, "Keep only each block's result.")


def dense_lookup(table, x):
    """`lookup` as a weighted sum of the whole table. It builds (len(x), K) tensors."""
    position = x.clamp(0, 1) * (len(table) - 1)
    weights = (1 - (position[:, None] - torch.arange(len(table))).abs()).relu()
    return weights @ table


def frugal_lookup(table, x, block_size):
    # begin solution
    blocks = x.split(block_size)
    return torch.cat([checkpoint(dense_lookup, table, b, use_reentrant=False) for b in blocks])
    # end solution


def lookup(table, x, block_size):
    position = x.clamp(0, 1) * (len(table) - 1)
    left = position.long().clamp(max=len(table) - 2)
    return table[left] + (position - left) * (table[left + 1] - table[left])


def _lookup_cases():
    for entries, rows, block_size in ((5, 23, 4), (2, 3, 10), (9, 12, 6)):
        yield torch.randn(entries), 0.02 + 0.96 * torch.rand(rows), block_size


def _check_backward_memory(answer, specification):
    table, x = torch.randn(500, requires_grad=True), torch.rand(4000, requires_grad=True)
    _require_less_memory(
        lambda: torch.autograd.grad(answer(table, x, 100).sum(), (table, x)),
        4000 * 500 * 4,
        "Autograd must not hold every block's weights at once.",
    )


_CHECKPOINTED = "checkpoint(dense_lookup, table, b, use_reentrant=False)"

TASKS = [
    Task(
        name="05-neighbour",
        solution=nearest_neighbour,
        specification=nearest_all_at_once,
        check=all_of(function_check(_neighbour_cases), _check_forward_memory),
        hints=[
            "Loop over range(0, len(points), block_size). A slice that runs past the end is just shorter.",
            "Row r of a block is point start + r, so its distance to itself is in column start + r.",
            "squared.diagonal(start) is a view of those entries. Fill it with infinity, then take argmin(1).",
        ],
        wrong=[
            Wrong("diagonal(start)", "diagonal()", "Wrong values"),
            Wrong(
                "squared.diagonal(start).fill_(torch.inf)",
                "squared[squared == 0] = torch.inf",
                "Wrong values",
            ),
            Wrong(
                "len(points), block_size)", "max(1, len(points) - block_size + 1), block_size)", "Expected"
            ),
            Wrong("results = []", "results, block_size = [], len(points)", "memory peaks"),
        ],
    ),
    Task(
        name="05-backward",
        solution=(dense_lookup, frugal_lookup),
        specification=lookup,
        check=all_of(function_check(_lookup_cases, gradients=True), _check_backward_memory),
        hints=[
            "Split x into blocks, and concatenate the results. That bounds the forward pass only.",
            "Wrap each block's call: checkpoint(dense_lookup, table, block, use_reentrant=False).",
        ],
        wrong=[
            Wrong(_CHECKPOINTED, "dense_lookup(table, b)", "memory peaks"),
            Wrong("x.split(block_size)", "[x]", "memory peaks"),
            Wrong(_CHECKPOINTED, "dense_lookup(table, b.detach())", "No gradient reaches x"),
        ],
    ),
]
