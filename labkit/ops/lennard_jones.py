"""`pair_energy`: the Lennard-Jones energy of each molecule in a ragged batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from labkit.batching.offsets import require_offsets, require_offsets_form
from labkit.ops.batch import Batch
from labkit.ops.primitive import Call, Gradients, Primitive
from labkit.ops.segments import plain_offsets, spread
from labkit.ops.validating import finite_number, full_precision, require_shape, require_tensors
from labkit.runtime.jobs import launch_over, run_jobs, runs_tuned
from labkit_kernels import pair_energy as kernels
from labkit_kernels import pair_energy_cpu


@torch.compiler.allow_in_graph
def pair_energy(
    positions: Tensor, offsets: Tensor, sigma: float | Tensor = 1.0, epsilon: float | Tensor = 1.0
) -> Tensor:
    """The Lennard-Jones energy of each segment: `(T, 3)`, `(B+1,)` -> `(B,)`.

    Each pair adds `4 * epsilon * ((sigma/r)**12 - (sigma/r)**6)`. Under autocast it runs in float32.
    There is no cutoff, so time grows with pairs; memory grows with atoms. It is twice differentiable.
    `sigma` and `epsilon` are numbers, or 0-d tensors to be learned or vmapped.
    """
    learned = {name: v for name, v in (("sigma", sigma), ("epsilon", epsilon)) if isinstance(v, Tensor)}
    require_tensors(positions=positions, offsets=offsets, **learned)
    require_shape("positions", positions, "T", 3)
    require_offsets_form(offsets)
    for name, value in learned.items():
        require_shape(name, value)
    (positions,) = full_precision(positions=positions)
    # The energy depends on positions / sigma and is linear in epsilon, so tensors need no kernel.
    if isinstance(sigma, Tensor):
        positions, sigma = positions / sigma, 1.0
    fixed_epsilon = 1.0 if isinstance(epsilon, Tensor) else finite_number("epsilon", epsilon)
    (energies,) = _ENERGY(
        positions, offsets, options=(finite_number("sigma", sigma, positive=True), fixed_epsilon)
    )
    return energies * epsilon if isinstance(epsilon, Tensor) else energies


def _run(cuda_kernel: Any, cpu_kernel: Any, call: Call, batch: Batch, out: Tensor, *tensors: Tensor) -> None:
    positions, *vectors = (batch.each(tensor).contiguous() for tensor in (tensors[0], *tensors[2:]))
    offsets, atoms = plain_offsets(tensors[1]), positions.shape[0] * positions.shape[1]
    real = np.float32 if positions.dtype == torch.float32 else np.float64
    arrays = positions, offsets, *vectors, *map(real, call.options), batch.flat(out)
    if cpu_kernel and runs_tuned(positions):
        segments = offsets.shape[0] - 1
        mean_length = positions.shape[1] / max(segments, 1)
        run_jobs(cpu_kernel, batch.size * segments, *arrays, nanoseconds=atoms * (5 + mean_length / 4))
    else:
        out.zero_()
        launch_over(cuda_kernel, atoms, *arrays)


def _energy(call: Call, batch: Batch, outputs: list[Tensor], positions: Tensor, offsets: Tensor) -> None:
    require_offsets(plain_offsets(offsets), positions.shape[-2], "positions")
    _run(kernels.energy, pair_energy_cpu.energy, call, batch, outputs[0], positions, offsets)


def _energy_backward(
    call: Call, needs: Sequence[bool], tensors: Sequence[Tensor], upstream: Tensor
) -> Gradients:
    positions, offsets = tensors
    (gradient,) = call.then(_GRADIENT, *call.options)(positions, offsets)
    return spread(call, upstream, offsets, positions).unsqueeze(-1) * gradient, None


def _per_atom(call: Call, batch: Batch, positions: Tensor, *others: Tensor) -> list[Tensor]:
    return [positions.new_empty((*batch.shape, *batch.item_shape(positions)))]


_HESSIAN_PRODUCT = Primitive(
    "pair_energy's second derivative",
    _per_atom,
    lambda call, batch, outputs, *tensors: _run(
        kernels.hessian_product, None, call, batch, outputs[0], *tensors
    ),
    "pair_energy has no third derivative. For Hessian products, use torch.func.vjp of torch.func.grad.",
)
_GRADIENT = Primitive(
    "pair_energy's gradient",
    _per_atom,
    lambda call, batch, outputs, *tensors: _run(
        kernels.gradient, pair_energy_cpu.gradient, call, batch, outputs[0], *tensors
    ),
    lambda call, needs, tensors, upstream: (
        call.then(_HESSIAN_PRODUCT, *call.options)(*tensors, upstream)[0],
        None,
    ),
)
_ENERGY = Primitive(
    "pair_energy",
    lambda call, batch, positions, offsets: [positions.new_empty((*batch.shape, offsets.shape[-1] - 1))],
    _energy,
    _energy_backward,
)
