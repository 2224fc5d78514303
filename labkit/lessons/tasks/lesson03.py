# mypy: allow-untyped-defs
"""Exercises for lesson 3: a gather that survives vmap(grad), a select without NaN, and a binary search."""

import torch
from numba import cuda
from torch.func import grad_and_value, vmap

from labkit.lessons import budgets
from labkit.lessons.checks import EMPTY, function_check, kernel_check
from labkit.lessons.task import Task
from labkit.workloads.lattices import random_lattices


def labelled_lookup(tables, label, x):
    """One sample. `tables` is (L, K); `label` and `x` are 0-d."""
    last = tables.shape[1] - 1
    position = x.clamp(0, 1) * last
    left = position.long().clamp(max=last - 1)
    weight = position - left
    # Blend entries left and left + 1. `weight` is the second's share.
    # begin solution
    low = tables[label[None], left[None]][0]
    high = tables[label[None], left[None] + 1][0]
    return low + weight * (high - low)
    # end solution


def lookup_in_python(tables, label, x):
    table = tables[int(label)]
    position = x.clamp(0, 1) * (len(table) - 1)
    left = min(int(position), len(table) - 2)
    return table[left] + (position - left) * (table[left + 1] - table[left])


def _lookup_cases():
    for labels, entries, samples in ((3, 5, 11), (7, 2, 4), (1, 9, 1)):
        yield torch.randn(labels, entries), torch.randint(labels, (samples,)), 1.4 * torch.rand(samples) - 0.2


def _check_per_sample_gradients(answer, specification):
    def batched(tables, labels, x):
        gradients, values = vmap(grad_and_value(answer, (0, 2)), in_dims=(None, 0, 0))(tables, labels, x)
        return values, *gradients

    def looped(tables, labels, x):
        rows = [grad_and_value(specification, (0, 2))(tables, *pair) for pair in zip(labels, x, strict=True)]
        return tuple(map(torch.stack, zip(*[(value, *gradients) for gradients, value in rows], strict=True)))

    names = ["the values", "the gradient of tables", "the gradient of x"]
    function_check(_lookup_cases, names=names)(batched, looped)


def square_or_log(label, x):
    # begin solution
    harmless = torch.where(label == 1, x, 1.0)
    return torch.where(label == 1, harmless.log(), x**2)
    # end solution


def square_or_log_with_an_if(label, x):
    return x.log() if label == 1 else x**2


def _check_select(answer, specification):
    def looped(label, x):
        return torch.stack([specification(*sample) for sample in zip(label, x, strict=True)])

    # The last is so small that a clamp or an epsilon changes its logarithm.
    case = torch.tensor([0, 0, 1, 0, 1, 1]), torch.tensor([-4, 0, 2.5, 3, 0.5, 1e-30])
    function_check(lambda: [case], gradients=True)(vmap(answer), looped)


@cuda.jit
def search_kernel(x, labels, knots, pieces):
    # begin solution
    i = cuda.grid(1)
    if i < x.size:
        label, value = labels[i], x[i]
        low, high = 0, knots.shape[1] - 1
        while high - low > 1:
            middle = (low + high) // 2
            if knots[label, middle] <= value:
                low = middle
            else:
                high = middle
        pieces[i] = low
    # end solution


def find_pieces(x, labels, knots):
    at_or_below = (knots[labels] <= x[:, None]).sum(1)
    return (at_or_below - 1).clamp(0, knots.shape[1] - 2)


def _search_cases():
    for samples, rows, count in ((8, 1, 1000), (13, 3, 7), (2, 2, 2), (37, 4, 16)):
        knots, _ = random_lattices(rows, count)
        labels, x = torch.randint(rows, (samples,)), 6 * torch.rand(samples) - 3
        x[::3] = knots[labels, torch.randint(count, (samples,))][::3]
        yield (samples + 7) // 8, 8, x, labels, knots, EMPTY


TASKS = [
    Task(
        name="03-gather",
        solution=labelled_lookup,
        specification=lookup_in_python,
        check=_check_per_sample_gradients,
        hints=[
            "Under vmap(grad), torch turns a 0-d index into a Python int. That goes for `left` too.",
            "`label[None]` has shape (1,), so it stays a tensor. Index both axes of `tables` that way.",
            "`tables[label[None], left[None]]` has shape (1,). Take its element [0].",
        ],
    ),
    Task(
        name="03-where",
        solution=square_or_log,
        specification=square_or_log_with_an_if,
        check=_check_select,
        hints=[
            "Selecting the result is too late: by then, log has met a sample where it has no slope.",
            "Select twice. First give log a harmless 1.0 wherever the label is 0, then pick the result.",
        ],
    ),
    Task(
        name="03-search",
        solution=search_kernel,
        specification=find_pieces,
        check=kernel_check(_search_cases, budget=[budgets.reads_each(80)]),
        hints=[
            "Start from scan_kernel, guard included. Only its while loop changes.",
            "Keep two knot numbers, low = 0 and high = K - 1. The answer is at least low and less than high.",
            "While high - low > 1, read the middle knot. If it is <= x[i], move low there; else high.",
        ],
    ),
]
