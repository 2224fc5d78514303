"""Barriers, shared memory and warps, against NumPy."""

import tracemalloc

import numpy as np
import pytest
import torch
from numba import cuda, float32, int32, int64

from labkit import cpu_backend, launch
from labkit.runtime import DeadlockError, InvalidKernelWarning

pytestmark = pytest.mark.slow
TILE, FULL = 8, 0xFFFFFFFF


@cuda.jit(device=True)
def add_tile(a_tile, b_tile, total):
    cuda.syncthreads()
    for k in range(TILE):
        total += a_tile[cuda.threadIdx.y, k] * b_tile[k, cuda.threadIdx.x]
    cuda.syncthreads()
    return total


@cuda.jit
def tiled_matmul(a, b, c):
    a_tile = cuda.shared.array((TILE, TILE), float32)
    b_tile = cuda.shared.array(shape=(TILE, TILE), dtype=float32)
    x, y = cuda.grid(2)
    tx, ty, total = cuda.threadIdx.x, cuda.threadIdx.y, float32(0)
    for start in range(0, a.shape[1], TILE):
        a_tile[ty, tx] = a[y, start + tx] if y < a.shape[0] and start + tx < a.shape[1] else 0
        b_tile[ty, tx] = b[start + ty, x] if x < b.shape[1] and start + ty < b.shape[0] else 0
        total = add_tile(a_tile, b_tile, total)
    if y < c.shape[0] and x < c.shape[1]:
        c[y, x] = total


