"""Wrong kernels, each flagged with its own cause, and right ones that look much the same."""

import pytest
import torch
from numba import cuda, float32

import labkit

pytestmark = pytest.mark.slow  # Each trace compiles its kernel.


@cuda.jit
def unguarded(x, out):
    i = cuda.grid(1)
    out[i] = x[i] if i < 6 else 0


@cuda.jit
def difference(x, out):
    i = cuda.grid(1)
    if i < x.size:
        out[i] = x[i] - x[i - 1]


@cuda.jit
def skips_the_last(x, out):
    i = cuda.grid(1)
    if i < x.size - 1:
        out[i] = x[i]


@cuda.jit
def sums_without_atomics(x, out):
    out[0] += x[0]


@cuda.jit
def sums_with_atomics(x, out):
    cuda.atomic.add(out, 0, x[0])


@cuda.jit
def clears_while_others_add(x, out):
    if cuda.grid(1) == 0:
        out[0] = 0
    cuda.syncthreads()  # Orders block 0 only.
    cuda.atomic.add(out, 0, x[0])


@cuda.jit
def shift(x, out, step):
    i = cuda.grid(1)
    if i < x.size:
        out[i] = x[min(max(i + step, 0), x.size - 1)]


@cuda.jit
def reverse_in_block(x, out, wait, width):
    tile = cuda.shared.array(4, float32)
    t = cuda.threadIdx.x
    if t < width:
        tile[t] = x[t]
    if wait:
        cuda.syncthreads()
    value = tile[3 - t]
    if cuda.grid(1) < out.size:
        out[cuda.grid(1)] = value


@cuda.jit
def split_barrier(x, out):
    if cuda.threadIdx.x < 2:
        cuda.syncthreads()
    else:
        cuda.syncthreads()


@cuda.jit
def float_index(x, out):
    out[0] = x[x[0]]


@cuda.jit
def overruns_a_local_array(x, out):
    private = cuda.local.array(2, float32)
    private[cuda.threadIdx.x] = 1


@cuda.jit
def sums_into_an_unset_local(x, out):
    private = cuda.local.array(2, float32)
    private[0] = 0
    private[1] += x[0]


@cuda.jit
def misspelt(x, out):
    cuda.atomic.ad(out, 0, x[0])


@cuda.jit
def atomic_on_an_element(x, out):
    cuda.atomic.add(out[0], x[0])


@cuda.jit
def raises(x, out):
    if cuda.grid(1) == 5:
        raise ValueError("too far")


@cuda.jit
def running_sum(x, out, first):
    if cuda.grid(1) == 0:
        if first:
            out[0] = 0
        for i in range(4):
            out[i + 1] = out[i] + x[i]


CASES = [
    (
        unguarded,
        (),
        "out of range",
        "thread 2 of block 1 writes out[6], but its shape is (6,) (2 cases in all)",
    ),
    (difference, (), "negative index", "thread 0 of block 0 reads x[-1]"),
    (skips_the_last, (), "never written", "no thread writes out[5] (1 of its 6 elements missed)"),
    (clears_while_others_add, (), "write-write race", "thread 0 of block 1 atomically updates out[0]"),
    (reverse_in_block, (False, 4), "read-write race", "thread 3 of block 0 reads tile[0]"),
    (reverse_in_block, (True, 3), "uninitialised", "reads tile[3] before any thread has set it"),
    (split_barrier, (), "barrier", "wait at different barriers"),
    (float_index, (), "error", "put int() around it"),
    (overruns_a_local_array, (), "out of range", "writes private[2]"),
    (sums_into_an_unset_local, (), "uninitialised", "reads private[1] before it has set it"),
    (running_sum, (True,), "never written", "no thread writes out[5]"),  # It reads only its own values.
    (misspelt, (), "error", "cuda.atomic.ad(out, 0, x[0])"),
    (atomic_on_an_element, (), "error", "cuda.atomic.add(out[0], x[0])"),
    (raises, (), "error", "thread 1 of block 1 raised ValueError: too far"),
]


def traced(kernel, *extra, **options):
    return labkit.trace(kernel, 2, 4, torch.arange(6.0), torch.zeros(6), *extra, **options)


@pytest.mark.parametrize(("kernel", "extra", "kind", "words"), CASES)
def test_each_fault_is_the_only_one_reported(kernel, extra, kind, words):
    result = traced(kernel, *extra)
    assert not result.ok and [problem.kind for problem in result.problems] == [kind]
    assert words in repr(result) and repr(result) == repr(traced(kernel, *extra))


@pytest.mark.parametrize(
    "case", [(sums_with_atomics,), (shift, 1), (reverse_in_block, True, 4), (running_sum, False)]
)
def test_no_false_alarm(case):
    assert traced(*case).problems == []


def test_outputs_chooses_what_must_be_written():
    assert traced(skips_the_last, outputs=()).ok
    assert [p.elements for p in traced(running_sum, False, outputs=["out"]).problems] == [[0, 5]]
    assert [p.kind for p in traced(sums_without_atomics).problems] == ["write-write race"]
    assert [(p.array, p.elements) for p in traced(sums_with_atomics, outputs="out").problems] == [
        ("out", [1, 2, 3, 4, 5])
    ]


@pytest.mark.parametrize("step", [-1, 1])
def test_an_aliased_argument_races_whichever_thread_ran_first(step):
    x = torch.arange(6.0)
    (problem,) = labkit.trace(shift, 2, 4, x, x, step).problems
    assert problem.kind == "read-write race" and "the same memory" in problem.message


def test_overlap_is_judged_by_bytes():
    x = torch.zeros(12)
    assert labkit.trace(shift, 1, 6, x[::2], x[1::2], 1).ok
    assert labkit.trace(shift, 1, 6, x[:6], x[:1].expand(6), 0).problems[0].kind == "write-write race"
    assert labkit.trace(shift, 1, 6, x.view(torch.int16)[1:7], x[:6], 0).problems[0].kind == "read-write race"


def test_a_bad_column_is_caught_even_where_it_lands_inside_the_array_and_a_bad_row_once():
    @cuda.jit
    def kernel(x):
        x[1, 1] = x[0, 2] + x[5][0]

    result = labkit.trace(kernel, 1, 1, torch.ones(2, 2), outputs=())
    assert [p.message.split(", but")[0][20:] for p in result.problems] == ["reads x[0, 2]", "takes x[5]"]


def test_html_escapes_source_and_the_picture_marks_each_access():
    result = traced(difference)
    assert "x[i - 1]" in result._repr_html_()
    assert "i &lt; 6" in traced(unguarded)._repr_html_()
    figure = result.figure()
    x_panel, out_panel = figure.axes
    assert out_panel.collections[0].get_offsets().tolist() == [[i, i] for i in range(6)]
    assert x_panel.collections[-1].get_offsets().tolist() == [[5, 0]]
    assert figure._repr_mimebundle_()[0]["image/png"].startswith("iVBOR")
    with pytest.raises(ValueError, match="arrays must be among"):
        result.figure("y")
