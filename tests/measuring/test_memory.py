"""Known peaks. These also pin the private parts of torch's profiler that `peak_bytes` reads."""

import os
import tracemalloc

import numba
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from labkit.measuring import peak_bytes
from labkit.measuring.tensors import bytes_in

MIB = 2**20


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 5)), max_size=12))
def test_any_order_of_allocation_and_release(script):
    def run():
        slots = {}
        for slot, size in script:
            slots[slot] = torch.empty(size * 512, dtype=torch.uint8)

    held, peak = {}, 0
    for slot, size in script:
        peak = max(peak, sum(held.values()) + size * 512)
        held[slot] = size * 512
    assert peak_bytes(run) == peak


def test_temporaries_count_and_inputs_and_views_do_not(device):
    x = torch.ones(MIB // 4, device=device)
    assert peak_bytes(lambda x: x.sin().cos().tan(), x) == 2 * MIB
    assert peak_bytes(lambda x: x[::2], x) == 0
    torch.vmap(torch.sin)(x)  # The first vmap imports modules.
    assert peak_bytes(torch.vmap(torch.sin), x) == MIB


def test_backward_allocates_its_gradient_every_time(device):
    x, upstream = torch.ones(MIB // 4, device=device, requires_grad=True), torch.ones(MIB // 4, device=device)
    x.sin().backward(upstream)  # The first backward pass imports modules.
    # The result, cos(x) and their product with the upstream gradient.
    assert [peak_bytes(lambda x: x.sin().backward(upstream), x) for _ in range(2)] == [3 * MIB] * 2


def test_releasing_a_block_from_an_earlier_measurement_hides_nothing():
    kept = []
    peak_bytes(lambda: kept.append(torch.empty(MIB)))
    assert peak_bytes(lambda: (kept.clear(), torch.empty(MIB // 4))) == MIB


@pytest.mark.parametrize("compile_with", [lambda f: f, numba.njit], ids=["numpy", "numba"])
def test_arrays_are_seen(compile_with):
    allocate = compile_with(lambda: np.ones(2**20, np.uint8).sum(dtype=np.uint8))
    allocate()
    assert MIB <= peak_bytes(allocate) < MIB + 4096


@pytest.mark.parametrize(
    "objects",
    [lambda: [float(i) for i in range(50_000)], lambda: dict.fromkeys(range(50_000)), lambda: "x" * MIB],
    ids=["floats", "dict", "text"],
)
def test_pythons_own_objects_are_not_counted(objects):
    assert peak_bytes(lambda: (objects(), torch.empty(25), np.empty(1000, np.uint8))) == 1100


def test_a_long_loop_over_tiny_tensors_grows_in_a_straight_line():
    def loop(x):
        return torch.stack([row.sin() for row in x])

    assert [peak_bytes(loop, torch.ones(rows, 2)) for rows in (10, 2000)] == [160, 32_000]


def test_a_callers_own_tracing_goes_on():
    tracemalloc.start()
    try:
        assert peak_bytes(np.empty, MIB, np.uint8) >= MIB and tracemalloc.is_tracing()
    finally:
        tracemalloc.stop()


def test_only_the_profilers_own_lines_are_dropped_from_stderr(capfd):
    old = [torch.ones(99)]
    peak_bytes(lambda: (old.clear(), os.write(2, b"mine\n")))
    assert capfd.readouterr().err == "mine\n"


def test_an_error_leaves_both_profilers_usable():
    with pytest.raises(ZeroDivisionError):
        peak_bytes(lambda: 1 / 0)
    assert not tracemalloc.is_tracing()
    with torch.autograd.profiler.profile() as profile:
        torch.ones(1).sin()
        with pytest.raises(RuntimeError, match="already running"):
            peak_bytes(list)
    assert "aten::sin" in {event.name for event in profile.function_events}


def test_bytes_in_counts_each_storage_once():
    x = torch.ones(100)
    jagged = torch.nested.nested_tensor_from_jagged(torch.ones(6), torch.tensor([0, 1, 6]))
    assert bytes_in((x, {"view": x[:3]}, [np.ones(2), 5, jagged], torch.nn.Linear(1, 1))) == 400 + 16 + 24 + 8
