"""Changes to one thread's code that make it simpler to widen."""

import dataclasses
from collections.abc import Iterable, Mapping

from labkit.runtime.cpu.state import Wait, kind_of_wait
from labkit.runtime.cpu.widening.flow import ControlFlow, blocks_from, predecessors
from labkit.runtime.cpu.widening.graph import Block, Value, constant, reach


def prepare(entry: Block) -> ControlFlow:
    _end_blocks_at_waits(entry)
    for block in blocks_from(entry):
        _make_guard(block)
    for block in blocks_from(entry):
        if not block.successors:
            block.body, block.successors = [_guard(constant("i1", "false"), True, block.body)], [None]
    for block in blocks_from(entry):
        block.successors = [None if _only_returns(target) else target for target in block.successors]
        if block.successors == [None, None]:
            block.condition, block.successors = None, [None]
    _drop_needless_yields(ControlFlow(entry))
    _join_chains(entry)
    flow = ControlFlow(entry)
    for header in reversed(flow.order):
        if header in flow.loops:
            _hoist(flow, header)
    drop_unused(flow.order)
    return flow


def _only_returns(block: Block | None) -> bool:
    seen = set()
    while block and not block.body and len(block.successors) == 1 and block not in seen:
        seen.add(block)
        block = block.successors[0]
    return block is None


def _hand_over(old: Block, new: Block) -> None:
    """Make `new` end as `old` does."""
    new.condition, new.successors = old.condition, old.successors
    for phi in (phi for target in old.targets for phi in target.phis):
        phi.sources = [new if source is old else source for source in phi.sources]


def _end_blocks_at_waits(entry: Block) -> None:
    for block in blocks_from(entry):
        for position in reversed(range(len(block.body))):
            if block.body[position].op == "wait":
                _hand_over(block, rest := Block(body=block.body[position + 1 :]))
                block.body, block.condition, block.successors = block.body[: position + 1], None, [rest]


def _copy(value: Value, copies: dict[Value, Value]) -> Value:
    """An instruction like `value` that uses `copies` in place of their originals, and is added to them."""
    failure = [_copy(step, copies) for step in value.failure]
    args = [copies.get(arg, arg) for arg in value.args]
    copies[value] = dataclasses.replace(value, args=args, failure=failure)
    return copies[value]


def _failure(source: Block, block: Block | None) -> list[Value] | None:
    """What a thread does from this edge on, if it is bound to fail."""
    path = [source]
    while block and len(block.successors) == 1 and not block.wait and block not in path:
        path.append(block)
        block = block.successors[0]
    if not block or block.successors:
        return None
    copies: dict[Value, Value] = {}
    steps = []
    for before, current in zip(path, [*path[1:], block], strict=True):
        copies.update({phi: copies.get(arg := phi.coming_from(before), arg) for phi in current.phis})
        steps += [_copy(value, copies) for value in current.body]
    return None if any(step.op == "guard" for step in steps) else steps


def _guard(condition: Value, passes: bool, failure: list[Value]) -> Value:
    return Value("guard", "void", [condition], str(passes).lower(), has_effects=True, failure=failure)


def _make_guard(block: Block) -> None:
    """A branch to an error is no divergence: if any lane takes it, the launch is over."""
    for position, target in enumerate(block.successors):
        if block.condition and (failure := _failure(block, target)) is not None:
            if failure:  # Otherwise LLVM knows that no thread comes here.
                block.body.append(_guard(block.condition, position == 1, failure))
            block.condition, block.successors = None, [block.successors[1 - position]]


def _is_retried(poll: Value) -> bool:
    """Whether it is a compare-and-swap that next expects what it has just found. One lane always wins."""
    expected = poll.args[1] if poll.op == "cmpxchg" else None
    return bool(expected and expected.op == "phi" and any(poll in arg.args for arg in expected.args))


def _drop_needless_yields(flow: ControlFlow) -> None:
    """A loop can be waiting for another thread only if it looks at what its atomics find."""
    used = {value for block in flow.order for value in block.reads()}
    for block in flow.order:
        if block.wait and kind_of_wait(int(block.wait.args[0].detail)) == Wait.OTHERS:
            body = flow.loops[flow.innermost[block]] if block in flow.innermost else ()
            values = [value for inner in body for value in inner.values()]
            polls = [v for v in values if v.has_effects and v.op != "wait" and (v in used or v.op == "fence")]
            if all(map(_is_retried, polls)):
                block.body.pop()


def _replace(blocks: Iterable[Block], replacements: Mapping[Value, Value]) -> None:
    def current(value: Value) -> Value:
        while value in replacements:
            value = replacements[value]
        return value

    for block in blocks:
        for value in block.values():
            for step in (value, *value.failure):
                step.args = list(map(current, step.args))
        block.condition = block.condition and current(block.condition)


def _join_chains(entry: Block) -> None:
    """Guards have left many blocks that follow only one other. Those outside a loop keep their phis."""
    blocks = blocks_from(entry)
    before, replacements, joined = predecessors(blocks), {}, set()
    for block in blocks:
        for phi in block.phis:
            phi.args, phi.sources = [phi.coming_from(source) for source in before[block]], list(before[block])
    for block in blocks:
        while block not in joined and not block.wait and len(block.successors) == 1:
            if not (following := block.successors[0]) or len(before[following]) > 1:
                break
            replacements.update({phi: phi.args[0] for phi in following.phis})
            block.body += following.body
            _hand_over(following, block)
            joined.add(following)
    _replace(blocks, replacements)


def _hoist(flow: ControlFlow, header: Block) -> None:
    """Take loads that never change out of a loop. LLVM cannot, since each follows a bounds check.

    The start of the first iteration is copied in front of the loop, so errors come in the same order.
    """
    inside = {value for block in flow.loops[header] for value in block.values()}
    sources = [source for source in flow.before[header] if source is not flow.latches[header]]
    if len(sources) > 1 or sources[0].successors != [header] or sources[0].wait:
        return
    if any(value.has_effects and value.op != "guard" for value in inside):
        return
    fixed = []
    for value in header.body:
        if inside.isdisjoint(value.args):
            fixed.append(value)
            inside.remove(value)
    if any(value.op == "load" for value in fixed):
        copies = {phi: phi.coming_from(sources[0]) for phi in header.phis}
        sources[0].body += [_copy(value, copies) for value in header.body[: header.body.index(fixed[-1]) + 1]]
        header.body = [value for value in header.body if value in inside]
        _replace(flow.order, {value: copies[value] for value in fixed})


def drop_unused(blocks: list[Block]) -> None:
    effects = [value for block in blocks for value in block.body if value.has_effects]
    used = reach([*effects, *(block.condition for block in blocks if block.condition)], Value.inputs)
    for block in blocks:
        block.phis, block.body = ([v for v in values if v in used] for values in (block.phis, block.body))
