"""Ragged batches of atoms, as flat positions and offsets. Real geometries come from ASE.

On covalent molecules the Lennard-Jones energy is a test function, not chemistry.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from labkit.batching import offsets_from_lengths


def _pack(molecules: Sequence[np.ndarray], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    positions = torch.from_numpy(np.concatenate(molecules)).to(dtype)
    return positions, offsets_from_lengths(torch.tensor([len(atoms) for atoms in molecules]))


@functools.cache
def _g2() -> list[np.ndarray]:
    from ase.collections import g2

    return [atoms.positions for atoms in g2]


def g2_molecules(count: int = 162, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
    """The 162 systems of the G2 set (1 to 14 atoms, in angstroms), repeated to `count`."""
    return _pack(list(itertools.islice(itertools.cycle(_g2()), count)), dtype)


@functools.cache
def _g2_by_ase() -> dict[str, np.ndarray]:
    from ase.calculators.lj import LennardJones
    from ase.collections import g2

    referee = LennardJones(rc=1e3)  # A cutoff so far away that every pair counts.
    found = [(referee.get_potential_energy(system), referee.get_forces(system)) for system in g2]
    energies, forces = zip(*found, strict=True)
    return {"energies": np.array(energies), "forces": np.concatenate(forces)}


def compare_with_ase(energies: Tensor, forces: Tensor) -> None:
    """Print whether these are ASE's Lennard-Jones energies and forces for the float64 `g2_molecules()`."""
    verdicts = []
    for (name, theirs), ours in zip(_g2_by_ase().items(), (energies, forces), strict=True):
        right = np.allclose(ours.numpy(force=True), theirs, rtol=1e-9, atol=1e-9)
        verdicts.append(f"{name} {'match ASE' if right else 'have NaN' if ours.isnan().any() else 'differ'}")
    print(", ".join(verdicts))


@functools.cache
def _icosahedron() -> np.ndarray:
    """2,057 atoms about 1.1 apart, innermost first."""
    from ase.cluster import Icosahedron

    positions = Icosahedron("Ar", noshells=9, latticeconstant=1.6).positions
    positions = positions - positions.mean(0)
    return positions[np.argsort(np.linalg.norm(positions, axis=1).round(6), kind="stable")]


def clusters(count: int, skew: float, mean_atoms: float = 20) -> tuple[Tensor, Tensor]:
    """`count` jittered cores of an icosahedral cluster, with log-normal sizes of 1 to 2,057 atoms.

    `skew` is the standard deviation of the logarithm of the size: at 0 all have `mean_atoms` atoms.
    """
    random, atoms = np.random.default_rng(0), _icosahedron()
    sizes = random.lognormal(math.log(mean_atoms) - skew**2 / 2, skew, count).round().clip(1, len(atoms))
    return _pack([atoms[:n] + random.normal(0, 0.02, (n, 3)) for n in sizes.astype(int)], torch.float32)
