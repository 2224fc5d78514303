"""Memory budgets, measured independently by `labkit.measure`."""

import functools
import re

import pytest
import torch
from torch import nn

from labkit import chunked_vmap, measure, switch
from labkit.base import torch_internals as internals
from labkit.measuring import peak_bytes

BUDGET = 2**20
DEVICES = [
    "cpu",
    pytest.param(
        "cuda",
        marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")],
    ),
]


def density(device):
    """logsumexp allocates a hidden temporary as large as its input."""
    centres = torch.randn(1000, device=device, requires_grad=True)
    return lambda x: (x * centres).logsumexp(0), (1,), [centres]


def network(device):
    """The parameters' gradients take a large share of the budget, whatever the chunk size."""
    model = nn.Sequential(nn.Linear(8, 384), nn.GELU(), nn.Linear(384, 384), nn.GELU(), nn.Linear(384, 1))
    return model.to(device), (8,), list(model.parameters())


def wide(device):
    """Outputs and input gradients are far larger than the budget, so no second copy of them fits."""
    return lambda x: x.sin() * x, (2048,), []


def convolution(device):
    model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 1, 3)).to(device)
    return lambda x: model(x).mean(), (1, 16, 16), list(model.parameters())


def working_memory(workload, rows, backward, device="cpu", **size):
    torch.manual_seed(0)
    fn, shape, parameters = workload(device)
    x = torch.randn(rows, *shape, device=device, requires_grad=backward)
    with torch.no_grad():
        upstream = torch.ones(rows, *fn(x[0]).shape, device=device)

    def step():
        with torch.set_grad_enabled(backward):
            y = chunked_vmap(fn, **size)(x)
        return torch.autograd.grad(y, [x, *parameters], upstream) if backward else y

    step()  # torch imports modules on first use, and they would be counted
    results = upstream.nbytes + backward * sum(t.nbytes for t in [x, *parameters])
    return peak_bytes(step, device=device) - results


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("rows", "backward"), [(1000, False), (400, True)])
@pytest.mark.parametrize("workload", [density, network, wide, convolution])
def test_working_memory_fills_the_budget_and_stays_within_it(workload, backward, rows, device):
    used = working_memory(workload, rows, backward, device, memory_budget=BUDGET)
    assert 0.6 * BUDGET < used <= BUDGET


def test_chunk_size_bounds_backward_where_torchs_own_does_not():
    centres, x = torch.randn(1000, requires_grad=True), torch.randn(1000)

    def peak(mapper):
        mapped = mapper(lambda x, centres: (x - centres).square().exp().sum(), (0, None), chunk_size=50)
        return measure(lambda: torch.autograd.grad(mapped(x, centres).sum(), centres)).peak_bytes

    assert peak(chunked_vmap) < 7 * 50 * centres.nbytes < 1000 * centres.nbytes < peak(torch.vmap)


def chunks_seen(rows, **size):
    fn, _, _ = density("cpu")
    seen = []

    def spy(x):
        seen.append(len(torch.func.debug_unwrap(x)))
        return fn(x)

    chunked_vmap(spy, **size)(torch.randn(rows, 1))
    return seen


def test_trials_are_few_and_small_and_the_same_under_a_profiler():
    seen = chunks_seen(2000, memory_budget=10 * BUDGET)
    assert 2000 < sum(seen) < 2050
    with torch.autograd.profiler.profile(profile_memory=True):
        assert chunks_seen(2000, memory_budget=10 * BUDGET) == seen


def test_chunk_size_caps_what_the_budget_allows():
    assert max(chunks_seen(100, memory_budget=10 * BUDGET, chunk_size=7)) == 7


def test_a_budget_too_small_for_one_row_names_one_that_works():
    with pytest.raises(ValueError, match="memory_budget is 1,000 bytes, but one row alone needs") as caught:
        chunks_seen(5, memory_budget=1000)
    needed = int(re.search(r"needs ([\d,]+)", str(caught.value))[1].replace(",", ""))
    assert chunks_seen(5, memory_budget=needed)[-5:] == [1] * 5


