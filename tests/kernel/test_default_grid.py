"""The default grid covers all that a kernel indexes, or the op asks for one."""

import re
import textwrap

import numpy as np
import pytest
import torch
from numba import cuda, int32

import labkit
from labkit.kernel import UnknownGrid, default_grid, effects_of, function_from_source, read
from labkit.runtime import launch_shape, ranks_of

ARGS = np.empty(1000), np.empty((70, 300)), 5000, np.empty(1)


@cuda.jit(device=True)
def place():
    return 0, cuda.grid(1)


def threads_for(body):
    body = f"i = cuda.grid(1)\n{body}" if re.search(r"\bi\b", body) else body
    source = f"def kernel(x, image, n, out):\n{textwrap.indent(body, '    ')}"
    function = function_from_source(source, {"__name__": "a", "cuda": cuda, "int32": int32, "place": place})
    shape = default_grid(effects_of(read(cuda.jit(function)), ranks_of(ARGS)))(ARGS)
    return tuple(blocks * threads for blocks, threads in zip(*launch_shape(*shape), strict=True))


@pytest.mark.parametrize(
    ("body", "needed"),
    [
        ("if i < x.size: cuda.atomic.add(out, 0, x[i])", 1000),
        ("if i >= len(x): return\ncuda.atomic.add(out, 0, x[i])", 1000),
        ("cuda.atomic.add(out, 0, x[i] if x.size > i else 0)", 1000),
        ("cuda.atomic.add(out, 0, x[i])", 1000),
        ("if not i > n: cuda.atomic.add(out, 0, 1)", 5001),
        ("if i < 10: out[0] = 1\nif i < n - 1: cuda.atomic.add(out, 0, i)", 4999),
        ("if (i < n) & (i < x.size): x[i] = 0", 1000),
        ("if 0 < i < image.size: image.flat[i] = 0", 21000),
        ("r, c = divmod(i, image.shape[1])\nif r < image.shape[0]: image[r, c] = 0", 21000),
        ("row = int32(i) >> 5\nif row < len(image): image[row, i % 32] = 0", 70 * 32),
        ("for k in range(3):\n    if 3 * i + k < n: cuda.atomic.add(out, 0, 1)", 1667),
        ("for j in range(i * 2, min(i * 2 + 2, x.size)): x[j] = 0", 500),
        ("for j in range(i, n, cuda.gridsize(1)): cuda.atomic.add(out, 0, j)", 5000),
        ("while i < x.size:\n    x[i] = 0\n    i += cuda.gridsize(1)", 1000),
        ("j = cuda.threadIdx.x + cuda.blockDim.x * cuda.blockIdx.x\nif j < x.size: x[j] = 0", 1000),
        ("_, j = place()\nif j < x.size: x[j] = 0", 1000),
        ("if i < x[0]: x[i] = 0", 1000),
        ("t = cuda.threadIdx.x\nif t < x.size: x[t] = 0", 1000),
        ("v = 0\nif i < n: v = 1\ncuda.atomic.add(out, 0, v)\nif i < 9: x[i] = 0", 5000),
        ("if i < n and int(i * 0.5) < x.size: cuda.atomic.add(out, 0, 1)", 2000),
        ("if i < image.shape[1:][0]: image[:, i] = 0", 300),
        ("if i == 0: out[0] = x.sum()", 1),
        ("for j in range(x.size): out[0] += x[j]", 1),
        ("c, r = cuda.grid(2)\nif r < image.shape[0] and c < image.shape[1]: image[r, c] = 0", (300, 70)),
        ("a, b, c = cuda.grid(3)\nif a >= 9 or b >= 7 or c >= 3: return\nimage[a, b + c] = 0", (9, 7, 3)),
    ],
)
def test_it_covers_and_no_more_than_a_block_is_spare(body, needed):
    needed = (*np.atleast_1d(needed), 1, 1)[:3]
    for threads, wanted, spare in zip(threads_for(body), needed, (256, 8, 2), strict=True):
        assert wanted <= threads < wanted + spare


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("if i < x[0]: cuda.atomic.add(out, 0, 1)", "nothing limits"),
        ("print(i)", "indexes no array"),
        ("x[i % x.size] += 1", "nothing limits"),
        ("if i * i < n: cuda.atomic.add(out, 0, 1)", "nothing limits"),
        ("while i > 0:\n    i //= 2\n    x[i] = 0", "nothing limits"),
        ("image[cuda.blockIdx.x, cuda.threadIdx.x] = 0", "blockIdx"),
        ("if i < x.size: cuda.atomic.add(image, (0, cuda.blockIdx.x), x[i])", "blockIdx"),
        ("if i < x.size: image[cuda.threadIdx.y, i] = 0", "threadIdx.y"),
        ("t = cuda.threadIdx.x\nif t < n: cuda.atomic.add(out, 0, 1)", "one block cannot hold 5,000"),
        ("tile = cuda.shared.array(64, int32)\nif i < x.size: x[i] = tile[0]", "cooperate"),
    ],
)
def test_where_it_cannot_tell(body, reason):
    with pytest.raises(UnknownGrid, match=reason):
        threads_for(body)


@pytest.mark.slow
def test_an_op_sums_every_element_under_each_transform():
    @labkit.op(outputs=lambda image: image.new_zeros(1))
    @cuda.jit
    def total(image, out):
        c, r = cuda.grid(2)
        if r < image.shape[0] and c < image.shape[1]:
            cuda.atomic.add(out, 0, image[r, c])

    images = torch.ones(2, 50, 40)
    assert torch.vmap(total)(images).tolist() == [[2000]] * 2 and total(images[0, :0]) == 0
    assert (torch.func.grad(lambda image: total(image).sum())(images[0]) == 1).all()
    assert torch.func.jvp(total, (images[0],), (images[1],))[1] == 2000


def test_an_op_asks_for_a_grid_and_quotes_the_line():
    @labkit.op(outputs=torch.empty_like)
    @cuda.jit
    def by_block(x, out):
        out[cuda.blockIdx.x] = 1

    with pytest.raises(ValueError, match=r"(?s)Give labkit.op a grid=.*out\[cuda.blockIdx.x\] = 1"):
        by_block(torch.ones(3))
