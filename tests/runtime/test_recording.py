"""`record`: the log that `trace` is built on."""

import numpy as np
import pytest
from numba import cuda, float32

from labkit.runtime import LoggedAccess, Sync, record

pytestmark = pytest.mark.slow


def accesses(log, thread=0):
    found = [event for event in log.events if isinstance(event, LoggedAccess) and event.thread == thread]
    return [(access.kind, access.memory.name, access.element) for access in found]


def test_every_way_to_touch_memory_is_logged():
    @cuda.jit
    def touch(x, pair, points):
        tile, own = cuda.shared.array((2, 2), float32), cuda.local.array(3, float32)
        a, b = x[1]
        tile[1, :] = a + b
        for value in tile[1]:
            own[2] = value
        cuda.atomic.add(pair[1], 1, x.flat[4] + own[2])
        points[1].y = 3

    x, points = np.arange(12.0).reshape(3, 4)[::-1, ::2], np.zeros(2, [("x", "f4"), ("y", "f4")])
    log = record(touch, 1, 1, x, (x, sums := np.zeros(2)), points)
    assert (
        log.failure is None
        and sums.tolist() == [0, x.flat[4] + x[1].sum()]
        and points["y"].tolist() == [0, 3]
    )
    assert accesses(log) == [
        *[("load", "x", 2), ("load", "x", 3), ("store", "tile", 2), ("store", "tile", 3)],
        *[("load", "tile", 2), ("store", "own", 2), ("load", "tile", 3), ("store", "own", 2)],
        *[("load", "x", 4), ("load", "own", 2), ("atomic", "pair[1]", 1), ("store", "points", 1)],
    ]
    assert (log.events[-1].offset, log.events[-1].size) == (12, 4)
    assert log.events[-1].site.source == "points[1].y = 3"


def test_a_bad_index_is_logged_and_skipped():
    @cuda.jit
    def stray(x, out):
        out[0] = x[2, 0] + 1
        out[1] = x[0, -1]
        row = x[5]
        row[0] = 9
        out[2] = row[1] + 2
        cuda.atomic.add(out, 3, 1)
        out[3] = 1

    memory = np.full(4, 7.0)
    log = record(stray, 1, 1, np.broadcast_to(np.arange(3.0), (2, 3)).copy(), memory[:3])
    assert memory.tolist() == [1, 2, 2, 7]
    assert [(bad.fault, bad.kind, bad.memory.name, bad.indices, bad.element) for bad in log.bad_indices] == [
        ("out of range", "load", "x", (2, 0), 6),
        ("negative index", "load", "x", (0, -1), 2),
        ("out of range", "view", "x", (5,), 15),
        ("out of range", "atomic", "out", (3,), 3),
        ("out of range", "store", "out", (3,), 3),
    ]


def test_elements_of_a_broadcast_argument_are_told_apart():
    @cuda.jit
    def copy(x, out):
        out[cuda.grid(2)] = x[cuda.grid(2)]

    log = record(copy, 1, (2, 3), np.broadcast_to(np.arange(3.0), (2, 3)), np.empty((2, 3)))
    assert [accesses(log, thread)[0][2] for thread in range(6)] == [0, 3, 1, 4, 2, 5]


def test_syncs_branches_and_turns():
    @cuda.jit(device=True)
    def read(x, k):
        return x[k]

    @cuda.jit
    def skip(x):
        for k in range(3):
            if k >= cuda.threadIdx.x:
                read(x, k), read(x, 0)
        cuda.syncthreads()
        cuda.shfl_sync(3, 1, 0)

    log = record(skip, 2, 2, np.zeros(3))
    first, second = ([e for e in log.events if isinstance(e, LoggedAccess) and e.thread == t] for t in (2, 3))
    assert [(a.site, a.iteration) for a in first[2:]] == [(a.site, a.iteration) for a in second]
    assert len({a.iteration for a in first}) == 3 and len({a.site for a in first}) == 2
    syncs = [(e.thread, e.kind, e.lanes) for e in log.events if isinstance(e, Sync)]
    assert syncs[:4] == [(0, "barrier", 0), (1, "barrier", 0), (0, "shuffle", 3), (1, "shuffle", 3)]
    tests = [row for row in log.branches.tolist() if log.sites[row[1]].source.startswith("if")]
    assert [taken for thread, _, taken, _ in tests if thread == 1] == [0, 1, 1]


@cuda.jit
def misbehave(x, way):
    if way == 0:
        while True: pass  # fmt: skip  # noqa: E701
    while way == 1:
        x[0] += 1
    while way == 2:
        cuda.syncthreads()
    if way == 3:
        raise ValueError("no")
    if cuda.threadIdx.x:
        cuda.syncthreads()
    else:
        cuda.syncthreads()


@pytest.mark.parametrize(
    ("way", "kind", "message"),
    [
        (0, "steps", ""),
        (1, "accesses", ""),
        (2, "steps", ""),
        (3, "error", "ValueError: no"),
        (4, "barrier", "thread 1 of block 0"),
    ],
)
def test_a_run_that_cannot_finish_has_a_failure(way, kind, message):
    log = record(misbehave, 1, 2, np.zeros(1), way, max_accesses=100, max_steps=100_000)
    assert log.failure.kind == kind and message in log.failure.message
    assert log.failure.site.function == "misbehave"
