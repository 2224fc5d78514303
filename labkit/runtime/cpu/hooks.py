"""The code that a recording adds to a kernel, to log what each thread does. `recording` reads the log."""

import functools
from collections.abc import Callable
from enum import IntEnum

from llvmlite.ir import ArrayType, Constant, Function, IRBuilder, Value
from numba import types

from labkit.base.numba_internals.compiler import CPUContext, array_value, cgutils, ir
from labkit.runtime.cpu.emitter import Action, Emitter, Indexing
from labkit.runtime.cpu.state import BYTES, I1, I8, I64, MET, WORDS, Launch, Wait, declare, word
from labkit.runtime.cpu.whole_arrays import whole_array_accesses


class Row(IntEnum):
    """The kinds of row in the log: (kind, site, thread, iteration, memory, value, size, element)."""

    LOAD = 0
    STORE = 1
    ATOMIC = 2
    ALLOCATE = 3
    WAIT = 4
    BRANCH = 5


ROW_WORDS = 8
# An array's unused `parent` field numbers the memory that it is a view of, and numba copies the field into
# each view. 0 is memory that is not followed; this is a view out of range.
_MISSING = -1
_HASH_MULTIPLIER = 0x5851F42D4C957F2D


def with_memory_number(
    context: CPUContext, builder: IRBuilder, kind: types.Array, value: Value, number: int
) -> Value:
    array = context.make_array(kind)(context, builder, value)
    array.parent = builder.inttoptr(I64(number), array.parent.type)
    return array_value(array)


def _append_row(caller: IRBuilder) -> Function:
    """The function that appends a row to the log, and says whether that filled it."""
    function = declare(caller, "labkit.log", I1, WORDS, *[I64] * ROW_WORDS)
    if function.is_declaration:
        function.attributes.add("noinline")
        builder, (launch, *row) = IRBuilder(function.append_basic_block()), function.args
        log, room, count = (
            builder.load(word(builder, launch, f)) for f in (Launch.log, Launch.log_rows, Launch.logged)
        )
        start = word(builder, builder.inttoptr(log, WORDS), builder.mul(count, I64(ROW_WORDS)))
        for position, value in enumerate(row):
            builder.store(value, word(builder, start, position))
        builder.store(count := builder.add(count, I64(1)), word(builder, launch, Launch.logged))
        builder.ret(builder.icmp_signed("==", count, room))
    return function


