"""What a loop does besides its work: it burns fuel, so that Ctrl-C is heard, and yields if it spins."""

from llvmlite.ir import Value
from numba import types

from labkit.base.numba_internals.compiler import cgutils, ir
from labkit.runtime.cpu.emitter import Emitter
from labkit.runtime.cpu.kinds import DeviceCall, Typed
from labkit.runtime.cpu.rewriting import NEVER_WRAPS
from labkit.runtime.cpu.state import FUEL, I1, I32, I64, SPINNING, call

# A range loop that costs no more than this pays in advance, so its body stays as LLVM can best optimise it.
_PREPAID = FUEL // 256
# One of at most this many iterations does not even look at the fuel, and so can be unrolled whole.
_FEW_TRIPS = 16
_CALL_COST = 50


def _has_atomic(typed: Typed, block: ir.Block) -> bool:
    for expr in block.find_exprs("call"):
        if isinstance(signature := typed.calltypes[expr], DeviceCall):
            if any(_has_atomic(signature.callee, inner) for inner in signature.callee.form.blocks.values()):
                return True
        elif typed.typemap[expr.func.name].name.startswith(("cuda.atomic.", "cuda.threadfence")):
            return True
    return False


class LoopEmitter:
    """The loops of one function, each known by the label of its first block."""

    def __init__(self, code: Emitter) -> None:
        self.code, self.blocks, self.bodies = code, code.typed.form.blocks, code.typed.loops
        self.pays_per_iteration: dict[int, Value] = {}
        # Those whose ranges have a step and that `next_in_range` counts, with their iterators' types.
        self.strided: dict[int, types.Type] = {}

    def _cost(self, header: int) -> int:
        blocks = [self.blocks[label] for label in self.bodies[header]]
        return sum(len(block.body) + _CALL_COST * len(self.code.typed.callees(block)) for block in blocks)

    def _inner(self, header: int) -> list[int]:
        return [other for other in self.bodies if other != header and other in self.bodies[header]]

    def _spins(self, header: int) -> bool:
        """Whether it is a `while` loop around an atomic or a fence, which may wait for another thread."""
        typed, blocks = self.code.typed, self.blocks
        is_while = not any(blocks[header].find_exprs("iternext"))
        return is_while and any(_has_atomic(typed, blocks[label]) for label in self.bodies[header])

    def start_range(self, block: ir.Block, expr: ir.Expr, kind: types.Type, iterator: Value) -> None:
        """Where `block` has made an iterator for the loop that follows it."""
        code, builder = self.code, self.code.builder
        header = block.terminator.target if isinstance(block.terminator, ir.Jump) else -1
        if code.hooks or header not in self.bodies or not isinstance(kind, types.RangeIteratorType):
            return
        if code.unit.widening:
            self._start_strided(block, expr, header, kind, iterator)
            return
        callees = (
            callee for label in self.bodies[header] for callee in code.typed.callees(self.blocks[label])
        )
        inner, cost = self._inner(header), self._cost(header)
        if not any(self.blocks[header].find_exprs("iternext")) or any(each.has_loops for each in callees):
            return
        if any(self._inner(deeper) for loop in inner for deeper in self._inner(loop)):
            return  # Four short loops, one inside the other, can be a long time.
        trips = builder.zext(builder.load(code.context.make_helper(builder, kind, iterator).count), I64)
        is_long = builder.icmp_unsigned(">", trips, I64(_FEW_TRIPS if inner else _PREPAID // cost))
        if inner:  # Otherwise LLVM would make two copies of it all, to save very little.
            is_long = builder.or_(is_long, builder.not_(call(builder, "llvm.is.constant.i64", I1, trips)))
        self.pays_per_iteration[header] = cgutils.alloca_once(builder, I1)
        builder.store(is_long, self.pays_per_iteration[header])
        price = builder.select(is_long, I64(0), builder.mul(trips, I64(cost)))
        code.burn(price, builder.icmp_unsigned(">", trips, I64(_FEW_TRIPS)))

    def _start_strided(
        self, block: ir.Block, expr: ir.Expr, header: int, kind: types.Type, iterator: Value
    ) -> None:
        """numba counts a range's trips by a division. In `range(i, n, stride)` that would take a vector."""
        code, builder = self.code, self.code.builder
        made = block.find_variable_assignment(expr.value.name)
        has_step = made and getattr(made.value, "op", None) == "call" and len(made.value.args) == 3
        if has_step and any(self.blocks[header].find_exprs("iternext")):
            state = code.context.make_helper(builder, kind, iterator)
            start, zero = builder.load(state.iter), state.step.type(0)
            up, down = (builder.icmp_signed(comparison, start, state.stop) for comparison in "<>")
            goes_on = builder.select(builder.icmp_signed(">", state.step, zero), up, down)
            builder.store(builder.zext(goes_on, zero.type), state.count)
            self.strided[header] = kind

    def next_in_range(self, result: types.Type, iterator: Value) -> Value:
        """The iterator's `count` only says whether there is another value."""
        code, builder = self.code, self.code.builder
        state = code.context.make_helper(builder, self.strided[code.label], iterator)
        value, step = builder.load(state.iter), state.step
        is_valid = cgutils.is_not_null(builder, builder.load(state.count))
        # Distances, not the next value, which may overflow.
        up = builder.icmp_unsigned(">", builder.sub(state.stop, value), step)
        down = builder.icmp_unsigned(">", builder.sub(value, state.stop), builder.neg(step))
        goes_on = builder.select(builder.icmp_signed(">", step, step.type(0)), up, down)
        builder.store(builder.zext(goes_on, step.type), state.count)
        flags = ["nsw"] if self.strided[code.label].yield_type.signed else []
        builder.store(builder.add(value, step, NEVER_WRAPS, flags=flags), state.iter)
        return cgutils.make_anonymous_struct(builder, [value, is_valid], code.context.get_value_type(result))

    def enter(self, label: int) -> None:
        """At the start of each block."""
        code, builder = self.code, self.code.builder
        if label not in self.bodies:
            return
        if code.unit.may_suspend and self._spins(label):
            code.wait(SPINNING, I64(0), I32(-1), I32(0))
        if code.unit.widening:
            return  # A warp burns fuel for all its threads.
        if code.hooks:
            code.burn(I64(1))
        elif label in self.pays_per_iteration:
            with builder.if_then(builder.load(self.pays_per_iteration[label])):
                code.burn(I64(self._cost(label)))
        else:
            code.burn(I64(self._cost(label)))
