import functools
import json
import math
import random
import types

import numpy as np
import pytest
import torch
from numba import cuda

import labkit
from labkit.measuring import timing
from labkit.runtime import record_launch
from labkit.widgets import sweep_steps
from labkit.workloads.encoders import encoder_parameters

sweep = functools.partial(labkit.sweep, min_seconds=0, time_limit=math.inf)


def ones(n):
    return torch.ones(n)


def column(result, name, variant):
    return [row[name] for row in result.results if row["variant"] == variant]


@pytest.fixture
def clock(monkeypatch):
    """A clock that only variants move."""
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


def test_results_are_plain_data_in_rising_order(device):
    def looped(x):
        for _ in x:
            record_launch()
        return x.clone()

    variants = {"loop": looped, "native": torch.clone}
    result = sweep(variants, lambda n: torch.ones(n, 128, device=device), over={"n": torch.tensor([4, 2])})
    assert result.state == "done" and json.loads(json.dumps(result.results)) == result.results
    assert column(result, "launches", "loop") == column(result, "n", "loop") == [2, 4]
    assert column(result, "peak_bytes", "native") == [1024, 2048]
    assert column(result, "compared_with", "native") == ["loop", "loop"]
    assert column(result, "device", "loop")[0].startswith("GPU" if device == "cuda" else "CPU")
    result.results[0].clear()
    assert result.results[0]["variant"] == "loop"


@pytest.mark.parametrize(("items", "throughput"), [(None, [1, 4]), (6, [3, 3]), (lambda n: n * n, [2, 32])])
def test_throughput_leaves_out_the_first_call(clock, items, throughput):
    compiled = set()

    def variant(x):
        clock.now += 2 if len(x) in compiled else 1000
        compiled.add(len(x))

    result = sweep({"a": variant}, ones, over={"n": [2, 8]}, items=items)
    assert column(result, "throughput", "a") == throughput
    assert column(result, "quartiles", "a") == [[2, 2]] * 2


def test_launches_are_those_of_one_call_when_compiled_code_allocates():
    def make_inputs():
        return torch.rand(512, 3), *encoder_parameters(2, channels=2, size=4)

    (row,) = labkit.sweep({"encode": labkit.ops.encode}, make_inputs, min_seconds=0).results
    assert row["launches"] == labkit.measure(labkit.ops.encode, *make_inputs(), min_seconds=0).launches == 1


def test_settings_reach_those_who_name_them():
    seen = set()

    def variant(x, *, chunk, mode, scale=1):
        seen.add((len(x), chunk, mode, scale))

    result = sweep(
        {"a": variant},
        lambda scale: torch.ones(scale),
        over={"chunk": [None, 2]},
        sliders={"scale": [3, 5], "mode": ["x", "y"]},
        defaults={"mode": "y"},
        extra={"waste": lambda x: {"a": x.sum()}, "unused": lambda x: {}},
    )
    assert seen == {(3, None, "y", 1), (3, 2, "y", 1)}
    assert column(result.run(scale=5), "waste", "a") == [5, 5]
    assert column(result, "unused", "a") == [None, None]
    with pytest.raises(ValueError, match=r"scale must be one of \[3, 5\], but got 4"):
        result.run(scale=4)
    assert result.settings == {"scale": 5, "mode": "y"}


def test_inputs_repeat_and_leave_the_callers_random_numbers_alone():
    state = torch.get_rng_state()
    result = sweep({"a": torch.sin}, lambda: torch.rand(3), extra={"sum": torch.sum})
    assert torch.equal(torch.get_rng_state(), state)
    torch.rand(1)
    assert column(result, "sum", "a") == column(result.run(), "sum", "a")


def test_wrong_and_failing_variants_are_marked_untimed_and_the_rest_go_on():
    calls = []
    variants = {
        "broken": lambda x: x[99],
        "a": torch.sin,
        "wrong": lambda x: calls.append(1) or x,
        "b": torch.sin,
    }
    with pytest.warns(RuntimeWarning, match="'wrong' differs at n = 1") as warned:
        result = sweep(variants, ones, over={"n": [1, 2]}, may_fail=["broken"])
    assert len(warned) == len(calls) == 1
    statuses = [row["status"] for row in result.results]
    assert statuses == ["failed", "ok", "differs", "ok", "skipped", "ok", "skipped", "ok"]
    assert "IndexError" in column(result, "note", "broken")[0]
    assert column(result, "seconds", "wrong") == [None, None]


@pytest.mark.parametrize("place", range(3))
def test_a_wrong_variant_is_outvoted_wherever_it_stands(place):
    variants = [("a", torch.sin), ("b", torch.sin)]
    variants.insert(place, ("wrong", torch.cos))
    with pytest.warns(RuntimeWarning, match="'wrong' differs at n = 1: against a and b"):
        result = sweep(dict(variants), ones, over={"n": [1, 2]})
    assert column(result, "status", "a") == column(result, "status", "b") == ["ok", "ok"]


