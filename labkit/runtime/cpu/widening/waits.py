"""Barriers and warp operations.

At a barrier, the warp notes in its frame where to go on, and returns. A warp operation whose lanes are all
here is a permutation or a mask. Otherwise the warp splits: the lanes are parked with a copy of the frame,
and the scheduler brings them together as it does single threads.
"""

from labkit.runtime.cpu.state import Wait, kind_of_wait
from labkit.runtime.cpu.warps import LANES, MASKS_ROW, OFFERS_ROW, PARK, SOURCES_ROW, Frame
from labkit.runtime.cpu.widening import memory
from labkit.runtime.cpu.widening.affine import Scalars
from labkit.runtime.cpu.widening.flow import Schedule
from labkit.runtime.cpu.widening.graph import Value, literal, size_of, wide
from labkit.runtime.cpu.widening.shapes import is_uniform
from labkit.runtime.cpu.widening.warp import Warp
from labkit.runtime.cpu.widening.writer import EVERY_LANE, FLAGS

# How often a loop may look at memory before it lets other threads run.
_PATIENCE = 64
_INTS, _WORDS = wide("i32"), wide("i64")


def kind_of(wait: Value) -> Wait:
    return kind_of_wait(int(wait.args[0].detail))


def is_barrier(wait: Value | None) -> bool:
    return wait is not None and kind_of(wait) in (Wait.BLOCK, Wait.GRID)


def may_split(schedule: Schedule) -> bool:
    """Whether some wait may find that lanes which it needs are elsewhere."""
    for block, pending in schedule.pending.items():
        if block.wait and (kind := kind_of(block.wait)) != Wait.ACTIVE:
            names_all = block.wait.args[2].number == -1
            if pending or not names_all or kind == Wait.OTHERS:
                return True
    return False


def field(code: Warp, word: int) -> str:
    return code.offset("%frame", int(word), 8)


def read_field(code: Warp, word: Frame, kind: str = "i32") -> str:
    return code.resize(code.load("i64", field(code, word)), "i64", kind)


def write_field(code: Warp, word: Frame, value: str) -> None:
    code.store("i64", code.resize(value, "i32", "i64"), field(code, word))


def needs_no_scheduler(code: Warp, wait: Value, others: str, patience: str) -> str:
    """An i1, for a warp that may split. `others` are the lanes that wait at other blocks."""
    kind, members = kind_of(wait), wait.args[2]
    if is_barrier(wait):
        return code.compare("eq", "i32", others, 0)
    if kind == Wait.OTHERS:
        return code.compare("ult", "i32", code.update("add", "i32", patience, 1), _PATIENCE)
    elsewhere = read_field(code, Frame.elsewhere)
    if kind == Wait.ACTIVE:
        return code.compare("eq", "i32", elsewhere, 0)
    alive = code.integer("or", "i32", code.integer("or", "i32", code.mask, others), elsewhere)
    if is_uniform(code.shapes[members]):
        return code.compare("eq", "i32", code.integer("and", "i32", code.scalar(members), alive), code.mask)
    named = code.let(f"and {_INTS} {code.vector(members)}, {code.splat('i32', alive)}")
    code.store("i32", 0, strays := code.variable("i32"))
    with code.each_group("i32", named) as (lanes, group):  # Each group must name just itself.
        code.update("or", "i32", strays, code.integer("xor", "i32", lanes, group))
    return code.compare("eq", "i32", code.load("i32", strays), 0)


def _ballot(code: Warp, offer: Value) -> str:
    if offer.number == 0:
        return "0"
    flags = code.compare("ne", wide(offer.type), code.vector(offer), "zeroinitializer")
    return code.integer("and", "i32", code.mask_of(flags), code.mask)


def note_position(code: Warp, wait: Value, number: int, counts_votes: bool) -> None:
    write_field(code, Frame.resume, str(number))
    if code.mask != EVERY_LANE:  # Otherwise they are as they were at the start.
        write_field(code, Frame.lanes, code.mask)
    if counts_votes and kind_of(wait) == Wait.BLOCK:
        write_field(code, Frame.votes, _ballot(code, wait.args[1]))


def park(code: Warp, wait: Value) -> None:
    if kind_of(wait) >= Wait.ACTIVE:
        for row, arg in zip((OFFERS_ROW, MASKS_ROW, SOURCES_ROW), wait.args[1:], strict=True):
            vector = code.vector(arg)
            words = vector if arg.type == "i64" else code.let(f"zext {wide(arg.type)} {vector} to {_WORDS}")
            code.store(_WORDS, words, field(code, row), 8)
    code.call("i32", f"@{PARK}", ("ptr", "%block"), ("ptr", "%frame"), ("i32", wait.args[0].detail))


