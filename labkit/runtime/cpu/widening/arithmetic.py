"""Instructions that touch no memory: on scalars if the result is affine, and on vectors if it is varying."""

import functools
from collections.abc import Callable

from labkit.runtime.cpu.state import SEND
from labkit.runtime.cpu.warps import RECURSIVE
from labkit.runtime.cpu.widening import affine
from labkit.runtime.cpu.widening.affine import Scalars
from labkit.runtime.cpu.widening.graph import DIVISIONS, Value, bits_of, wide
from labkit.runtime.cpu.widening.shapes import (
    CLAMPS,
    FLAT,
    Affine,
    Pattern,
    arithmetic_op,
    is_uniform,
    reduced,
)
from labkit.runtime.cpu.widening.warp import Warp
from labkit.runtime.cpu.widening.writer import EVERY_LANE, FLAGS, UNLIKELY

_VECTOR_INTRINSICS = """
    abs bitreverse bswap ceil copysign ctlz ctpop cttz fabs floor fma fmuladd fshl fshr is.fpclass maximum
    maximumnum maxnum minimum minimumnum minnum nearbyint rint round roundeven sadd.sat sadd.with.overflow
    smax smin sqrt ssub.sat ssub.with.overflow trunc uadd.sat uadd.with.overflow umax umin usub.sat
"""
_INTS = wide("i32")


def as_scalars(code: Warp, value: Value, shape: Affine) -> Scalars:
    op = arithmetic_op(value)
    if op == "select" and (usual := code.shapes.usual_arm(value)):
        arm = code.scalars(value.args[usual])
        lanes, predicate, bound = code.comparison(value.args[0], usual == 1)
        taken = affine.all_pass(code, lanes, predicate, bound)

        def taken_by_active_lanes() -> str:
            passing = code.integer(
                "and", "i32", affine.passing_lanes(code, lanes, predicate, bound), code.mask
            )
            return code.all_of(lanes.holds, code.compare("eq", "i32", passing, code.mask))

        if code.mask != EVERY_LANE and not lanes.factors:  # As in `if i >= k: x[i - k]`.
            taken = code.choose(taken, "i1", lambda: "true", taken_by_active_lanes)
        return arm._replace(shape=shape, holds=code.all_of(arm.holds, taken))
    args = [code.scalars(arg) for arg in value.args]
    if all(arg.shape.is_uniform for arg in args):
        return Scalars(value.type, shape, code.one(value, [arg.base for arg in args]))
    if op == "select":
        choices = zip(*((arm.base, *arm.factors, arm.holds) for arm in args[1:]), strict=True)
        kinds = [value.type, *[args[1].integer] * len(shape.scaled), "i1"]
        base, *factors, holds = (
            one if one == other else code.let(f"select i1 {args[0].base}, {kind} {one}, {kind} {other}")
            for kind, (one, other) in zip(kinds, choices, strict=True)
        )
        return Scalars(value.type, shape, base, tuple(factors), holds)
    if op == "clamp":
        lanes, limit = args[::-1] if args[0].shape.is_uniform else args
        predicate = CLAMPS[value.detail.rpartition(".")[0]]
        base = code.integer("sub", value.type, lanes.base, limit.base if "usub" in value.detail else 0)
        return lanes._replace(
            shape=shape, base=base, holds=affine.all_pass(code, lanes, predicate, limit.base)
        )
    holds = "true"
    if not shape.exact:
        holds = code.all_of(*(arg.holds for arg in args), _stays_affine(code, value, args[0]))
    factors_ = tuple(_factor(code, value, args, pattern) for pattern in shape.scaled)
    base = "0" if shape.zeros == 64 and value.type != "ptr" else _base(code, value, args)
    return Scalars(value.type, shape, base, factors_, holds)


def _base(code: Warp, value: Value, args: list[Scalars]) -> str:
    """Lane 0 may be idle, so nothing is promised of it, not even that it does not overflow."""
    op, bases = arithmetic_op(value), [arg.base for arg in args]
    if op in ("add", "sub", "mul", "and", "or", "xor"):
        return code.integer(op, value.type, *bases)
    if op in ("zext", "sext", "trunc"):
        return code.resize(bases[0], args[0].type, value.type, op)
    return code.one(value, bases, "")


