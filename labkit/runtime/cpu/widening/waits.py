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
from labkit.runtime.cpu.widening.writer import FLAGS

# How often a loop may look at memory before it lets other threads run.
_PATIENCE = 64


def kind_of(wait: Value) -> Wait:
    return kind_of_wait(int(wait.args[0].detail))


def may_split(schedule: Schedule) -> bool:
    """Whether some wait may find that lanes which it needs are elsewhere."""
    for block, pending in schedule.pending.items():
        if block.wait and (kind := kind_of(block.wait)) != Wait.ACTIVE:
            names_all = block.wait.args[2].number == -1
            if pending or not names_all or kind in (Wait.OTHERS, Wait.GRID, Wait.MATCH):
                return True
    return False


def field(code: Warp, word: int) -> str:
    return code.offset("%frame", int(word), 8)


def read_field(code: Warp, word: Frame, kind: str = "i32") -> str:
    return code.resize(code.let(f"load i64, ptr {field(code, word)}"), "i64", kind)


def write_field(code: Warp, word: Frame, value: str) -> None:
    code.do(f"store i64 {code.resize(value, 'i32', 'i64')}, ptr {field(code, word)}")


def needs_no_scheduler(code: Warp, wait: Value, others: str, patience: str) -> str:
    """An i1, for a warp that may split. `others` are the lanes that wait at other blocks."""
    kind, members = kind_of(wait), wait.args[2]
    if kind == Wait.BLOCK:
        return code.compare("eq", "i32", others, 0)
    if kind == Wait.OTHERS:
        turns = code.integer("add", "i32", code.let(f"load i32, ptr {patience}"), 1)
        code.do(f"store i32 {turns}, ptr {patience}")
        return code.compare("ult", "i32", turns, _PATIENCE)
    if kind in (Wait.GRID, Wait.MATCH) or not is_uniform(code.shapes[members]):
        return "false"
    elsewhere = read_field(code, Frame.elsewhere)
    if kind == Wait.ACTIVE:
        return code.compare("eq", "i32", elsewhere, 0)
    alive = code.integer("or", "i32", code.integer("or", "i32", code.mask, others), elsewhere)
    return code.compare("eq", "i32", code.integer("and", "i32", code.scalar(members), alive), code.mask)


def _ballot(code: Warp, offer: Value) -> str:
    if offer.number == 0:
        return "0"
    flags = code.compare("ne", wide(offer.type), code.vector(offer), "zeroinitializer")
    return code.integer("and", "i32", code.mask_of(flags), code.mask)


def note_position(code: Warp, wait: Value, number: int) -> None:
    write_field(code, Frame.resume, str(number))
    write_field(code, Frame.lanes, code.mask)
    if kind_of(wait) == Wait.BLOCK:
        write_field(code, Frame.votes, _ballot(code, wait.args[1]))


def park(code: Warp, wait: Value) -> None:
    if kind_of(wait) >= Wait.ACTIVE:
        for row, arg in zip((OFFERS_ROW, MASKS_ROW, SOURCES_ROW), wait.args[1:], strict=True):
            vector = code.vector(arg)
            words = (
                vector if arg.type == "i64" else code.let(f"zext {wide(arg.type)} {vector} to {wide('i64')}")
            )
            code.do(f"store {wide('i64')} {words}, ptr {field(code, row)}, align 8")
    code.call("i32", f"@{PARK}", ("ptr", "%block"), ("ptr", "%frame"), ("i32", wait.args[0].detail))


def result_on_resuming(code: Warp, wait: Value) -> str | Scalars:
    if shape := code.shapes[wait]:
        return Scalars(wait.type, shape, read_field(code, Frame.votes, wait.type))
    words = code.let(f"load {wide('i64')}, ptr {field(code, OFFERS_ROW)}, align 8")
    return words if wait.type == "i64" else code.let(f"trunc {wide('i64')} {words} to {wide(wait.type)}")


def result_in_place(code: Warp, wait: Value) -> str | Scalars:
    """Of a warp operation in which just the active lanes take part."""
    kind, result = kind_of(wait), "0"
    if kind == Wait.SHUFFLE:
        result = _shuffle(code, wait)
    elif kind in (Wait.ACTIVE, Wait.VOTE):
        votes, met = (code.resize(mask, "i32", "i64") for mask in (_ballot(code, wait.args[1]), code.mask))
        result = code.integer("or", "i64", votes, code.integer("shl", "i64", met, LANES))
    return Scalars(wait.type, shape, result) if (shape := code.shapes[wait]) else result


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
    kind, source = wait.type, wait.args[3]
    offers = code.blend(code.mask, kind, code.vector(wait.args[1]), "zeroinitializer")
    if is_uniform(code.shapes[source]):
        return code.let(f"extractelement {wide(kind)} {offers}, i32 {code.scalar(source)}")
    if order := _constant_order(code, source):
        return code.shuffle(wide(kind), offers, "poison", order)
    table = code.variable(f"{wide(kind)}, align 64")
    code.do(f"store {wide(kind)} {offers}, ptr {table}, align 64")
    lanes, ints = code.vector(source), wide("i32")
    inside = code.compare("ult", ints, lanes, code.splat("i32", str(LANES)))
    lanes = code.let(f"and {ints} {lanes}, splat (i32 {LANES - 1})")
    address = [Value("constant", "ptr", detail=table), code.given(Value("load", "i32"), lanes)]
    code.shapes.set_varying(pointers := Value("gep", "ptr", address, scale=size_of(kind)))
    found = memory.access(code, Value("load", kind, [pointers], f", align {size_of(kind)}"))
    return code.let(f"select {FLAGS} {inside}, {wide(kind)} {found}, {wide(kind)} {offers}")
