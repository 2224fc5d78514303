"""`trace` must compute what the kernel computes, on copies, count what it did, and stop at its limits."""

import math

import numba
import numpy as np
import pytest
import torch
from numba import cuda, float32, uint32
from numba.cuda import atomic, grid, threadIdx

import labkit
from labkit.inspecting import copies, tracing
from labkit_kernels.storage import narrow

pytestmark = pytest.mark.slow  # Each trace compiles its kernel.


@cuda.jit(device=True)
def lerp(row, u):
    k = min(max(int(math.floor(u)), 0), len(row) - 2)
    return row[k] + (u - float32(k)) * (row[k + 1] - row[k])


@cuda.jit
def lookup(tables, x, out):
    i, b = cuda.grid(2)
    if b < x.shape[0] and i < x.shape[1]:
        out[b][i] = lerp(tables[b], x[b, i])


@cuda.jit
def block_sums(x, out):
    tile = cuda.shared.array(8, float32)
    t = cuda.threadIdx.x
    tile[t] = x[cuda.grid(1)]
    width = 4
    while width:
        cuda.syncthreads()
        if t < width:
            tile[t] += tile[t + width]
        width //= 2
    if t == 0:
        out[cuda.blockIdx.x] = tile[0]


@cuda.jit
def spin(x, touch, barrier):
    while True:
        if touch:
            x[0] = 1
        if barrier:
            cuda.syncthreads()


