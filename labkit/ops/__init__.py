"""Differentiable ops that batch under `torch.vmap` in as many launches as one plain call.

Each is made with `labkit.op`, from the kernels in the `labkit_kernels` module of the same name.
"""

from labkit.ops.encode import encode
from labkit.ops.pair_energy import pair_energy
from labkit.ops.piecewise import piecewise
from labkit.ops.sample_rays import sample_rays, sample_rays_padded
from labkit.ops.segment_reduce import segment_reduce

__all__ = ["encode", "pair_energy", "piecewise", "sample_rays", "sample_rays_padded", "segment_reduce"]