@pytest.mark.parametrize("from_rows", [1, 4])
def test_a_workspace_that_is_allocated_once_is_no_cost_of_a_row(from_rows):
    workspace, seen = functools.cache(lambda: torch.empty(32 * BUDGET, dtype=torch.uint8)), []

    def fn(x):
        seen.append(len(torch.func.debug_unwrap(x)))
        if seen[-1] >= from_rows:
            workspace()
        return x.sin()

    with torch.no_grad():
        chunked_vmap(fn, memory_budget=BUDGET)(torch.ones(500, 8))
    assert seen[-1] == 500


def test_an_error_in_a_trial_leaves_no_profiler_running():
    with torch.no_grad(), pytest.raises(ZeroDivisionError):
        chunked_vmap(lambda x: 1 / 0, memory_budget=BUDGET)(torch.ones(3))
    assert peak_bytes(lambda: torch.ones(10**6), device="cpu") >= 4 * 10**6


@pytest.mark.parametrize("width", [1, 3, 40])
def test_narrow_rows_when_the_allocator_rounds_as_cudas_does(width, monkeypatch):
    exact, seen = internals.allocations, []

    def rounded(run, on_gpu):
        return [-(-abs(size) // 512) * 512 * (1 if size > 0 else -1) for size in exact(run, on_gpu)]

    def fn(x):
        seen.append(len(torch.func.debug_unwrap(x)))
        return x.sin().cos()

    monkeypatch.setattr(internals, "allocations", rounded)
    chunked_vmap(fn, memory_budget=BUDGET)(torch.ones(2_000_000 // width, width))
    assert 0.7 * BUDGET < 2 * 4 * width * max(seen) <= BUDGET


def test_second_derivatives_stay_within_the_budget():
    fn, shape, (centres,) = density("cpu")
    x, results = torch.randn(400, *shape, requires_grad=True), []

    def train_on_slopes(mapped):
        (slopes,) = torch.autograd.grad(mapped(x).sum(), x, create_graph=True)
        results.append(torch.autograd.grad(slopes.square().sum(), centres))

    train_on_slopes(torch.vmap(fn))
    used = peak_bytes(lambda: train_on_slopes(chunked_vmap(fn, memory_budget=BUDGET)), device="cpu")
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert used <= BUDGET + 8 * x.nbytes + centres.nbytes

    noisy = chunked_vmap(lambda row: fn(row + torch.rand(1)), memory_budget=BUDGET, randomness="different")
    with pytest.raises(RuntimeError, match="would draw other numbers"):
        train_on_slopes(noisy)


def test_branches_that_are_drawn_at_random():
    branches = [torch.sum, lambda v: (v[:, None] * v).sin().sum()]
    x, results = torch.ones(400, 64, requires_grad=True), []

    def step():
        y = chunked_vmap(
            lambda v: switch((torch.rand(()) < 0.3).long(), branches, v),
            memory_budget=BUDGET,
            randomness="different",
        )(x)
        results.extend([y, *torch.autograd.grad(y.sum(), x)])

    torch.manual_seed(0)
    step()
    assert peak_bytes(step, device="cpu") <= BUDGET + x.nbytes
    cheap = results[0] == 64
    assert 0.6 < cheap.float().mean() < 0.8 and torch.equal(cheap, results[1][:, 0] == 1)


def test_a_late_row_that_is_too_costly_alone_is_named():
    branches = [torch.sum, lambda v: (v[:, None] * v).sum()]
    mapped = chunked_vmap(lambda i, v: switch(i, branches, v), memory_budget=BUDGET)
    with pytest.raises(ValueError, match=r"one row alone needs .* \(row 77\)"):
        mapped((torch.arange(100) == 77).long(), torch.ones(100, 600))
