"""Barriers and warp operations that only some threads come to."""

import numpy as np
import pytest
from numba import cuda

import labkit

pytestmark = pytest.mark.slow
FULL = 0xFFFFFFFF


@cuda.jit(device=True)
def meet(way, mask):
    if way == 0:
        cuda.syncthreads()
    elif way == 1:
        cuda.ballot_sync(mask, True)
    elif way == 2:
        cuda.shfl_sync(mask, 1, 0)
    else:
        cuda.syncwarp(mask)


@cuda.jit
def returns_early(out, n, way, mask):
    t = cuda.threadIdx.x
    if t >= n:
        return
    for k in range(3):
        if k != 1:
            meet(way, mask)
        if t > n - 3 - k:
            return
    out[t] = 1


@cuda.jit
def goes_round(out, n, way, mask):
    t = cuda.threadIdx.x
    if t < n:
        meet(way, mask)
    if out[0]:
        return
    if out[1]:
        for _ in range(t % 2):
            meet(way, mask)


def found(kernel, *args, threads=40, first=(0, 0)):
    out = np.resize(np.array(first), 64)
    return labkit.trace(kernel, 1, threads, out, *args, outputs=()).problems


@pytest.mark.parametrize(
    ("way", "call"), [*enumerate(["syncthreads", "ballot_sync", "shfl_sync", "syncwarp"])]
)
def test_a_return_is_right_and_a_branch_round_is_not(way, call):
    assert found(returns_early, 20, way, FULL) == []
    assert found(goes_round, 40, way, FULL) == found(goes_round, 0, way, FULL) == []
    for n, first in (20, (0, 0)), (20, (1, 0)), (40, (0, 1)):
        [problem] = found(goes_round, n, way, FULL, first=first)
        assert problem.kind == "barrier" and f"cuda.{call}(" in problem.message
    # A warp operation concerns only the lanes in its mask.
    for n, mask in (32, FULL), (20, 2**20 - 1):
        assert len(found(goes_round, n, way, mask)) == (way == 0)


def test_one_barrier_in_different_turns_of_a_loop():
    @cuda.jit
    def staggered(out):
        for k in range(2):
            if k == cuda.threadIdx.x % 2:
                cuda.syncthreads()

    [problem] = found(staggered)
    assert "thread 0 of block 0 and thread 1 of block 0 reach a barrier in different turns" in problem.message


def test_a_shuffle_from_a_lane_that_has_returned_matters_only_if_its_value_does():
    @cuda.jit
    def neighbours(out, n, used):
        t = cuda.threadIdx.x
        if t >= n:
            return
        other = cuda.shfl_down_sync(FULL, t, 1)
        out[t] = other if t < used else 0

    assert found(neighbours, 20, 19) == []
    [problem] = found(neighbours, 20, 20)
    assert "thread 19 of block 0 shuffles from lane 20" in problem.message and "shfl_down" in problem.message
