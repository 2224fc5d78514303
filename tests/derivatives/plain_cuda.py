"""A stand-in for `numba.cuda` in plain Python, so that a generated kernel can be tried without compiling it.

Each thread is a greenlet. Between two meetings they run one by one in a shuffled order, so a missing barrier
gives a wrong value.
"""

import random
import sys
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from greenlet import getcurrent, greenlet


class Grid(NamedTuple):
    blocks: int
    threads: int
    shared_bytes: int = 0


def float32(value):
    return float(np.float32(value))


def _atomic(combine):
    def update(array, index, value):
        old = array[index]
        array[index] = combine(old, value)
        return old

    return update


def _along_x(size, others):
    return SimpleNamespace(x=size, y=others, z=others)


class PlainCuda:
    atomic = SimpleNamespace(
        add=_atomic(lambda a, b: a + b),
        sub=_atomic(lambda a, b: a - b),
        exch=_atomic(lambda a, b: b),
        max=_atomic(max),
    )
    cbrt = np.cbrt

    def __init__(self, grid, element=None):
        self.gridDim, self.blockDim = _along_x(grid.blocks, 1), _along_x(grid.threads, 1)
        self.local, self.shared = (
            SimpleNamespace(array=self._array),
            SimpleNamespace(array=self._shared_array),
        )
        self._shared_bytes, self._element = grid.shared_bytes, element

    def _array(self, shape, dtype):
        dtype = np.dtype(float if dtype is float32 else getattr(dtype, "name", dtype))
        return np.full(shape, np.nan if dtype.kind == "f" else 77, self._element or dtype)

    def _shared_array(self, shape, dtype):
        caller = sys._getframe(1)
        site = (caller.f_code, caller.f_lasti) if shape else "dynamic"
        return self._shared.setdefault(site, self._array(shape or self._shared_bytes // 8, dtype))

    def grid(self, axes):
        return self.blockIdx.x * self.blockDim.x + self.threadIdx.x

    def gridsize(self, axes):
        return self.gridDim.x * self.blockDim.x

    def selp(self, test, a, b):
        return a if test else b

    def _meet(self, mask, offer=None):
        """What each thread of the block, or each lane of the mask, offers. All must be at one place."""
        caller = sys._getframe(2)
        return getcurrent().parent.switch(
            (mask and int(mask) & 0xFFFFFFFF, caller.f_code, caller.f_lasti), offer
        )

    def syncthreads(self):
        self._meet(None)

    def syncthreads_count(self, vote):
        return sum(self._meet(None, int(bool(vote))).values())

    def syncthreads_or(self, vote):
        return int(any(self._meet(None, vote).values()))

    def syncthreads_and(self, vote):
        return int(all(self._meet(None, vote).values()))

    def syncwarp(self, mask=-1):
        self._meet(mask)

    def any_sync(self, mask, vote):
        return any(self._meet(mask, vote).values())

    def all_sync(self, mask, vote):
        return all(self._meet(mask, vote).values())

    def ballot_sync(self, mask, vote):
        return (sum(1 << lane for lane, yes in self._meet(mask, vote).items() if yes) ^ 2**31) - 2**31

    def _offer_of(self, offers, lane):
        return offers.get(lane if 0 <= lane < 32 else self.laneid, type(offers[self.laneid])(0))

    def shfl_sync(self, mask, value, lane):
        return self._offer_of(self._meet(mask, value), lane & 31)

    def shfl_up_sync(self, mask, value, delta):
        return self._offer_of(self._meet(mask, value), self.laneid - delta)

    def shfl_down_sync(self, mask, value, delta):
        return self._offer_of(self._meet(mask, value), self.laneid + delta)

    def shfl_xor_sync(self, mask, value, bits):
        return self._offer_of(self._meet(mask, value), self.laneid ^ bits)

    def launch(self, function, args):
        rng = random.Random(0)
        for block in range(self.gridDim.x):
            self.blockIdx, self._shared = _along_x(block, 0), {}
            threads = {t: greenlet(lambda _: function(*args)) for t in range(self.blockDim.x)}
            ready, waiting = dict.fromkeys(threads), {}
            while threads:
                for t in (
                    rng.sample(list(ready), len(ready)) if any(ready.values()) or self._shared else ready
                ):
                    self.threadIdx, self.laneid = _along_x(t, 0), t % 32
                    if waits := threads[t].switch(ready[t]):
                        waiting[t] = waits
                    else:
                        del threads[t]
                ready = _released(threads, waiting)


def _released(threads, waiting):
    """The threads whose meeting is complete, each with what all offered."""
    for t, (place, _) in waiting.items():
        mask = place[0]
        group = [u for u in threads if mask is None or (u // 32 == t // 32 and mask >> u % 32 & 1)]
        if t in group and all(waiting[u][0] == place for u in group):
            offers = {u if mask is None else u % 32: waiting.pop(u)[1] for u in group}
            return dict.fromkeys(group, offers)
    assert not threads, "The threads wait for each other at different places."
    return {}
