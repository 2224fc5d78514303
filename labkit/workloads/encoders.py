"""The encoder's parameters, and the plain-PyTorch version that `ops.encode` is measured against."""

import torch
import torch.nn.functional as F
from torch import Tensor


def affines_of(rotations: Tensor, scales: Tensor, translations: Tensor) -> Tensor:
    """`(G, 4, 3)`: the scaled and rotated axes, then the translation."""
    length = torch.linalg.vector_norm(rotations, dim=1, keepdim=True)
    unit = (rotations / length.clamp_min(torch.finfo(rotations.dtype).tiny)).unsqueeze(1)
    vector, scalar = unit.split((3, 1), dim=2)
    axes = torch.diag_embed(scales)
    turn = torch.linalg.cross(vector, axes + axes)
    return torch.cat(
        [axes + scalar * turn + torch.linalg.cross(vector, turn), translations.unsqueeze(1)], dim=1
    )


def native_encode(
    points: Tensor, rotations: Tensor, scales: Tensor, translations: Tensor, grids: Tensor
) -> Tensor:
    """`ops.encode` as a matmul, an add and `grid_sample`. It too returns a transposed view."""
    affines = affines_of(rotations, scales, translations)
    u = points @ affines[:, :3] + affines[:, 3:]
    return F.grid_sample(grids, u[:, None, None], align_corners=True).flatten(0, 3).mT


def encoder_parameters(grids: int, channels: int, size: int | tuple[int, int, int]) -> tuple[Tensor, ...]:
    """Random rotations, scales, translations and grids. Each grid covers most of the cube [-1, 1]^3."""
    shape = (size,) * 3 if isinstance(size, int) else size
    rotations = torch.tensor([0.0, 0, 0, 1]) + 0.1 * torch.randn(grids, 4)
    scales = 0.8 + 0.2 * torch.rand(grids, 3)
    return rotations, scales, 0.05 * torch.randn(grids, 3), torch.randn(grids, channels, *shape)
