"""Ops as users write them, one for each kind of kernel, each with the same maths in plain torch."""

import math

import numba.cuda
import torch
from numba import cuda
from numba.cuda import gridsize as stride

from labkit import op
from tests.ops.cases import Case


@op(outputs=lambda table, x: torch.empty_like(x), autocast=["table"])
@cuda.jit
def lookup(table, x, out):
    i = cuda.grid(1)
    if i < x.size:
        position = x[i] * (table.size - 1)
        left = min(max(int(position), 0), table.size - 2)
        out[i] = table[left] + (position - left) * (table[left + 1] - table[left])


@op(
    outputs=lambda table, x, grad: (torch.zeros_like(table), torch.empty_like(x)),
    grid=lambda table, x, grad: (math.ceil(len(x) / 32), 32),
)
@cuda.jit
def lookup_backward(table, x, grad, grad_table, grad_x):
    i = cuda.grid(1)
    if i < x.size:
        position = x[i] * (table.size - 1)
        left = min(max(int(position), 0), table.size - 2)
        cuda.atomic.add(grad_table, left, grad[i] * (1 - position + left))
        cuda.atomic.add(grad_table, left + 1, grad[i] * (position - left))
        grad_x[i] = grad[i] * (table[left + 1] - table[left]) * (table.size - 1)


@lookup.register_backward
def _(inputs, outputs, grads):
    return lookup_backward(*inputs, *grads)


def lookup_reference(table, x):
    position = x * (len(table) - 1)
    left = position.detach().long().clamp(0, len(table) - 2)
    return torch.lerp(table[left], table[left + 1], position - left)


@cuda.jit(device=True)
def where_am_i():
    block = numba.cuda.blockIdx
    return block.z * cuda.blockDim.z + cuda.threadIdx.z, numba.cuda.grid(2)


@op(outputs=lambda volume, scale: torch.zeros_like(volume), grid=lambda volume, scale: ((2, 3, 3), (2, 1, 2)))
@cuda.jit
def ramp(volume, scale, out):
    """All three axes, with grid-stride loops. It adds, so a cell that two threads took would be wrong."""
    first_z, (first_x, first_y) = where_am_i()
    step_x, step_y, step_z = stride(3)
    for z in range(first_z, volume.shape[0], step_z):
        for y in range(first_y, volume.shape[1], step_y):
            for x in range(first_x, volume.shape[2], step_x):
                cuda.atomic.add(out, (z, y, x), volume[z, y, x] * (scale * z + cuda.gridDim.z))


def ramp_reference(volume, scale):
    return volume * (scale * torch.arange(len(volume), device=volume.device)[:, None, None] + 3)


ramp.register_backward(lambda inputs, outputs, grads: (ramp(grads[0], inputs[1]), None))


@op(
    outputs=lambda weights, labels, bins: [
        weights.new_zeros(bins),
        labels.new_zeros(bins, dtype=torch.int64),
    ],
    grid=lambda weights, labels, bins: (2, 4),
)
@cuda.jit
def histogram(weights, labels, bins, sums, counts):
    for i in range(cuda.grid(1), weights.size, cuda.gridsize(1)):
        cuda.atomic.add(sums, labels[i] % bins, weights[i])
        cuda.atomic.add(counts, labels[i] % bins, 1)


@histogram.register_backward
def _(inputs, outputs, grads):
    _, labels, bins = inputs
    return grads[0].gather(0, labels.long() % bins), None, None


def bin_means(weights, labels):
    sums, counts = histogram(weights, labels, 4)
    return sums / counts.clamp_min(1)


def bin_means_reference(weights, labels):
    chosen = (labels[:, None] % 4 == torch.arange(4)).to(weights)
    return weights @ chosen / chosen.sum(0).clamp_min(1)


@op(outputs=lambda x: x.new_zeros(()), grid=lambda x: (2, 64, 16))
@cuda.jit
def norm(x, out):
    """A warp reduction, dynamic shared memory and a barrier, into a 0-d output."""
    partial = cuda.shared.array(0, numba.float64)
    total = 0.0
    for i in range(cuda.threadIdx.x, x.size, cuda.blockDim.x):
        total += x[i] * x[i]
    for distance in (16, 8, 4, 2, 1):
        total += cuda.shfl_down_sync(0xFFFFFFFF, total, distance)
    if cuda.laneid == 0:
        partial[cuda.threadIdx.x // 32] = total
    cuda.syncthreads()
    if cuda.grid(1) == 0:
        out[()] = math.sqrt(partial[0] + partial[1])


norm.register_backward(lambda inputs, outputs, grads: grads[0] * inputs[0] / outputs[0])

USER_CASES = [
    Case("lookup", lookup, lookup_reference, lambda: (torch.randn(6), torch.rand(40)), (0, 1)),
    Case(
        "ramp",
        lambda v: ramp(v, 0.5),
        lambda v: ramp_reference(v, 0.5),
        lambda: [torch.randn(7, 2, 5)],
        (0,),
        inductor=False,
    ),
    Case(
        "bin_means",
        bin_means,
        bin_means_reference,
        lambda: (torch.randn(11), torch.randint(9, (11,))),
        (0, 1),
        inductor=False,
    ),
    Case(
        "norm",
        lambda x: norm(x).clone(),
        torch.linalg.vector_norm,
        lambda: [torch.randn(70)],
        (0,),
        inductor=False,
    ),
]
