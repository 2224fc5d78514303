"""Seeded random kernels. For a long run: python -m tests.derivatives.random_kernels FIRST COUNT [compiled]"""

import linecache
import random
import sys

import torch

import labkit
from tests.derivatives import plain_python

THREADS, SIZE = 4, 3
_HEADER = "import math\nimport numpy as np\nfrom numba import cuda\n"
_UNARY = [
    *("math.sin({})", "math.cos({})", "math.tanh({})", "math.atan({})", "math.erf({})", "math.asinh({})"),
    *(
        "abs({})",
        "-({})",
        "math.sqrt(1.5 + ({}) ** 2)",
        "math.exp(math.sin({}))",
        "math.log(2 + math.cos({}))",
    ),
]
_BINARY = [
    *("({} + {})", "({} - {})", "({} * {})", "({} * {})", "max({}, {})", "min({}, {})"),
    *("({} / (1.25 + ({}) ** 2))", "math.atan2({}, 2 + math.sin({}))", "(2 + math.sin({})) ** math.cos({})"),
]


class _Function:
    """Writes one function's body. Every variable is set at the top, so any may be read anywhere."""

    def __init__(self, rng, helpers, is_kernel):
        self.rng, self.helpers, self.is_kernel = rng, helpers, is_kernel
        self.floats = ["u", "v", "w"]
        self.counters, self.loops = ["n"], 0
        self.has_local = rng.random() < 0.5

    def pick(self, *choices):
        choice = self.rng.choice(choices)
        return choice() if callable(choice) else choice

    def index(self):
        counter = self.pick(*self.counters)
        return self.pick(
            "0", "2", "-1", "big % 3", f"{counter} % 3", f"({counter} + i) % 3", f"order[{counter} % 3]"
        )

    def leaf(self):
        index = self.index()
        places = [
            f"a[{index}]",
            f"b[i % 3, {index}]",
            f"row[{index}]",
            f"pair[{self.pick('0', '1', 'n % 2')}]",
        ]
        places += [f"c[{index}]", "scale", f"rows[i, {index}]"] if self.is_kernel else []
        places += [f"h[{index}]"] * 2 if self.has_local else []
        return self.pick(*self.floats, *self.floats, *places, str(round(self.rng.uniform(0.2, 1.5), 2)))

    def value(self, depth=2):
        if depth == 0 or self.rng.random() < 0.15:
            return self.leaf()
        one, other = self.value(depth - 1), self.value(depth - 1)
        calls = [f"{name}(a, b, order, i, {one}, {other})[{self.pick(0, 1)}]" for name in self.helpers]
        return self.pick(
            *[self.pick(*_UNARY).format(one)] * 3,
            *[self.pick(*_BINARY).format(one, other)] * 6,
            lambda: f"({one} if {self.test(depth - 1)} else {other})",
            *calls[-1:],
        )

    def test(self, depth=1):
        # The offset keeps the two sides from being equal but for rounding.
        compared = f"{self.value(depth)} < {self.value(0)} + 0.137"
        counted = f"({self.pick(*self.counters)} + i) % {self.pick(2, 3)} == 0"
        return self.pick(compared, compared, counted, f"{counted} and {compared}", f"{counted} or {compared}")

    def block(self, depth, length=None):
        return [line for _ in range(length or self.rng.randint(1, 3)) for line in self.statement(depth)]

    def statement(self, depth):
        if depth and self.rng.random() < 0.45:
            return self.rng.choice([self.branch, self.loop, self.loop])(depth)
        one, other = self.rng.sample(self.floats, 2)
        value, index = self.value(), self.index()
        lines = [
            *(f"{one} = {value}", f"{one} = math.sin({value})", f"{one} += {value}", f"{one} -= {value}"),
            *(
                f"{one} *= math.cos({value})",
                f"{one} = max({one}, {value})",
                f"{one}, {other} = {value}, {one}",
            ),
            *(f"pair = (pair[1], 1.0 * {value})", f"n += {self.pick(1, 2)}"),
        ]
        lines.append(f"row = {self.pick('a', f'b[{index}]', 'c' if self.is_kernel else 'a')}")
        # A name that is a float for a moment, and else an integer that no float can hold.
        lines += [f"kept = big + 1; big = {value}; {one} += big * (kept % 3); big = kept"] * 2
        lines += [f"{one}, {other} = {name}(a, b, order, i, {value}, {one})" for name in self.helpers]
        if self.has_local:
            lines += [f"h[{index}] = math.sin({value})", f"h[{index}] += math.cos({value})"]
        if self.is_kernel:
            lines += [f"rows[i, {index}] {self.pick('=', '=', '+=', '-=')} {value}"]
            lines += [f"cuda.atomic.{self.pick('add', 'sub')}(sums, {index}, {value})"]
        return [self.pick(*lines)]

    def branch(self, depth):
        jumps = ["return" if self.is_kernel else f"return 1.0 * {self.value(1)}, u"]
        jumps += ["break", "continue"] * 2 if self.loops else []
        lines = [f"if {self.test()}:"]
        lines += _indented(self.block(depth - 1) + ([self.pick(*jumps)] if self.rng.random() < 0.35 else []))
        return lines + (["else:", *_indented(self.block(depth - 1))] if self.rng.random() < 0.5 else [])

    def loop(self, depth):
        k = f"k{self.loops}"
        long = "37" if self.is_kernel and depth == 1 and not self.loops else "2"  # More than a tape holds.
        bounds = self.pick("3", long, "i", "1, 2 + n % 3", "3, -1, -2", "order[i % 3], 4, 2")
        lines = self.pick(
            *[[f"for {k} in range({bounds}):"]] * 3,
            [f"{k} = 0", f"while {k} < 3 and ({self.test()}):", f"    {k} += 1"],
            [f"for {k}, {self.pick(*self.floats)} in enumerate(a):"],
        )
        self.loops, self.counters = self.loops + 1, [*self.counters, k]
        body = self.block(depth - 1)
        self.loops, self.counters = self.loops - 1, self.counters[:-1]
        return lines + _indented(body)

    def lines(self, first, last):
        first = [*first, "w, n, big, row, pair = 0.5, 0, 2**60 + 1, b[1], (u, v)"]
        first += ["h = cuda.local.array(3, np.float64)", "h[:] = v"] if self.has_local else []
        body = self.block(self.pick(1, 2, 3), 4) if self.is_kernel else self.block(self.pick(0, 1, 2), 2)
        return _indented(first + body + last)