class RecordingHooks:
    """The hooks of one function."""

    def __init__(self, code: Emitter) -> None:
        self.code, self.builder, self.loops = code, code.builder, code.typed.loops
        self.callers_iteration = code.thread["iteration"] if code.caller else I64(0)
        self.counters = {header: cgutils.alloca_once_value(self.builder, I64(0)) for header in self.loops}
        # While an indexing expression is lowered: the number of its memory, and its row-major element.
        self.indexed = I64(0), I64(-1)

    def _iteration(self) -> Value:
        """A hash of the counters of every loop around the statement, those of its callers too."""
        builder, mixed = self.builder, self.callers_iteration
        for header, counter in self.counters.items():
            if self.code.label in self.loops[header]:
                mixed = builder.add(builder.mul(mixed, I64(_HASH_MULTIPLIER)), builder.load(counter))
        return mixed

    def _log(
        self,
        kind: Row,
        value: Value,
        memory: Value | None = None,
        size: int = 0,
        element: Value | None = None,
    ) -> None:
        builder, thread = self.builder, self.code.thread
        number = builder.add(builder.mul(thread["block"], thread.block_size()), thread["rank"])
        row = [I64(int(kind)), I64(self.code.site().number), number, self._iteration(), memory or I64(0)]
        row += [value, I64(size), element or I64(-1)]
        with builder.if_then(builder.call(_append_row(builder), [thread["launch"], *row]), likely=False):
            self.code.send("log_is_full", ())

    # From `lowering`.

    def enter_block(self) -> None:
        builder, label = self.builder, self.code.label
        for header in self.loops.get(label, set()) & self.loops.keys():  # This loop, and those inside it.
            count = builder.add(builder.load(self.counters[label]), I64(1)) if header == label else I64(0)
            builder.store(count, self.counters[header])

    def branch(self, taken: Value) -> None:
        self._log(Row.BRANCH, self.builder.zext(taken, I64))

    def before_call(self) -> None:
        self.code.thread["iteration"] = self._iteration()

    def before_expression(self, expr: ir.Expr, result: types.Type) -> None:
        for access in whole_array_accesses(self.code, expr, result):
            self.accessed(*access)

    # The `Hooks` of everything else.

    def accessed(self, action: Action, element: types.Type, pointer: Value) -> None:
        memory, position = self.indexed
        address = self.builder.ptrtoint(pointer, I64)
        self._log(Row[action.upper()], address, memory, self.code.itemsize(element), position)

    def allocated(self, kind: types.Array, array: Value, number: int) -> Value:
        self._log(Row.ALLOCATE, self.builder.ptrtoint(self.code.array(kind, array).data, I64), I64(number))
        return with_memory_number(self.code.context, self.builder, kind, array, number)

    def waited(self, kind: Wait) -> None:
        self._log(
            Row.WAIT, self.builder.load(word(self.builder, self.code.thread["slot"], MET)), size=kind.value
        )

    def index(self, indexing: Indexing, result: types.Type, perform: Callable[[], Value]) -> Value:
        """Report a bad index and go on. An access out of range is skipped."""
        code, builder, (action, name, array, shape, is_flat, axes) = self.code, self.builder, indexing
        memory, is_view = builder.ptrtoint(array.parent, I64), isinstance(result, types.Array)
        outside = functools.reduce(builder.or_, [axis.outside for axis in axes], cgutils.false_bit)
        wraps = [builder.icmp_signed("!=", axis.given, axis.wrapped) for axis in axes]
        present = builder.icmp_signed("!=", memory, I64(_MISSING))
        with builder.if_then(builder.and_(present, functools.reduce(builder.or_, wraps, outside))):
            strides = (
                [array.itemsize] if is_flat else cgutils.unpack_tuple(builder, array.strides, len(shape))
            )
            code.send(
                "bad_index",
                ("view" if is_view else action, name, [axis.number for axis in axes], len(shape)),
                *(memory, builder.ptrtoint(array.data, I64), builder.zext(outside, I64)),
                *(*shape, *strides, *(axis.given for axis in axes)),
            )
        element = builder.ptrtoint(array.meminfo, I64)
        for axis in axes:
            element = builder.add(builder.mul(element, axis.size), axis.wrapped)
        place = cgutils.alloca_once_value(builder, self._skipped(result))
        with builder.if_then(builder.and_(present, builder.not_(outside))):
            outer, self.indexed = self.indexed, (memory, element)
            found = perform()
            self.indexed = outer
            if is_view:  # A row of a broadcast array keeps its position, which its address cannot tell.
                view = code.array(result, found)
                view.meminfo = builder.inttoptr(element, view.meminfo.type)
                found = array_value(view)
            if result != types.none:
                builder.store(found, place)
        return builder.load(place)

    def _skipped(self, kind: types.Type) -> Value:
        """What a skipped access gives: zero, an empty view, or a record that belongs to no array."""
        context, builder = self.code.context, self.builder
        if isinstance(kind, types.Record):
            spare = cgutils.alloca_once_value(builder, Constant(ArrayType(I8, kind.size), None))
            spare.align = 16
            return builder.bitcast(builder.bitcast(spare, BYTES), context.get_value_type(kind))
        zero = context.get_constant_null(kind)
        return (
            with_memory_number(context, builder, kind, zero, _MISSING)
            if isinstance(kind, types.Array)
            else zero
        )
