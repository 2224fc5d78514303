"""Seeded random kernels whose threads cooperate, with no race.

For a long run: python -m tests.derivatives.random_cooperation FIRST COUNT [compiled]
"""

import random
import sys

import torch

from tests.derivatives import plain_python
from tests.derivatives.random_kernels import compiled_launch, defined

BLOCKS, THREADS, LENGTH = 2, 64, 150
_START = """
import math
import numpy as np
from numba import cuda
FULL = 0xFFFFFFFF

@cuda.jit(device=True)
def block_mean(value):
    sums = cuda.shared.array(2, np.float64)
    cuda.syncthreads()
    if cuda.threadIdx.x < 2:
        sums[cuda.threadIdx.x] = 0
    cuda.syncthreads()
    cuda.atomic.add(sums, cuda.threadIdx.x % 2, value)
    cuda.syncthreads()
    return math.sin(sums[0] * sums[1] / 500)

@cuda.jit
def kernel(x, w, out, table):
    b, t, lane = cuda.blockIdx.x, cuda.threadIdx.x, cuda.laneid
    first = cuda.shared.array(64, np.float64)
    second = cuda.shared.array(0, np.float64)
    own, h = table[b], cuda.local.array(2, np.float64)
    u, v, now, later = x[b, t], w[t], first, second
    first[t], second[t], h[0], h[1] = u, v, v, 0.5
"""
_ARRAYS = ["first", "second", "own", "now", "later"]


def _indented(lines):
    return [f"    {line}" for line in lines]


