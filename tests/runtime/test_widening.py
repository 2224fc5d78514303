"""A warp as one vector: the cases that random kernels seldom reach, against NumPy or single threads."""

import ctypes
import math
import mmap
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from llvmlite import binding as llvm
from numba import cuda, float32, int32, typeof

from labkit import launch
from labkit.runtime import widening_report, workers
from labkit.runtime.cpu import building, compiling, machine_code
from labkit.runtime.cpu.warps import layout_for
from tests.runtime.random_kernels.comparing import thread_by_thread

pytestmark = pytest.mark.slow
random = np.random.default_rng(0)


def both_ways(kernel, blocks, threads, *args):
    """Launch as warps, and require what single threads leave in copies of the arrays."""
    copies = [arg.copy() if isinstance(arg, np.ndarray) else arg for arg in args]
    launch(kernel, blocks, threads, *args)
    with thread_by_thread():
        launch(kernel, blocks, threads, *copies)
    for found, expected in zip(args, copies, strict=True):
        np.testing.assert_array_equal(found, expected)


@cuda.jit
def places(x, out):
    i, j, k = cuda.grid(3)
    if i < x.shape[2] and j < x.shape[1] and k < x.shape[0]:
        out[0, k, j, i] = x[k, j, i] + x[k, j, 0] + x[k - 1, 0, i - 1]
        out[1, k, j, i] = cuda.laneid


