"""Values in a trace: of accesses, of each thread's variables, and those that are not finite."""

import math
import sys

import numpy as np
import pytest
from numba import cuda, float32

import labkit
from labkit.inspecting import TraceTooLong, tracing

pytestmark = pytest.mark.slow


def wander(x, n, out):
    total = 0.0
    pair = n, x[0]
    for k in range(n):
        if x[k] < 0:
            continue
        if x[k] > 8:
            break
        total += x[k]
    left = n
    while left > 1:
        left //= 2
    if total > 4:
        is_large = True
    else:
        is_large = False
        total += 1
    if n == 0:
        return
    out[0] = total + pair[1] + is_large


def run_in_python(function, *args):
    """Each line that Python itself runs, with the variables after it."""
    seen = []

    def watch(frame, event, _):
        if seen:
            seen[-1][1].update(frame.f_locals)
        if event == "line":
            seen.append((frame.f_lineno, {}))
        return watch

    before = sys.gettrace()
    sys.settrace(lambda frame, *_: watch if frame.f_code is function.__code__ else None)
    try:
        function(*args)
    finally:
        sys.settrace(before)
    return seen


def test_a_history_is_what_python_would_run():
    kernel, random = cuda.jit(wander), np.random.default_rng(0)
    for n in range(12):
        args = random.integers(-3, 11, 12).astype(float), n, np.zeros(1)
        history, expected = labkit.trace(kernel, 1, 1, *args).history(0), run_in_python(wander, *args)
        assert [step.line for step in history] == [line for line, _ in expected]
        for position, (_, variables) in enumerate(expected):
            assert history.variables(position, ()) == {
                name: value for name, value in variables.items() if name not in ("x", "out")
            }
    assert history[0].values == {"total": 0.0} and history[0].source == "total = 0.0"


@cuda.jit(device=True)
def ratio(a, b):
    return a / b


@cuda.jit
def shares(x, out, count):
    tile = cuda.shared.array(4, float32)
    i, t = cuda.grid(1), cuda.threadIdx.x
    tile[t] = x[i]
    cuda.syncthreads()
    share = ratio(tile[t], tile[3 - t])
    out[i] = share
    cuda.atomic.add(count, 0, 2)


def trace_shares(x, **options):
    x = np.array(x, np.float32)
    return labkit.trace(
        shares, len(x) // 4, 4, x, np.zeros(len(x), np.float16), np.ones(1, np.int32), **options
    )


def test_values_follow_calls_and_accesses():
    result = trace_shares(range(1, 9))
    history = result.history(1, block=1)
    assert [(step.source, step.values) for step in history[4:8]] == [
        ("share = ratio(tile[t], tile[3 - t])", {}),
        ("def ratio(a, b):", {"a": 6, "b": 7}),
        ("return a / b", {}),
        ("share = ratio(tile[t], tile[3 - t])", {"share": np.float32(6 / 7)}),
    ]
    assert [a.value for a in result.accesses if a.thread == 5] == [6, 6, 6, 7, np.float16(6 / 7), 13]
    assert "read x[5] = 6.0, wrote tile[1] = 6.0" in repr(history) and "<td" in history._repr_html_()
    assert result.history((1, 0), (1,))[1].values == {"i": 5, "t": 1} and not result.not_finite
    with pytest.raises(ValueError, match="thread must be a number from 0 to 3.* but it is 4"):
        result.history(4)


@pytest.mark.parametrize(
    ("x", "kind", "text"),
    [
        ([1, 0, 0, 1], "NaN", "thread 1 of block 0, from 0.0 and 0.0, in float32.\nratio, line"),
        ([1, 1, 0, 1], "infinity", "thread 1 of block 0, from 1.0 and 0.0"),
        ([1, 1, 1, 1e6], "infinity", "thread 3 of block 0, from 1000000.0, in float16.\nshares, line"),
        ([math.inf, 1, 1, math.inf], "NaN", "thread 0 of block 0, from inf and inf"),
        ([1, 1, math.nan, 1], "NaN", "appears when thread 2 of block 0 reads x[2]"),
    ],
)
def test_the_first_nan_or_infinity_is_named(x, kind, text):
    result = trace_shares(x)
    [note] = result.not_finite
    assert result.ok and note.kind == kind and text in note.message and f"- {kind}: " in repr(result)


def test_a_trace_that_is_too_large_says_how_to_narrow_it(monkeypatch):
    monkeypatch.setattr(tracing, "MAX_HISTORY", 100)
    with pytest.raises(TraceTooLong, match="history_block=9"):
        trace_shares(range(1, 41)).history(0, 9)
    assert trace_shares(range(1, 41), history_block=9).history(0, 9)[1].values["i"] == 36
    monkeypatch.setattr(tracing, "MAX_THREADS", 8)
    part = trace_shares(range(1, 41), truncate=True)
    assert part.ok and not part.complete and part.counts("x").total == 8


@pytest.mark.filterwarnings("ignore:A GPU's compiler")
def test_numpys_searches_give_its_results_and_their_reads_are_traced():
    @cuda.jit
    def search(table, values, keys, out):
        i = cuda.grid(1)
        out[i, 0] = np.searchsorted(table, keys[i])
        out[i, 1] = np.searchsorted(table, keys[i], side="right")
        out[i, 2] = np.interp(keys[i], table, values)

    table, values = np.array([0, 1, 1, 2, 4, 7, 9.0]), np.array([3, 1, 4, 1, 5, 9, 2], np.float32)
    keys = np.array([3, -1, 0, 1, 8.5, 9, 10, np.nan, np.inf])
    result = labkit.trace(search, 1, 9, table, values, keys, np.zeros((9, 3)))
    expected = (
        np.searchsorted(table, keys),
        np.searchsorted(table, keys, "right"),
        np.interp(keys, table, values),
    )
    np.testing.assert_allclose(result.arrays["out"].T, expected)
    *_, left, _, interp = result.history(0)
    assert [a.element for a in left.accesses if a.array == "table"] == [3, 5, 4]
    assert {(a.element, a.site.source) for a in interp.accesses if a.array == "values"} == {
        (k, interp.source) for k in (3, 4)
    }


def test_a_trace_rounds_as_a_launch_does():
    @cuda.jit
    def polynomial(x, out):
        i = cuda.grid(1)
        square = x[i, 0] * x[i, 0]
        out[i] = (square - x[i, 1]) * x[i, 2] + math.exp(x[i, 1]) * x[i, 0]

    x, out = np.random.default_rng(0).random((64, 3), np.float32), np.zeros(64, np.float32)
    labkit.launch(polynomial, 2, 32, x, out)
    assert labkit.trace(polynomial, 2, 32, x, out * 0).arrays["out"].tolist() == out.tolist()


def test_unset_memory_holds_what_it_does_in_a_launch():
    @cuda.jit
    def peek(out):
        out[0], out[1] = cuda.shared.array(2, float32)[0], cuda.local.array(100, float32)[99]

    result = labkit.trace(peek, 1, 1, out := np.zeros(2))
    labkit.launch(peek, 1, 1, out)
    assert np.isnan([out[0], *result.arrays["out"]]).all()
    assert [problem.kind for problem in result.problems] == ["uninitialised"] * 2
