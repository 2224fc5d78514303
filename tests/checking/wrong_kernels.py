"""A table lookup made of real CUDA kernels, and versions with one fault each."""

import torch
from numba import cuda

from labkit import launch
from tests.checking.wrong_ops import wrong

THREADS = 4


@cuda.jit
def lookup(x, labels, table, out):
    i = cuda.grid(1)
    if i < out.size:
        out[i] = x[i] * table[labels[i]]


@cuda.jit
def lookup_unguarded(x, labels, table, out):
    i = cuda.grid(1)
    out[i] = x[i] * table[labels[i]]


@cuda.jit
def lookup_overwriting(x, labels, table, out):
    i = cuda.grid(1)
    if i < out.size:
        x[i] *= table[labels[i]]
        out[i] = x[i]


@cuda.jit
def lookup_backward(grad, x, labels, table, grad_x, grad_table):
    i = cuda.grid(1)
    if i < grad.size:
        grad_x[i] = grad[i] * table[labels[i]]
        cuda.atomic.add(grad_table, labels[i], grad[i] * x[i])


@cuda.jit
def lookup_backward_assigning(grad, x, labels, table, grad_x, grad_table):
    i = cuda.grid(1)
    if i < grad.size:
        grad_x[i] = grad[i] * table[labels[i]]
        grad_table[labels[i]] = grad[i] * x[i]


def round_up(count):
    return -(-count // THREADS)


def make_lookup(forward=lookup, backward=lookup_backward, blocks=round_up, sums=torch.zeros_like, shift=1):
    class Lookup(torch.autograd.Function):
        @staticmethod
        def forward(x, labels, table):
            out = x.new_empty(x.shape)
            if len(x):
                launch(forward, blocks(len(x)), THREADS, x, labels, table, out)
            return out

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)

        @staticmethod
        def backward(ctx, grad):
            x, labels, table = ctx.saved_tensors
            grad_x, grad_table = x.new_empty(x.shape), sums(table)
            launch(backward, blocks(len(x)), THREADS, grad, x, labels, table, grad_x, grad_table)
            return grad_x, None, grad_table

        @staticmethod
        def vmap(info, in_dims, *tensors):
            x, labels, table = (
                tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
                for tensor, dim in zip(tensors, in_dims, strict=True)
            )
            starts = shift * table.shape[1] * torch.arange(info.batch_size, device=x.device)
            out = Lookup.apply(x.flatten(), (labels + starts[:, None]).flatten(), table.flatten())
            return out.view(x.shape), 0

    return Lookup


def lookup_arguments():
    return torch.randn(7), torch.tensor([2, 0, 1, 1, 2, 0, 2]), torch.randn(3)


# The backward kernel has no Function of its own, which only the torch.func checks mind.
BEFORE_TORCH_FUNC = ["values", "gradients", "vmap", "vmap backward"]


def register(name, cause, function):
    function.__name__ = name
    wrong(cause, lookup_arguments, only=BEFORE_TORCH_FUNC)(function)


register("KernelWithoutGuard", "out-of-bounds", make_lookup(forward=lookup_unguarded))
register("KernelWritesItsInput", "mutates-input", make_lookup(forward=lookup_overwriting))
register("KernelWithTooFewBlocks", "uninitialised", make_lookup(blocks=lambda count: count // THREADS))
register("KernelAddsToEmpty", "uninitialised", make_lookup(sums=torch.empty_like))
register("KernelAssignsGradients", "data-race", make_lookup(backward=lookup_backward_assigning))
register("KernelReadsTheFirstTable", "batched-argument", make_lookup(shift=0))
wrong("kernel-in-backward", lookup_arguments)(make_lookup())


@wrong("no-vmap-rule", lookup_arguments)
def launches_with_no_function(x, labels, table):
    return make_lookup().forward(x, labels, table)