def _factor(code: Warp, value: Value, args: list[Scalars], pattern: Pattern) -> str:
    op, kind = arithmetic_op(value), args[-1].integer
    first, last = (arg.terms.get(pattern, "0") for arg in (args[0], args[-1]))
    if op in ("add", "sub", "gep"):
        return code.integer(
            "sub" if op == "sub" else "add", kind, first, code.integer("mul", kind, last, value.scale)
        )
    if op == "not":
        return code.integer("sub", kind, 0, first)
    if op in ("mul", "shl"):
        lanes, by = args if args[1].shape.is_uniform else args[::-1]
        factor = lanes.terms.get(pattern, "0")
        if value.args[1].number is None and lanes.shape.offsets != FLAT:
            unit, multiple = reduced(lanes.shape.offsets)
            factor = code.integer("add", kind, factor, multiple * (unit == pattern))
        return code.integer(op, kind, factor, by.base)
    return code.resize(first, kind, value.type) if op == "trunc" else first


def _stays_affine(code: Warp, value: Value, lanes: Scalars) -> str:
    """Whether no lane lies beyond a point where the result jumps."""
    op, kind = arithmetic_op(value), lanes.type
    if op not in ("zext", "sext", "lshr", "ashr", "and") or lanes.shape.fills_low_bits:
        return "true"
    if op == "and":
        low_bits = int(value.args[1].detail)
        return affine.all_within(
            code, lanes, "0", str(low_bits + 1), code.integer("and", kind, lanes.base, low_bits)
        )
    least = -(1 << bits_of(kind) - 1) if op in ("sext", "ashr") else 0
    return affine.all_within(code, lanes, str(least), "-1")


def as_vector(code: Warp, value: Value) -> str:
    name = value.detail.removeprefix("@llvm.").rpartition(".")[0] if value.op == "call" else ""
    if value.op in DIVISIONS:
        return _divide(code, value)
    if name.startswith(("fptosi.sat", "fptoui.sat")):
        return _saturate(code, value, "si" in name)
    if value.op == "frem" or (value.op == "call" and name not in _VECTOR_INTRINSICS.split()):
        code.serial.append((value.line, _why_not(value, name)))
        may_raise = value.detail.startswith((f"@{SEND}", f"@{RECURSIVE}"))
        return code.lane_by_lane(value, functools.partial(_call_or_stop, code) if may_raise else None)
    if value.op in ("and", "or", "xor", "select") and value.type == "i1" and (masks := _masks(code, value)):
        return masks
    converts = value.op in ("sitofp", "uitofp", "fptosi", "fptoui")
    if converts and not code.abilities.converts_int64 and "i64" in (value.type, value.args[0].type):
        return _convert_through_int32(code, value)
    return code.elementwise(value)


def _call_or_stop(code: Warp, call: Value, operands: list[str]) -> str:
    """Once Python has raised, no other lane may call it."""
    status = code.one(call, operands)
    with code.when(code.compare("ne", call.type, status, 0), UNLIKELY, returns=False):
        code.jump("failed")
    return status


def _why_not(value: Value, intrinsic: str) -> str:
    if value.detail.startswith(f"@{SEND}"):
        return "it prints"
    if value.detail.startswith(f"@{RECURSIVE}"):
        return "it calls a recursive function"
    name = intrinsic if value.detail.startswith("@llvm.") else value.detail[1:] or "fmod"
    if len(name) >= 20:  # It is mangled.
        return "it calls a function of numba's"
    return f"`{name.partition('.')[0]}` has no vector form"


def _masks(code: Warp, value: Value) -> str | None:
    """Logic on conditions that are masks already stays out of the vector registers."""
    masks = []
    for arg in value.args:
        if is_uniform(code.shapes[arg]):
            masks.append(code.resize(code.let(f"freeze i1 {code.scalar(arg)}"), "i1", "i32", "sext"))
        elif ("mask of", flags := code.vector(arg)) in code.cache:
            masks.append(code.mask_of(flags))
        else:
            return None
    return code.flags_of(
        code.blend_masks(*masks) if value.op == "select" else code.integer(value.op, "i32", *masks)
    )