@pytest.mark.parametrize("threads", [(64, 2, 1), (45, 1, 1), (16, 3, 1), (4, 2, 8), (1, 64, 1), (7, 5, 3)])
def test_every_layout_of_a_warp(threads):
    storage = random.integers(999, size=(9, 70, 140)).astype(np.int16)
    k, j, i = np.indices(shape := (9, 35, 70))
    rank = (k % threads[2] * threads[1] + j % threads[1]) * threads[0] + i % threads[0]
    blocks = [-(-size // count) for size, count in zip(shape[::-1], threads, strict=True)]
    for x in storage[:, :35, :70], storage[::-1, ::2, ::-2], storage[:, :35, ::2]:
        launch(places, blocks, threads, x, out := np.zeros((2, *shape), np.int16))
        assert (out[0] == x + x[k, j, 0] + x[k - 1, 0, i - 1]).all() and (out[1] == rank % 32).all()


@pytest.fixture
def fenced():
    """A page of memory, between two that end the process if they are touched."""
    memory = np.frombuffer(mmap.mmap(-1, 3 * mmap.PAGESIZE), np.uint8).reshape(3, -1)
    for page in memory[0], memory[2]:
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(page.ctypes.data), mmap.PAGESIZE, 0)
    return memory[1]


@cuda.jit
def around_the_edges(x, order, shift):
    i = cuda.grid(1) - shift
    if 0 <= i < x.size:
        x[i] += x[order[i]] * 0 + x[x.size - 1 - i] * 0 + 1 // (i + 1) + 1


@pytest.mark.skipif(sys.platform == "win32", reason="It needs mprotect.")
@pytest.mark.parametrize("dtype", [np.int8, np.int32])
def test_idle_lanes_neither_read_nor_write_nor_divide(fenced, dtype):
    x = fenced.view(dtype)
    launch(around_the_edges, x.size // 64 + 1, 64, x, random.permutation(x.size), 13)
    assert x[0] == 2 and (x[1:] == 1).all()


@cuda.jit
def indexes(x, order, way, out):
    i = cuda.grid(1)
    if way == 0:
        out[i] = x[i + 30]
    elif way == 1:
        out[i] = x[order[i]]
    elif way == 2:
        out[i] = x[-3 * i]
    elif way == 3:
        out[i] = x[int32(order[i] + (2**31 - 2) * (i == 9)) + 20]
    elif i % 2:
        out[i] = x[i * way]


@pytest.mark.parametrize(
    ("way", "thread", "index", "source"),
    [
        (0, 6, 100, r"i \+ 30"),
        (1, 11, -101, r"order\[i\]"),
        (2, 2, -102, r"-3 \* i"),
        (3, 9, 2**31 + 7, r"int32"),
        (4, 25, 100, r"i \* way"),
    ],
)
def test_a_bad_index_names_the_first_active_lane_that_has_one(way, thread, index, source):
    order = np.arange(96) % 50 - 20
    order[43], order[50] = -101, 2**40
    with pytest.raises(IndexError, match=rf"(?s)thread \({thread}, 0, 0\).* index {index} .*{source}"):
        launch(indexes, 3, 32, np.zeros(100), order, way, np.zeros(96))


def test_indices_that_are_nearly_always_affine():
    @cuda.jit
    def bend(x, shift, width, out):
        t = cuda.grid(1)
        i = t + shift
        out[t, 0] = x[min(max(i, 0), x.size - 1)] + x[max(t - 3, 0)]
        out[t, 1] = x[i & 255] + x[int32(i) % 7] + x[i % width] + i // width
        out[t, 7] = x[2 * t + 1] + x[(t ^ 5) + 1] + x[t // 2]
        near = int32(x[t] % 200 - 100)
        out[t, 8] = x[near] + x[near + 7] + x[int32(near + 2**31 - 1) - 2**31 + 1 if near <= 0 else 0]
        out[t, 6] = int(x[t] * 1e6 * shift) + float32(i) + np.uint16(x[t] * 99.5)
        out[t, 2] = int32(i) + (np.uint32(i) >> 3) + np.int8(t)
        out[t, 3] = (i < 5) + 2 * (np.uint64(i) > np.uint64(40)) + 4 * (i == width) + 8 * (-i >= 3)
        for step in range(i, i - 50, -(t % 5) - 7):
            out[t, 4] += step
        for step in range(int32(t), int32(2**31 - 1), int32(2**30)):
            out[t, 5] += step

    for shift in 0, -17, 240, 2**31 - 40, 2**32 - 9, 2**62:
        both_ways(bend, 2, 64, random.integers(999, size=300), shift, 37, np.zeros((128, 9), np.int64))


@cuda.jit
def spaced(rows, numbers, out):
    i = cuda.grid(1)
    if i < len(rows):
        rows[i, 0] = rows[i, rows.shape[1] - 1] + 1
        numbers[i] *= numbers[i]
        out[out.size - 1 - 2 * i] = i


@pytest.mark.parametrize("columns", [3, 5])
def test_lanes_a_few_elements_apart_leave_those_between_them_alone(columns):
    rows, numbers = random.random((100, columns), np.float32), random.random(200).view(complex)
    both_ways(spaced, 2, 64, rows, numbers, np.full(200, -1, np.int16))


def test_an_array_of_more_than_2_gib():
    @cuda.jit
    def pick(x, order, out):
        out[cuda.threadIdx.x] = x[order[cuda.threadIdx.x]]

    launch(pick, 1, 32, np.zeros(1, np.uint8), np.zeros(32, int), out := np.zeros(32, np.uint8))
    x, order = np.empty(2**31 + 999, np.uint8), 2**31 - 16 + np.arange(32) * 31
    x[order] = np.arange(32)
    launch(pick, 1, 32, x, order, out)
    assert out.tolist() == list(range(32))


@cuda.jit(device=True)
def fibonacci(n, counts):
    counts[n] += 1
    return n if n < 2 else fibonacci(n - 1, counts) + fibonacci(n - 2, counts)


@cuda.jit
def mixed(x, out):
    t, own, counts = cuda.threadIdx.x, cuda.local.array(40, float32), cuda.local.array(8, int32)
    tile = cuda.shared.array(64, float32)
    counts[:] = 0
    for k in range(40):
        own[k] = x[t] * k + tile.size
    tile[t] = own[t % 40] + x[t * 2]
    cuda.syncthreads()
    if t == 40 or t == 3:
        print("lane", t)
    out[t, 0] = tile[63 - t] + own[39] + math.lgamma(x[int(x[t] * 9)])
    out[t, 1] = fibonacci(t % 9, counts) + counts[1] + x[0]


def test_what_has_no_vector_form_runs_lane_by_lane(capsys):
    x, out = random.random(128, np.float32), np.zeros((64, 2))
    with pytest.raises(IndexError, match=r"(?s)thread \(8, 0, 0\).*counts\[n\]"):
        launch(mixed, 1, 64, x, out)
    both_ways(mixed, 1, 8, x, out)
    assert capsys.readouterr().out == "lane 3\n" * 3

    report = widening_report(mixed, 64, x, out)
    assert report.refusal is None
    assert [(site.source.partition(" ")[0], why) for site, why in report.lane_by_lane] == [
        ('print("lane",', "it prints"),
        ("out[t,", "`lgammaf` has no vector form"),
        ("out[t,", "it calls a recursive function"),
    ]
    spreads = {(site.source[:9], action, spread) for site, action, spread in report.accesses}
    assert spreads >= {
        ("tile[t] =", "store", "contiguous"),
        ("tile[t] =", "load", "strided"),
        ("out[t, 0]", "load", "gathered"),
        ("out[t, 1]", "load", "uniform"),
    }


@cuda.jit
def accumulate(bins, sums, tickets):
    j, i = cuda.grid(2)
    t, tile = i * 16 + j, cuda.shared.array(33, float32)
    tile[t % 33] = 0
    cuda.syncthreads()
    cuda.atomic.add(tile, bins[t] % 33, 1)
    cuda.atomic.add(tile, cuda.laneid, 2)
    cuda.atomic.add(sums, (0, 0), 1)
    cuda.atomic.add(sums, (1, bins[t]), t)
    cuda.atomic.sub(sums, (2, j), i)
    cuda.atomic.add(sums, (3, t), t)
    cuda.atomic.max(tickets, 1, bins[t])
    cuda.atomic.add(tickets, 2 + cuda.atomic.add(tickets, 0, 1), 1)
    cuda.syncthreads()
    cuda.atomic.add(sums, (4, t % 33), tile[t % 33])


@pytest.mark.parametrize(("spread", "skew"), [(3, 0), (64, 1)])
def test_atomics_of_one_warp_to_one_address_are_summed_first(spread, skew):
    bins, sums = random.integers(spread, size=64), np.zeros(5 * 64 + 1, np.float32)[skew:][: 5 * 64]
    both_ways(accumulate, 1, (16, 4), bins, sums.reshape(5, 64), np.zeros(66, np.int64))
    sums[0] = 2**24  # Adding 1 to this changes nothing.
    launch(accumulate, 1, (16, 4), bins, sums.reshape(5, 64), np.zeros(66, np.int64))
    assert sums[0] == 2**24 + 64


def test_a_small_array_that_is_only_added_to_is_summed_from_copies(monkeypatch):
    @cuda.jit
    def count(bins, counts, rows, seen, peeked):
        i = cuda.grid(1)
        cuda.atomic.add(counts, bins[i], 1)
        cuda.atomic.sub(rows, (bins[i - cuda.laneid], cuda.laneid), 0.5)
        cuda.atomic.add(seen, 0, 1)
        if i == bins.size - 1:
            peeked[0] = seen.sum()

    bins, peeked = random.integers(9, size=2**16), np.zeros(1)
    counts, rows, seen = np.ones(9, np.uint32), np.ones((9, 32), np.float32), np.zeros(1, np.uint32)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: launch(count, 256, 256, bins, counts, rows, seen, peeked), range(8)))
    assert building.build_for(
        count.labkit_reading, (bins, counts, rows, seen, peeked), (256, 1, 1)
    ).summed == (1, 2)
    assert (counts == 1 + 8 * np.bincount(bins)).all()
    assert (rows == 1 - 4 * np.bincount(bins[::32])[:, None]).all()
    # An array that is also read under another name must be added to in place.
    monkeypatch.setattr(workers, "worker_count", lambda: 1)
    launch(count, 256, 256, bins * 0, seen := np.zeros(9, np.uint32), rows, seen[:1], peeked)
    assert peeked == 2**17
    with pytest.raises(IndexError, match="size 9"):
        launch(count, 256, 256, bins + 1, counts, rows, seen, peeked)


def test_lanes_that_reach_a_barrier_at_different_times_all_pass_it():
    @cuda.jit
    def staggered(x, out):
        t, tile = cuda.threadIdx.x, cuda.shared.array(64, float32)
        total, own = x[t], cuda.local.array(5, float32)
        own[t % 5] = tile[t] = total
        half = 0xFFFF << (t & 16)
        out[t + 64] = cuda.shfl_down_sync(half, t, 3) + cuda.match_any_sync(half, t % 3) % 999
        out[t + 128] = cuda.ballot_sync(half, t % 3) % 999
        if t % 7 != 3:
            for turn in range(3):
                total += cuda.syncthreads_count(int(t > turn)) + tile[63 - t] * own[t % 5]
                total += cuda.shfl_sync(half, total, t + turn)
        out[t] = total

    both_ways(staggered, 2, 64, random.random(64, np.float32), np.zeros(192, np.float32))


def test_a_block_whose_rows_do_not_fill_warps():
    @cuda.jit
    def turn(out, way):
        tile, (x, y) = cuda.shared.array((7, 7), int32), cuda.grid(2)
        tile[y, x] = 7 * y + x
        if way and y > 3:
            cuda.syncthreads()
        out[y, x] = cuda.syncthreads_count(int(x < 3)) + tile[x, y]

    @cuda.jit
    def neighbours(out):
        x, y = cuda.grid(2)
        out[y, x] = cuda.shfl_down_sync(0xFFFFFFFF, 7 * y + x, 1)

    both_ways(neighbours, 1, (7, 7), out := np.zeros((7, 7), np.int32))
    launch(turn, 1, (7, 7), out, 0)
    assert (out == 21 + np.arange(49).reshape(7, 7).T).all()
    with pytest.raises(RuntimeError, match=r"\(0, 0, 0\).*\(0, 4, 0\).*different barriers"):
        launch(turn, 1, (7, 7), out, 1)


@cuda.jit
def locked(lock, total, everyone):
    if cuda.threadIdx.x < everyone:
        while cuda.atomic.cas(lock, 0, 0, 1):
            pass
        total[0] += 1
        cuda.threadfence()
        cuda.atomic.exch(lock, 0, 0)


@cuda.jit
def handed_on(flags, out):
    t = cuda.threadIdx.x
    while t and not cuda.atomic.add(flags, t - 1, 0):
        pass
    out[t] = out[t - 1] + 1
    cuda.atomic.exch(flags, t, 1)


def test_lanes_may_wait_for_each_other_through_memory():
    launch(locked, 3, 64, lock := np.zeros(1, np.int32), total := np.zeros(1), 50)
    assert total == 150 and "lock" in widening_report(locked, 64, lock, total, 50).refusal
    launch(handed_on, 1, 70, flags := np.zeros(70, np.int32), out := np.zeros(70))
    assert out.tolist() == list(range(1, 71)) and not widening_report(handed_on, 70, flags, out).refusal


def test_threads_that_only_walk_along_their_own_rows_are_not_widened():
    @cuda.jit
    def sums(x, out):
        total = 0.0
        for k in range(x.shape[1]):
            total += x[cuda.grid(1), k]
        out[cuda.grid(1)] = total

    x = np.zeros((32, 32))
    assert "x[cuda.grid(1), k]" in widening_report(sums, 32, x, x[0]).refusal
    assert widening_report(sums, 32, x.T, x[0]).refusal is None


def pretend_to_be(monkeypatch, triple, cpu, features):
    target, key = llvm.Target.from_triple(triple), building._key
    monkeypatch.setattr(
        machine_code, "host_machine", lambda level: target.create_target_machine(cpu, opt=level, jit=True)
    )
    monkeypatch.setattr(compiling, "has_feature", features.split().__contains__)
    monkeypatch.setattr(building, "disk_cache", lambda: None)
    monkeypatch.setattr(building, "_key", lambda arg: (cpu, key(arg)))


def test_warps_compile_for_aarch64(monkeypatch):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        pretend_to_be(monkeypatch, "aarch64-unknown-linux-gnu", "generic", "neon fma")
    except RuntimeError:
        pytest.skip("This llvmlite has no aarch64 back end.")
    given = tuple(map(typeof, (np.zeros(1, int), np.zeros((1, 1), np.float32), np.zeros(1, int))))
    unit, file = compiling.compile_kernel(*building._typed(accumulate, given), False, layout_for((16, 4, 1)))
    assert unit.facts.is_widened and file.data[18] == 183  # ELF's number for the machine.


@pytest.mark.skipif(not machine_code.has_feature("avx512f"), reason="The other tests have had no AVX-512.")
@pytest.mark.parametrize(("cpu", "features"), [("haswell", "avx2 fma cx16"), ("x86-64", "")])
def test_older_cpus_give_the_same_results(monkeypatch, fenced, cpu, features):
    pretend_to_be(monkeypatch, llvm.get_process_triple(), cpu, features)
    test_idle_lanes_neither_read_nor_write_nor_divide(fenced, np.int32)
    test_atomics_of_one_warp_to_one_address_are_summed_first(3, 0)
    if features:
        test_lanes_a_few_elements_apart_leave_those_between_them_alone(3)
        test_indices_that_are_nearly_always_affine()


@pytest.mark.parametrize("threads", [1, 32])
def test_signed_arithmetic_wraps_round(threads):
    @cuda.jit
    def generate(out):
        state = cuda.grid(1) + 12345
        for k in range(4):
            state = state * 6364136223846793005 + 1442695040888963407
            out[cuda.grid(1), k] = state % 1000
        out[cuda.grid(1), 4] = (cuda.grid(1) + 2**62 + 2**62) // 7
        out[cuda.grid(1), 5] = -(2**62) - cuda.grid(1) - 2**62 - 1 > 0

    launch(generate, 1, threads, out := np.zeros((threads, 6), np.int64))
    state = (first := np.arange(threads)) + 12345
    for k in range(4):
        state = state * 6364136223846793005 + 1442695040888963407
        assert (out[:, k] == state % 1000).all()
    assert (out[:, 4] == (first + 2**62 + 2**62) // 7).all() and out[:, 5].all()


def test_fast_math_keeps_zero_and_infinity():
    @cuda.jit(fastmath=True)
    def inverse_roots(x):
        x[cuda.grid(1)] = float32(1) / math.sqrt(x[cuda.grid(1)])

    launch(inverse_roots, 1, 32, x := np.array([0, np.inf, 4, 0.25] * 8, np.float32))
    assert x.tolist() == [np.inf, 0, 0.5, 2] * 8
