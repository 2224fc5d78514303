"""Races, against a search of every pair of accesses for a chain of barriers that orders them."""

import itertools

import numpy as np
import pytest
from numba import cuda, float32

import labkit

pytestmark = pytest.mark.slow
LOAD, STORE, ATOMIC = range(3)
NOTHING, WARP, BLOCK, GRID = range(4)
BLOCKS, THREADS, STEPS, CELLS = 2, 34, 4, 12
ACTIVE = [0, 1, 2, 3, 32, 33, 34, 35]  # Lanes of two warps, and of a second block. The others only wait.


@cuda.jit
def scripted(kinds, cells, waits, masks, memory):
    i, grid = cuda.grid(1), cuda.cg.this_grid()
    for step in range(len(waits)):
        kind, cell = kinds[i, step], cells[i, step]
        if kind == LOAD:
            kinds[i, step] = memory[cell] * 0
        elif kind == STORE:
            memory[cell] = 1
        elif kind == ATOMIC:
            cuda.atomic.add(memory, cell, 1)
        if waits[step] == GRID:
            grid.sync()
        elif waits[step] == BLOCK:
            cuda.syncthreads()
        elif waits[step] == WARP and i < 32 and masks[step] >> i & 1:
            cuda.syncwarp(masks[step])


def racing_cells(kinds, cells, waits, masks):
    def meets(thread, step):
        if waits[step] == WARP and thread < 32 and masks[step] >> thread & 1:
            return {other for other in range(32) if masks[step] >> other & 1}
        same_block = {other for other in ACTIVE if other // THREADS == thread // THREADS}
        return {GRID: set(ACTIVE), BLOCK: same_block}.get(waits[step], {thread})

    def ordered(a, b):
        informed = {a[0]}
        for step in range(a[1], b[1]):
            informed = set().union(*(meets(thread, step) for thread in informed))
        return b[0] in informed

    pairs = itertools.combinations([(thread, step) for step in range(STEPS) for thread in ACTIVE], 2)
    return {
        cells[a]
        for a, b in pairs
        if cells[a] == cells[b] and (kinds[a] != kinds[b] or kinds[a] == STORE) and not ordered(a, b)
    }


def test_races_match_a_comparison_of_every_pair():
    outcomes = set()
    for seed in range(60):
        random = np.random.default_rng(seed)
        kinds, cells = np.full((2, BLOCKS * THREADS, STEPS), -1)
        kinds[ACTIVE], cells[ACTIVE] = (
            random.integers(0, 3, (8, STEPS)),
            random.integers(0, CELLS, (8, STEPS)),
        )
        if seed % 2:  # Keep each warp to itself, so that only its own syncs can decide.
            cells[ACTIVE[:4]], cells[ACTIVE[4:]] = cells[ACTIVE[:4]] % 8, cells[ACTIVE[4:]] % 4 + 8
        waits, masks = (
            random.choice([NOTHING, WARP, WARP, WARP, BLOCK, GRID], STEPS),
            random.integers(1, 16, STEPS),
        )
        result = labkit.trace(scripted, BLOCKS, THREADS, kinds, cells, waits, masks, np.zeros(CELLS, int))
        expected = racing_cells(kinds, cells, waits, masks)
        found = {element for p in result.problems if p.kind.endswith("race") for element in p.elements}
        assert found == expected, seed
        outcomes.add(expected == racing_cells(kinds, cells, np.where(waits == WARP, NOTHING, waits), masks))
    assert outcomes == {True, False}  # Sometimes a syncwarp made the difference.


def test_a_warp_needs_a_syncwarp_between_its_write_and_its_read():
    @cuda.jit
    def swap(out, wait, wait_first):
        tile, t = cuda.shared.array(32, float32), cuda.laneid
        if wait_first:
            out[t] = tile[t ^ 1]
            cuda.syncwarp()
        tile[t] = t
        if wait:
            cuda.syncwarp()
        out[t] = tile[t ^ 1]

    def kinds(*waits):
        return [problem.kind for problem in labkit.trace(swap, 1, 32, np.zeros(32), *waits).problems]

    assert (kinds(True, False), kinds(False, False)) == ([], ["read-write race"])
    assert kinds(True, True) == ["uninitialised"]
