"""`pair_energy`: the Lennard-Jones energy of each molecule in a ragged batch."""

import functools
from typing import Any

import torch
from torch import Tensor

from labkit.base.offsets import require_offsets_form
from labkit.ops.segment_reduce import FEW_ROWS, FULL_GPU, segment_reduce, spread
from labkit.ops.validating import (
    finite_number,
    full_precision,
    kept_offsets,
    number_like,
    require_each_offsets,
    require_shape,
    require_tensors,
)
from labkit.runtime import chosen_backend, run_jobs
from labkit.wiring import Batch, covering, op
from labkit_kernels import pair_energy as kernels
from labkit_kernels import pair_energy_cpu


@torch.compiler.allow_in_graph
def pair_energy(
    positions: Tensor,
    offsets: Tensor,
    sigma: float | Tensor = 1.0,
    epsilon: float | Tensor = 1.0,
    *,
    validate: bool = True,
) -> Tensor:
    """The Lennard-Jones energy of each segment, `(B,)`.

    Each pair adds `4 * epsilon * ((sigma/r)**12 - (sigma/r)**6)`. Under autocast it runs in float32.
    There is no cutoff, so time grows with pairs; memory grows with atoms.

    Args:
        positions: `(T, 3)`.
        offsets: `(B+1,)`, from 0 to T.
        sigma, epsilon: numbers, or 0-d tensors to be learned or vmapped.
        validate: False skips checking the offsets, so that a GPU never waits.

    >>> import labkit, torch
    >>> positions = torch.tensor([[0, 0, 0], [0, 0, 2 ** (1 / 6)]])  # At the bottom of the well.
    >>> round(labkit.ops.pair_energy(positions, torch.tensor([0, 2])).item(), 4)
    -1.0
    """
    learned = {name: v for name, v in (("sigma", sigma), ("epsilon", epsilon)) if isinstance(v, Tensor)}
    require_tensors(positions=positions, offsets=offsets, **learned)
    require_shape("positions", positions, "T", 3)
    require_offsets_form(offsets)
    for name, value in learned.items():
        require_shape(name, value)
    (positions,), offsets = full_precision(positions=positions), kept_offsets(offsets, positions, "positions")
    # The energy depends on positions / sigma and is linear in epsilon, so tensors need no kernel.
    if isinstance(sigma, Tensor):
        positions, sigma = positions / sigma, 1.0
    depth = 1.0 if isinstance(epsilon, Tensor) else finite_number("epsilon", epsilon)
    numbers = (number_like(positions, n) for n in (finite_number("sigma", sigma, positive=True), depth))
    energies = _energy(positions, offsets, *numbers, validate=validate)
    return energies * epsilon if isinstance(epsilon, Tensor) else energies


def _each_atom(positions: Tensor, *others: Any) -> tuple[int, int]:
    return covering(len(positions))


_per_atom = op(outputs=lambda positions, *others: positions.new_empty(positions.shape), grid=_each_atom)
_gradient = _per_atom(kernels.pair_energy_gradient)
_hessian_product = _per_atom(kernels.pair_energy_hessian_product)
_energy = op(
    outputs=lambda positions, offsets, *_: positions.new_zeros(offsets.shape[0] - 1), grid=_each_atom
)(kernels.pair_energy)
_energy.register_validation(
    lambda positions, offsets, *_: require_each_offsets(offsets, positions.shape[-2], "positions")
)


def _on_cpu(kernel: Any, batch: Batch, positions: Tensor, offsets: Tensor, *rest: Any) -> Any:
    *numbers, out = rest
    atoms, segments = positions.shape[-2], offsets.shape[-1] - 1
    # A job owns its segment's result, so samples cannot add into the same one.
    if out.shape[: batch.levels] != batch.shape:
        return NotImplemented
    arrays = batch.array(positions), batch.array(offsets), batch.rows(positions, offsets), *numbers
    cost = batch.size * atoms * (5 + atoms / max(segments, 1) / 4)
    return run_jobs(kernel, batch.size * segments, *arrays, batch.array(out), nanoseconds=cost)


_energy.register_cpu(functools.partial(_on_cpu, pair_energy_cpu.energy))
_gradient.register_cpu(functools.partial(_on_cpu, pair_energy_cpu.gradient))


def _by_warp(kernel: Any, batch: Batch, positions: Tensor, offsets: Tensor, *rest: Any) -> Any:
    """A warp for each atom, if the segments are long, or the atoms too few to fill a GPU."""
    atoms, segments = positions.shape[-2], offsets.shape[-1] - 1
    pays = atoms >= FEW_ROWS and (atoms >= 64 * segments or batch.size * atoms < FULL_GPU)
    if not pays or (positions.is_cpu and chosen_backend.get() != "source"):  # The simulator has no warps.
        return NotImplemented
    return batch.launch(kernel, *covering(32 * atoms), positions.contiguous(), offsets.contiguous(), *rest)


_energy.register_launch(functools.partial(_by_warp, kernels.pair_energy_by_warp))
_gradient.register_launch(functools.partial(_by_warp, kernels.pair_energy_gradient_by_warp))


@_energy.register_backward
def _(inputs: tuple, outputs: tuple, grads: tuple) -> tuple:
    positions, offsets, *_ = inputs
    return spread(grads[0][:, None], offsets, positions.shape[0]) * _gradient(*inputs), None, None, None


@_energy.register_jvp
def _(inputs: tuple, outputs: tuple, tangents: tuple) -> Tensor:
    return segment_reduce((_gradient(*inputs) * tangents[0]).sum(1), inputs[1], validate=False)


# The Hessian is symmetric, so one product serves both directions.
_gradient.register_backward(
    lambda inputs, outputs, grads: (_hessian_product(*inputs, *grads), None, None, None)
)
_gradient.register_jvp(lambda inputs, outputs, tangents: _hessian_product(*inputs, tangents[0]))
