"""Launch each of the kit's CUDA kernels, plain and batched, and some users' and generated ones.

The stub driver's test calls this, and `.ci/gpu` runs it under compute-sanitizer:

    python -m tests.runtime.every_kernel cuda
"""

import sys

import torch

from labkit import ops
from tests.ops.cases import CASES, encode_inputs, gradients, molecule_inputs
from tests.ops.test_sample_rays import rays
from tests.wiring.user_ops import USER_CASES, lookup


def launch_every_kernel(device):
    def forward_and_backward(function, args):
        gradients(function, args)
        gradients(
            torch.vmap(function, (0, *[None] * (len(args) - 1))),
            [args[0].expand(2, *args[0].shape), *args[1:]],
        )

    for case in (*CASES, USER_CASES[1], USER_CASES[3]):  # A 3-D grid, and shared memory.
        forward_and_backward(case.op, case.inputs(device, torch.float32))
    odd_channels = [tensor.to(device, torch.float32) for tensor in encode_inputs(c=3)]
    gradients(ops.encode, odd_channels)
    atoms, offsets = (tensor.to(device) for tensor in molecule_inputs(list(range(0, 261, 20))))
    for op in (ops.segment_reduce, ops.pair_energy):  # Enough rows for threads to share a segment.
        forward_and_backward(op, [atoms.float(), offsets])
    ops.sample_rays(*(tensor.to(device) for tensor in rays(6, torch.float32)), 0.3)

    # Second orders and forward mode, whose kernels are generated.
    positions, offsets = (tensor.to(device) for tensor in molecule_inputs())
    gradients(torch.func.grad(lambda moved: ops.pair_energy(moved, offsets).sum()), [positions.float()])
    table, x = torch.rand(2, 5, device=device)
    torch.func.hessian(lambda x: lookup(table, x).square().sum())(x)


if __name__ == "__main__":
    launch_every_kernel(sys.argv[1])