def test_a_tie_is_called_one_unless_a_side_is_expected_to_fail():
    with pytest.warns(RuntimeWarning, match="Either side may be the wrong one"):
        sweep({"wrong": torch.cos, "a": torch.sin}, ones, over={"n": [1]})
    variants = {"wrong": torch.cos, "twin": torch.cos, "a": torch.sin}
    result = sweep(variants, ones, over={"n": [1]}, may_fail=["wrong", "twin"])
    assert [row["status"] for row in result.results] == ["differs", "differs", "ok"]


def total(tensor, array, items, module):
    return tensor[0].sum() + array.sum() + len(items) + module.weight.sum()


@pytest.mark.parametrize(
    ("argument", "spoil"),
    [
        (1, lambda tensor: tensor.mul_(2)),
        (1, lambda tensor: tensor.numpy().__iadd__(1)),
        (1, lambda tensor: tensor.t_()),
        (2, lambda array: array.__iadd__(1)),
        (3, lambda items: items.append(0)),
        (4, lambda module: module.weight.data.add_(1)),
    ],
)
@pytest.mark.parametrize("options", [{}, {"reference": total}], ids=["voting", "reference"])
def test_a_variant_that_changes_its_input_takes_the_blame_itself(argument, spoil, options):
    inputs = torch.from_numpy(np.arange(6.0).reshape(2, 3) ** 2), np.ones(2), [0], torch.nn.Linear(2, 2)
    before = total(*inputs)

    def spoiler(*inputs):
        result = total(*inputs)
        spoil(inputs[argument - 1])
        return result

    with pytest.warns(RuntimeWarning, match=f"'spoiler' failed .* changes its argument {argument}"):
        result = sweep({"spoiler": spoiler, "a": total, "b": total}, lambda: inputs, **options)
    assert [row["status"] for row in result.results] == ["failed", "ok", "ok"]
    assert total(*inputs) == before


def test_variants_that_fill_one_buffer_are_measured_and_still_compared():
    variants = {
        "a": lambda x, out: torch.sin(x, out=out),
        "idle": lambda x, out: out,
        "b": lambda x, out: out.copy_(x.sin()),
    }
    with pytest.warns(RuntimeWarning, match="'idle' differs"):
        result = sweep(variants, lambda: (torch.ones(3), torch.zeros(3)))
    assert [row["status"] for row in result.results] == ["ok", "differs", "ok"]
    assert "changes its argument 2" in result.results[0]["note"]


@pytest.mark.slow
def test_a_kernels_mistake_reaches_the_note_and_the_picture_with_its_line():
    @cuda.jit
    def doubled(x, out):
        out[0] = 2 * misspelt[0]  # noqa: F821

    result = sweep({"mine": lambda x: labkit.launch(doubled, 1, 1, x, x)}, lambda: ones(1), may_fail="mine")
    drawn = " ".join(" ".join(text.get_text() for text in result.figure().texts).split())
    for text in (result.results[0]["note"], drawn):
        assert "'misspelt' is not defined" in text and "out[0] = 2 * misspelt[0]" in text


