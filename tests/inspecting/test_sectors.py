import numpy as np
import pytest
import torch
from numba import cuda, float32

import labkit

pytestmark = pytest.mark.slow  # Each trace compiles its kernel.


@cuda.jit
def copy(x, out):
    i = cuda.grid(1)
    if i < x.size:
        out[i] = x[i]


@cuda.jit
def gather(x, index, out):
    i = cuda.grid(1)
    out[i] = x[index[i]]


@pytest.mark.parametrize(
    ("x", "sectors", "used"),
    [
        (torch.zeros(32), 4, 128),
        (torch.zeros(32, dtype=torch.float16), 2, 64),
        (torch.zeros(32, dtype=torch.float64), 8, 256),
        (torch.zeros(33)[1:], 5, 128),
        (torch.zeros(40)[8:], 4, 128),
        (np.zeros(33, np.float32)[1:], 5, 128),
        (np.zeros(32, np.float32)[::-1], 4, 128),
        (torch.zeros(64)[::2], 8, 128),
        (torch.zeros(32, 8)[:, 0], 32, 128),
        (torch.zeros(32, 64, dtype=torch.float16)[:, 0], 32, 64),
        (torch.zeros(1).expand(32), 1, 4),
        (torch.zeros(9), 2, 36),
    ],
)
def test_one_warp_on_known_patterns(x, sectors, used):
    counts = labkit.trace(copy, 1, 32, x, torch.empty(len(x))).sectors
    assert counts.total("x", "load") == (1, sectors, used)


@pytest.mark.parametrize("seed", range(5))
def test_random_gathers_match_a_direct_count(seed):
    index = np.random.default_rng(seed).integers(0, 200, 96)
    counts = labkit.trace(gather, 3, 32, np.zeros(200, np.float32), index, np.zeros(96)).sectors
    warps = index.reshape(3, 32)
    assert counts.total("x") == (3, sum(len(set(w // 8)) for w in warps), sum(4 * len(set(w)) for w in warps))
    assert counts.total().sectors == counts.total("x").sectors + 24 + 24


def test_warps_do_not_span_blocks():
    assert labkit.trace(copy, 2, 40, torch.zeros(80), torch.empty(80)).sectors.total("x") == (4, 10, 320)


def test_in_two_dimensions_x_runs_fastest():
    @cuda.jit
    def fill(by_row, by_column):
        x, y = cuda.grid(2)
        by_row[y, x] = by_column[x, y] = 1

    counts = labkit.trace(fill, 1, (32, 32), torch.empty(32, 32), torch.empty(32, 32)).sectors
    assert (counts.total("by_row").sectors_per_request, counts.total("by_column").sectors_per_request) == (
        4,
        32,
    )
    assert counts.total("by_column").efficiency == 1 / 8


def test_requests_are_told_apart_by_call_chain_expression_and_turn_of_the_loop():
    @cuda.jit(device=True)
    def read(x, i):
        return x[i]

    @cuda.jit
    def kernel(branches, line, loop, total):
        i = cuda.grid(1)
        tile = cuda.shared.array(32, float32)
        tile[i] = read(branches, i) if i % 2 else read(branches, i)
        tile[i] = line[i] if i % 2 else line[i]
        k = 0
        while loop[k, i] < 1 + i // 16:
            k += 1
        cuda.atomic.add(total, 0, tile[i])

    loop = torch.arange(3.0)[:, None].repeat(1, 32)
    counts = labkit.trace(kernel, 1, 32, torch.zeros(32), torch.zeros(32), loop, torch.zeros(1)).sectors
    assert counts.total("branches") == counts.total("line") == (2, 8, 128)
    assert counts.total("loop") == (3, 10, 320)
    assert counts.total(kind="atomic") == (1, 1, 4) and counts.total(kind="store").requests == 0


def test_lanes_that_skip_a_turn_of_a_loop_do_not_join_another_turns_request():
    @cuda.jit
    def diagonal(x, out):
        for k in range(4):
            if cuda.laneid // 8 == k:
                out[cuda.laneid] = x[0]

    assert labkit.trace(diagonal, 1, 32, torch.zeros(1), torch.zeros(32)).sectors.total("x") == (4, 4, 16)


def test_table_picture_and_bad_selections():
    counts = labkit.trace(copy, 1, 32, torch.zeros(64)[::2], torch.empty(32)).sectors
    assert repr(counts).splitlines()[2].split() == ["x", "load", "1", "8", "8.0", "128", "50%"]
    figure = counts.figure()
    assert "load on x: 8 sectors touched, 128 of their 256 bytes" in figure.get_suptitle()
    assert figure._repr_mimebundle_()[0]["image/png"].startswith("iVBOR")
    for selection in ({"array": "y"}, {"kind": "read"}, {"kind": "atomic"}):
        with pytest.raises(ValueError, match=next(iter(selection))):
            counts.figure(**selection)
