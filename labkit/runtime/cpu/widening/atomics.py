"""Atomics. Lanes that add to one address are summed first, and shared memory needs no lock at all."""

import functools

from labkit.runtime.cpu.warps import LANES
from labkit.runtime.cpu.widening import memory
from labkit.runtime.cpu.widening.graph import Value, bits_of, size_of, wide
from labkit.runtime.cpu.widening.shapes import is_uniform
from labkit.runtime.cpu.widening.warp import Warp
from labkit.runtime.cpu.widening.writer import suffix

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
_INSTRUCTIONS = ("add", "sub", "fadd", "fsub", "and", "or", "xor")


def _is_private(pointer: Value) -> bool:
    """Whether it points into shared or local memory, which only one core ever touches."""
    seen, stack = set(), [pointer]
    while stack:
        if (value := stack.pop()) not in seen:
            seen.add(value)
            if value.op in ("gep", "phi", "select"):
                stack += [arg for arg in value.args if arg.type == "ptr"]
            elif value.op != "alloca" and not (value.op == "parameter" and "shared" in value.detail):
                return False
    return True


def _combined(code: Warp, operation: str, kind: str, old: str, operand: str) -> str:
    if operation == "xchg":
        return operand
    if operation in _INSTRUCTIONS:
        return code.let(f"{operation} {kind} {old}, {operand}")
    return code.intrinsic(_REDUCTIONS[operation][0], kind, old, operand)


def _plainly(code: Warp, value: Value, operands: list[str]) -> str:
    pointer, operand = operands
    old = code.let(f"load {value.type}, ptr {pointer}")
    code.do(f"store {value.type} {_combined(code, value.flags, value.type, old, operand)}, ptr {pointer}")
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
    code.do(f"store {kind} 0, ptr {total}")
    before = code.lane_by_lane(value, lambda _, operands: _plainly(code, value, [total, operands[1]]))
    first = code.one(value, [code.scalar(value.args[0]), code.let(f"load {kind}, ptr {total}")])
    return code.let(f"add {wide(kind)} {before}, {code.splat(kind, first)}")


def _by_address(code: Warp, value: Value) -> None:
    """One atomic for each address. Integers stop looking for company at the first lane that has none."""
    pointers = code.vector(value.args[0])
    alone = code.variable("i32")
    code.do(f"store i32 0, ptr {alone}")
    spilled = code.spill(value.args)
    with code.until_empty(code.mask) as rest:
        read = code.reader(code.first_lane(rest[0]), spilled)
        pointer = read(value.args[0])
        same = code.mask_of(code.compare("eq", wide("ptr"), pointers, code.splat("ptr", pointer)))
        same = code.integer("and", "i32", same, rest[0])
        is_alone = code.compare(
            "eq", "i32", code.integer("and", "i32", same, code.integer("add", "i32", same, -1)), 0
        )
        total = code.choose(
            is_alone, value.type, lambda: read(value.args[1]), lambda: _reduce(code, value, same), ""
        )
        code.one(value, [pointer, total])
        rest[0] = code.integer("xor", "i32", rest[0], same)
        if value.type[0] == "i":
            code.do(f"store i32 {rest[0]}, ptr {alone}")
            rest[0] = code.let(f"select i1 {is_alone}, i32 0, i32 {rest[0]}")
    if value.type[0] == "i":
        with code.under(code.let(f"load i32, ptr {alone}")), code.when(code.has_lanes(code.mask)):
            code.lane_by_lane(value)


def atomic(code: Warp, value: Value, is_used: bool) -> str:
    pointer, reduces = value.args[0], value.flags in _REDUCTIONS
    shape, is_plain = code.shapes[pointer], (reduces or value.flags == "xchg") and _is_private(pointer)
    update = functools.partial(_plainly, code) if is_plain else code.one
    are_apart = shape and shape.exact and not shape.scaled and len(set(shape.offsets)) == LANES
    if is_uniform(shape) and reduces and not is_used:
        return update(value, [code.scalar(pointer), _reduce(code, value, code.mask)])
    if is_plain:
        return _as_vectors(code, value) if are_apart else code.lane_by_lane(value, update)
    if is_uniform(shape) and value.flags == "add":
        return _take_tickets(code, value)
    if reduces and not is_used and not are_apart:
        _by_address(code, value)
        return ""
    return code.lane_by_lane(value)
