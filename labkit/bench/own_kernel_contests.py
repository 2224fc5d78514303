# mypy: allow-untyped-defs
"""A user's kernel for one molecule, on a ragged batch with its gradient: one launch, a loop, and padding."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from numba import cuda
from torch import Tensor

from labkit.batching import ragged_vmap
from labkit.bench.contest import COMPILED, LABKIT, Contest, Setup, compiled
from labkit.bench.ragged_contests import molecule_inputs, one_by_one
from labkit.wiring import op

ONE, TWO = np.float32(1), np.float32(2)


@op(outputs=lambda atoms: atoms.new_zeros(1))
@cuda.jit
def morse(atoms, energy):
    """A thread for each atom."""
    i = cuda.grid(1)
    if i < atoms.shape[0]:
        own = np.float32(0)
        for j in range(i):
            x, y, z = atoms[i, 0] - atoms[j, 0], atoms[i, 1] - atoms[j, 1], atoms[i, 2] - atoms[j, 2]
            decay = math.exp(ONE - math.sqrt(x * x + y * y + z * z))
            own += decay * (decay - TWO)
        cuda.atomic.add(energy, 0, own)


def _padded(atoms: Tensor, rows: Tensor, is_atom: Tensor) -> Tensor:
    """`rows` and `is_atom` are `(molecules, most atoms)`, and are built beforehand."""
    padded, place = atoms[rows], torch.arange(rows.shape[1], device=rows.device)
    is_pair = is_atom[:, :, None] & (place[:, None] > place)
    # An axis at a time, which keeps the innermost axis long enough for vector code.
    squared = sum((padded[:, :, None, axis] - padded[:, None, :, axis]).square() for axis in range(3))
    decay = (1 - torch.where(is_pair, squared, 1).sqrt()).exp()
    return torch.where(is_pair, decay * (decay - 2), 0).sum((1, 2))[:, None]


def _with_gradient(energies: Callable[..., Tensor], atoms: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
    each = energies(atoms, *others)
    return each.detach(), torch.autograd.grad(each.sum(), atoms)[0]


def against_loop_and_padding(setup: Setup) -> Iterator[Contest]:
    atoms, offsets = molecule_inputs(setup, setup.sized(2048))
    lengths = offsets.diff()
    place = torch.arange(int(lengths.max()), device=setup.device)
    is_atom = place < lengths[:, None]
    rows = (offsets[:-1, None] + place) * is_atom
    name = f"ragged_vmap(op), {len(lengths):,} molecules of up to {len(place)} atoms, and backward"
    contest, atoms = Contest(name, len(lengths), "molecules"), atoms.requires_grad_()
    contest.add(LABKIT, _with_gradient, ragged_vmap(morse), atoms, offsets)
    contest.add("loop", _with_gradient, partial(one_by_one, morse), atoms, offsets)
    if setup.compile:
        contest.add(f"{COMPILED}, padded", _with_gradient, compiled(_padded), atoms, rows, is_atom)
    yield contest