@pytest.mark.parametrize(("rows", "inner", "columns"), [(1, 1, 1), (19, 27, 9), (300, 64, 200)])
def test_a_tiled_matmul_with_its_barriers_in_a_device_function(device, rows, inner, columns):
    a, b = torch.randn(rows, inner, device=device), torch.randn(inner, columns, device=device)
    c = torch.empty(rows, columns, device=device)
    launch(tiled_matmul, (-(-columns // TILE), -(-rows // TILE)), (TILE, TILE), a, b, c)
    torch.testing.assert_close(c, (a.double() @ b.double()).float(), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("backend", ["source", "simulator"])
def test_dynamic_arrays_share_memory_beside_a_static_one(backend):
    @cuda.jit
    def split(out):
        fixed, reals, integers = (
            cuda.shared.array(3, int64),
            cuda.shared.array(0, float32),
            cuda.shared.array(0, int32),
        )
        t = cuda.threadIdx.x
        fixed[t], reals[t] = 10 + t, 1.0
        cuda.syncthreads()
        out[t, 0], out[t, 1], out[t, 2] = fixed[2 - t], integers[2 - t], reals.size

    out = np.zeros((3, 3), np.int64)
    with cpu_backend(backend):
        launch(split, 1, 3, out, shared_bytes=20)
    assert out.tolist() == [[first, 0x3F800000, 5] for first in (12, 11, 10)]


def test_shared_memory_is_checked_and_limited():
    @cuda.jit
    def stage(x):
        fixed, staged = cuda.shared.array(1024, float32), cuda.shared.array(0, float32)
        staged[cuda.threadIdx.x] = x[0] = fixed[0]

    @cuda.jit
    def too_large(x):
        cuda.shared.array(12_289, float32)[0] = x[0]

    launch(stage, 1, 4, x := np.zeros(1), shared_bytes=44 * 1024)
    assert np.isnan(x[0]), "unset memory must not pass for zeros"
    with pytest.raises(IndexError, match=r"thread \(3, 0, 0\).*size 3\) of `staged`"):
        launch(stage, 1, 4, x, shared_bytes=15)
    for size in (44 * 1024 + 1, 2**40, -1):
        with pytest.raises(ValueError, match="49,152"):
            launch(stage, 1, 4, x, shared_bytes=size)
    with pytest.warns(InvalidKernelWarning, match="49,156 bytes"):
        launch(too_large, 1, 1, x)


def test_counting_barriers_leave_out_threads_that_have_returned():
    @cuda.jit
    def count(values, out):
        t = (cuda.threadIdx.z * cuda.blockDim.y + cuda.threadIdx.y) * cuda.blockDim.x + cuda.threadIdx.x
        if t >= values.size:
            return
        kept = cuda.local.array(3, int64)
        kept[t % 3] = cuda.syncthreads_count(values[t])
        kept[(t + 1) % 3] = cuda.syncthreads_and(values[t])
        kept[(t + 2) % 3] = cuda.syncthreads_or(values[t])
        cuda.syncthreads()
        for k in range(3):
            out[t, k] = kept[(t + k) % 3]

    for values in np.arange(70) % 3, np.full(5, 2), np.zeros(84, int):
        launch(count, 1, (7, 4, 3), values, out := np.zeros((len(values), 3), int))
        assert (out == [np.count_nonzero(values), values.all(), values.any()]).all()


def test_a_device_function_has_one_shared_array_unless_it_is_inlined():
    def tile():
        return cuda.shared.array(1, int64)

    def put(value):
        kept = cuda.shared.array(1, int64)
        old, kept[0] = kept[0], value
        return old

    inlined, called = cuda.jit(device=True, inline="always")(tile), cuda.jit(device=True)(put)

    @cuda.jit
    def twice(out):
        first, second = inlined(), inlined()
        first[0], second[0] = 1, 2
        called(out[0] + 7)
        out[0], out[1] = first[0], called(out[1])

    launch(twice, 1, 1, out := np.zeros(2, int))
    assert out.tolist() == [1, 7]


@cuda.jit
def shuffles(x, distance, out):
    t = cuda.threadIdx.x
    out[0, t] = cuda.shfl_sync(FULL, x[t], distance)
    out[1, t] = cuda.shfl_up_sync(FULL, x[t], distance)
    out[2, t] = cuda.shfl_down_sync(FULL, x[t], delta=distance)
    out[3, t] = cuda.shfl_xor_sync(FULL, x[t], distance)


@pytest.mark.parametrize("dtype", [torch.int32, torch.float64])
def test_shuffles(device, dtype):
    x = (torch.randn(64, device=device) * 1e6).to(dtype)
    warps, lane = x.view(2, 32), torch.arange(32, device=device)
    for distance in (0, 1, 5, 31):
        launch(shuffles, 1, 64, x, distance, out := x.new_empty(4, 64))
        sources = [lane * 0 + distance, lane - distance, lane + distance, lane ^ distance]
        expected = [warps[:, torch.where((s >= 0) & (s < 32), s, lane)].flatten() for s in sources]
        assert torch.equal(out, torch.stack(expected))


def bits(flags):
    return sum(int(flag) << lane for lane, flag in enumerate(flags))


@pytest.mark.parametrize("threads", [1, 20, 32, 45])
def test_votes_and_matches_in_whole_and_partial_warps(threads):
    @cuda.jit
    def vote(x, out):
        t = cuda.threadIdx.x
        mask = cuda.activemask()
        out[t, 0], out[t, 1], out[t, 2] = (
            mask,
            cuda.ballot_sync(mask, x[t] > 0),
            cuda.match_any_sync(mask, x[t]),
        )
        out[t, 3], out[t, 4] = cuda.all_sync(mask, x[t]), cuda.any_sync(FULL, x[t])
        out[t, 5], out[t, 6] = cuda.eq_sync(mask, x[t] > 0), cuda.lanemask_lt()
        out[t, 7], out[t, 8] = cuda.match_all_sync(mask, x[t])

    for x in (
        np.random.default_rng(0).integers(3, size=threads),
        np.full(threads, 2**40),
        np.zeros(threads, int),
    ):
        launch(vote, 1, threads, x, out := np.zeros((threads, 9), np.uint32))
        for t, row in enumerate(out.tolist()):
            warp = x[t // 32 * 32 :][:32]
            everyone, same = 2 ** len(warp) - 1, (warp == x[t]).all()
            assert row[:5] == [everyone, bits(warp > 0), bits(warp == x[t]), warp.all(), warp.any()]
            assert row[5:] == [warp.all() or not warp.any(), 2 ** (t % 32) - 1, everyone * same, same]


def test_parts_of_a_warp_work_apart_and_come_together_again():
    @cuda.jit
    def diverge(out):
        lane = cuda.laneid
        if lane % 2:
            out[lane, 0] = cuda.activemask()
            for _ in range(3):
                out[lane, 1] += cuda.shfl_xor_sync(0xAAAAAAAA, lane, 2)
            out[lane, 2] = cuda.shfl_xor_sync(FULL, lane, 1)
        else:
            out[lane, 0] = cuda.activemask()
            cuda.syncwarp(0x55555555)
            out[lane, 2] = cuda.shfl_xor_sync(FULL, lane, 1)  # Another line, but the same operation and mask.
        out[lane, 3] = cuda.activemask()

    launch(diverge, 1, 32, out := np.zeros((32, 4), np.int64))
    odd = [[0xAAAAAAAA, 3 * (lane ^ 2), lane ^ 1, FULL] for lane in range(1, 32, 2)]
    assert out[1::2].tolist() == odd
    assert out[::2].tolist() == [[0x55555555, 0, lane ^ 1, FULL] for lane in range(0, 32, 2)]


def test_a_block_reduction_made_of_warp_reductions(device):
    @cuda.jit(device=True)
    def warp_sum(value):
        for distance in (16, 8, 4, 2, 1):
            value += cuda.shfl_down_sync(FULL, value, distance)
        return value

    @cuda.jit
    def total(x, out):
        sums, t = cuda.shared.array(32, int64), cuda.threadIdx.x
        value = 0
        for i in range(cuda.grid(1), x.size, cuda.gridsize(1)):
            value += x[i]
        value = warp_sum(value)
        if cuda.laneid == 0:
            sums[t // cuda.warpsize] = value
        cuda.syncthreads()
        if t < 32:
            value = warp_sum(sums[t] if t < cuda.blockDim.x // 32 else 0)
            if t == 0:
                cuda.atomic.add(out, 0, value)

    x = torch.randint(-(2**40), 2**40, (300_007,), device=device)
    for blocks, threads in (1, 32), (7, 96), (300, 1024):
        launch(total, blocks, threads, x, out := x.new_zeros(1))
        assert out == x.sum()


@cuda.jit
def relax(values, spare, steps, quitter):
    grid, i = cuda.cg.this_grid(), cuda.grid(1)
    remembered = cuda.shared.array(64, int64)
    remembered[cuda.threadIdx.x] = i
    if i >= values.size or cuda.blockIdx.x == quitter:
        return
    for _ in range(steps):
        spare[i] = values[i - 1] + remembered[cuda.threadIdx.x]
        grid.sync()
        values, spare = spare, values


def test_a_grid_wide_sync():
    values = np.arange(20_000) ** 2
    expected = values.copy()
    for _ in range(6):
        expected = np.roll(expected, 1) + np.arange(20_000)
    launch(relax, 313, 64, values, np.empty_like(values), 6, -1)
    assert (values == expected).all()
    with pytest.raises(ValueError, match="262,144 threads"):
        launch(relax, 4097, 64, values, values, 1, -1)
    with pytest.raises(DeadlockError, match=r"(?s)block \(2, 0, 0\) have returned.*grid.sync\(\)"):
        launch(relax, 4, 64, values, values, 1, 2)


@cuda.jit(device=True)
def wait():
    cuda.syncthreads()


@cuda.jit
def stuck(way):
    first = cuda.threadIdx.x < 5
    if way == 0:
        if first:
            cuda.syncthreads()  # one
        else:
            cuda.syncthreads()  # other
    elif way == 1:
        if first:
            wait()
        else:
            wait()
    elif way == 2:
        if first:
            cuda.shfl_sync(FULL, 1.0, 0)
        cuda.syncthreads()
    elif way == 3:
        cuda.syncwarp(FULL if first else 0x7FFFFFFF)
    elif way == 4:
        cuda.syncwarp(0xFFFF)
    elif first:
        cuda.ballot_sync(FULL, 1)
    else:
        cuda.syncwarp()


@pytest.mark.parametrize(
    ("way", "message"),
    [
        (0, r"thread \(0, 0, 0\).*# one.*thread \(5, 0, 0\).*# other.*different barriers"),
        (1, "different barriers"),
        (2, r"shfl_sync.*waits for lane 5, which never comes.*syncthreads"),
        (3, "lane 5.*another mask"),
        (4, r"thread \(16, 0, 0\).* is not in the mask"),
        (5, "ballot_sync.*lane 5.*syncwarp"),
    ],
)
def test_threads_that_can_never_meet_are_reported(way, message):
    with pytest.raises(DeadlockError, match=message):
        launch(stuck, 3, 32, way)


def test_memory_grows_with_the_block_and_not_with_the_grid():
    def peak(blocks):
        a, b, c = (
            np.ones((blocks * TILE, 1), "f4"),
            np.ones((1, TILE), "f4"),
            np.empty((blocks * TILE, TILE), "f4"),
        )
        tracemalloc.start()
        try:
            launch(tiled_matmul, (1, blocks), (TILE, TILE), a, b, c)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(20_000)  # It compiles, and starts the threads.
    assert peak(20_000) < 2 * torch.get_num_threads() * peak(1)


def test_a_thread_may_spin_until_a_later_one_of_its_block_has_acted():
    @cuda.jit
    def relay(order):
        turn, t = cuda.shared.array(1, int32), cuda.threadIdx.x
        turn[0] = cuda.blockDim.x - 1
        cuda.syncthreads()
        while cuda.atomic.add(turn, 0, 0) != t:
            cuda.nanosleep(10)
        order[cuda.atomic.add(order, -1, 1)] = t
        cuda.atomic.sub(turn, 0, 1)
        cuda.atomic.add(order, -2, cuda.ballot_sync(FULL, True) == -1)
        cuda.atomic.add(order, -2, cuda.syncthreads_count(1))

    launch(relay, 1, 64, order := np.zeros(66, np.int64))
    assert order.tolist() == [*range(63, -1, -1), 64 + 64 * 64, 64]
