# mypy: allow-untyped-defs
"""Exercises of lesson 1: a kernel that needs a guard, its backward, which needs an atomic, and an op."""

import torch
from numba import cuda

import labkit
from labkit.lessons.checks import EMPTY, ZEROS, kernel_check, op_check
from labkit.lessons.table_lookup import THREADS, blocks_for, locate
from labkit.lessons.task import Task


@cuda.jit
def nearest_kernel(table, x, out):
    # begin solution
    i = cuda.grid(1)
    if i < x.size:
        left, weight = locate(x[i], table.size)
        out[i] = table[left] if weight < 0.5 else table[left + 1]
    # end solution


def nearest(table, x):
    return table[(x.clamp(0, 1) * (len(table) - 1) + 0.5).long()]


@cuda.jit
def nearest_backward_kernel(table, x, grad, grad_table):
    i = cuda.grid(1)
    if i < x.size:
        left, weight = locate(x[i], table.size)
        # begin solution
        entry = left if weight < 0.5 else left + 1
        cuda.atomic.add(grad_table, entry, grad[i])
        # end solution


def nearest_backward(table, x, grad):
    entries = (x.clamp(0, 1) * (len(table) - 1) + 0.5).long()
    return torch.zeros_like(table).index_add(0, entries, grad)


def _tables_and_positions():
    for size, count in ((5, 13), (2, 2), (7, 33)):
        x = 1.4 * torch.rand(count) - 0.2
        x[-1] = 1
        yield torch.randn(size), x


def _forward_launches():
    for table, x in _tables_and_positions():
        yield (len(x) + 7) // 8, 8, table, x, EMPTY


def _backward_launches():
    for table, x in _tables_and_positions():
        yield (len(x) + 7) // 8, 8, table, x, torch.randn(len(x)), ZEROS


@cuda.jit
def splat_kernel(x, size, out):
    i = cuda.grid(1)
    if i < x.size:
        left, weight = locate(x[i], size)
        cuda.atomic.add(out, left, 1 - weight)
        cuda.atomic.add(out, left + 1, weight)


def make_splat():
    # begin solution
    def outputs(x, size):
        return x.new_zeros(size)

    def grid(x, size):
        return blocks_for(len(x)), THREADS

    return labkit.op(outputs=outputs, grid=grid)(splat_kernel)
    # end solution


def splat(x, size):
    distances = x.clamp(0, 1)[:, None] * (size - 1) - torch.arange(size)
    return (1 - distances.abs()).relu().sum(0)


TASKS = [
    Task(
        name="01-nearest",
        solution=nearest_kernel,
        specification=nearest,
        check=kernel_check(_forward_launches),
        hints=[
            "Start as lookup_kernel does: find this thread's number, and do nothing if it is a spare one.",
            "locate(x[i], table.size) gives the entry on the left, and how far x[i] is towards the next.",
            "Store table[left] if that weight is under 0.5, and table[left + 1] otherwise.",
        ],
    ),
    Task(
        name="01-nearest-backward",
        solution=nearest_backward_kernel,
        specification=nearest_backward,
        check=kernel_check(_backward_launches),
        hints=[
            "out[i] was a copy of one entry, so that entry gets the whole of grad[i].",
            "Several threads may pick the same entry, so = and += both lose contributions.",
            "Choose between left and left + 1 as before, then cuda.atomic.add(grad_table, entry, grad[i]).",
        ],
    ),
    Task(
        name="01-splat",
        solution=(splat_kernel, make_splat),
        specification=splat,
        check=op_check(lambda: [(1.4 * torch.rand(n) - 0.2, size) for n, size in ((3, 5), (601, 7))]),
        hints=[
            "Return labkit.op(outputs=..., grid=...)(splat_kernel). Both functions take (x, size).",
            "The kernel adds to out, so outputs must return `size` zeros.",
            "It needs a thread for each position, not each bin: grid returns blocks_for(len(x)), THREADS.",
        ],
    ),
]
