"""`sample_rays` and `sample_rays_padded`: evenly spaced points on the part of each ray that lies in a box."""

from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from labkit.base.machine import available_memory
from labkit.ops.validating import finite_number, full_precision, number_like, require_shape, require_tensors
from labkit.runtime import run_jobs
from labkit.wiring import Batch, covering, op
from labkit_kernels import sample_rays as kernels
from labkit_kernels import sample_rays_cpu

# Asking how much memory is left takes longer than filling a small output.
_ALWAYS_FITS_BYTES = 2**26


@torch.compiler.allow_in_graph
def sample_rays(
    origins: Tensor,
    directions: Tensor,
    box_min: Tensor,
    box_max: Tensor,
    step: float,
    *,
    validate: bool = True,
) -> tuple[Tensor, Tensor]:
    """Sample rays inside a box, and return `points (T, 3)` and `offsets (R+1,)`.

    Samples lie along the unit direction at `t_enter + (j + 0.5) * step < t_exit`, with `t_enter >= 0`.
    A ray that misses, or has a NaN or infinite coordinate, has none. Under autocast it runs in float32.
    For gradients or vmap, use `sample_rays_padded`.

    Args:
        origins, directions: `(R, 3)`.
        box_min, box_max: `(3,)`.
        step: the distance between samples.
        validate: False skips checking the box and the directions. A GPU still waits, to learn T.

    >>> import labkit, torch
    >>> rays = torch.tensor([[-2.0, 0, 0], [-2, 5, 0]]), torch.tensor([[1.0, 0, 0], [1, 0, 0]])
    >>> points, offsets = labkit.ops.sample_rays(*rays, -torch.ones(3), torch.ones(3), 0.5)
    >>> points[:, 0].tolist(), offsets.tolist()
    ([-0.75, -0.25, 0.25, 0.75], [0, 4, 4])
    """
    return _count_and_fill(origins, directions, box_min, box_max, step, validate=validate)


@torch.compiler.allow_in_graph
def sample_rays_padded(
    origins: Tensor,
    directions: Tensor,
    box_min: Tensor,
    box_max: Tensor,
    step: float,
    max_samples: int,
    *,
    validate: bool = True,
) -> tuple[Tensor, Tensor]:
    """The samples of `sample_rays` as `points (R, K, 3)`, with a bool `mask (R, K)` of the places in use.

    Unused places hold zeros, and a longer ray is cut. The shapes are fixed, so it runs under vmap.
    It is differentiable in the rays and the box; the mask counts as a constant.

    Args:
        origins, directions, box_min, box_max, step: as for `sample_rays`.
        max_samples: K. The box's diagonal over `step`, rounded up, cuts no ray.
        validate: False skips checking the box and the directions, so that a GPU never waits.

    >>> import labkit, torch
    >>> rays = torch.tensor([[-2.0, 0, 0]]), torch.tensor([[1.0, 0, 0]])
    >>> points, mask = labkit.ops.sample_rays_padded(*rays, -torch.ones(3), torch.ones(3), 1.0, 3)
    >>> points[..., 0].tolist(), mask.tolist()
    ([[-0.5, 0.5, 0.0]], [[True, True, False]])
    """
    inputs = _checked(origins, directions, box_min, box_max, step)
    if isinstance(max_samples, bool) or not isinstance(max_samples, int | np.integer | torch.SymInt):
        raise TypeError(f"max_samples must be an int, but is {max_samples!r}. To round up, use math.ceil.")
    if max_samples < 0:
        raise ValueError(f"max_samples must not be negative, but is {max_samples}.")
    return _padded(*inputs, max_samples, validate=validate)


def _checked(origins: Tensor, directions: Tensor, box_min: Tensor, box_max: Tensor, step: float) -> tuple:
    named = {"origins": origins, "directions": directions, "box_min": box_min, "box_max": box_max}
    require_tensors(**named)
    require_shape("origins", origins, "R", 3)
    require_shape("directions", directions, "R", 3, R=origins.shape[0])
    require_shape("box_min", box_min, 3)
    require_shape("box_max", box_max, 3)
    tensors = full_precision(**named)
    return *tensors, number_like(tensors[0], finite_number("step", step, positive=True))


