"""What the ops launch, through numba-cuda and NVIDIA's compiler, as far as the driver."""

import torch

import labkit
from labkit.runtime import launching
from tests.kernels.test_cuda_compilation import KERNELS
from tests.runtime.every_kernel import launch_every_kernel

# tests/kernels compiles all the plain ones. These have grids of one axis and of three, shared memory, words
# that hold two channels, and the vmap rule's wrappers.
COMPILED = {"encode_paired", "norm", "ramp"} | {
    f"{name}_batched" for name in ("piecewise", "segment_reduce", "pair_energy", "sample_rays_padded")
}


def test_every_kernel_is_launched_and_each_kind_reaches_the_driver(seen, monkeypatch):
    launch_on_gpu, launched, kinds = launching.launch_on_gpu, [], set()

    def spy(kernel, grid, block, args, device, shared_bytes):
        launched.append(kernel.py_func.__name__)
        if launched[-1] in COMPILED - kinds:
            kinds.add(launched[-1])
            launch_on_gpu(kernel, grid, block, args, device, shared_bytes)
            assert (seen.launches, seen.grid[:], seen.block[:]) == (len(kinds), list(grid), list(block))
        if launched[-1] == "sample_rays_count":
            args[-1].fill_(1)  # The driver computes nothing, and the next launch is sized by these counts.

    monkeypatch.setattr(launching, "launch_device", lambda name, args: (True, torch.device("cuda", 0)))
    monkeypatch.setattr(launching, "launch_on_gpu", spy)
    with labkit.cpu_backend("source"):
        launch_every_kernel("cpu")
    assert [name for name, kernel in KERNELS.items() if kernel.py_func.__name__ not in launched] == []
    assert kinds == COMPILED
