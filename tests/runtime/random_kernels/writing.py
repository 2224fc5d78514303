"""Writes random kernels whose results do not depend on the order in which threads run.

A thread stores only to its own elements. Shared memory changes hands between barriers, atomics commute,
and floats are added atomically only as small whole numbers.
"""

import random
import re
from dataclasses import dataclass, field, replace

SIZE, SLOTS, MAX_THREADS = 4096, 8, 128
# The threads that are sure to reach a statement together, apart from those that have returned.
BLOCK, WARP, THREAD = range(3)

INPUTS = "ints, floats, table, halves, shorts, n"
OUTPUTS = "out_ints, out_floats, out_halves, totals, sums, grads"
PLACE = "g, t, x, y, tx, ty, b, count"
VARIABLES = """i0, i1, i2, k0, k1, k2 = g, int64(ints[g]), n, 0, 0, 0
f0, f1, d0 = floats[g], float32(1), float64(t)"""
START = """tx, ty, size = int64(cuda.threadIdx.x), int64(cuda.threadIdx.y), cuda.blockDim
t, count = (cuda.threadIdx.z * size.y + ty) * size.x + tx, size.x * size.y * size.z
x, y = cuda.grid(2)
b = cuda.blockIdx.y * cuda.gridDim.x + cuda.blockIdx.x
g = b * count + t"""
MEMORY = f"""shared, tile = cuda.shared.array({MAX_THREADS}, int32), cuda.shared.array((16, 9), float32)
shared[t] = g
cuda.syncthreads()"""


@dataclass
class Statement:
    """Lines that are only right together, and the statements that are indented below them."""

    text: str
    body: list["Statement"] = field(default_factory=list)

    def lines(self):
        yield from self.text.splitlines()
        for statement in self.body or [Statement("pass")] * self.text.endswith(":"):
            yield from (f"    {line}" for line in statement.lines())


@dataclass(frozen=True)
class Scope:
    together: int
    depth: int = 0
    loops: int = 0
    # Who must agree on a `break`, or None outside a loop.
    loop_together: int | None = None
    returns: str = "return"


