import numpy as np
import pytest
from numba import cuda

import labkit

pytestmark = pytest.mark.slow


@cuda.jit(device=True)
def count_up(turns):
    total = 0
    for _ in range(turns):
        total += 1
    return total


@cuda.jit
def nested(chosen, turns, out):
    i = cuda.grid(1)
    for k in range(3):
        if chosen[k, i]:
            out[i] = count_up(turns[k, i])


def lockstep(chosen, turns):
    """Whether each test diverges, for one warp whose lanes move together."""
    for k in range(3):
        yield False  # The outer loop goes on.
        yield len(set(chosen[k])) == 2
        left = turns[k][chosen[k]]
        while len(left):
            yield len(set(left > 0)) == 2
            left = left[left > 0] - 1
    yield False  # It ends.


@pytest.mark.parametrize("share", [0, 0.1, 0.6, 1])
def test_counts_match_a_warp_run_in_lockstep(share):
    random = np.random.default_rng(0)
    chosen, turns = random.random((3, 80)) < share, random.integers(0, 4, (3, 80))
    total = labkit.trace(nested, 2, 40, chosen, turns, np.zeros(80)).divergence.total()
    warps = [slice(0, 32), slice(32, 40), slice(40, 72), slice(72, 80)]
    expected = [diverges for warp in warps for diverges in lockstep(chosen[:, warp], turns[:, warp])]
    assert total == (len(expected), sum(expected))
    assert total.efficiency == pytest.approx(1 - np.mean(expected))


def test_table_and_picture():
    chosen, turns = np.zeros((3, 64), bool), np.zeros((3, 64), int)
    chosen[1, 40:], turns[1, 60:] = True, 1
    report = labkit.trace(nested, 1, 64, chosen, turns, np.zeros(64)).divergence
    assert "2 of 16 branches diverge" in repr(report) and "if chosen[k, i]:" in repr(report)
    figure = report.figure()
    assert figure.get_suptitle() == "nested: warp 1 diverges at 2 of its 9 tests"
    absent = (figure.axes[0].collections[0].get_array() == -1).sum(1)
    assert absent.tolist() == [0, 0, 0, 0, 8, 28, 0, 0, 0]
    assert figure._repr_mimebundle_()[0]["image/png"].startswith("iVBOR")


def test_a_kernel_with_no_branch():
    report = labkit.trace(cuda.jit(lambda: None), 1, 1).divergence
    assert report.total() == (0, 0) and report.total().efficiency == 1
    with pytest.raises(ValueError, match="no branch"):
        report.figure()