def test_values_match_numpy_on_strided_and_broadcast_views_and_inputs_are_untouched():
    torch.manual_seed(0)
    tables, x, out = torch.randn(6).expand(3, 6), (torch.rand(7, 3) * 5).T, torch.zeros(3, 14)[:, ::2]
    result = labkit.trace(lookup, (2, 2), (4, 2), tables.requires_grad_(), x, out)
    assert result.ok and not out.any()
    np.testing.assert_allclose(result.arrays["out"], np.interp(x, range(6), tables[0].detach()), atol=1e-6)
    assert {access.element // 6 for access in result.accesses if access.array == "tables"} == {0, 1, 2}


def test_shared_memory_and_barriers():
    x = torch.arange(24.0)
    result = labkit.trace(block_sums, 3, 8, x, torch.empty(3))
    assert result.ok and result.arrays["out"].tolist() == x.view(3, 8).sum(1).tolist()
    assert result.barriers == 3 and result.counts(kind="load").per_thread.tolist() == [1] * 24
    assert (result.counts("out").total, result.counts(kind="atomic").most) == (3, 0)
    assert result.counts("tile", "store").per_thread.tolist() == [4, 3, 2, 2, 1, 1, 1, 1] * 3
    assert result.counts(memory="shared", kind="load").most == 7
    with pytest.raises(ValueError, match="in shared memory, but it is 'x'"):
        result.counts("x", memory="shared")


def test_the_picture_of_a_thread_colours_the_cells_that_it_touched():
    result = labkit.trace(block_sums, 3, 8, torch.arange(24.0), torch.empty(3))
    figure = result.thread_figure(9, arrays="x")
    assert figure.get_suptitle() == "block_sums: what thread 1 of block 1 touched"
    row, cell = figure.axes[0].patches
    assert (cell.get_x() / cell.get_width(), row.get_width() / cell.get_width()) == pytest.approx((9, 24))
    assert "thread 0 of block 0" in result.thread_figure().get_suptitle()
    assert result.thread_figure(0, 1)._repr_mimebundle_()[0]["image/png"].startswith("iVBOR")
    with pytest.raises(ValueError, match="from 0 to 23"):
        result.thread_figure(24)


def test_barrier_votes():
    @cuda.jit
    def vote(out):
        t = cuda.threadIdx.x
        yes = int(t < 3)
        out[t, :] = (cuda.syncthreads_count(yes), cuda.syncthreads_and(yes), cuda.syncthreads_or(yes))

    assert labkit.trace(vote, 1, 4, np.zeros((4, 3), int)).arrays["out"].tolist() == [[3, 0, 1]] * 4


@pytest.mark.filterwarnings("ignore:A GPU.s compiler rejects")
def test_imported_names_module_attributes_local_arrays_and_atomics():
    @cuda.jit
    def histogram(x, counts, largest):
        private = numba.cuda.local.array(2, numba.int32)
        private[1] = x[grid(1)]
        atomic.add(counts, (private[1], threadIdx.x % 2), 1)
        cuda.atomic.max(largest, 0, private[1])

    x = np.random.default_rng(0).integers(0, 5, 40)
    result = labkit.trace(histogram, 4, 10, x, np.zeros((6, 2), np.int32), np.zeros(1, np.int64))
    assert result.ok and result.arrays["largest"] == x.max()
    assert result.arrays["counts"][:, 1].tolist() == np.bincount(x[1::2], minlength=6).tolist()


def test_a_kernel_with_no_source_file():
    namespace = {"cuda": cuda, "__name__": "__main__"}
    exec("@cuda.jit\ndef fill(out):\n    out[cuda.grid(1)] = 1", namespace)
    assert str(labkit.trace(namespace["fill"], 1, 3, torch.empty(2)).problems[0]).endswith("\nfill, line 3")


def test_scalars_behave_as_on_a_device():
    @cuda.jit
    def kernel(x, wide, out, whole):
        out[0] = (x[0] + x[1]) - x[0]
        out[1] = (x[0] + wide) - x[0]
        out[2] = math.sqrt(-x[1])
        out[3] = x[1] / x[2]
        whole[0] = uint32(cuda.grid(1) - 1)
        whole[1] = int(out[3])
        whole[2] = np.int16(40_000 + cuda.grid(1))

    result = labkit.trace(kernel, 1, 1, np.float32([1e8, 1, 0]), 1.0, np.zeros(4), np.zeros(3, np.int64))
    np.testing.assert_array_equal(result.arrays["out"], [0, 1, np.nan, np.inf])
    assert result.arrays["whole"].tolist() == [2**32 - 1, 2**63 - 1, 40_000 - 2**16]


@pytest.mark.filterwarnings("ignore:A GPU.s compiler rejects")
def test_plain_helpers_slices_and_views():
    def widen(bits):
        return np.float32(np.uint16(bits).view(np.int16))

    @cuda.jit
    def kernel(bits, out):
        word = bits.ravel().view(np.uint32)[1]
        a, b = bits.T[1:, 1][0], bits[1][::-1][1]
        out[:] = (widen(word & 0xFFFF), widen(word >> 16), widen(a), widen(b))

    result = labkit.trace(kernel, 1, 1, np.uint16([[1, 2], [3, 4]]), torch.empty(4))
    assert result.ok and result.arrays["out"].tolist() == [3, 4, 4, 3]
    assert [(a.element, a.size) for a in result.accesses if a.array == "bits"] == [(2, 4), (3, 2), (2, 2)]


def test_tuples_records_warp_functions_and_dynamic_shared_memory():
    @cuda.jit
    def kernel(pair, points):
        staged, t = cuda.shared.array(0, float32), cuda.threadIdx.x
        staged[t] = cuda.shfl_xor_sync(0xFFFFFFFF, points[t].y, 1)
        cuda.syncthreads()
        pair[1][t] = staged[31 - t] + pair[0][t]

    points = np.zeros(32, [("x", np.float32), ("y", np.float32)])
    points["y"] = range(32)
    result = labkit.trace(kernel, 1, 32, (torch.ones(32), torch.zeros(32)), points, shared_bytes=128)
    assert result.ok and result.arrays["pair[1]"].tolist() == [1 + ((31 - t) ^ 1) for t in range(32)]
    assert result.sectors.total("points") == (1, 8, 128)
    short = labkit.trace(kernel, 1, 32, (torch.ones(32), torch.zeros(32)), points, shared_bytes=64)
    assert {(problem.kind, problem.array) for problem in short.problems} == {("out of range", "staged")}


def test_shared_arrays_keep_their_names_through_tuples_and_branches():
    @cuda.jit
    def kernel(x):
        t, first, u, second = 0, cuda.shared.array(1, float32), 0, cuda.shared.array(2, float32)
        third, v = cuda.shared.array(3, float32), 1 if x[0] else 0
        pair = cuda.shared.array(4, float32), cuda.shared.array(5, float32)
        first[t] = second[u] = third[v] = pair[0][0] = pair[1][0] = 1

    shapes = labkit.trace(kernel, 1, 1, torch.ones(1)).shapes
    assert shapes == {
        "x": (1,),
        "first": (1,),
        "second": (2,),
        "third": (3,),
        "pair[0]": (4,),
        "pair[1]": (5,),
    }


def test_empty_and_zero_dimensional_arrays():
    @cuda.jit
    def kernel(empty, scalar):
        scalar[()] = empty.size + 2

    assert labkit.trace(kernel, 1, 1, torch.empty(0, 3), torch.tensor(0.0)).arrays["scalar"] == 2


@pytest.mark.parametrize("barrier", [False, True])
def test_a_runaway_loop_is_refused(monkeypatch, barrier):
    monkeypatch.setattr(tracing, "MAX_STEPS", 2_000)
    monkeypatch.setattr(tracing, "MAX_ACCESSES", 100)
    with pytest.raises(ValueError, match="at most 2,000 tests"):
        labkit.trace(spin, 1, 2, torch.empty(1), False, barrier)
    with pytest.raises(ValueError, match=r"(?s)at most 100 array accesses.*x\[0\] = 1"):
        labkit.trace(spin, 1, 2, torch.empty(1), True, barrier)


def test_a_one_line_endless_loop_is_refused():
    namespace = {"__name__": "__main__"}
    exec("def forever():\n    while True: pass", namespace)
    with pytest.raises(ValueError, match="(?s)a loop that never ends.*forever, line 2"):
        labkit.trace(cuda.jit(namespace["forever"]), 1, 1)


def test_bad_calls_are_refused(monkeypatch):
    x = torch.zeros(8)
    for error, message, call in [
        (TypeError, "decorated with @cuda.jit", lambda: labkit.trace(print, 1, 1)),
        (TypeError, r"block_sums\(x, out\) takes 2", lambda: labkit.trace(block_sums, 1, 8, x)),
        (TypeError, "is a list", lambda: labkit.trace(block_sums, 1, 8, x, [0])),
        (TypeError, "must hold numbers", lambda: labkit.trace(block_sums, 1, 8, x, np.array(["a"]))),
        (ValueError, "at most 65,536 threads", lambda: labkit.trace(block_sums, 10**6, 8, x, x)),
        (ValueError, "at most 1,024", lambda: labkit.trace(block_sums, 1, 2000, x, x)),
        (ValueError, "outputs must", lambda: labkit.trace(block_sums, 1, 8, x, x, outputs=[x])),
    ]:
        with pytest.raises(error, match=message):
            call()
    monkeypatch.setattr(copies, "MAX_BYTES", 16)
    with pytest.raises(ValueError, match="copies at most"):
        labkit.trace(block_sums, 1, 8, x, x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64])
