"""Atomics. Lanes that add to one address are summed first, and shared memory needs no lock at all."""

import functools
from collections.abc import Callable

from labkit.runtime.cpu.state import Control
from labkit.runtime.cpu.warps import LANES
from labkit.runtime.cpu.widening import affine, memory
from labkit.runtime.cpu.widening.affine import Scalars
from labkit.runtime.cpu.widening.graph import Value, bits_of, signed, size_of, wide
from labkit.runtime.cpu.widening.shapes import is_uniform
from labkit.runtime.cpu.widening.warp import Warp
from labkit.runtime.cpu.widening.writer import EVERY_LANE, LIKELY, suffix

# For each operation: how several operands combine into one, and the operand that changes nothing.
_REDUCTIONS = {
    "add": ("add", "0"),
    "sub": ("add", "0"),
    "fadd": ("fadd", "-0.0"),
    "fsub": ("fadd", "-0.0"),
    "and": ("and", "-1"),
    "or": ("or", "0"),
    "xor": ("xor", "0"),
    "umax": ("umax", "0"),
    "umin": ("umin", "-1"),
    "max": ("smax", "least"),
    "min": ("smin", "greatest"),
}
_SUMS = ("add", "sub", "fadd", "fsub")
_INSTRUCTIONS = (*_SUMS, "and", "or", "xor")
_COPIES = Control.copies, Control.copies_bytes
# How many lanes may have an address to themselves before the rest are taken to be alike in that.
_LONE_LANES = 2


def _combined(code: Warp, operation: str, kind: str, old: str, operand: str) -> str:
    if operation == "xchg":
        return operand
    if operation in _INSTRUCTIONS:
        return code.let(f"{operation} {kind} {old}, {operand}")
    return code.intrinsic(_REDUCTIONS[operation][0], kind, old, operand)


def _plainly(code: Warp, value: Value, operands: list[str]) -> str:
    pointer, operand = operands
    old = code.load(value.type, pointer)
    code.store(value.type, _combined(code, value.flags, value.type, old, operand), pointer)
    return old


def _reduce(code: Warp, value: Value, lanes: str) -> str:
    (name, neutral), kind, top = _REDUCTIONS[value.flags], value.type, 1 << bits_of(value.type) - 1
    neutral = str({"least": -top, "greatest": top - 1}.get(neutral, neutral))
    operands = wide(kind), code.blend(lanes, kind, code.vector(value.args[1]), code.splat(kind, neutral))
    callee = f"@llvm.vector.reduce.{name}.{suffix(wide(kind))}"
    if name == "fadd":
        return code.call(kind, callee, (kind, neutral), operands, flags="reassoc")
    return code.call(kind, callee, operands)


def _as_vectors(code: Warp, value: Value) -> str:
    """For private memory, where no two lanes have one address."""
    (pointer, operand), alignment = value.args, f", align {size_of(value.type)}"
    old = memory.access(code, Value("load", value.type, [pointer], alignment))
    new = _combined(code, value.flags, wide(value.type), old, code.vector(operand))
    memory.access(code, Value("store", "void", [code.given(Value("", value.type), new), pointer], alignment))
    return old


def _take_tickets(code: Warp, value: Value) -> str:
    """One addition for the warp. Each lane gets what it would have found in its turn."""
    kind, total = value.type, code.variable(value.type)
    code.store(kind, "0", total)
    before = code.lane_by_lane(value, lambda _, operands: _plainly(code, value, [total, operands[1]]))
    first = code.one(value, [code.scalar(value.args[0]), code.load(kind, total)])
    return code.let(f"add {wide(kind)} {before}, {code.splat(kind, first)}")