class Writer:
    def __init__(self, seed):
        self.random, self.functions = random.Random(seed), []
        self.cooperates = self.random.random() < 0.6
        self.faults = self.random.random() < 0.2
        # Each kernel has only some of the rare features, so that one of them cannot hide the rest.
        features = "calls", "local", "views", "lanes", "odd", "sums"
        self.rare = {name for name in features if self.random.random() < 0.4}

    def pick(self, *choices):
        """One of these templates, in which each `{name}` is filled by the method of that name."""
        return self.random.choice(choices).format_map(self)

    def __getitem__(self, name):
        return getattr(self, name)()

    # Expressions.

    def small(self):
        return self.pick("0", "1", "2", "3", "4", "5", "7", "8", "16", "31", "32", "33")

    def uniform(self):
        return self.pick("{small}", "n", "b", "count", "(n - {small})", "(b * {small})", "int64(ints[b])")

    def by_warp(self):
        return self.pick("(t // 32)", "(t >> 5)", "(t // 32 + {uniform})", "int64(ints[t // 32])")

    def stepping(self):
        """Neighbouring threads' values are a constant step apart, or look as if they were."""
        return self.pick(
            *("g", "t", "x", "y", "tx", "ty", "int64(cuda.laneid)", "(g + {small})", "(t + {counter})"),
            *("(2 * g)", "(3 * t + b)", "(n - g)", "(t - {small})", "(y * n + x)", "(x * {uniform})", "(-t)"),
            *("(g % 32)", "(g // 32)", "(t >> 1)", "(t ^ 1)", "(t | 4)", "(g & 15)", "(tx << 2)", "(~tx)"),
            *("int64(uint8(g + 240))", "int64(int8(t + 120))", "int64(int32(g + 2147483630))"),
        )

    def counter(self):
        return self.pick("k0", "k1", "k2")

    def whole(self):
        return self.pick("i0", "i1", "i2")

    def place(self):
        """An index into SIZE elements. A negative one counts from the end."""
        return self.pick(
            *("g", "g", "t", "b", "g + {small}", "t - {small}", "2 * g + 1", "n - g", "x + {small} * y"),
            *("({counter} & 63) * 32 + t", "int32(g)", "uint32(t)", "{stepping} % 4096", "{whole} & 4095"),
        )

    def term(self):
        return self.pick(
            *("{whole}", "{whole}", "{counter}", "{stepping}", "{stepping}", "{uniform}"),
            *("int64(ints[{place}])", "int64(shorts[{place}])"),
        )

    def integer(self):
        return self.pick(
            *("{term}", "({term} + {term})", "({term} - {term})", "({term} * {small})", "abs({term})"),
            *("({term} // {term})", "({term} % {term})", "({term} ^ {term})", "({term} & {term})"),
            *("({term} >> ({term} & 63))", "({term} << ({term} & 7))", "min({term}, {term})"),
            *("({term} if {condition} else {term})", "int64(int32({number}))", "int64({comparison})"),
            *("int64(cuda.popc({term}))", "int64(uint16({term}))", "int64(int32({term}) * int16({term}))"),
        )

    def number(self):
        return self.pick(
            *("f0", "f1", "float32(d0)", "float32({term})", "float32(0.375)", "floats[{place}]"),
            *("float32(halves[{place}])", "float32(table[y & 63, x & 63])", "float32(table[{term} & 63, b])"),
        )

    def real(self):
        return self.pick(
            *("{number}", "({number} + {number})", "({number} - {number})", "({number} / {number})"),
            *("({number} * {number})", "({number} * {number} - {number})", "(f0 + {number} * {number})"),
            *("libdevice.fmul_rn({number}, {number})", "cuda.fma({number}, {number}, {number})"),
            *("(max({number}, {number}) + float32(0))", "({number} if {condition} else -{number})"),
            *("math.sqrt(abs({number}))", "math.floor({number})", "math.{function}({number})"),
            *(
                "math.pow({number}, {number})",
                "({number} % {number})",
                "float32(float16({number}) + halves[g])",
            ),
            *["math.lgamma({number})", "({number} // {number})"] * ("lanes" in self.rare),
        )

    def function(self):
        return self.pick("exp", "log", "sin", "tanh")

    def relation(self):
        return self.pick("<", "<", "<=", ">", ">=", "==", "!=")

    def comparison(self):
        return self.pick(
            *("({stepping} {relation} {uniform})", "({term} {relation} {term})", "({term} % 3 == 0)"),
            *("(f0 {relation} {number})", "(uint64({stepping}) < uint64({uniform}))", "(t & {small} == 0)"),
        )

    def condition(self, together=THREAD):
        if together < THREAD:
            return self.pick(f"{{{'by_warp' if together else 'uniform'}}} % 3 {{relation}} 1")
        return self.pick(
            *("{comparison}", "{comparison}", "{comparison}", "(not {comparison})"),
            *("({comparison} and {comparison})", "({comparison} or {comparison})"),
        )

    def own(self):
        return self.pick("{slot}, g", "{slot}, g", "{term} & 7, g")

    def slot(self):
        return self.random.randrange(SLOTS)

    # Statements.

    def plain(self):
        local = (
            "scratch[{term} & 3, {term} & 1] = {integer}",
            "scratch[{slot} & 3, 0] += 1",
            "{whole} = int64(scratch[{term} & 3, {slot} & 1])",
        )
        views = (
            "for value in table[{term} & 63, {term} & 3 : 5]:\n    d0 += value",
            "view = floats[{term} & 63 :: 1 + ({term} & 1)]\nf1 += view[t] + float32(len(view))",
            "column = out_floats[:, g]\ncolumn[{term} & 7] = {real}",
            "f0 = (table[0] if {condition} else table[t & 63])[{term} & 63] + float32(0)\nf0 = float32(f0)",
            "i1 = (i0, 5, t, n)[{term} & 3]",
        )
        lanes = ("if g % 61 == {small}:\n    print(g, {integer})", "i2 = digits({term} & 1023)")
        return self.pick(
            *("{whole} = int64(int32({integer}))", "{whole} = {stepping}", "{whole} = {uniform}"),
            *("{whole} += {small}", "i0, i1 = i1, i0", "f0 = {real}", "f1 = {real}", "f1 += {number}"),
            *("d0 += {real}", "d0 = math.{function}(d0)", "out_ints[{own}] = {integer}"),
            *("out_floats[{own}] = {real}", "out_floats[{own}] += {number}", "out_halves[{own}] = {real}"),
            "{whole} = int64(out_ints[{own}])",
            # The lanes that fail these tests hold indices far outside the arrays.
            "at = {stepping} + 4090 - {small}\nif 0 <= at < floats.size:\n    f0 = floats[at]",
            "at = {integer} * 1000\nif 0 <= at < ints.size:\n    i1 = int64(ints[at])",
            "if {stepping} < {uniform}:\n    out_ints[{own}] += 1",
            self.atomic(),
            self.atomic(),
            *local * 2 * ("local" in self.rare),
            *["{odd}"] * 12 * ("odd" in self.rare),
            *["{summed}"] * 12 * ("sums" in self.rare),
            *views * ("views" in self.rare),
            *lanes * ("lanes" in self.rare),
        )

    def odd(self):
        return self.pick(
            "z = complex(f0, {number}) * complex({number}, f1)\nd0 = z.real + abs(z.imag)",
            "vector = cuda.float32x3({number}, f0, f1)\nf0 = vector.x if {condition} else vector.z",
            "{whole} = int64(PRIMES[{term} & 7])",
            "{whole}, i1 = divmod({term}, {term})",
            "{whole} = int64(int32(({term} & 7) ** ({term} & 3)))",
            "d0 = {number} ** ({term} % 5 - 2)",
            "{whole} = int64(int32((uint64({term}) * uint64(0x9E3779B97F4A7C15)) >> uint64({small})))",
            "{whole} = int64(int32(({term} << 20) // ({term} * 2**20 + 3) + ({term} << 20) % 1000003))",
            "{whole} = int64(libdevice.umulhi(int32({term}), int32(-77)) + libdevice.mul64hi({term}, 2**62))",
            "i0 = int64(cuda.clz(int32({term})) + int32(cuda.ffs({term})) + int16(cuda.brev(uint32(g))))",
            "{whole} = int64(int32(round({number} * 1e9))) + int64(uint8({number})) + int64(int16(d0))",
            "f0 = float32(uint64({term})) + float32({term} << 20) + float32(uint32({number}))",
            "{whole} = int64(math.isnan({number})) - int64(math.isinf({number}))",
            "way = {term} & 3\nif way == 0:\n    i0 = 7\nelif way == 1:\n    i0 = t\n"
            "elif way == 2:\n    f0 = {real}\nelse:\n    i1 = {stepping}",
            "for at in range(g, 600, cuda.gridsize(1) + {small}):\n    f1 += floats[at]",
            "for at in range({term} & 7):\n    if ints[at + t] > 50:\n        i0 = at\n        break\n"
            "else:\n    i1 = {stepping}",
            "for at, (a, c) in enumerate(zip(ints[t : t + 3], floats[g:])):\n    f0 += c * float32(a + at)",
            "low, high = 0, 64\nwhile high - low > 1:\n    middle = (low + high) // 2\n"
            "    if ints[middle] < {term}:\n        low = middle\n    else:\n        high = middle\ni2 = low",
            "row = cuda.local.array(6, {kind})\nrow[:] = 0\nfor at in range({term} % 7):\n"
            "    row[at] = ints[g + at]\nf0 = float32(row[{term} % 6]) + float32(row[::2][t % 3])",
            "words = cuda.local.array(4, int32)\nfor at in range(4):\n    words[at] = ints[4 * g + at]\n"
            "i0 = int64(words.view(int16)[{term} & 7])",
            "out_ints[{slot} :, g] = {term}",
            "f1 = uniform(n, {term}) + normal({term}, g)",
        )

    def kind(self):
        return self.pick("int8", "int16", "int32", "int64", "float32", "float64")

    def atomic(self):
        return self.pick(
            "cuda.atomic.add(totals, (0, {term} & 63), {term} & 255)",
            "cuda.atomic.sub(totals, (0, {slot}), 3)",
            "cuda.atomic.max(totals, (1, {term} & 7), {integer})",
            "cuda.atomic.xor(totals, (2, b), {integer})",
            "cuda.atomic.add(sums, {term} & 31, float32({term} & 3))",
            "cuda.atomic.min(totals, (5, {slot}), {integer})",
            "cuda.atomic.or_(totals, (6, {term} & 15), {term})",
            "cuda.atomic.add(sums, {slot}, float32(1))",
            "cuda.atomic.max(sums, 32 + ({term} & 3), {number})",
            "{whole} = int64(cuda.atomic.exch(out_ints, ({own}), {integer}))",
            "{whole} = int64(cuda.atomic.cas(out_ints, ({own}), 0, {term}))",
            # Whatever the order, each ticket is handed out once.
            "ticket = cuda.atomic.add(totals, (3, 0), 1)\ncuda.atomic.add(totals, (4, ticket % 61), 1)",
        )

    def axis(self):
        return self.pick(
            "tx", "tx", "ty", "ty", "x", "y", "b", "{slot}", "tx + {slot}", "t >> 2", "{stepping}"
        )

    def summed(self):
        """`grads` is only ever added to, as a gradient is."""
        return self.pick(
            "ix, iy = {axis}, {axis}\nif -12 <= iy < 12 and -80 <= ix < 80:\n"
            "    cuda.atomic.{sign}(grads, (iy, ix), {term} & 3)",
            "for at in range(n % 5):\n    cuda.atomic.{sign}(grads, (at, t & 63), {term} & 3)",
            "for at in range(n % 5):\n    if ty < 12:\n        cuda.atomic.{sign}(grads[ty], at, {term} & 3)",
            "cuda.atomic.{sign}(grads, ({slot}, ints[g]), 1)",
        )

    def sign(self):
        return self.pick("add", "add", "sub")

    def with_warp(self):
        return self.pick(
            "{whole} = cuda.shfl_sync(-1, {whole}, {term} & 31)",
            "f0 += cuda.shfl_down_sync(-1, {number}, {small})",
            "d0 = cuda.shfl_xor_sync(-1, d0, {term} & 31)",
            "{whole} = int64(cuda.shfl_up_sync(-1, int32({term}), {small}))",
            "{whole} = int64(cuda.ballot_sync(-1, {condition}))",
            "{whole} += int64(cuda.any_sync(-1, {condition})) + 2 * int64(cuda.all_sync(-1, {condition}))",
            "{whole} = int64(cuda.match_all_sync(-1, {term} >> 4)[0]) + int64(cuda.eq_sync(-1, {condition}))",
            "for step in (16, 8, 4, 2, 1):\n    f1 += cuda.shfl_down_sync(-1, f1, step)",
            "mask = 0xFFFF << (t & 16)\ni1 = cuda.shfl_xor_sync(mask, i0, {small} & 15)",
            "{whole} = int64(cuda.match_any_sync(-1, {term} & 3))",
            "votes = {condition}\nmask = cuda.ballot_sync(-1, votes)\n"
            "if votes:\n    f1 = cuda.shfl_xor_sync(mask, f0, {small})",
            "shared[t] = {integer}\ncuda.syncwarp()\n"
            "i0 = int64(shared[min(t ^ 5, count - 1)])\ncuda.syncwarp()",
        )

    def with_block(self):
        steps = self.pick(
            "shared[t] = {integer}|{whole} = int64(shared[{term} % count])",
            "if {condition}:\n    shared[count - 1 - t] = {term}|i1 += shared[t] & 7",
            "tile[t >> 3, t & 7] = {real}|f0 = tile[t & 15, {term} & 7]",
            "if t == {small}:\n    tile[0, 8] = {number}|f1 = tile[0, 8]",
            *[
                "for at in range(144):\n    tile[at // 9, at % 9] = 0|ix, iy = {axis}, {axis}\n"
                "if 0 <= iy < 16 and 0 <= ix < 9:\n    cuda.atomic.{sign}(tile, (iy, ix), {term} & 3)|"
                "f0 = tile[t & 15, t >> 4]"
            ]
            * 6
            * ("sums" in self.rare),
            "cuda.atomic.add(shared, {term} % count, 1)|{whole} = int64(shared[t])",
            "{whole} = int64(cuda.syncthreads_or(int32({condition})) - cuda.syncthreads_and(int32(t < n)))",
            "{whole} = int64(cuda.syncthreads_count(int32({condition})))",
        )
        return "\ncuda.syncthreads()\n".join(["", *re.split(r"\|(?! )", steps), ""]).strip()

    def fault(self, scope):
        """Which of several failing threads is named would depend on their order, so only one fails."""
        self.faults = False
        bad = self.pick("(g == {small} + {small})")
        return self.pick(
            f"f0 = floats[g + 4096 * {bad}]",
            f"out_ints[0, g - 100000 * {bad}] = 1",
            f"d0 += table[t & 63, 64 if {bad} else 0]",
            f"cuda.atomic.add(sums, 64 * {bad}, 1)",
            f"assert not {bad}, 'a random assertion'",
            # The threads of one block that run past an array's end all do so at once.
            *["if b == 0:\n    f1 = floats[t + 4096 - {small}]"] * 2 * (not scope.loops),
        )

    def call(self, scope):
        together = self.random.randint(scope.together, THREAD)
        inner = Scope(together, 2, 1, None, "return int64(int32({integer})), {number}")
        shared = ", shared, tile" * self.cooperates + ", scratch" * ("local" in self.rare)
        parameters = f"{INPUTS}, {OUTPUTS}, {PLACE}{shared}"
        # A thread that leaves early would go on to the caller's next barrier, and not wait at this one.
        body = self.block(inner if together == THREAD else replace(inner, returns="pass"))
        name = f"helper{len(self.functions)}"
        start = f"@cuda.jit(device=True)\ndef {name}({parameters}, given):"
        body = [Statement(f"{VARIABLES}\ni0 = given"), *body, Statement(self.pick(inner.returns))]
        self.functions.append(Statement(start, body))
        return self.pick(f"{{whole}}, f1 = {name}({parameters}, {{term}})")

    def loop(self, scope):
        together = self.random.randint(scope.together, THREAD)
        bound = self.pick(("{uniform}", "{by_warp}", "{term}")[self.random.randint(BLOCK, together)])
        k, inner = (
            f"k{scope.loops}",
            Scope(together, scope.depth + 1, scope.loops + 1, together, scope.returns),
        )
        heads = [
            f"for {k} in range({bound} & 7):",
            f"for {k} in range({bound} % 9, 0, -2):",
            f"for {k} in range(3):",
        ]
        heads += [f"{k} = 1\nwhile {k} < ({bound} & 31):\n    {k} *= 2"]
        if together == THREAD:
            heads += [
                f"for {k} in range(t, n, count):",
                f"{k} = 1\nwhile {k} < 40 and {{condition}}:\n    {k} *= 3",
            ]
        return Statement(self.pick(*heads), self.block(inner))

    def statements(self, scope):
        roll, deeper = self.random.random(), replace(scope, depth=scope.depth + 1)
        if roll < 0.2 and scope.depth < 3:
            together = self.random.choice([THREAD, self.random.randint(BLOCK, THREAD)])
            inner = replace(deeper, together=max(together, scope.together))
            yield Statement(f"if {self.condition(together)}:", self.block(inner))
            if self.random.random() < 0.5:
                yield Statement("else:", self.block(inner))
        elif roll < 0.34 and scope.depth < 3:
            yield self.loop(scope)
        elif 0.34 <= roll < 0.42 and scope.loop_together == scope.together:
            yield Statement(self.pick(f"if {self.condition(scope.together)}:\n    {{jump}}"))
        elif 0.42 <= roll < 0.45 and scope.depth:
            yield Statement(self.pick(f"if {{comparison}} and {{comparison}}:\n    {scope.returns}"))
        elif 0.45 <= roll < 0.65 and scope.together < THREAD:
            yield Statement(self.pick("{with_warp}", *["{with_block}"] * (scope.together == BLOCK)))
        elif 0.65 <= roll < 0.72 and "calls" in self.rare and len(self.functions) < 2 and scope.depth < 2:
            yield Statement(self.call(scope))
        elif roll > 0.9 and self.faults and scope.returns == "return":
            yield Statement(self.fault(scope))
        else:
            yield Statement(self.plain())

    def jump(self):
        return self.pick("break", "continue")

    def block(self, scope):
        count = self.random.randint(1, 3) if scope.depth else self.random.randint(4, 7)
        return [statement for _ in range(count) for statement in self.statements(scope)]

    def module(self):
        """The device functions, and then `kernel`."""
        start = [START, VARIABLES, *[MEMORY] * self.cooperates]
        start += ["scratch = cuda.local.array((4, 2), int32)"] * ("local" in self.rare)
        body = self.block(Scope(BLOCK if self.cooperates else THREAD))
        kept = enumerate(["i0", "i1", "i2", "k0", "k1"])
        end = [f"out_ints[{slot}, g] ^= {name}" for slot, name in kept]
        end += [f"out_floats[{SLOTS + slot}, g] = {name}" for slot, name in enumerate(["f0", "f1", "d0"])]
        body = [*map(Statement, start), *body, *map(Statement, end)]
        return [*self.functions, Statement(f"@cuda.jit\ndef kernel({INPUTS}, {OUTPUTS}):", body)]
