# mypy: allow-untyped-defs
"""Exercises of lesson 7: counting sectors, coalescing stores, and putting channels last."""

import torch
from numba import cuda

from labkit.inspecting import SECTOR_BYTES
from labkit.lessons import budgets
from labkit.lessons.checks import EMPTY, all_of, function_check, kernel_check, require
from labkit.lessons.task import Task


def sectors_touched(indices, itemsize):
    # begin solution
    return len({index * itemsize // 32 for index in indices})
    # end solution


def sectors_byte_by_byte(indices, itemsize):
    used = [index * itemsize + byte for index in indices for byte in range(itemsize)]
    return len({byte // SECTOR_BYTES for byte in used})


def _check_counts(answer, specification):
    scattered = torch.randint(900, (32,)).tolist()
    for indices in ([0, 1], [7, 7, 7], [3, 4, 8, 16], [*range(32)], [*range(3, 35)], scattered):
        for itemsize in (2, 4, 8):
            got, expected = (count(list(indices), itemsize) for count in (answer, specification))
            require(
                got == expected,
                f"For itemsize {itemsize} and indices {indices}, it gives {got} sectors, not {expected}.",
            )


@cuda.jit
def nearest_rows(table, x, out):
    """out[n, c] = table[int(x[n] * len(table)), c]"""
    count, channels = out.shape
    # begin solution
    n, c = divmod(cuda.grid(1), channels)
    if n < count:
        out[n, c] = table[int(x[n] * len(table)), c]
    # end solution


def rows_at(table, x):
    return table[(x * len(table)).long()]


def _row_launches():
    for count, channels in ((32, 8), (2, 3), (13, 5)):
        yield count * channels // 32 + 1, 32, torch.randn(16, channels), torch.rand(count), EMPTY


def channels_last(grids):
    # begin solution
    return grids.movedim(1, -1).contiguous().movedim(-1, 1)
    # end solution


def same_values(grids):
    """The values do not change. Only the strides do: 1 for the channels, and C for the last axis."""
    return grids.clone()


def _grids():
    for shape in ((2, 3, 4, 5, 6), (3, 2, 2, 2, 2)):
        yield (torch.randn(shape),)


def _check_strides(answer, specification):
    strides = answer(torch.randn(2, 3, 4, 5, 6)).stride()
    require(
        strides[1] == 1,
        f"The values are right, but a cell's channels lie {strides[1]} elements apart. "
        "Only a copy moves anything in memory.",
    )


TASKS = [
    Task(
        name="07-sectors",
        solution=sectors_touched,
        specification=sectors_byte_by_byte,
        check=_check_counts,
        hints=[
            "Element i starts at byte i * itemsize. Which sector holds that byte?",
            "Threads can share a sector, so collect the sectors in a set.",
        ],
    ),
    Task(
        name="07-coalesce",
        solution=nearest_rows,
        specification=rows_at,
        check=kernel_check(_row_launches, budget=[budgets.sectors(32, "store")]),
        hints=[
            "out[n, c] and out[n, c + 1] are neighbours in memory, so threads i and i + 1 should write them.",
            "divmod(cuda.grid(1), channels) gives a row and a column. The last block has spare threads.",
        ],
    ),
    Task(
        name="07-channels-last",
        solution=channels_last,
        specification=same_values,
        check=all_of(function_check(_grids), _check_strides),
        hints=[
            "movedim and permute change only the strides. contiguous() copies, in the order of the axes.",
            "Move the channels to the end, copy, and move them back.",
        ],
    ),
]
