"""Rays that look at the cube, and where each first meets a surface."""

# The capstone shows `first_hit`, so its lines are as short and plain as a notebook's.
# mypy: allow-untyped-defs

import math

import torch
import torch.nn.functional as F
from torch import Tensor

import labkit
from labkit import ops
from labkit.workloads.fitting import CUBE

STEP = 0.02


def plane(axis: str, position: float, pixels: int) -> Tensor:
    """`(pixels, pixels, 3)` points with `axis` held at `position`. Columns follow the first other axis."""
    ticks = torch.linspace(-1, 1, pixels)
    coordinates = list(torch.meshgrid(ticks, ticks, indexing="xy"))
    coordinates.insert("xyz".index(axis), torch.full((pixels, pixels), float(position)))
    return torch.stack(coordinates, dim=-1)


def camera(pixels: int, turn: float = 20, tilt: float = 40, reach: float = 1.7) -> Tensor:
    """`(pixels * pixels, 6)`: origins and unit directions of parallel rays, bottom row first, with z up.

    At `turn` 0 they run along y. They look down by `tilt` degrees, and cover `reach` each way.
    """
    turn, tilt = math.radians(turn), math.radians(tilt)
    forward = F.normalize(torch.tensor([-math.sin(turn), math.cos(turn), -math.tan(tilt)]), dim=0)
    right = torch.tensor([math.cos(turn), math.sin(turn), 0])
    across, along, _ = (reach * plane("z", 0, pixels)).flatten(0, 1).split(1, dim=1)
    origins = across * right + along * torch.linalg.cross(right, forward) - 2 * forward
    return torch.cat([origins, forward.expand_as(origins)], dim=1)


def first_hit(rays, field, level=0.5, extent=CUBE):
    """How far each of (R, 6) rays goes until field > level, or inf."""
    origins, towards = rays[:, :3], rays[:, 3:]
    box = rays.new_tensor(extent)
    points, offsets = ops.sample_rays(origins, towards, -box, box, STEP)
    starts = origins[labkit.batch_index_from(offsets)]
    distances = (points - starts).norm(dim=1)
    nearness = torch.where(field(points) > level, -distances, -math.inf)
    return -ops.segment_reduce(nearness, offsets, "max")


@torch.no_grad()
def surface_depths(rays: Tensor, field, level: float, extent=CUBE) -> Tensor:
    """`first_hit` in bounded memory, then refined between two samples so that the surface is smooth."""
    depths = labkit.map_blocks(lambda block: first_hit(block, field, level, extent), rays, 2048)
    hit = depths.isfinite()
    origins, directions, found = rays[hit, :3], rays[hit, 3:], depths[hit]
    for halvings in range(1, 6):
        nearer = found - STEP / 2**halvings
        points = origins + nearer[:, None] * directions
        inside = (points.abs() <= rays.new_tensor(extent)).all(1) & (field(points) > level)
        found = torch.where(inside, nearer, found)
    return depths.masked_scatter(hit, found)