def _require_box_and_directions(
    _: Tensor, directions: Tensor, box_min: Tensor, box_max: Tensor, *rest: Any
) -> None:
    low, high = np.broadcast_arrays(box_min.numpy(force=True), box_max.numpy(force=True))
    if (bad := ~(np.isfinite(low) & np.isfinite(high) & (low <= high)).all(-1)).any():
        raise ValueError(
            "box_min and box_max must be finite, with box_min <= box_max, "
            f"but are {low[bad][0].tolist()} and {high[bad][0].tolist()}."
        )
    if not (moves := directions.any(dim=-1)).all():
        raise ValueError(f"directions must not be zero, but directions[{(~moves).nonzero()[0, -1]}] is.")


def _places(origins: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    shape = origins.shape[0], others[-1]
    return origins.new_empty(*shape, 3), origins.new_empty(shape, dtype=torch.bool)


_padded = op(outputs=_places, grid=lambda origins, *others: covering(len(origins) * others[-1]))(
    kernels.sample_rays_padded
)
_padded.register_validation(_require_box_and_directions)


@_padded.register_cpu
def _(batch: Batch, *args: Any) -> None:
    *inputs, step, _, points, mask = args
    arrays = *map(batch.array, inputs), batch.rows(*inputs), step, batch.array(points), batch.array(mask)
    rays = batch.size * mask.shape[-2]
    run_jobs(sample_rays_cpu.padded, rays, *arrays, nanoseconds=mask.numel() + 30 * rays)


# The data-dependent size breaks a graph, and torch 2.11 then fails as it traces into these calls.
@torch.compiler.disable
def _count_and_fill(*given: Any, validate: bool) -> tuple[Tensor, Tensor]:
    inputs = _checked(*given)
    entries, units, counts = _count(*inputs, validate=validate)
    offsets = counts.cumsum(0)
    return _fill(inputs[0], units, entries, offsets, inputs[-1]), offsets


def _per_ray(origins: Tensor, *others: Any) -> tuple[Tensor, ...]:
    rays = origins.shape[0]
    return origins.new_empty(rays), origins.new_empty(rays, 3), origins.new_zeros(rays + 1, dtype=torch.int64)


_count = op(outputs=_per_ray)(kernels.sample_rays_count)
_fill = op(
    outputs=lambda origins, units, entries, offsets, step: origins.new_empty(offsets[-1].item(), 3),
    grid=lambda origins, units, entries, offsets, step: covering(int(offsets[-1])),
)(kernels.sample_rays_fill)


def _refuse_vmap(origins: Tensor) -> None:
    if origins.dim() > 2:
        raise NotImplementedError(
            "sample_rays cannot run under vmap, because each sample would have its own number of points. "
            "Use sample_rays_padded. Flatten the rays if padding would waste too much: with R rays a sample, "
            "offsets[::R] then marks where each sample starts."
        )


def _refuse_derivative(inputs: tuple, outputs: tuple, changes: tuple) -> NoReturn:
    raise NotImplementedError(
        "sample_rays is not differentiable: the number of samples jumps as a ray moves. "
        "Use sample_rays_padded, or detach the inputs."
    )


for _half in (_count, _fill):
    _half.register_backward(_refuse_derivative)
    _half.register_jvp(_refuse_derivative)


@_count.register_validation
def _(origins: Tensor, *others: Any) -> None:
    _refuse_vmap(origins)
    _require_box_and_directions(origins, *others)


@_fill.register_validation
def _(origins: Tensor, units: Tensor, entries: Tensor, offsets: Tensor, step: float) -> None:
    _refuse_vmap(origins)
    total = int(offsets[-1])
    size = total * 3 * origins.element_size()
    too_large = origins.is_cpu and size > _ALWAYS_FITS_BYTES and size > available_memory()
    if total >= kernels.MAX_SAMPLES or too_large:
        raise ValueError(
            f"step = {step:g} gives at least {total:,} samples ({size / 2**30:,.1f} GiB). "
            f"They must fit in memory and number under {kernels.MAX_SAMPLES:,}. "
            "Use a larger step, or fewer rays at a time."
        )


@_fill.register_cpu
def _(batch: Batch, origins: Tensor, *rest: Any) -> None:
    cost = len(rest[-1]) + 10 * len(origins)
    run_jobs(sample_rays_cpu.fill, len(origins), origins.contiguous(), *rest, nanoseconds=cost)
