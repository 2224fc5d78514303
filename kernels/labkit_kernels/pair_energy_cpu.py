"""The Lennard-Jones kernels for a CPU. A job is one segment of one sample.

Arrays have a leading axis of rows. Sample `b` uses `positions[rows[0, b]]` and `offsets[rows[1, b]]`.

Molecules are too short for LLVM's loop vectoriser, so the vectors are explicit:
a few atoms stay in registers while the segment's other atoms pass by.
"""

import numpy as np

from labkit_kernels.annotations import Floats, Integers, Lanes, Real, Triple
from labkit_kernels.compiling import cpu_helper, cpu_kernel
from labkit_kernels.pair_energy import pair_slope, pair_term
from labkit_kernels.searching import span
from labkit_kernels.vectors import lane_sum, lanes_below, lanes_except, load, store

LANES, RING_LANES = 16, 8


@cpu_helper
def atoms_of(b: int, s: int, total: int, offsets: Integers, rows: Integers) -> tuple[int, int]:
    """A segment's start and stop among the atoms of all rows."""
    start, stop = span(offsets[rows[1, b]], s, total)
    return rows[0, b] * total + start, rows[0, b] * total + stop


@cpu_helper
def load_atoms(flat: Floats, first: int, count: int, scratch: Floats) -> Triple:
    """x, y and z of up to `LANES` atoms. Spare lanes hold other values, which the caller masks."""
    if 3 * (first + LANES) <= len(flat):
        for k in range(LANES):  # A constant length compiles to a few shuffles.
            for axis in range(3):
                scratch[axis * LANES + k] = flat[np.uint64(3 * (first + k) + axis)]
    else:
        for k in range(count):
            for axis in range(3):
                scratch[axis * LANES + k] = flat[np.uint64(3 * (first + k) + axis)]
    return load(scratch, 0, LANES), load(scratch, LANES, LANES), load(scratch, 2 * LANES, LANES)


@cpu_helper
def displacements(atoms: Triple, flat: Floats, j: int) -> Triple:
    x, y, z = flat[np.uint64(3 * j)], flat[np.uint64(3 * j + 1)], flat[np.uint64(3 * j + 2)]
    return atoms[0] - x, atoms[1] - y, atoms[2] - z


@cpu_helper
def ring_atoms(ring: Floats, room: int, i: int) -> Triple:
    return load(ring, i, RING_LANES), load(ring, room + i, RING_LANES), load(ring, 2 * room + i, RING_LANES)


@cpu_helper
def ring_energy(ring: Floats, room: int, count: int, sigma: Real, zeros: Lanes) -> float:
    """`ring` has x, y and z `room` apart, each twice over. An atom meets the next `count // 2` round it.

    Every atom then has as many partners, so no lanes idle as they would on a triangle of pairs.
    """
    total = 0.0
    for i in range(0, count, RING_LANES):
        (x, y, z), sums, term = ring_atoms(ring, room, i), zeros, zeros
        for j in range(i + 1, i + 1 + count // 2):
            other = ring_atoms(ring, room, j)
            dx, dy, dz = x - other[0], y - other[1], z - other[2]
            sums, term = sums + term, pair_term(dx * dx + dy * dy + dz * dz, sigma)
        # In an even ring, the last partner lies opposite, and counts the same pair.
        total += lane_sum(lanes_below(sums + term * (1.0 if count % 2 else 0.5), count - i))
    return total


@cpu_kernel
def energy(
    first: int,
    last: int,
    positions: Floats,
    offsets: Integers,
    rows: Integers,
    sigma: Real,
    epsilon: Real,
    out: Floats,
) -> None:
    flat, room, ring = positions.reshape(-1), RING_LANES, np.zeros(3 * RING_LANES, positions.dtype)
    zeros = load(ring, 0, RING_LANES)
    for job in range(first, last):
        b, s = divmod(job, offsets.shape[1] - 1)
        start, stop = atoms_of(b, s, positions.shape[1], offsets, rows)
        count = stop - start
        if 2 * count + RING_LANES > room:
            room = 3 * count + RING_LANES
            ring = np.zeros(3 * room, positions.dtype)
        for k in range(count):
            for axis in range(3):
                place = np.uint64(axis * room + k)
                ring[place] = ring[place + np.uint64(count)] = flat[np.uint64(3 * (start + k) + axis)]
        out[b, s] = epsilon * ring_energy(ring, room, count, sigma, zeros)


@cpu_kernel
def gradient(
    first: int,
    last: int,
    positions: Floats,
    offsets: Integers,
    rows: Integers,
    sigma: Real,
    epsilon: Real,
    out: Floats,
) -> None:
    flat, result, scratch = positions.reshape(-1), out.reshape(-1), np.zeros(3 * LANES, positions.dtype)
    zeros = load(scratch, 0, LANES)
    for job in range(first, last):
        b, s = divmod(job, offsets.shape[1] - 1)
        start, stop = atoms_of(b, s, positions.shape[1], offsets, rows)
        shift = (b - rows[0, b]) * positions.shape[1]  # Samples may share positions, but not results.
        for i in range(start, stop, LANES):
            count = min(LANES, stop - i)
            atoms, x, y, z = load_atoms(flat, i, count, scratch), zeros, zeros, zeros
            for j in range(start, stop):
                dx, dy, dz = displacements(atoms, flat, j)
                slope = lanes_except(pair_slope(dx * dx + dy * dy + dz * dz, sigma), j - i)
                x, y, z = x + slope * dx, y + slope * dy, z + slope * dz
            store(scratch, 0, x)
            store(scratch, LANES, y)
            store(scratch, 2 * LANES, z)
            for k in range(count):
                for axis in range(3):
                    result[np.uint64(3 * (shift + i + k) + axis)] = epsilon * scratch[axis * LANES + k]