def result_on_resuming(code: Warp, wait: Value) -> str | Scalars:
    if shape := code.shapes[wait]:
        return Scalars(wait.type, shape, read_field(code, Frame.votes, wait.type))
    words = code.load(_WORDS, field(code, OFFERS_ROW), 8)
    return words if wait.type == "i64" else code.let(f"trunc {_WORDS} {words} to {wide(wait.type)}")


def result_in_place(code: Warp, wait: Value) -> str | Scalars:
    """Of a warp operation whose lanes are all active."""
    kind, shape = kind_of(wait), code.shapes[wait]
    if kind == Wait.SHUFFLE:
        result = _shuffle(code, wait)
    elif shape:
        votes, met = (code.resize(mask, "i32", "i64") for mask in (_ballot(code, wait.args[1]), code.mask))
        result = code.integer("or", "i64", votes, code.integer("shl", "i64", met, LANES))
    else:
        met = _met(code, wait)
        offer = wait.args[1]
        votes = _matches(code, offer) if kind == Wait.MATCH else code.splat("i32", _ballot(code, offer))
        low, high = (
            code.let(f"zext {_INTS} {half} to {_WORDS}")
            for half in (code.let(f"and {_INTS} {votes}, {met}"), met)
        )
        result = code.let(f"or {_WORDS} {low}, {code.let(f'shl {_WORDS} {high}, splat (i64 {LANES})')}")
    return Scalars(wait.type, shape, result) if shape else result


def _met(code: Warp, wait: Value) -> str:
    """For each lane, the mask of those that it meets."""
    return code.let(f"and {_INTS} {code.vector(wait.args[2])}, {code.splat('i32', code.mask)}")


def _matches(code: Warp, offer: Value) -> str:
    found = code.variable(_INTS)
    with code.each_group(offer.type, code.vector(offer)) as (_, group):
        so_far = code.load(_INTS, found)
        code.store(_INTS, code.blend(group, "i32", code.splat("i32", group), so_far), found)
    return code.load(_INTS, found)


def _constant_order(code: Warp, source: Value) -> list[int] | None:
    if not (shape := code.shapes[source]) or not shape.exact or shape.scaled:
        return None
    if (first := literal(code.scalar(source))) is None:
        return None
    return [
        first + offset if 0 <= first + offset < LANES else lane for lane, offset in enumerate(shape.offsets)
    ]


def _shuffle(code: Warp, wait: Value) -> str:
    """A lane that takes no part gives zero. A source outside the warp is the lane itself."""
    kind, (offer, members, source) = wait.type, wait.args[1:]
    offers = code.blend(code.mask, kind, code.vector(offer), "zeroinitializer")
    if code.shapes[wait]:
        return code.let(f"extractelement {wide(kind)} {offers}, i32 {code.scalar(source)}")
    found = _permuted(code, kind, offers, source)
    if is_uniform(code.shapes[members]):
        return found
    lanes = code.vector(source)
    bits = code.let(
        f"lshr {_INTS} {_met(code, wait)}, {code.let(f'and {_INTS} {lanes}, splat (i32 {LANES - 1})')}"
    )
    outside = code.compare("uge", _INTS, lanes, code.splat("i32", str(LANES)))
    present = code.let(f"or {FLAGS} {outside}, {code.let(f'trunc {_INTS} {bits} to {FLAGS}')}")
    return code.let(f"select {FLAGS} {present}, {wide(kind)} {found}, {wide(kind)} zeroinitializer")


def _permuted(code: Warp, kind: str, offers: str, source: Value) -> str:
    if order := _constant_order(code, source):
        return code.shuffle(wide(kind), offers, "poison", order)
    table = code.variable(f"{wide(kind)}, align 64")
    code.store(wide(kind), offers, table, 64)
    lanes = code.vector(source)
    inside = code.compare("ult", _INTS, lanes, code.splat("i32", str(LANES)))
    lanes = code.let(f"and {_INTS} {lanes}, splat (i32 {LANES - 1})")
    address = [Value("constant", "ptr", detail=table), code.given(Value("load", "i32"), lanes)]
    code.shapes.set_varying(pointers := Value("gep", "ptr", address, scale=size_of(kind)))
    found = memory.access(code, Value("load", kind, [pointers], f", align {size_of(kind)}"))
    return code.let(f"select {FLAGS} {inside}, {wide(kind)} {found}, {wide(kind)} {offers}")
