"""Choosing a chunk size from a memory budget, by watching the allocator while a few rows run."""

import numpy as np
import torch
from torch import Tensor

from labkit.base import torch_internals as internals
from labkit.base.allocations import allocations
from labkit.batching.chunked_call import ChunkedCall
from labkit.batching.recomputing import ChunkGradients, FirstPass, sum_dtype

# torch picks other kernels for a handful of rows, so smaller trials say little about large chunks.
_TELLING_ROWS = 32
_GROWTH = 8


def rows_within(budget: int, call: ChunkedCall, limit: int) -> int:
    """The largest chunk, up to `limit` rows, whose forward and backward pass fit in `budget` bytes."""
    if call.device.type not in ("cpu", "cuda"):
        raise ValueError(
            f"memory_budget works on CPU and CUDA tensors, but got {call.device}. Use chunk_size."
        )
    # An enclosing checkpoint must not see the trials, or their backward passes would make it recompute.
    with call.random_state_kept(), internals.saved_tensor_hooks_paused():
        trial = _Trial(call)
        rows, usage = 1, trial.usage(1)
        one_row = int(usage.max())
        if one_row > budget:
            raise ValueError(
                f"memory_budget is {budget:,} bytes, but one row alone needs {one_row:,}"
                f"{' with its backward pass' if trial.has_backward else ''}. Raise the budget to that."
            )
        fits = budget // one_row
        if 2 * one_row - trial.shared_bytes <= budget:
            # What the shared tensors' gradients take is not paid again by a second row.
            fits = max(fits, 2)
        while rows < min(fits, limit):
            fewer, lower = rows, usage
            rows = min(fits, limit, 4 if rows == 1 else _GROWTH * rows)
            usage = trial.usage(rows)
            if len(usage) == len(lower):
                fits = _extrapolate(fewer, lower, rows, usage, budget, limit)
                settled = rows >= _TELLING_ROWS
            else:
                # The allocations do not pair up, so assume that all of them grow with the rows.
                fits = rows * budget // int(usage.max())
                settled = fits >= limit or fits < 1.25 * rows
            if usage.max() > budget:
                return max(fewer, min(fits, rows - 1))
            if settled:
                break
        return min(max(fits, rows), limit)


def _extrapolate(fewer: int, lower: np.ndarray, rows: int, usage: np.ndarray, budget: int, limit: int) -> int:
    """Extend the usage after each allocation separately, since the peak can move as rows are added."""
    growth = usage - lower
    rising = growth > 0
    if not rising.any():
        return limit
    return rows + int(((budget - usage[rising]) * ((rows - fewer) / growth[rising]) // 1).min())


class _Trial:
    """Runs the first rows of a call as a chunk, forward and backward."""

    def __init__(self, call: ChunkedCall) -> None:
        self._call, self._first = call, FirstPass(call)
        if torch.is_grad_enabled():
            self._first.run(0, 1)
        self._sources = [*call.inputs, *self._first.closed_over.values()]
        self._wanted = [torch.is_grad_enabled() and source.requires_grad for source in self._sources]
        self.has_backward = any(self._wanted) or bool(self._first.unreachable)

        dims = call.in_dims + [None] * len(self._first.closed_over)
        shared = [
            t for t, dim, want in zip(self._sources, dims, self._wanted, strict=True) if want and dim is None
        ]
        self.shared_bytes = sum(tensor.nbytes for tensor in shared)
        # Held throughout: float32 totals for 16-bit gradients, and three copies of the random state.
        self._held = sum(t.numel() * sum_dtype(t).itemsize for t in shared if sum_dtype(t) != t.dtype)
        self._held += 3 * sum(state.nbytes for state in call.random_state() or ())

    def usage(self, rows: int) -> np.ndarray:
        """The bytes in use after each allocation and each release."""
        changes = allocations(lambda: self._run(rows), self._call.device)
        if sum(changes):
            # What stays allocated, such as cuBLAS's workspace, is paid once and is no cost of a row.
            changes = allocations(lambda: self._run(rows), self._call.device)
        return np.cumsum([max(self._held, 1), *changes], dtype=np.int64)

    def _run(self, rows: int) -> None:
        call = self._call
        # One thread, so that CUDA's backward pass is recorded in order.
        with torch.no_grad(), torch.autograd.set_multithreading_enabled(False):
            if not self.has_backward:
                with call.original_autocast():
                    call.run(call.cut(call.inputs, 0, rows))
                return
            chunks = ChunkGradients(call, self._first, self._sources, self._wanted)
            targets, outputs = chunks.forward(0, rows)
            chunks.backward(targets, [(o, torch.ones_like(o)) for o in outputs if isinstance(o, Tensor)])