def _indented(lines):
    return [f"    {line}" for line in lines]


def source(seed):
    rng, helpers, lines = random.Random(seed), [], [_HEADER]
    for name in ["first", "second"][: rng.randint(0, 2)]:
        function = _Function(rng, list(helpers), is_kernel=False)
        lines += ["@cuda.jit(device=True)", f"def {name}(a, b, order, i, u, v):"]
        lines += function.lines(
            ["u, v = 1.0 * u, 1.0 * v"], ["return math.sin(u + w), math.cos(v * pair[0])"]
        )
        helpers.append(name)
    function = _Function(rng, helpers, is_kernel=True)
    lines += ["@cuda.jit", "def kernel(a, b, c, order, scale, out, rows, sums):"]
    start = ["i = cuda.grid(1)", "if i >= out.size:", "    return", "u, v = a[i], c[i] * b[i, 0]"]
    return "\n".join(lines + function.lines(start, [f"out[i] = u * v + w + {function.value()}"])) + "\n"


def defined(text, name="kernel"):
    """A kernel from its source, kept in `linecache` as a notebook keeps a cell."""
    filename, namespace = f"<cell {hash(text)}>", {"__name__": "__main__"}
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    exec(compile(text, filename, "exec"), namespace)
    return namespace[name]


def compiled_launch(kernel, grid, *args):
    labkit.launch(kernel, grid.blocks, grid.threads, *args, shared_bytes=grid.shared_bytes)


def check(seed, compiled=False):
    generator, rng = torch.Generator().manual_seed(seed), random.Random(seed)
    a, c = torch.randn(2, SIZE, dtype=torch.float64, generator=generator)
    b = torch.randn(SIZE, SIZE, dtype=torch.float64, generator=generator)
    inputs = [a, b, rng.choice([c, a, b[2]]), torch.randperm(SIZE, generator=generator), 0.75]
    starts = [torch.full(shape, 0.25, dtype=torch.float64) for shape in [(SIZE,), (SIZE, SIZE), (SIZE,)]]
    call = plain_python.Call(defined(source(seed)), THREADS, inputs, starts)
    wrt = rng.choice([[0, 1, 2], [0, 1, 2, 5, 6, 7], [0], [1, 6], [2], [0, 2]])
    launch = compiled_launch if compiled else plain_python.launch
    plain_python.require_torchs_derivatives(call, wrt, launch, order=1 if compiled else 2, seed=seed)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:3])
    for seed in range(first, first + count):
        print(seed, end=" ", flush=True)
        check(seed, compiled=sys.argv[3:] == ["compiled"])