class _Writer:
    """Each store to memory that others see has a barrier before and after it, so any load is safe."""

    def __init__(self, rng):
        self.rng, self.counters, self.tiles = rng, ["1"], []

    def pick(self, *choices):
        choice = self.rng.choice(choices)
        return choice() if callable(choice) else choice

    def index(self):
        k = self.pick(*self.counters)
        return self.pick("t", "0", f"(t + {k}) % 64", "t // 4", f"{k} % 64", "int(abs(v) * 9) % 64")

    def value(self, arrays=_ARRAYS):
        def leaf():
            loads = [f"{array}[{self.index()}]" for array in arrays]
            return self.pick("u", "v", f"x[b, {self.index()}]", f"w[{self.index()}]", "h[t % 2]", *loads)

        form = self.pick("math.sin({} + {})", "math.cos({}) * {}", "max({}, {} + 0.137)", "({} - {}) / 2")
        return self.pick(form, form, "({1} if {0} > 0.137 else u)").format(leaf(), leaf())

    def test(self, arrays=_ARRAYS):
        return self.pick(f"{self.value(arrays)} > 0.137", f"(t + {self.pick(*self.counters)}) % 3 > 0")

    def alone(self):
        name = self.pick("u", "v", "h[t % 2]", "h[0]")
        line = f"{name} {self.pick('=', '+=', '*=')} math.tanh({self.value()})"
        return self.pick(
            [line], [f"if {self.test()}:", f"    {line}"], ["for j in range(t % 3):", f"    {line}"]
        )

    def in_warp(self):
        name, k = self.pick("u", "v"), self.pick(*self.counters)
        how = self.pick("", "_up", "_down", "_xor")
        operand = self.pick("3", f"{k} % 32", "lane * 5 % 7", "lane // 8 * 8")
        shuffle = f"cuda.shfl{how}_sync(FULL, {self.value()}, {operand})"
        vote = f"cuda.{self.pick('any', 'all')}_sync(FULL, {self.pick('u > 1.1', 'v > -1.3')})"
        return self.pick(
            *[[f"{name} = math.sin({name} + {shuffle})"]] * 3,
            [f"if {vote}:", f"    {name} = math.cos({name}) * {shuffle}"],
            ["if lane < 8:", f"    {name} += cuda.shfl_xor_sync(0xFF, math.sin(u), 5)"],
        )

    def store(self):
        array, k = self.pick(*_ARRAYS), self.pick(*self.counters)
        apart = ["own"] if array != "own" else _ARRAYS[:2]
        value, place = self.value(apart), f"{array}[{self.pick('t', '63 - t', f'(5 * t + {k}) % 64')}]"
        stores = self.pick(
            [f"{place} = {value}"],
            [f"if {self.test(apart)}:", f"    {place} = math.sin({place} * {value})"],
            [f"{place} += {value}"],
            [f"cuda.atomic.add({array}, {self.index()}, {value} / 8)"],
            [f"{array}[t // 2] = w[t // 2] * x[b, 3]"],  # Two threads store the same value.
            [f"{array}[t] = {value}", "cuda.syncwarp()", f"v = math.sin(v + {array}[t ^ 3])"],
        )
        return ["cuda.syncthreads()", *stores, "cuda.syncthreads()"]

    def tile(self):
        self.tiles.append(tile := f"tile{len(self.tiles)}")
        store = f"{tile}[t] = x[b, min(start + t, {LENGTH - 1})] * {self.pick('u', '2', 'w[t]')}"
        guard = self.pick("True", f"start + t < {LENGTH}", "start + t > 20", "(start + t) % 3")
        use = self.pick("v += {} * w[j] / 4", "u = math.sin(u + {})", "h[j % 2] *= math.cos({})")
        turn = [f"if {guard}:", f"    {store}", "cuda.syncthreads()", "for j in range(2):"]
        turn += [f"    {use.format(f'{tile}[(t + 7 * j + 1) % 64]')}", "cuda.syncthreads()"]
        return [f"for start in range(0, {LENGTH}, 64):", *_indented(turn)]

    def loop(self, depth):
        k = f"k{len(self.counters)}"
        head = self.pick(
            [f"for {k} in range({self.pick('2', '1, 3 + b', '4, 0, -2')}):"],
            [f"{k} = 4", f"while {k} > 1:", f"    {k} //= 2"],
            [f"{k} = 0", f"while cuda.syncthreads_count(int({self.test()})) > 14 * {k}:", f"    {k} += 1"],
        )
        self.counters.append(k)
        body = self.block(depth - 1)
        jump = [f"if cuda.syncthreads_and(int({k} + u > 0.9)):", f"    {self.pick('break', 'continue')}"]
        body += self.pick([], [], jump) + self.pick([], ["now, later = later, now"]) + self.block(0, 1)
        self.counters.pop()
        return head + _indented(body)

    def statement(self, depth):
        choices = [self.alone, self.in_warp, self.store, self.store, [f"u = block_mean({self.value()})"]]
        choices += [self.tile, [f"if t > 9 and {self.value()} > 0.9:", "    out[b, t] = u * v", "    return"]]
        if depth:
            choices += [lambda: self.loop(depth)] * 4
            choices += [lambda: ["if b == 0:", *_indented(self.block(depth - 1))]]
            choices += [lambda: ["if t < 32:", *_indented(self.in_warp())]]
        return self.pick(*choices)

    def block(self, depth, length=None):
        return [line for _ in range(length or self.rng.randint(1, 2)) for line in self.statement(depth)]


def source(seed):
    writer = _Writer(random.Random(seed))
    body = [*writer.block(2, 3), f"out[b, t] = u * v + {writer.value()}"]
    tiles = [f"{tile} = cuda.shared.array(64, np.float64); {tile}[t] = v" for tile in writer.tiles]
    return _START + "\n".join(_indented([*tiles, "cuda.syncthreads()", *body])) + "\n"


def check(seed, compiled=False, order=1):
    generator = torch.Generator().manual_seed(seed)
    shapes = [(BLOCKS, LENGTH), (THREADS,), (BLOCKS, THREADS), (BLOCKS, THREADS)]
    x, w, *starts = (torch.randn(shape, dtype=torch.float64, generator=generator) for shape in shapes)
    call = plain_python.Call(defined(source(seed)), (BLOCKS, THREADS, 8 * THREADS), [x, w], starts)
    wrt = random.Random(seed).choice([[0, 1], [0, 1, 2, 3], [0], [1, 3]])
    plain_python.require_slopes(call, wrt, compiled_launch if compiled else plain_python.launch, order, seed)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:3])
    for seed in range(first, first + count):
        print(seed, end=" ", flush=True)
        check(seed, compiled=sys.argv[3:] == ["compiled"])
