# mypy: allow-untyped-defs
"""Two kernels wrapped as Functions, for the batching puzzles to give vmap rules to. They have no backward."""

import math

import torch
from numba import cuda

import labkit


@cuda.jit
def records_kernel(x, out):
    row = cuda.grid(1)
    if row < x.shape[0]:
        best = -math.inf
        for k in range(x.shape[1]):
            best = max(best, x[row, k])
            out[row, k] = best


@cuda.jit
def gaps_kernel(a, b, out):
    row = cuda.grid(1)
    if row < out.size:
        total = 0.0
        for k in range(a.shape[1]):
            total += abs(a[row, k] - b[row, k])
        out[row] = total


class _ForwardOnly(torch.autograd.Function):
    @staticmethod
    def setup_context(ctx, inputs, output):
        pass


class UnbatchedRecords(_ForwardOnly):
    """The highest value so far along each row of a matrix."""

    @staticmethod
    def forward(x):
        if x.ndim != 2:
            raise ValueError(f"x must have 2 axes, but its shape is {tuple(x.shape)}.")
        out = x.new_empty(x.shape)
        labkit.launch(records_kernel, len(x) // 32 + 1, 32, x.contiguous(), out)
        return out


class UnbatchedGap(_ForwardOnly):
    """`(a - b).abs().sum(-1)` for two vectors, or for two matrices with any strides."""

    @staticmethod
    def forward(a, b):
        if a.shape != b.shape or a.ndim not in (1, 2):
            shapes = f"{tuple(a.shape)} and {tuple(b.shape)}"
            raise ValueError(f"a and b must have one shape, with 1 or 2 axes, but they are {shapes}.")
        out = a.new_empty(a.shape[:-1])
        labkit.launch(gaps_kernel, out.numel() // 32 + 1, 32, *torch.atleast_2d(a, b), out.view(-1))
        return out
