"""How many rows fit in a budget, from watching the allocator while a few of them run."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from labkit.base.allocations import allocations
from labkit.batching.chunked_call import Span

# torch picks other kernels for a handful of rows, so smaller trials say little about large chunks.
_TELLING_ROWS = 32
_GROWTH = 8
# CUDA's allocator rounds every size up to a multiple of this.
_COARSEST_ROUNDING = 512


class Trial(NamedTuple):
    """The work on a chunk, in a form that can be repeated."""

    run: Callable[[Span], None]
    # The bytes that the real pass holds throughout, and a trial does not.
    held: int
    # The bytes of each shared tensor's gradient, by the tensor's id. A second row does not pay them again.
    gradients: dict[int, int]
    # What it does beyond a forward pass, for a message.
    passes: str


class _Usage(NamedTuple):
    rows: int
    # The bytes in use after each allocation and each release.
    used: np.ndarray
    # How much of that may be the allocator's rounding, which hides the growth of narrow rows.
    rounding: np.ndarray


def rows_within(
    budget: int, run: Callable[[int], None], held: int, shared: int, limit: int, device: torch.device
) -> tuple[int, float]:
    """The bytes that `run(1)` needs, and the most rows that fit. No trial has over `limit` rows."""
    budget -= budget // 100  # For the small arrays with which a chunk is checked.
    usage = _measure(run, 1, held, device)
    one_row = int(usage.used.max())
    fits: float = max(budget // one_row, 2 if 2 * one_row - shared <= budget else 1)
    while usage.rows < min(fits, limit):
        rows = int(min(fits, limit, 4 if usage.rows == 1 else _GROWTH * usage.rows))
        fewer, usage = usage, _measure(run, rows, held, device)
        # At worst, every allocation grows with the rows.
        fits = usage.rows * budget // int(usage.used.max())
        if usage.used.max() > budget:
            return one_row, max(fewer.rows, min(fits, _extrapolate(fewer, usage, budget)[0] or fits))
        surely, perhaps = _extrapolate(fewer, usage, budget)
        fits = max(fits, surely)
        if perhaps:
            settled = usage.rows >= _TELLING_ROWS and fits >= 0.8 * min(perhaps, limit)
        else:
            settled = fits >= limit or fits < 1.25 * usage.rows
        if settled:
            break
    return one_row, fits


def _measure(run: Callable[[int], None], rows: int, held: int, device: torch.device) -> _Usage:
    changes = allocations(lambda: run(rows), device)
    if sum(changes):
        # What stays allocated, such as cuBLAS's workspace, is paid once and is no cost of a row.
        changes = allocations(lambda: run(rows), device)
    rounding = math.gcd(_COARSEST_ROUNDING, *changes) * np.cumsum(np.sign([0, *changes]))
    return _Usage(rows, np.cumsum([max(held, 1), *changes], dtype=np.int64), rounding)


def _extrapolate(fewer: _Usage, more: _Usage, budget: int) -> tuple[float, float]:
    """The rows that surely fit, and those that fit if nothing was rounded. Zeros if there is no telling.

    The usage after each allocation is extended separately, since the peak can move as rows are added.
    """
    if len(fewer.used) != len(more.used):
        return 0, 0

    def fits(rounding: np.ndarray | int) -> float:
        growth = (more.used - fewer.used + rounding) / (more.rows - fewer.rows)
        room = budget - more.used - rounding
        return more.rows + np.floor((room[growth > 0] / growth[growth > 0]).min(initial=math.inf))

    return fits(fewer.rounding), fits(0)
