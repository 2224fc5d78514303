"""Volumes to practise on: two formulas, exact at any point of the cube [-1, 1]^3, and a made-up scan."""

import atexit
import functools
import math
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor


def marschner_lobb(points: Tensor) -> Tensor:
    """Marschner and Lobb's 1994 test signal, `(..., 3)` -> `(...)` in [0, 1]. Its ripples are hard."""
    frequency, ripple = 6, 0.25
    x, y, z = points.unbind(-1)
    rings = torch.cos(2 * math.pi * frequency * torch.cos(math.pi * torch.hypot(x, y) / 2))
    return (1 - torch.sin(math.pi * z / 2) + ripple * (1 + rings)) / (2 * (1 + ripple))


def hydrogen_orbital(points: Tensor) -> Tensor:
    """The density of hydrogen's 3d orbital with m = 0, peak 1. The cube's faces are 20 Bohr radii away."""
    position = 20 * points
    radius = position.norm(dim=-1)
    amplitude = (3 * position[..., 2] ** 2 - radius**2) * torch.exp(-radius / 3)
    return (amplitude / (72 * math.exp(-2))) ** 2


def lattice(size: int) -> Tensor:
    """`(size, size, size, 3)` points of the cube, laid out like a grid: x runs along the last axis."""
    axis = torch.linspace(-1, 1, size)
    z, y, x = torch.meshgrid(axis, axis, axis, indexing="ij")
    return torch.stack([x, y, z], dim=-1)


def orbital_points(count: int) -> Tensor:
    """`(count, 3)` points drawn where the hydrogen orbital is dense, as an adaptive sampler would."""
    size = 48
    cells = lattice(size).flatten(0, 2)
    chosen = torch.multinomial(hydrogen_orbital(cells), count, replacement=True)
    return (cells[chosen] + (2 * torch.rand(count, 3) - 1) / (size - 1)).clamp(-1, 1)


@functools.cache
def sample_scan() -> Path:
    """A temporary NIfTI file like a CT scan: a snowman of tissue with a bone inside, in Hounsfield units.

    It stands upright and its nose points to +x. The file stores it upside down, in voxels that are not cubes.
    """
    import nibabel

    shape, axes = (48, 40, 36), np.array([[0, 2.0, 0], [0, 0, 1.8], [-2.5, 0, 0]])
    places = (np.moveaxis(np.indices(shape), 0, -1) - (np.array(shape) - 1) / 2) @ axes.T

    def ball(radius: float, *centre: float) -> np.ndarray:
        return (1 + np.tanh((radius - np.linalg.norm(places - centre, axis=-1)) / 2)) / 2

    tissue = np.max([ball(27, 0, 0, -27), ball(19, 0, 0, 11), ball(13, 0, 0, 38), ball(6, 16, 0, 38)], axis=0)
    units = -1000 + 1040 * tissue + 1900 * ball(13, 0, 0, -27)
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    path = Path(folder, "snowman.nii.gz")
    nibabel.save(nibabel.Nifti1Image(units.astype(np.int16), nibabel.affines.from_matvec(axes)), path)
    return path
