"""`sample_rays`: evenly spaced points on the part of each ray that lies in a box."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from labkit.base.machine import available_memory
from labkit.ops.batch import Batch
from labkit.ops.primitive import Call, Primitive
from labkit.ops.validating import finite_number, full_precision, require_shape, require_tensors
from labkit.runtime.jobs import launch_over, run_jobs, runs_tuned
from labkit_kernels import rays as kernels
from labkit_kernels import rays_cpu

# Asking how much memory is left takes longer than filling a small output.
_ALWAYS_FITS_BYTES = 2**26

_NO_GRADIENT = (
    "sample_rays is not differentiable: the number of samples jumps as a ray moves. Detach its inputs. "
    "To train a camera, rebuild the points from the offsets as origin + t * direction."
)
_NO_VMAP = (
    "sample_rays cannot run under vmap, because each batch item would have its own number of samples. "
    "Flatten the rays instead: sample_rays(origins.reshape(-1, 3), directions.reshape(-1, 3), ...). "
    "With R rays an item, offsets[::R] then marks where each item starts."
)


@torch.compiler.allow_in_graph
def sample_rays(
    origins: Tensor, directions: Tensor, box_min: Tensor, box_max: Tensor, step: float
) -> tuple[Tensor, Tensor]:
    """Sample rays inside a box: `(R, 3)` twice, `(3,)` twice -> `points (T, 3)`, `offsets (R+1,)`.

    Samples lie along the unit direction at `t_enter + (j + 0.5) * step < t_exit`, with `t_enter >= 0`.
    A ray that misses, or has a NaN or infinite coordinate, has none.
    It is not differentiable and has no vmap rule. Under autocast it runs in float32.
    """
    named = {"origins": origins, "directions": directions, "box_min": box_min, "box_max": box_max}
    require_tensors(**named)
    require_shape("origins", origins, "R", 3)
    require_shape("directions", directions, "R", 3, R=origins.shape[0])
    require_shape("box_min", box_min, 3)
    require_shape("box_max", box_max, 3)
    origins, directions, box_min, box_max = full_precision(**named)
    options = (finite_number("step", step, positive=True),)
    return _count_and_fill(origins, directions, torch.stack([box_min, box_max]), options)


# The data-dependent size breaks a graph, and torch 2.11 then fails as it traces into these calls.
@torch.compiler.disable
def _count_and_fill(
    origins: Tensor, directions: Tensor, box: Tensor, options: tuple[float]
) -> tuple[Tensor, Tensor]:
    units, entries, offsets = _COUNT(origins, directions, box, options=options)
    return _FILL(origins, units, entries, offsets, options=options)[0], offsets


def _step(call: Call, like: Tensor) -> Any:
    return (np.float32 if like.dtype == torch.float32 else np.float64)(call.options[0])


def _allocate_count(call: Call, batch: Batch, origins: Tensor, *others: Tensor) -> list[Tensor]:
    rays = origins.shape[0]
    return [
        origins.new_empty(rays, 3),
        origins.new_empty(rays),
        origins.new_empty(rays + 1, dtype=torch.int64),
    ]


def _count(
    call: Call, batch: Batch, outputs: list[Tensor], origins: Tensor, directions: Tensor, box: Tensor
) -> None:
    low, high = box.tolist()
    if not all(-np.inf < a <= b < np.inf for a, b in zip(low, high, strict=True)):
        raise ValueError(
            f"box_min and box_max must be finite, with box_min <= box_max, but are {low} and {high}."
        )
    if not (moves := directions.any(dim=1)).all():
        raise ValueError(f"directions must not be zero, but directions[{int(moves.int().argmin())}] is.")
    units, entries, offsets = outputs
    arrays = origins.contiguous(), directions.contiguous(), box, _step(call, origins), units, entries
    launch_over(kernels.count, len(origins), *arrays, offsets.zero_()[1:])
    total = int(offsets.cumsum_(0)[-1])
    size = total * 3 * origins.element_size()
    if total >= kernels.MAX_SAMPLES or (
        origins.is_cpu and size > _ALWAYS_FITS_BYTES and size > available_memory()
    ):
        raise ValueError(
            f"step = {call.options[0]:g} gives at least {total:,} samples ({size / 2**30:,.1f} GiB). "
            f"They must fit in memory and number under {kernels.MAX_SAMPLES:,}. "
            "Use a larger step, or fewer rays at a time."
        )


def _fill(call: Call, batch: Batch, outputs: list[Tensor], origins: Tensor, *per_ray: Tensor) -> None:
    (points,) = outputs
    arrays = origins.contiguous(), *per_ray, _step(call, origins), points
    if not runs_tuned(points):
        launch_over(kernels.fill, len(points), *arrays)
    elif len(points):
        run_jobs(rays_cpu.fill, len(origins), *arrays, nanoseconds=len(points) + 10 * len(origins))


_COUNT = Primitive("sample_rays", _allocate_count, _count, _NO_GRADIENT, _NO_VMAP)
_FILL = Primitive(
    "sample_rays' fill",
    lambda call, batch, origins, units, entries, offsets: [origins.new_empty(offsets[-1].item(), 3)],
    _fill,
    _NO_GRADIENT,
    _NO_VMAP,
)
