"""Lesson 9's scene: a square of glowing fog, and the rays that look through it."""

import torch
from torch import Tensor

SIZE, ANGLES = 24, 32


def scene() -> tuple[Tensor, Tensor]:
    """Each cell's density and glow, flattened: two bright clouds, and a third inside a thick, dim shell."""
    axis = torch.linspace(-1, 1, SIZE)
    y, x = torch.meshgrid(axis, axis, indexing="ij")

    def disc(centre_x: float, centre_y: float, radius: float) -> Tensor:
        return torch.sigmoid(30 * (radius - torch.hypot(x - centre_x, y - centre_y)))

    clouds = disc(-0.5, -0.3, 0.25) + disc(-0.3, 0.5, 0.2) + disc(0.35, 0, 0.15)
    shell = disc(0.35, 0, 0.5) - disc(0.35, 0, 0.25)
    return (0.4 * clouds + 2 * shell).flatten(), (0.3 + 0.65 * clouds).clamp(max=1).flatten()


def cells_along_rays() -> Tensor:
    """`(rays, steps)` positions in the flattened square, for parallel rays from each of `ANGLES` sides."""
    turns = torch.arange(ANGLES)[:, None, None] * (2 * torch.pi / ANGLES)
    across, along = torch.meshgrid([torch.linspace(-1, 1, SIZE)] * 2, indexing="ij")
    x, y = along * turns.cos() - across * turns.sin(), along * turns.sin() + across * turns.cos()
    column, row = (((place + 1) * (SIZE - 1) / 2).round().long().clamp(0, SIZE - 1) for place in (x, y))
    return (row * SIZE + column).flatten(0, 1)