def _by_address(code: Warp, value: Value) -> None:
    """One atomic for each address. The search for lanes that share one stops once it no longer pays."""
    narrow = memory.distances_of(code, value.args[0])
    kind, keys = ("i32", narrow[1]) if narrow else ("ptr", code.vector(value.args[0]))
    left, credit = code.variable("i32"), code.variable("i32")
    code.store("i32", _LONE_LANES, credit)
    spilled = code.spill([*value.args, key := code.given(Value("load", kind), keys)])
    with code.until_empty(code.mask) as rest:
        read = code.reader(code.first_lane(rest[0]), spilled)
        same = code.mask_of(code.compare("eq", wide(kind), keys, code.splat(kind, read(key))))
        count = code.intrinsic("ctpop", "i32", same := code.integer("and", "i32", same, rest[0]))
        is_alone = code.compare("eq", "i32", count, 1)
        total = code.choose(
            is_alone, value.type, lambda: read(value.args[1]), lambda: _reduce(code, value, same), ""
        )
        code.one(value, [read(value.args[0]), total])
        balance = code.update("add", "i32", credit, code.integer("add", "i32", count, -2))
        code.store("i32", others := code.integer("xor", "i32", rest[0], same), left)
        rest[0] = code.let(f"select i1 {code.compare('sgt', 'i32', balance, 0)}, i32 {others}, i32 0")
    with code.under(code.load("i32", left)), code.when(code.has_lanes(code.mask)):
        code.lane_by_lane(value)


def _swap_in(code: Warp, value: Value, start: str, operands: str, count: int) -> str:
    """Add to `count` neighbours, with as many of them in each compare-and-swap as it takes."""
    size = code.abilities.swapped_bytes
    kind, bits, table = f"<{size // size_of(value.type)} x {value.type}>", f"i{8 * size}", code.buffer(0)
    code.store(f"<{count} x {value.type}>", operands, table, 64)
    with code.until_empty(str(count * size_of(value.type))) as left:
        offset = code.resize(following := code.integer("add", "i32", left[0], -size), "i32", "i64")
        place = code.offset(start, offset)
        old = code.let(f"load volatile {kind}, ptr {place}, align {size}")
        new = code.let(f"{value.flags} {kind} {old}, {code.load(kind, code.offset(table, offset))}")
        pair = ", ".join(f"{bits} {code.let(f'bitcast {kind} {side} to {bits}')}" for side in (old, new))
        outcome = code.let(f"cmpxchg ptr {place}, {pair} monotonic monotonic, align {size}")
        swapped = code.let(f"extractvalue {{ {bits}, i1 }} {outcome}, 1")
        left[0] = code.let(f"select i1 {swapped}, i32 {following}, i32 {left[0]}")
    return ""


def _runs_by_place(code: Warp, address: Scalars, runs: memory.Runs) -> dict[str, list[int]]:
    """The first lane of each run, under the address at which the run starts."""
    firsts: dict[str, list[int]] = {}
    for first in range(0, LANES, runs.length):
        firsts.setdefault(affine.at_lane(code, address, first), []).append(first)
    return firsts


def _sum_of_runs(code: Warp, value: Value, operands: str, firsts: list[int], length: int) -> str:
    total, *others = (code.part(value.type, operands, first, length) for first in firsts)
    for other in others:
        total = code.let(f"{_REDUCTIONS[value.flags][0]} <{length} x {value.type}> {total}, {other}")
    return total


def _in_runs(code: Warp, value: Value, runs: memory.Runs, otherwise: Callable[[], str]) -> None:
    """For a sum into neighbouring elements. Runs that have the same place are summed first."""
    address, kind, size = code.scalars(value.args[0]), value.type, code.abilities.swapped_bytes
    firsts = _runs_by_place(code, address, runs)
    conditions = [runs.holds(code, address, size_of(kind)), code.compare("eq", "i32", code.mask, EVERY_LANE)]
    for start in firsts:
        low_bits = code.integer("and", "i64", code.once(f"ptrtoint ptr {start} to i64"), size - 1)
        conditions.append(code.compare("eq", "i64", low_bits, 0))

    def swap_all() -> str:
        for start, lanes in firsts.items():
            total = _sum_of_runs(code, value, code.vector(value.args[1]), lanes, runs.length)
            _swap_in(code, value, start, total, runs.length)
        return ""

    code.choose(code.all_of(*conditions), "void", swap_all, otherwise, "")


