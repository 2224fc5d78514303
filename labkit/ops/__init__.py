"""Differentiable ops that batch under `torch.vmap` in as many launches as one plain call."""

from labkit.ops.encoding import encode
from labkit.ops.lennard_jones import pair_energy
from labkit.ops.lookup import piecewise
from labkit.ops.rays import sample_rays
from labkit.ops.segments import segment_reduce

__all__ = ["encode", "pair_energy", "piecewise", "sample_rays", "segment_reduce"]
