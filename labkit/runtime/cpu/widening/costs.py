"""What code costs: the fuel that a loop burns, and whether a kernel would be quicker thread by thread."""

from labkit.runtime.cpu.state import Wait
from labkit.runtime.cpu.warps import LANES
from labkit.runtime.cpu.widening.flow import ControlFlow
from labkit.runtime.cpu.widening.graph import Block, Refusal, Value, reach, size_of
from labkit.runtime.cpu.widening.memory import comes_from_memory, is_private, spread_of
from labkit.runtime.cpu.widening.shapes import Shapes
from labkit.runtime.cpu.widening.strides import is_near
from labkit.runtime.cpu.widening.waits import kind_of

# Rough costs, in instructions of one thread: a vector instruction, and an access to 32 cache lines.
_VECTOR_COST, _WALK_COST = 3, 400
_TRIPS = 16
# The share of lanes that are active in a loop whose length comes from data.
_BUSY_SHARE = 0.4
# The fuel that an instruction burns for a whole warp, and a call for each of its lanes.
_INSTRUCTION_FUEL, _CALL_FUEL = 8, 1000
_FEW_TRIPS = 64


def short_trips(flow: ControlFlow, header: Block) -> int | None:
    """For an innermost loop that counts up to a small constant. It leaves the fuel to the loop around it."""
    latch = flow.latches[header]
    is_innermost = all(flow.innermost[block] is header for block in flow.loops[header])
    if not (test := latch.condition) or test.op != "icmp" or not is_innermost:
        return None
    step, limit = test.args[0], test.args[1].number
    repeats_if = ("ne", "ult", "slt") if latch.successors[0] is header else ("eq",)
    if test.detail not in repeats_if or not 0 < (limit or 0) <= _FEW_TRIPS:
        return None
    for phi in header.phis:
        following = phi.coming_from(latch)
        counts = following.op == "add" and following.args[0] is phi and following.args[1].number == 1
        starts = [arg.number for arg in phi.args if arg is not following]
        if counts and step in (phi, following) and starts == [0]:
            return limit
    return None


def cost_of_iteration(flow: ControlFlow, header: Block) -> int:
    total = _INSTRUCTION_FUEL
    for block in flow.loops[header]:
        calls = sum(value.op == "call" and not value.detail.startswith("@llvm.") for value in block.body)
        trips = short_trips(flow, flow.innermost[block]) or 1
        total += trips * (len(block.body) * _INSTRUCTION_FUEL + calls * _CALL_FUEL)
    return total


def refuse_if_slower(flow: ControlFlow, shapes: Shapes) -> None:
    _refuse_locks(flow, shapes)
    if not any(block.wait and kind_of(block.wait) != Wait.OTHERS for block in flow.order):
        _refuse_walks(flow, shapes)


def _is_for_one_lane(flow: ControlFlow, shapes: Shapes, target: Block) -> bool:
    """Whether the only way to a block is through a test such as `threadIdx.x == 0`."""
    for block in flow.order:
        if (test := block.condition) and test.detail in ("eq", "ne") and shapes.compares_with_uniform(test):
            equal = block.successors[test.detail == "ne"]

            def others(source: Block, edge: tuple[Block, Block | None] = (block, equal)) -> list[Block]:
                return [following for following in source.targets if (source, following) != edge]

            if target not in reach(flow.order[:1], others):
                return True
    return False


def _refuse_locks(flow: ControlFlow, shapes: Shapes) -> None:
    for block in flow.order:
        if block.wait and kind_of(block.wait) == Wait.OTHERS:
            values = [value for inner in flow.loops[flow.innermost[block]] for value in inner.values()]
            for value in values:
                swaps = value.op == "cmpxchg" or value.flags == "xchg"
                if swaps and set(value.args).isdisjoint(values) and not _is_for_one_lane(flow, shapes, block):
                    raise Refusal("its threads take a lock, one after another", value.line)


def _is_counter(value: Value) -> bool:
    return value.op == "phi" and any(
        step.op == "add" and value in step.args and any(arg.number for arg in step.args)
        for step in value.args
    )


def _terms(value: Value) -> list[Value]:
    is_small_multiple = value.op in ("mul", "shl") and value.args[1].number is not None
    is_linear = is_small_multiple or value.op in ("gep", "add", "or", "select", "sext", "zext")
    return value.args[value.op == "select" :] if is_linear else []


def _walks(access: Value, header: Block, shapes: Shapes) -> bool:
    """Whether the lanes are apart, and each moves a few elements on in every iteration."""
    pointer = access.args[-1]
    if spread_of(shapes, access) in ("uniform", "contiguous") or is_private(pointer):
        return False
    if access.op == "load" and (shape := shapes[pointer]) and is_near(shape, size_of(access.type)):
        return False
    return any(value in header.phis and _is_counter(value) for value in reach([pointer], _terms))


def _refuse_walks(flow: ControlFlow, shapes: Shapes) -> None:
    """A thread that adds up its own row reads memory in order. A warp of them reads it in 32 places."""
    as_warp = as_threads = 0.0
    walk = None
    for block in flow.order:
        around = [body for body in flow.loops.values() if block in body]
        tests = (
            inner.condition for body in around for inner in body if not set(inner.successors) <= body.keys()
        )
        is_ragged = any(test and comes_from_memory(shapes, test) for test in tests)
        weight = _TRIPS ** len(around)
        as_threads += weight * len(block.body) * LANES * (_BUSY_SHARE if is_ragged else 1)
        for value in block.body:
            if around and value.op in ("load", "store") and _walks(value, flow.innermost[block], shapes):
                walk = walk or value
                as_warp += weight * _WALK_COST
            else:
                as_warp += weight * (1 if shapes[value] else _VECTOR_COST)
    if walk and as_warp > as_threads:
        raise Refusal("each thread walks along memory of its own and does little else", walk.line)
