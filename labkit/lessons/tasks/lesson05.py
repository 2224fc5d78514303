# mypy: allow-untyped-defs
"""Exercises for lesson 5: blocks of rows, blocks of data, and a backward pass in bounded memory."""

import torch
from torch.utils.checkpoint import checkpoint

from labkit.lessons import budgets
from labkit.lessons.checks import all_of, calling, function_check
from labkit.lessons.task import Task
from labkit.lessons.torch_work import with_budget


def nearest_neighbour(points, block_size):
    # begin solution
    results = []
    for start in range(0, len(points), block_size):
        block = points[start : start + block_size]
        squared = (block[:, None] - points).square().sum(-1)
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


def _in_less_memory(cases, large_case, most, gradients=False):
    def through(answer):
        return lambda *args: answer(*args).sum().backward() if gradients else answer(*args)

    return with_budget(
        function_check(cases, gradients=gradients), large_case, [budgets.peak_bytes(most)], through
    )


def streamed_density(rows, data, block_size):
    # begin solution
    total = 0
    for block in data.split(block_size):
        squared = (rows[:, None] - block).square().sum(-1)
        total = total + torch.exp(-squared).sum(1)
    return total / len(data)
    # end solution


def density_all_at_once(rows, data, block_size):
    return torch.exp(-(rows[:, None] - data).square().sum(-1)).mean(1)


def _density_cases():
    for rows, count, block_size in ((3, 12, 4), (5, 23, 10), (2, 3, 8)):
        yield 0.5 * torch.randn(rows, 4), 0.5 * torch.randn(count, 4), block_size


def dense_lookup(table, x):
    """A weighted sum of the whole table, through (len(x), K) tensors."""
    position = x.clamp(0, 1) * (len(table) - 1)
    distances = (position[:, None] - torch.arange(len(table))).abs()
    return (1 - distances).relu() @ table


def frugal_lookup(table, x, block_size):
    # begin solution
    parts = []
    for b in x.split(block_size):
        part = checkpoint(dense_lookup, table, b, use_reentrant=False)
        parts.append(part)
    return torch.cat(parts)
    # end solution


def lookup(table, x, block_size):
    position = x.clamp(0, 1) * (len(table) - 1)
    left = position.long().clamp(max=len(table) - 2)
    return table[left] + (position - left) * (table[left + 1] - table[left])


def _lookup_cases():
    for entries, rows, block_size in ((5, 23, 4), (2, 3, 10), (9, 12, 6)):
        yield torch.randn(entries), 0.02 + 0.96 * torch.rand(rows), block_size


def _large_lookup():
    return torch.randn(500, requires_grad=True), torch.rand(4000, requires_grad=True), 100


TASKS = [
    Task(
        name="05-neighbour",
        solution=nearest_neighbour,
        specification=nearest_all_at_once,
        check=_in_less_memory(_neighbour_cases, lambda: (torch.randn(1000, 3), 20), 2_000_000),
        hints=[
            "Loop over range(0, len(points), block_size). A slice that runs past the end is just shorter.",
            "Row r of a block is point start + r, so its distance to itself is in column start + r.",
            "squared.diagonal(start) is a view of those entries. Fill it with infinity, then take argmin(1).",
        ],
    ),
    Task(
        name="05-streamed",
        solution=streamed_density,
        specification=density_all_at_once,
        # Less than one row against all the data takes.
        check=_in_less_memory(
            _density_cases, lambda: (torch.randn(8, 4), torch.randn(100_000, 4), 1000), 800_000
        ),
        hints=[
            "Loop over data.split(block_size), and compare all the rows with each block.",
            "The last block may be shorter, so a mean of means is wrong. Add up sums, and divide once.",
        ],
    ),
    Task(
        name="05-backward",
        solution=(dense_lookup, frugal_lookup),
        specification=lookup,
        check=all_of(
            _in_less_memory(_lookup_cases, _large_lookup, 4_000_000, gradients=True),
            calling("dense_lookup", lambda: next(_lookup_cases())),
        ),
        hints=[
            "Split x into blocks, and concatenate the results. That bounds the forward pass only.",
            "Wrap each block's call: checkpoint(dense_lookup, table, block, use_reentrant=False).",
        ],
    ),
]