def _privately_in_runs(code: Warp, value: Value, runs: memory.Runs, otherwise: Callable[[], str]) -> str:
    """For a float sum into a tile: one addition for each row or element that the warp's runs have."""
    address, kind, part = code.scalars(value.args[0]), value.type, f"<{runs.length} x {value.type}>"
    firsts = _runs_by_place(code, address, runs)

    def add_all() -> str:
        operands = code.blend(code.mask, kind, code.vector(value.args[1]), code.splat(kind, "-0.0"))
        for start, lanes in firsts.items():
            total = _sum_of_runs(code, value, operands, lanes, runs.length)
            if not runs.is_contiguous:
                callee = f"@llvm.vector.reduce.fadd.{suffix(part)}"
                total = code.call(kind, callee, (kind, "-0.0"), (part, total), flags="reassoc")
            bits = signed(sum((1 << runs.length) - 1 << first for first in lanes), LANES)
            with code.when(code.has_lanes(code.integer("and", "i32", code.mask, bits)), LIKELY):
                held = part if runs.is_contiguous else kind
                new = code.let(f"{value.flags} {held} {code.load(held, start, size_of(kind))}, {total}")
                code.store(held, new, start, size_of(kind))
        return ""

    return code.choose(runs.holds(code, address, size_of(kind)), "void", add_all, otherwise, LIKELY)


def atomic(code: Warp, value: Value, is_used: bool) -> str:
    pointer = start = value.args[0]
    while start.op == "gep":
        start = start.args[0]
    is_private = memory.is_private(pointer)
    if is_private or is_used or value.flags not in _SUMS or not is_uniform(code.shapes[start]):
        return _emit(code, value, is_used, is_private)
    # The launch may have given this core a copy of the array.
    first, size = (code.load("i64", code.offset("%launch", int(word), 8)) for word in _COPIES)
    address = code.let(f"ptrtoint ptr {code.reader(code.first_lane(code.mask))(pointer)} to i64")
    is_copy = code.compare("ult", "i64", code.integer("sub", "i64", address, first), size)
    plainly, atomically = (functools.partial(_emit, code, value, False, is_own) for is_own in (True, False))
    return code.choose(is_copy, "void", plainly, atomically, "")


def _emit(code: Warp, value: Value, is_used: bool, is_private: bool) -> str:
    pointer, reduces = value.args[0], value.flags in _REDUCTIONS
    shape, is_plain = code.shapes[pointer], is_private and (reduces or value.flags == "xchg")
    update = functools.partial(_plainly, code) if is_plain else code.one
    are_apart = shape and shape.exact and not shape.scaled and len(set(shape.offsets)) == LANES
    if is_uniform(shape) and reduces and not is_used:
        return update(value, [code.scalar(pointer), _reduce(code, value, code.mask)])
    runs = shape and memory.runs_of(shape, size_of(value.type))
    if is_plain and runs and not (are_apart or is_used) and value.flags in ("fadd", "fsub"):
        return _privately_in_runs(code, value, runs, lambda: code.lane_by_lane(value, update))
    if is_plain:
        return _as_vectors(code, value) if are_apart else code.lane_by_lane(value, update)
    if is_uniform(shape) and value.flags == "add":
        return _take_tickets(code, value)
    if is_used or not reduces:
        return code.lane_by_lane(value)

    def apart() -> str:
        (code.lane_by_lane if are_apart else functools.partial(_by_address, code))(value)
        return ""

    if runs and runs.is_contiguous and value.flags in _INSTRUCTIONS:
        _in_runs(code, value, runs, apart)
        return ""
    return apart()
