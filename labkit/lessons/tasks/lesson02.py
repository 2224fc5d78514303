# mypy: allow-untyped-defs
"""Exercises of lesson 2: folding a batch into a kernel's grid, and into its data."""

import torch
from numba import cuda

import labkit
from labkit.lessons import budgets
from labkit.lessons.checks import EMPTY, all_of, function_check, kernel_check, require
from labkit.lessons.table_lookup import UnbatchedLookup, locate, lookup_reference
from labkit.lessons.task import Task


@cuda.jit
def two_axis_kernel(tables, x, out):
    # begin solution
    i, b = cuda.grid(2)
    if b < x.shape[0] and i < x.shape[1]:
        left, weight = locate(x[b, i], tables.shape[1])
        low, high = tables[b, left], tables[b, left + 1]
        out[b, i] = (1 - weight) * low + weight * high
    # end solution


def lookup_each(tables, x):
    return torch.stack([lookup_reference(table, row) for table, row in zip(tables, x, strict=True)])


def _two_axis_launches():
    for batch, size, count in ((3, 5, 7), (2, 2, 13), (5, 4, 2)):
        x = 1.4 * torch.rand(batch, count) - 0.2
        yield ((count + 3) // 4, (batch + 1) // 2), (4, 2), torch.randn(batch, size), x, EMPTY


class SharedTableLookup(UnbatchedLookup):
    @staticmethod
    def vmap(info, in_dims, table, x):
        if in_dims[0] is not None:
            raise NotImplementedError("This rule batches only x.")
        # begin solution
        flat = SharedTableLookup.apply(table, x.flatten())
        return flat.view(x.shape), in_dims[1]
        # end solution


def _check_under(transform, *shape):
    def cases():
        yield torch.randn(6), torch.rand(shape)

    return function_check(cases, through=transform, gradients=True, max_launches=1)


def _check_the_kernel_runs(answer, specification):
    with labkit.count_launches() as launches:
        # Transposed, as a caller's batch may be.
        torch.vmap(answer.apply, (None, 0))(torch.randn(6), torch.rand(7, 3).T)
    require(launches.count, "The values are right, but the kernel never ran. Call SharedTableLookup.apply.")


TASKS = [
    Task(
        name="02-two-axes",
        solution=two_axis_kernel,
        specification=lookup_each,
        check=kernel_check(_two_axis_launches, budget=[budgets.elements_each(1)]),
        hints=[
            "i, b = cuda.grid(2) takes the place of divmod. The position comes first.",
            "Each axis was rounded up to whole blocks, so each needs its own guard.",
            "Under `if b < x.shape[0] and i < x.shape[1]`, use the last three lines of folded_kernel.",
        ],
    ),
    Task(
        name="02-shared-table",
        solution=SharedTableLookup,
        specification=lookup_reference,
        check=all_of(
            _check_under(lambda f: torch.vmap(f, (None, 0)), 3, 7),
            # Square, so that a wrong axis changes the values and not the shape.
            _check_under(lambda f: torch.vmap(f, (None, 1)), 5, 5),
            _check_under(lambda f: torch.vmap(torch.vmap(f, (None, 0)), (None, 2)), 3, 5, 2),
            _check_the_kernel_runs,
        ),
        hints=[
            "With one table, B rows of N positions are just B * N positions. Flatten x.",
            "Call SharedTableLookup.apply, not the kernel, and give the result the shape of x.",
            "Return the result and its batch axis. If you moved nothing, that is where x had it: in_dims[1].",
        ],
    ),
]
