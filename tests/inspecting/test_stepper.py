"""The stepper's moves, and the arrays as they stood. tests/browser has the widget."""

import math

import numpy as np
import pytest
from numba import cuda, float32, uint8

import labkit
from labkit.inspecting import TraceTooLong, tracing

pytestmark = pytest.mark.slow


@cuda.jit
def scan(x, out):
    tile = cuda.shared.array(8, float32)
    t, i = cuda.threadIdx.x, cuda.grid(1)
    tile[t] = x[i]
    for step in (1, 2, 4):
        cuda.syncthreads()
        if t >= step:
            left = tile[t - step]
        cuda.syncthreads()
        if t >= step:
            tile[t] += left  # <b>&
    out[i] = tile[t]


def traced(size=16):
    return labkit.trace(scan, 2, 8, np.arange(size, dtype=np.float32), np.full(17, -1, np.float32))


def values(position, array, count):
    return [cell.value for cell in position.replay.cells(array, range(count), position.block, position.time)]


def test_barriers_show_each_round_of_a_scan_whichever_thread_is_followed():
    for thread in 0, 7:
        position, expected = traced().stepper(thread, 1).position, np.arange(8.0, 16)
        assert values(position, "out", 17) == [*np.arange(8).cumsum(), *[None] * 9]
        for step in 1, 2, 4:
            for _ in range(2):
                position.go_to_barrier(1)
                assert position.step.source == "cuda.syncthreads()"
                assert values(position, "tile", 8) == expected.tolist()
            expected[step:] += expected[:-step].copy()
        position.go_to_barrier(1)
        assert position.step.source == "out[i] = tile[t]"
        for _ in range(7):
            position.go_to_barrier(-1)
        assert position.index == 0 and values(position, "tile", 8)[thread:] == [None] * (8 - thread)


def test_cells_lead_to_their_writers_and_the_warp_shows_who_took_the_branch():
    stepper = traced().stepper(array="tile", index=3, block=1)
    position = stepper.position
    assert (position.thread, position.variables()) == (11, {"t": 3, "i": 11, "step": 2, "left": 17})
    assert [(lane.is_active, lane.value) for lane in position.warp("left")[:4]] == [
        *[(False, None), (False, 8), (True, 8), (True, 17)]
    ]
    assert "# &lt;b&gt;&amp;" in stepper._repr_html_() and "wrote tile[3] = 38.0" in repr(stepper)
    position.go_to_thread(9)
    assert position.step.source == "if t >= step:" and "does not run line" in position.note
    position.go_to_writer("tile", 7, position.time)
    assert (position.thread, position.variables()["step"]) == (15, 1)
    assert repr(traced().stepper(array="out", index=(16,))) == repr(traced().stepper())
    assert "No thread writes out[16]" in repr(traced().stepper())


def test_it_opens_at_the_first_problem():
    stepper = traced(15).stepper()
    assert "thread 7 of block 1" in repr(stepper) and "tile[t] = x[i]" in repr(stepper)
    assert "reads x[15], but its shape is (15,)" in stepper._repr_html_()
    assert "reads x[15]: out of range" in stepper._repr_html_()


def test_what_an_output_held_at_first_never_shows():
    def page(out, **options):
        return labkit.trace(scan, 2, 8, np.ones(16, np.float32), out, **options).stepper(0)._repr_html_()

    garbage, zeros = np.full(17, 1.234e-38, np.float32), np.zeros(17, np.float32)
    assert page(garbage) == page(zeros) and "out[3] is not set" in page(zeros)
    assert "out[3] is 0.0" in page(zeros, outputs=())


def test_aliases_and_views_of_other_widths_are_replayed():
    @cuda.jit
    def patch(grid, column, empty):
        grid[1].view(uint8)[4] = 7
        own = cuda.local.array(2, uint8)
        own[1] = 5
        column[0] += own[1]

    grid = np.arange(6, dtype=np.int32).reshape(2, 3) * 256
    result = labkit.trace(patch, 1, 1, grid, grid[::-1, 1], np.zeros(0), outputs=())
    position = result.stepper(0).position
    assert values(position, "column", 2) == [1031, 256] and "empty" in result.stepper()._repr_html_()
    position.go_to_barrier(1)
    assert position.local_elements() == {"own[1]": 5}
    replayed = [cell.value for cell in position.replay.cells("grid", range(6), 0, math.inf)]
    assert replayed == result.arrays["grid"].ravel().tolist() == [0, 256, 512, 768, 1036, 1280]


def test_bad_calls_are_refused(monkeypatch):
    for options, message in [
        ({"array": "y"}, "array must be one of"),
        ({"array": "x", "index": 16}, "index must be a number from 0 to 15"),
        ({"block": 2}, "block must be a number from 0 to 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            traced().stepper(**options)
    monkeypatch.setattr(tracing, "MAX_STEPPED_BYTES", 8)
    with pytest.raises(TraceTooLong, match="smaller input"):
        traced().stepper()
