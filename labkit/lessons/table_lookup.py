# mypy: allow-untyped-defs
"""The lookup as lesson 1 leaves it, so that lesson 2 and the exercises can start from there."""

import math

import torch

import labkit
from labkit.workloads.lookup import backward_kernel, lookup_kernel
from labkit.workloads.lookup import locate as locate  # Lesson 2 and the exercises take it from here.

THREADS = 256


def lookup_reference(table, x):
    position = x.clamp(0, 1) * (len(table) - 1)
    left = position.long().clamp(0, len(table) - 2)
    weight = position - left
    return (1 - weight) * table[left] + weight * table[left + 1]


def blocks_for(count):
    return max(1, math.ceil(count / THREADS))  # No blocks is an error.


def lookup_forward(table, x):
    out, blocks = x.new_empty(x.shape), blocks_for(len(x))
    labkit.launch(lookup_kernel, blocks, THREADS, table, x, out)
    return out


class UnbatchedLookup(torch.autograd.Function):
    """`(K,)`, `(N,)` -> `(N,)`, with gradients but no vmap rule."""

    @staticmethod
    def forward(table, x):
        return lookup_forward(table, x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        table, x = ctx.saved_tensors
        grads = table.new_zeros(table.shape), x.new_empty(x.shape)
        labkit.launch(backward_kernel, blocks_for(len(x)), THREADS, table, x, grad, *grads)
        return grads