def _unless_any(code: Warp, value: Value, flags: str, quickly: Callable[[], str]) -> str:
    """Lane by lane if an active one has its flag set, and otherwise `quickly()`."""
    lanes = code.integer("and", "i32", code.mask_of(flags), code.mask)
    fits = code.compare("eq", "i32", lanes, 0)
    return code.choose(fits, wide(value.type), quickly, lambda: code.lane_by_lane(value))


def _cast(code: Warp, op: str, vector: str, source: str, target: str) -> str:
    return vector if source == target else code.once(f"{op} {wide(source)} {vector} to {wide(target)}")


def _convert_through_int32(code: Warp, value: Value) -> str:
    source, vector = value.args[0].type, code.vector(value.args[0])
    if source == "i64":
        shifted = code.let(f"add {wide(source)} {vector}, splat (i64 {2**31 * (value.op == 'sitofp')})")
        limit = 2**32 if value.op == "sitofp" else 2**31
        too_large = code.compare("uge", wide(source), shifted, f"splat (i64 {limit})")
        steps = ("trunc", "sitofp")
    else:
        size, too_large = code.intrinsic("fabs", wide(source), vector), ""
        if source != "half":
            too_large = code.let(f"fcmp uge {wide(source)} {size}, splat ({source} {2.0**31})")
        steps = ("fptosi", "sext")

    def quickly() -> str:
        return _cast(code, steps[1], _cast(code, steps[0], vector, source, "i32"), "i32", value.type)

    return _unless_any(code, value, too_large, quickly) if too_large else quickly()


def _saturate(code: Warp, value: Value, is_signed: bool) -> str:
    """Nearly every value fits, and the plain conversion is a vector instruction."""
    real, vector = value.args[0].type, code.vector(value.args[0])
    bits = min(bits_of(value.type) - is_signed, 31)
    size = code.intrinsic("fabs", wide(real), vector) if is_signed else vector
    outside = code.let(f"fcmp uge {wide(real)} {size}, splat ({real} {2.0**bits})")
    if not is_signed:
        negative = code.let(f"fcmp olt {wide(real)} {vector}, zeroinitializer")
        outside = code.let(f"or {FLAGS} {outside}, {negative}")

    def quickly() -> str:
        resize = "sext" if bits_of(value.type) > 32 else "trunc"
        return _cast(code, resize, _cast(code, "fptosi", vector, real, "i32"), "i32", value.type)

    return _unless_any(code, value, outside, quickly)


def _divide(code: Warp, value: Value) -> str:
    """No CPU divides vectors of integers. Those below 2**31 divide exactly as float64."""
    kind, divisor = value.type, value.args[1].number
    if divisor is not None and divisor > 0 and (bits_of(kind) <= 32 or not divisor & (divisor - 1)):
        return code.elementwise(value)
    if kind not in ("i32", "i64"):
        return code.lane_by_lane(value)
    left, right = map(code.vector, value.args)
    largest = code.splat(kind, str(2**31 - 1))
    too_large = code.compare("ugt", wide(kind), code.let(f"or {wide(kind)} {left}, {right}"), largest)

    def quickly() -> str:
        one, other = (_cast(code, "trunc", side, kind, "i32") for side in (left, right))
        if divisor is not None and 0 < divisor < 2**31:
            result = code.let(f"u{value.op[1:]} {_INTS} {one}, splat (i32 {divisor})")
        else:
            reals = ", ".join(_cast(code, "sitofp", side, "i32", "double") for side in (one, other))
            result = _cast(code, "fptosi", code.let(f"fdiv {wide('double')} {reals}"), "double", "i32")
            if value.op.endswith("rem"):
                result = code.let(f"sub {_INTS} {one}, {code.let(f'mul {_INTS} {result}, {other}')}")
        return _cast(code, "zext", result, "i32", kind)

    return _unless_any(code, value, too_large, quickly)
