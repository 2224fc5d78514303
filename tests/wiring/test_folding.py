"""Each sample's threads must see the grid that one plain launch would give them."""

from types import ModuleType

import numba.cuda
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numba import cuda
from numba.cuda import grid as position

import labkit
from labkit.inspecting import compile_report, compiler_available
from labkit.kernel import read
from labkit.runtime import MAX_BLOCKS
from labkit.wiring import Batch
from labkit.wiring.folding import Stacking, batched_kernel, stack_grids
from tests.wiring.user_ops import histogram, lookup, norm

# Made by exec, so that it has no source file.
helpers = ModuleType("helpers")
exec(
    """
import numba.cuda as gpu

@gpu.jit(device=True)
def extent():
    return gpu.gridsize(ndim=3)

@gpu.jit(device=True, inline="always")
def block_number():
    return (gpu.blockIdx.z * gpu.gridDim.y + gpu.blockIdx.y) * gpu.gridDim.x + gpu.blockIdx.x
""",
    vars(helpers),
)


def make_report():
    enclosed = cuda.gridsize

    @cuda.jit
    def report(min, out):
        def inner():
            return cuda.gridDim.z

        c = numba.cuda
        x, y, z = c.grid(3)
        width, height, depth = helpers.extent()
        seen = out[z, y, x]
        seen[0], seen[1], seen[2] = width, height, depth
        seen[3], seen[4], seen[5] = helpers.block_number(), position(1), position(2)[1]
        seen[6], seen[7] = enclosed(1), inner()
        cuda.atomic.add(seen, 8, min[()])

    return report


report = make_report()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("blocks", "threads", "samples"),
    [((3, 2), (2, 1, 2), 5), ((2, 2, 3), (1, 2, 2), 6), ((2, 1, 1), 1, 66_000), ((2, 1, 2), 1, 33_000)],
)
def test_every_spelling_in_every_layout(device, blocks, threads, samples):
    extents = [b * t for b, t in zip(*labkit.runtime.launch_shape(blocks, threads), strict=True)]
    marks = torch.arange(samples, dtype=torch.int32, device=device)
    expected = torch.zeros(*extents[::-1], 9, dtype=torch.int32, device=device)
    out = expected.repeat(samples, 1, 1, 1, 1)
    labkit.launch(report, blocks, threads, marks[0], expected)
    Batch(1, [marks]).launch(report, blocks, threads, marks, out)
    assert (out[..., :8] == expected[..., :8]).all() and (out[..., 8].movedim(0, -1) == marks).all()


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 65_535), st.integers(1, 10_000))
def test_the_height_tells_the_depth_and_wastes_under_half(depth, samples):
    layout, blocks = stack_grids((5, 7, depth), samples)
    height = blocks[0 if layout.swapped else 2]
    assert all(size <= limit for size, limit in zip(blocks, MAX_BLOCKS, strict=True))
    assert samples * depth <= height < 2 * samples * depth
    assert not layout.deep or (height // (height & -height) + 1) // 2 == depth


def test_more_blocks_than_a_gpu_allows():
    with pytest.raises(ValueError, match="more than one launch can hold"):
        stack_grids((70_000, 1, 1), 70_000)


ROWS, INTEGERS = torch.ones(2, 4), torch.ones(2, 4, dtype=torch.int64)


@pytest.mark.slow
@pytest.mark.skipif(not compiler_available(), reason="needs NVIDIA's compiler")
@pytest.mark.parametrize(
    ("kernel", "layout", "levels", "args"),
    [
        (report, Stacking(True, True), 1, (torch.ones(2).int(), torch.ones(2, 2, 2, 2, 9).int())),
        (
            histogram.kernel,
            Stacking(False, False),
            2,
            (ROWS[None], INTEGERS[None], 4, ROWS[None], INTEGERS[None]),
        ),
        (lookup.kernel, Stacking(True, False), 1, (ROWS, ROWS, ROWS)),
        (norm.kernel, Stacking(False, True), 1, (ROWS, ROWS[:, 0].clone())),
    ],
)
def test_batched_kernels_compile_to_cubins(kernel, layout, levels, args):
    ranks = tuple(arg.dim() - levels if torch.is_tensor(arg) else None for arg in args)
    result = compile_report(batched_kernel(read(kernel), layout, levels, ranks), ((2,) * levels, *args))
    assert result.cubin_bytes > 0 and result.spill_bytes == 0
    assert (result.float64_instructions > 0) == (kernel in (lookup.kernel, norm.kernel))


@pytest.mark.slow
def test_samples_that_sync_their_grids():
    @labkit.op(outputs=lambda n: torch.ones(2), grid=lambda n: (2, 1))
    @cuda.jit
    def count(n, out):
        for _ in range(n[0]):
            out[cuda.grid(1)] += 1
            cuda.cg.this_grid().sync()

    with labkit.count_launches() as launches:
        assert torch.vmap(count)(torch.tensor([[2], [2]])).tolist() == [[3, 3], [3, 3]]
    assert launches.count == 1
    assert torch.vmap(count)(torch.tensor([[1], [3]])).tolist() == [[2, 2], [4, 4]]


def test_a_batched_kernel_keeps_its_options():
    kernel = cuda.jit(lookup.kernel.py_func, debug=True, opt=False, launch_bounds=64)
    options = batched_kernel(read(kernel), Stacking(False, False), 1, (1, 1, 1)).targetoptions
    assert (options["debug"], options["opt"], options["launch_bounds"]) == (True, False, 64)
    with pytest.raises(ValueError, match="launch_bounds=64, so a GPU refuses blocks of 128"):
        torch.vmap(labkit.op(outputs=lookup.outputs)(kernel))(torch.ones(2, 100), torch.ones(2, 100))