def test_a_variant_that_fails_at_one_chunk_size_is_tried_at_the_next():
    result = sweep(
        {"a": lambda x, *, chunk: x * (1 // chunk)}, lambda: ones(1), over={"chunk": [0, 1]}, may_fail="a"
    )
    assert column(result, "status", "a") == ["failed", "ok"]


def test_reference_and_tolerance_by_variant():
    variants = {"loose": lambda x: x * 1.25, "strict": lambda x: x * 1.25}
    result = sweep(
        variants, lambda: ones(4), reference=torch.clone, tolerance={"loose": 0.3}, may_fail=["strict"]
    )
    assert [(row["status"], row["error"]) for row in result.results] == [("ok", 0.25), ("differs", 0.25)]


def test_a_slow_variant_is_dropped_before_it_runs_and_another_becomes_the_baseline(clock):
    def costing(seconds):
        def variant(x):
            clock.now += seconds(len(x))
            return x

        return variant

    variants = {
        "loop": costing(lambda n: 0.1 * n),
        "a": costing(lambda n: 0.01),
        "b": costing(lambda n: 0.01),
    }
    result = sweep(variants, ones, over={"n": [1, 4, 16, 64]}, time_limit=0.5)
    assert column(result, "status", "loop") == ["ok", "ok", "too slow", "too slow"]
    assert "1.6 s" in column(result, "note", "loop")[2]
    assert column(result, "compared_with", "b") == ["loop", "loop", "a", "a"]


def test_what_would_not_fit_is_never_allocated(monkeypatch):
    monkeypatch.setattr(sweep_steps, "free_memory", lambda device: 1_000_000)
    made, squared = set(), set()

    def make_inputs(n, copies):
        made.add(n * copies)
        return torch.ones(n * copies)

    def pairs(x):
        squared.add(len(x))
        return torch.outer(x, x)[0].clone()

    sizes = {"over": {"n": [10, 100, 1000, 10**6]}, "sliders": {"copies": [1, 10**6]}}
    result = sweep({"pairs": pairs, "copy": torch.clone}, make_inputs, reference=pairs, **sizes)
    assert column(result, "status", "pairs") == ["ok", "ok", "too big", "too big"]
    assert column(result, "status", "copy") == ["ok", "ok", "ok", "too big"]
    assert {row["status"] for row in result.run(copies=10**6).results} == {"too big"}
    assert (max(made), max(squared)) == (1000, 100)


def test_an_allocation_that_fails_is_marked():
    result = sweep({"huge": lambda x: torch.empty(2**58), "a": torch.sin}, ones, over={"n": [1, 2]})
    assert [row["status"] for row in result.results] == ["too big", "ok", "skipped", "ok"]


def test_an_error_in_make_inputs_is_raised():
    with pytest.raises(ZeroDivisionError):
        sweep({"a": torch.sin}, lambda: 1 / 0)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"variants": [torch.sin]}, "variants must be a dict"),
        ({"variants": {}}, "1 to 12"),
        ({"variants": {"a": torch.ones(1)}}, r"variants\['a'\] must be a function"),
        ({"variants": {"a": lambda x, *, chunk: x}}, "needs 'chunk'"),
        ({"make_inputs": lambda size: size}, "make_inputs needs 'size'"),
        ({"over": [1, 2]}, "over must name one"),
        ({"over": {"n": [1], "m": [1]}}, "over must name one"),
        ({"over": {"n": 4}}, "list of values"),
        ({"over": {"n": []}}, "between 1 and 4096"),
        ({"over": {"n": range(10**12)}}, "between 1 and 4096"),
        ({"over": {"n": [1, 1]}}, "twice"),
        ({"over": {"n": [1, math.nan]}}, "finite"),
        ({"sliders": {"n": [1]}}, "'n' is used twice"),
        ({"sliders": {"seconds": [1]}}, "'seconds' is used twice"),
        ({"sliders": {"width": [1]}}, "Nothing receives the setting 'width'"),
        ({"defaults": {"width": 1}}, "no slider named 'width'"),
        ({"defaults": [1]}, "defaults must"),
        ({"panels": ["speed"]}, "panels must be chosen"),
        ({"panels": []}, "1 to 6 panels"),
        ({"tolerance": {"b": 1}}, "tolerance names 'b'"),
        ({"tolerance": -1}, "tolerance must"),
        ({"may_fail": ["b"]}, "may_fail names 'b'"),
        ({"time_limit": 0}, "time_limit"),
        ({"min_seconds": math.inf}, "min_seconds"),
        ({"memory_budget": "1 GB"}, "memory_budget must"),
        ({"memory_budget": lambda n: n}, "may follow sliders but not 'n'"),
        ({"overlay": [{"variant": "a"}]}, "overlay must"),
    ],
)
def test_bad_arguments_are_named(changes, words):
    with pytest.raises((TypeError, ValueError), match=words):
        labkit.sweep(**{"variants": {"a": torch.sin}, "make_inputs": ones, "over": {"n": [1]}, **changes})


def test_nothing_is_built_for_nobody_and_a_slow_reference_is_dropped(clock):
    made = []

    def costing(per_item):
        def function(x):
            clock.now += per_item * len(x)
            return x

        return function

    variants = {"a": costing(0.01), "b": costing(0.01)}
    result = sweep(
        variants,
        lambda n: made.append(n) or ones(n),
        over={"n": [1, 10, 100]},
        reference=costing(1),
        time_limit=0.5,
    )
    assert made == [1, 10]
    assert column(result, "compared_with", "b") == ["reference", "a", None]
    assert column(result, "status", "b") == ["ok", "ok", "too slow"]


def test_a_fixed_cost_is_not_mistaken_for_growth(clock):
    def variant(x):
        clock.now += 0.1

    result = sweep({"a": variant}, ones, over={"n": [1, 16, 256]}, time_limit=0.5)
    assert column(result, "status", "a") == ["ok"] * 3


def test_every_generator_is_seeded_for_the_inputs_and_put_back(device):
    def draw():
        return torch.rand(1, device=device).item(), np.random.rand(), random.random()

    def inputs():
        drawn.append(draw())
        return torch.ones(1)

    drawn, after = [], []
    for _ in range(2):
        sweep({"same": torch.clone}, inputs, min_seconds=0)
        after.append(draw())
    assert drawn[0] == drawn[1] and all(a != b for a, b in zip(*after, strict=True))
