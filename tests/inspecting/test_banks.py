import math

import numpy as np
import pytest
from numba import cuda

import labkit

pytestmark = pytest.mark.slow


@cuda.jit
def gather(index, out):
    tile, t = cuda.shared.array(1056, out.dtype), cuda.threadIdx.x
    tile[index[t]] = 0
    out[t] = tile[index[t]]


def banks(index, dtype=np.float32):
    return labkit.trace(gather, 1, len(index), np.array(index), np.zeros(len(index), dtype)).banks


def test_a_stride_conflicts_by_its_common_divisor_with_32():
    for stride in range(1, 34):
        ways = math.gcd(stride, 32)
        assert banks(range(0, 32 * stride, stride)).total("tile", "load") == (1, ways - 1, ways)


def test_lanes_that_want_one_word_share_a_pass():
    assert banks([5] * 32).total(kind="load") == (1, 0, 1)
    assert banks([0, 32] * 32).total(kind="load") == (2, 2, 2)
    assert banks(range(32), np.int16).total(kind="load") == (1, 0, 1)


def test_eight_byte_elements_go_half_a_warp_at_a_time():
    assert banks(range(32), np.float64).total(kind="load") == (1, 0, 1)
    assert banks(range(0, 64, 2), np.float64).total(kind="load") == (1, 2, 2)


def test_atomics_on_one_word_take_turns():
    @cuda.jit
    def count():
        cuda.atomic.add(cuda.shared.array(2, np.int32), cuda.laneid % 2, 1)

    assert labkit.trace(count, 1, 32).banks.total() == (1, 15, 16)


def test_table_picture_and_bad_selections():
    report = banks(range(0, 128, 4))
    assert repr(report).splitlines()[2].split() == ["tile", "load", "1", "3", "4-way"]
    figure = report.figure(kind="load")
    assert figure.get_suptitle() == "One warp's load on tile: 4 passes, 3 conflicts (counted)"
    assert [text.get_text() for text in figure.axes[0].texts if text.get_position()[0] == 4] == [
        "1",
        "9",
        "17",
        "25",
    ]
    assert figure._repr_mimebundle_()[0]["image/png"].startswith("iVBOR")
    with pytest.raises(ValueError, match=r"one of \['tile'\] in shared memory"):
        report.total("out")
