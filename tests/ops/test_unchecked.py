"""`validate=False`: nothing is read on the host, and no index in memory is trusted."""

import functools

import numba
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import labkit
from labkit.runtime import jobs
from tests.ops.cases import CASES, gradients

CHECKED = [case for case in CASES if case.name != "encode"]


def with_wild_indices():
    """Every op that takes labels or offsets, forward and backward, on integers of all sizes."""
    wild = torch.tensor([0, 1, 3, -1, -7, 26, 10**6, 2**40, 2**63 - 1, -(2**63)])
    for case in CHECKED:
        for _ in range(20):
            args = [t if t.is_floating_point() else wild[torch.randint(10, t.shape)] for t in case.inputs()]
            if not all(t.is_floating_point() for t in args):
                gradients(lambda *a, case=case: case.op(*a, validate=False), args)


@pytest.mark.slow
def test_the_cuda_kernels_stay_inside_their_arrays():
    with labkit.cpu_backend("source"):  # It checks every index, and raises.
        with_wild_indices()


@pytest.mark.slow
def test_the_tuned_kernels_stay_inside_their_arrays(monkeypatch):
    # They compile again, with numba's own checks.
    monkeypatch.setattr(numba.config, "BOUNDSCHECK", 1)
    monkeypatch.setattr(jobs, "tuned", functools.cache(jobs.tuned.__wrapped__))
    monkeypatch.setattr(jobs, "disk_cache", lambda: None)
    with pytest.raises(IndexError):
        jobs.run_jobs(numba.njit(lambda first, last, x: x[last]), 1, torch.ones(2)[:1], nanoseconds=0)
    with_wild_indices()
    assert jobs.tuned.cache_info().currsize > 6


@pytest.mark.parametrize("case", CHECKED, ids=lambda case: case.name)
@pytest.mark.parametrize("validate", [True, False])
def test_only_what_waits_is_left_out_of_cuda_graphs(case, validate):
    graph = make_fx(lambda *a: case.op(*a, validate=validate), tracing_mode="fake")(*case.inputs()).graph
    (call,) = (node.target for node in graph.nodes if str(node.target).startswith("labkit."))
    assert (torch.Tag.cudagraph_unsafe in call.tags) == validate