def test_an_op_brings_its_grid_and_says_which_outputs_start_unset(dtype):
    @cuda.jit
    def spread(x, step, counts, out):
        i = cuda.grid(1)
        cuda.atomic.add(counts, 0, 1)
        out[i * step] = x[i]

    def traced(make, step):
        op = labkit.op(outputs=lambda x, step: (make(x[:1]), make(x)), grid=lambda x, step: (1, 4 // step))
        return labkit.trace(op(spread), torch.arange(4, dtype=dtype), step=step)

    result = traced(torch.zeros_like, 2)
    assert result.ok and result.threads == (2, 1, 1) and result.arrays["out"].tolist() == [0, 0, 1, 0]
    assert [(p.kind, p.array, p.elements) for p in traced(torch.empty_like, 2).problems] == [
        ("uninitialised", "counts", [0]),
        ("never written", "out", [1, 3]),
    ]


def test_an_ops_input_may_have_the_name_of_a_launchs():
    @labkit.op(outputs=lambda x, kernel=1, blocks=2, threads=3: x.new_empty(3), grid=lambda *inputs: (1, 1))
    @cuda.jit
    def echo(x, kernel, blocks, threads, out):
        out[0], out[1], out[2] = kernel, blocks, threads

    assert labkit.trace(echo, torch.ones(1), threads=64).arrays["out"].tolist() == [1, 2, 64]
    assert labkit.trace(echo, torch.ones(1), blocks=5, kernel=7).arrays["out"].tolist() == [7, 5, 3]


def test_a_kernel_with_no_arguments_takes_its_grid_by_name():
    traced = labkit.trace(cuda.jit(lambda: None), threads=4, blocks=2)
    assert (traced.blocks, traced.threads) == ((2, 1, 1), (4, 1, 1))


@pytest.mark.gpu
def test_cuda_tensors_keep_their_strides():
    x = torch.arange(16.0, device="cuda")[::2]
    result = labkit.trace(block_sums, 1, 8, x, torch.empty(1, device="cuda"))
    assert result.arrays["out"] == 56 and result.sectors.total("x").sectors == 2


def test_calls_on_whole_arrays_are_counted():
    @cuda.jit
    def kernel(a, out):
        t = cuda.threadIdx.x
        if t == 0:
            out[t] = a[t].sum()
        elif t == 1:
            out[t] = a[t, :, 1:].mean()
        elif t == 2:
            out[t] = np.sum(a[t].T[0])
        elif t == 3:
            out[t] = max(a[t, 1]) + sum(a[t, 0])
        elif t == 4:
            out[t] = 2.0 in a[t, 0]
        elif t == 5:
            out[t] = len(a[t]) + a[t].reshape(-1).size
        elif t == 6:
            out[t] = narrow(a[t, 0, 0], a)
        elif t == 7:
            a[t, 0].fill(1)
        else:
            out[t] = np.sin(a[t, 0], a[t, 1])[0]

    traced = labkit.trace(kernel, 1, 9, torch.ones(9, 2, 3), torch.zeros(9), outputs=())
    assert traced.ok, traced
    assert traced.counts("a", "load").per_thread.tolist() == [6, 4, 2, 6, 3, 0, 1, 0, 4]
    assert traced.counts("a", "store").per_thread.tolist() == [0] * 7 + [3, 3]


def test_a_sum_of_a_tile_races_with_the_stores_before_it():
    @cuda.jit
    def kernel(x, out, waits):
        t, tile = cuda.threadIdx.x, cuda.shared.array(4, float32)
        tile[t] = x[t]
        if waits:
            cuda.syncthreads()
        out[t] = tile.sum()

    racy, sound = (
        labkit.trace(kernel, 1, 4, torch.ones(4), torch.empty(4), waits) for waits in (False, True)
    )
    assert sound.ok and "read-write race" in {problem.kind for problem in racy.problems}
