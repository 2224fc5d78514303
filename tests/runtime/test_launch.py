import math

import pytest
import torch
from numba import cuda, float32
from numba.cuda import grid

from labkit import count_launches, cpu_backend, launch


@cuda.jit
def double(x, out):
    i = cuda.grid(1)
    if i < out.size:
        out[i] = x[i] + x[i]


@cuda.jit
def unguarded(x, out):
    i = cuda.grid(1)
    out[i] = x[i]


@cuda.jit
def registers(out):
    x, y, z = cuda.grid(3)
    nx, ny, nz = cuda.gridsize(3)
    t = cuda.threadIdx
    out[z, y, x, 0] = cuda.blockIdx.x * cuda.blockDim.x + t.x
    out[z, y, x, 1] = cuda.blockIdx.y * cuda.blockDim.y + t.y
    out[z, y, x, 2] = cuda.blockIdx.z * cuda.blockDim.z + t.z
    out[z, y, x, 3] = nx * 10_000 + ny * 100 + nz
    out[z, y, x, 4] = cuda.gridDim.x * 10_000 + cuda.gridDim.y * 100 + cuda.gridDim.z
    out[z, y, x, 5] = cuda.laneid


@cuda.jit(device=True)
def my_row():
    return cuda.grid(1)


@cuda.jit(device=True, inline="always")
def scaled_norm(row, scale=2):
    squares = cuda.local.array((2, 2), float32)
    for k in range(4):
        squares[k // 2, k % 2] = row[k] * row[k]
    return scale * math.sqrt(squares[0, 0] + squares[0, 1] + squares[1, 0] + squares[1, 1])


@cuda.jit
def norms(x, out):
    i = my_row()
    if i < x.shape[0]:
        out[i] = scaled_norm(x[i]) + math.floor(x[i, 0])


@cuda.jit
def block_sums(x, out):
    tile = cuda.shared.array(8, float32)
    tile[cuda.threadIdx.x] = x[my_row()]
    cuda.syncthreads()
    if cuda.threadIdx.x == 0:
        total = float32(0)
        for k in range(8):
            total += tile[k]
        out[cuda.blockIdx.x] = total


@pytest.mark.parametrize("step", [1, 3])
def test_strided_views_are_read_and_written_in_place(device, step):
    x, base = torch.randn(3000, device=device)[::step], torch.zeros(6000, device=device)
    out = base[: 2 * len(x) : 2]
    launch(double, (len(x) + 63) // 64, 64, x.requires_grad_(), out)
    assert torch.equal(out, 2 * x) and not base[1::2].any()


def test_index_registers_in_three_dimensions(device):
    out = torch.zeros(4, 9, 10, 6, dtype=torch.int64, device=device)
    launch(registers, (2, 3, 1), (5, 3, 4), out)
    z, y, x = torch.meshgrid(*(torch.arange(n) for n in (4, 9, 10)), indexing="ij")
    lane = (z * 15 + y % 3 * 5 + x % 5) % 32
    sizes = [torch.full_like(x, value) for value in (100_904, 20_301)]
    assert torch.equal(out.cpu(), torch.stack([x, y, z, *sizes, lane], -1))


def test_every_block_of_a_threaded_launch_runs_once(device):
    @cuda.jit
    def visit(counts):
        cuda.atomic.add(counts, (cuda.blockIdx.z, cuda.blockIdx.y, cuda.blockIdx.x), 1)

    counts = torch.zeros(13, 7, 11, device=device)
    launch(visit, (11, 7, 13), 128, counts)
    assert (counts == 128).all()


def test_device_functions_local_arrays_and_math(device):
    x, out = torch.randn(50, 4, device=device), torch.empty(50, device=device)
    launch(norms, 2, 32, x, out)
    torch.testing.assert_close(out, 2 * x.norm(dim=1) + x[:, 0].floor())


def test_atomics_lose_no_update(device):
    @cuda.jit
    def tally(bins, sums, counts, extremes):
        i = grid(1)
        cuda.atomic.add(sums, (bins[i], 0), 1.0)
        cuda.atomic.sub(counts, bins[i], 1)
        cuda.atomic.max(extremes, 0, i)
        cuda.atomic.min(extremes, 1, -cuda.threadIdx.x)

    bins = torch.randint(3, (2**18,), device=device)
    sums, extremes = torch.zeros(3, 1, device=device), torch.zeros(2, device=device)
    counts = torch.zeros(3, dtype=torch.int32, device=device)
    launch(tally, 1024, 256, bins, sums, counts, extremes)
    assert sums[:, 0].tolist() == bins.bincount().tolist() == (-counts).tolist()
    assert extremes.tolist() == [2**18 - 1, -255]


def test_compare_and_swap_has_one_winner(device):
    @cuda.jit
    def race(lock, winners):
        if cuda.atomic.cas(lock, 0, 0, 1) == 0:
            cuda.atomic.add(winners, 0, 1)
        if cuda.atomic.compare_and_swap(lock[1:], 0, 1) == 0:
            cuda.atomic.add(winners, 1, 1)

    lock, winners = torch.zeros(2, 2, dtype=torch.int32, device=device)
    launch(race, 64, 64, lock, winners)
    assert winners.tolist() == [1, 1]


def test_a_kernel_with_no_source_file():
    namespace = {"cuda": cuda}
    exec("@cuda.jit\ndef fill(out, value):\n    out[cuda.grid(2)] = value", namespace)
    out = torch.zeros(4, 6)
    launch(namespace["fill"], (2, 2), (2, 3), out, 1.5)
    assert (out == 1.5).all()


@pytest.mark.parametrize("backend", ["source", "simulator"])
def test_out_of_range_names_the_kernel_and_the_thread(backend):
    memory = torch.zeros(32)
    with (
        cpu_backend(backend),
        pytest.raises(IndexError, match=r"unguarded, thread \(7, 0, 0\) of block \(1, 0"),
    ):
        launch(unguarded, 2, 8, torch.ones(16), memory[:15])
    assert not memory[15:].any()


@cuda.jit(device=True)
def read(x, i):
    return x[i]


@cuda.jit
def stray(x, way, i):
    if way == 0:
        x[0, 0] = x[0, i]
    elif way == 1:
        x[0, 0] = read(x[1], i)
    elif way == 2:
        cuda.atomic.add(x, (1, i), 1)
    elif way == 3:
        x[0, 0] = x[i, :][0]
    elif way == 4:
        x[0, 0] = x[..., i][0]
    elif way == 5:
        x[0, i] += 1
    else:
        scratch = cuda.local.array(3, float32)
        scratch[i] = 1
        x[0, 0] = scratch[0]


@pytest.mark.parametrize("way", range(7))
@pytest.mark.parametrize("index", [3, -4, 2**62, -(2**63)])
def test_every_kind_of_access_is_checked(way, index):
    launch(stray, 1, 1, torch.zeros(3, 3), way, -3)
    with pytest.raises(IndexError, match=rf"index {index} is out of range for axis \d \(size 3\)"):
        launch(stray, 1, 1, torch.zeros(3, 3), way, index)


def test_a_fault_in_a_threaded_launch_reaches_the_caller():
    x = torch.zeros(2**22)
    with pytest.raises(IndexError, match=r"index 4194304 .* of `x` at line \d+ of unguarded"):
        launch(unguarded, 2**14 + 1, 256, x, x)


@pytest.mark.parametrize(
    ("blocks", "threads", "message"),
    [
        (1, 1025, "threads.x is 1,025"),
        (1, (32, 33), "1,056 threads a block"),
        (1, (1, 1, 65), "threads.z"),
        ((1, 65_536), 1, "blocks.y is 65,536"),
        (0, 1, "empty launch"),
        ((1, 1, 1, 1), 1, "one to three"),
        (1.5, 1, "must be an int"),
    ],
)
def test_refuses_what_a_gpu_would(blocks, threads, message):
    with pytest.raises((ValueError, TypeError), match=message):
        launch(double, blocks, threads, torch.ones(1), torch.ones(1))


@pytest.mark.parametrize(
    ("kernel", "args", "message"),
    [
        (lambda x: x, (), "decorated with @cuda.jit"),
        (read, (), "device function"),
        (double, (torch.ones(1),), r"takes 2 arguments \(x, out\)"),
        (double, ([1.0], torch.ones(1)), "is a list"),
        (double, (torch.ones(1, device="meta"), torch.ones(1)), "argument 0 is on meta"),
        (double, (torch.ones(1).bfloat16(), torch.ones(1)), "bfloat16"),
        (
            norms,
            (torch.ones(1), torch.ones(1)),
            r"norms\(x: 1-D float32, out: 1-D float32\) does not compile",
        ),
        (double, (torch.ones(2, 2), torch.ones(2, 2)), "does not compile"),
    ],
)
def test_bad_arguments_are_named(kernel, args, message):
    with pytest.raises((ValueError, TypeError), match=message):
        launch(kernel, 1, 1, *args)


def test_a_batched_tensor_is_explained():
    with pytest.raises(RuntimeError, match="vmap rule"):
        torch.vmap(lambda x: launch(double, 1, 1, x, x))(torch.ones(2, 1))


@pytest.mark.parametrize("backend", ["source", "simulator"])
def test_counts_nest_and_stop(device, backend):
    x = torch.ones(4, device=device)
    with cpu_backend(backend), count_launches() as outer:
        launch(double, 1, 4, x, x)
        with count_launches() as inner:
            launch(double, 1, 4, x, x)
    launch(double, 1, 4, x, x)
    assert (outer.count, inner.count, x[0].item()) == (2, 1, 8)


@pytest.mark.slow
def test_launch_inside_a_compiled_function_breaks_the_graph(device):
    @torch.compile(backend="eager")
    def quadruple(x):
        out = torch.empty_like(x)
        launch(double, 1, 8, x + x, out)
        return out

    assert quadruple(torch.ones(5, device=device)).tolist() == [4] * 5


@pytest.mark.parametrize("shift", [1, 64, -65])
def test_other_indices_are_checked_where_every_array_covers_the_block(shift):
    @cuda.jit
    def shifted(x, out, by):
        i = cuda.grid(1)
        out[i] = x[i + by]

    x, out = torch.arange(64.0), torch.empty(64)
    launch(shifted, 2, 32, x, out, -1)
    assert torch.equal(out, x.roll(1))
    with pytest.raises(IndexError, match="of `x`"):
        launch(shifted, 2, 32, x, out, shift)


def test_a_kernel_with_no_arguments_and_a_zero_dimensional_tensor():
    @cuda.jit
    def idle():
        pass

    @cuda.jit
    def put(out):
        out[()] = 2

    launch(idle, 1, 1)
    launch(put, 1, 1, out := torch.zeros(()))
    assert out == 2
