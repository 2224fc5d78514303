"""What each loop does besides its work: it burns fuel, so that Ctrl-C is heard, and counts its turns."""

from typing import TYPE_CHECKING, Any

from numba import types

from labkit.base.numba_internals.compiler import cgutils, control_flow, ir
from labkit.runtime.cpu.kinds import Call
from labkit.runtime.cpu.state import FUEL, I1, I64, SPINNING, Wait, call

if TYPE_CHECKING:
    from labkit.runtime.cpu.lowering import Code

# A range loop that costs no more than this pays in advance, so its body stays as LLVM can best optimise it.
_PREPAID = FUEL // 256
# One of at most this many turns does not even look at the fuel, and so can be unrolled whole.
_FEW_TURNS = 16
_CALL_COST = 50
_MIXER = 0x5851F42D4C957F2D


def _has_atomic(typed: Any, block: Any) -> bool:
    for expr in block.find_exprs("call"):
        if isinstance(signature := typed.calltypes[expr], Call):
            if any(_has_atomic(signature.callee, inner) for inner in signature.callee.form.blocks.values()):
                return True
        elif typed.typemap[expr.func.name].name.startswith("cuda.atomic."):
            return True
    return False


class Loops:
    """The loops of one function, each known by the label of its first block."""

    def __init__(self, code: "Code") -> None:
        self.code, builder = code, code.builder
        self.bodies = {header: loop.body for header, loop in control_flow(code.blocks).loops().items()}
        self.pays_each_turn: dict[int, Any] = {}
        if code.recording:
            self.callers_turn = code.thread["turn"] if code.caller else I64(0)
            self.turns = {header: cgutils.alloca_once_value(builder, I64(0)) for header in self.bodies}

    def _cost(self, header: int) -> int:
        blocks = [self.code.blocks[label] for label in self.bodies[header]]
        return sum(len(block.body) + _CALL_COST * len(self.code.callees(block)) for block in blocks)

    def _inner(self, header: int) -> list[int]:
        return [other for other in self.bodies if other != header and other in self.bodies[header]]

    def _spins(self, header: int) -> bool:
        """Whether it is a `while` loop around an atomic, which may be waiting for another thread."""
        typed, blocks = self.code.typed, self.code.blocks
        is_while = not any(blocks[header].find_exprs("iternext"))
        return is_while and any(_has_atomic(typed, blocks[label]) for label in self.bodies[header])

    def start_range(self, block: Any, kind: Any, iterator: Any) -> None:
        """Where `block` has made an iterator for the loop that follows it."""
        code, builder = self.code, self.code.builder
        header = block.terminator.target if isinstance(block.terminator, ir.Jump) else -1
        if code.recording or header not in self.bodies or not isinstance(kind, types.RangeIteratorType):
            return
        callees = [callee for label in self.bodies[header] for callee in code.callees(code.blocks[label])]
        inner, cost = self._inner(header), self._cost(header)
        if not any(code.blocks[header].find_exprs("iternext")) or any(map(code.program.has_loops, callees)):
            return
        if any(self._inner(deeper) for loop in inner for deeper in self._inner(loop)):
            return  # Four short loops, one inside the other, can be a long time.
        turns = builder.zext(builder.load(code.context.make_helper(builder, kind, iterator).count), I64)
        is_long = builder.icmp_unsigned(">", turns, I64(_FEW_TURNS if inner else _PREPAID // cost))
        if inner:  # Otherwise LLVM would make two copies of it all, to save very little.
            is_long = builder.or_(is_long, builder.not_(call(builder, "llvm.is.constant.i64", I1, turns)))
        self.pays_each_turn[header] = cgutils.alloca_once(builder, I1)
        builder.store(is_long, self.pays_each_turn[header])
        price = builder.select(is_long, I64(0), builder.mul(turns, I64(cost)))
        code.burn(price, builder.icmp_unsigned(">", turns, I64(_FEW_TURNS)))

    def enter(self, label: int) -> None:
        """At the start of each block."""
        code, builder = self.code, self.code.builder
        if label not in self.bodies:
            return
        if code.program.may_suspend and self._spins(label):
            code.program.facts.waits.add(Wait.OTHERS)
            code.thread.suspend(SPINNING)
        if code.recording:
            builder.store(builder.add(builder.load(self.turns[label]), I64(1)), self.turns[label])
            for inner in self._inner(label):
                builder.store(I64(0), self.turns[inner])
            code.burn(I64(1))
        elif label in self.pays_each_turn:
            with builder.if_then(builder.load(self.pays_each_turn[label])):
                code.burn(I64(self._cost(label)))
        else:
            code.burn(I64(self._cost(label)))

    def turn(self, label: int) -> Any:
        """A hash of the turns of every loop around a block, those of its callers too."""
        builder, mixed = self.code.builder, self.callers_turn
        for header, body in self.bodies.items():
            if label in body:
                mixed = builder.add(builder.mul(mixed, I64(_MIXER)), builder.load(self.turns[header]))
        return mixed
