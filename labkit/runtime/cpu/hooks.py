"""The code that a recording adds to a kernel, to log what each thread does. `recording` reads the log."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from llvmlite.ir import ArrayType, Constant, Function, IRBuilder, Value
from numba import types

from labkit.base.explaining import is_users_file
from labkit.base.numba_internals.compiler import CPUContext, array_value, cgutils, ir
from labkit.runtime.cpu.emitter import Action, Emitter, Indexing
from labkit.runtime.cpu.kinds import DeviceCall
from labkit.runtime.cpu.state import (
    BYTES,
    I1,
    I8,
    I64,
    MASK,
    MET,
    WORDS,
    Control,
    Thread,
    Wait,
    call,
    declare,
    word,
)
from labkit.runtime.cpu.whole_arrays import whole_array_accesses

# A row of the log is (probe, thread, iteration, first, second, address, data, data). The probe is the number
# of a message, whose kind says what the rest means. The data are up to 16 bytes from the address.
ROW_WORDS, DATA_BYTES = 8, 16
# An array's unused `parent` field numbers the memory that it is a view of, and numba copies the field into
# each view. 0 is memory that is not followed; this is a view out of range.
_MISSING = -1
_REAL = types.Integer | types.Float
_HASH_MULTIPLIER = 0x5851F42D4C957F2D


def with_memory_number(
    context: CPUContext, builder: IRBuilder, kind: types.Array, value: Value, number: int
) -> Value:
    array = context.make_array(kind)(context, builder, value)
    array.parent = builder.inttoptr(I64(number), array.parent.type)
    return array_value(array)


def _append_row(code: Emitter) -> Function:
    """The function that appends a row to the log. It returns true if Python then stops the run."""
    function = declare(code.builder, "labkit.log", I1, BYTES, I64, I64, I64, I64, BYTES, I64)
    if function.is_declaration:
        function.attributes.add("noinline")
        builder = IRBuilder(function.append_basic_block())
        registers, probe, *details, source, size = function.args
        thread = Thread(builder, registers)
        number = builder.add(builder.mul(thread["block"], thread.block_size()), thread["rank"])
        count, log = thread.setting(Control.logged), builder.inttoptr(thread.setting(Control.log), WORDS)
        row = word(builder, log, builder.mul(count, I64(ROW_WORDS)))
        for position, value in enumerate([probe, number, *details, builder.ptrtoint(source, I64)]):
            builder.store(value, word(builder, row, position))
        cgutils.raw_memcpy(builder, word(builder, row, ROW_WORDS - DATA_BYTES // 8), source, size, 1)
        builder.store(count := builder.add(count, I64(1)), word(builder, thread["launch"], Control.logged))
        with builder.if_then(builder.icmp_signed("==", count, thread.setting(Control.log_rows))):
            builder.ret(thread.send(code.unit.message("log_is_full", code.typed.site(None))))
        builder.ret(cgutils.false_bit)
    return function


def _dtype(kind: types.Type) -> np.dtype | None:
    return np.dtype(str(types.unliteral(kind))) if isinstance(kind, types.Number | types.Boolean) else None


def _is_the_compilers(statement: ir.Stmt) -> bool:
    """Whether the source has nothing for it: a copy that stands for a phi node, or the None of a return."""
    value = statement.value if isinstance(statement, ir.Assign) else None
    if isinstance(value, ir.Var):
        return statement.target.is_temp or value.unversioned_name == statement.target.unversioned_name
    if isinstance(value, ir.Expr):
        return value.op in ("null", "undef", "cast")
    return isinstance(statement, ir.Del) or (isinstance(value, ir.Const) and value.value is None)


class RecordingHooks:
    """The hooks of one function."""

    def __init__(self, code: Emitter) -> None:
        self.code, self.builder, self.loops = code, code.builder, code.typed.loops
        self.callers_iteration = code.thread["iteration"] if code.caller else I64(0)
        self.counters = {header: cgutils.alloca_once_value(self.builder, I64(0)) for header in self.loops}
        # While an indexing expression is lowered: the number of its memory, and its row-major element.
        self.indexed = I64(0), I64(-1)
        # Lines and variables are logged in the user's functions. A library's show only in its own kernels.
        is_under_user = (
            code.caller and not code.typed.is_users and is_users_file(code.caller.users_site().filename)
        )
        self.shows_steps = not (is_under_user or code.typed.is_engines)
        self.lines_with_work = {
            statement.loc.line
            for statement in code.typed.statements()
            if not (_is_the_compilers(statement) or isinstance(statement, ir.Jump | ir.Return))
        }
        self.logged_line: int | None = None

    def _iteration(self) -> Value:
        """A hash of the counters of every loop around the statement, those of its callers too."""
        builder, mixed = self.builder, self.callers_iteration
        for header, counter in self.counters.items():
            if self.code.label in self.loops[header]:
                mixed = builder.add(builder.mul(mixed, I64(_HASH_MULTIPLIER)), builder.load(counter))
        return mixed

    def _log(
        self, kind: str, detail: tuple = (), *words: Value, source: Value | None = None, size: int = 0
    ) -> None:
        code, builder = self.code, self.builder
        probe, details = I64(code.unit.message(kind, code.site(), detail)), (*words, I64(0), I64(0))[:2]
        row = [probe, self._iteration(), *details, builder.bitcast(source or BYTES(None), BYTES), I64(size)]
        code.thread.stop_if(builder.call(_append_row(code), [code.thread.address, *row]))

    def _log_line(self) -> None:
        self.logged_line = self.code.loc.line
        is_entry = isinstance(getattr(self.code.statement, "value", None), ir.Arg)
        if self.shows_steps and (self.code.caller or not is_entry):
            self._log("line", (self.code.lines[1:-2:2], is_entry))

    def _log_variable(self, name: str, kind: types.Type, value: Value, position: int | None = None) -> None:
        is_tuple = isinstance(kind, types.BaseTuple) and position is None
        if is_tuple and all(_dtype(item) is not None for item in kind):
            for position, item in enumerate(cgutils.unpack_tuple(self.builder, value, len(kind))):
                self._log_variable(name, kind[position], item, position)
        elif (dtype := _dtype(kind)) is not None:
            data = self.code.context.get_value_as_data(self.builder, kind, value)
            source = cgutils.alloca_once_value(self.builder, data)
            self._log("variable", (dtype, name, position), source=source, size=dtype.itemsize)

    def _log_if_not_finite(self, kind: types.Type, value: Value, operands: Sequence[ir.Var]) -> None:
        """If `value` is a NaN that no operand was, or an infinity that came of finite numbers."""
        code, builder = self.code, self.builder
        kinds = [code.typeof(operand.name) for operand in operands]
        if not (isinstance(kind, types.Float) and kinds and all(isinstance(k, _REAL) for k in kinds)):
            return

        def test(comparison: str, *numbers: Value) -> Value:
            sizes = [call(builder, "llvm.fabs.f64", x.type, x) for x in numbers]
            return functools.reduce(
                builder.or_, [builder.fcmp_ordered(comparison, x, x.type(math.inf)) for x in sizes]
            )

        result = code.cast(value, kind, types.float64)
        with builder.if_then(builder.not_(test("<", result)), likely=False):
            given = [
                code.cast(code.loadvar(x.name), k, types.float64)
                for x, k in zip(operands, kinds, strict=True)
            ]
            is_old = builder.or_(test("uno", *given), builder.and_(test("==", result), test("==", *given)))
            with builder.if_then(builder.not_(is_old)):
                source = cgutils.alloca_once_value(builder, cgutils.pack_array(builder, given[:2]))
                bits = builder.bitcast(result, I64)
                self._log("not finite", (len(given), str(kind)), bits, source=source, size=8 * len(given[:2]))

    # From `lowering`.

    def enter_block(self) -> None:
        builder, label, self.logged_line = self.builder, self.code.label, None
        for header in self.loops.get(label, set()) & self.loops.keys():  # This loop, and those inside it.
            count = builder.add(builder.load(self.counters[label]), I64(1)) if header == label else I64(0)
            builder.store(count, self.counters[header])

    def before(self, statement: ir.Stmt) -> None:
        code, line = self.code, statement.loc.line
        is_jump = isinstance(statement, ir.Jump | ir.Return)
        # A line that only jumps, such as `break` or `return`, is still a step.
        is_step = line not in self.lines_with_work if is_jump else not _is_the_compilers(statement)
        if is_step and line != self.logged_line:
            self._log_line()
        if isinstance(statement, ir.Branch):
            taken = code.cast(
                code.loadvar(statement.cond.name), code.typeof(statement.cond.name), types.boolean
            )
            self._log("branch", (), self.builder.zext(taken, I64))
        elif isinstance(statement, ir.Return) and not code.caller:
            self._log("exit")
        elif isinstance(statement, ir.Assign) and isinstance(statement.value, ir.Expr):
            if isinstance(code.typed.calltypes.get(statement.value), DeviceCall):
                code.thread["iteration"] = self._iteration()
            self._log_whole_arrays(statement, "load")

    def after(self, statement: ir.Stmt) -> None:
        code = self.code
        if isinstance(statement, ir.SetItem | ir.StaticSetItem):
            kind = getattr(code.typeof(statement.target.name), "dtype", None)
            given = code.typeof(statement.value.name)
            if isinstance(kind, types.Float) and isinstance(given, _REAL) and kind != given:
                stored = code.cast(code.loadvar(statement.value.name), given, kind)
                self._log_if_not_finite(kind, stored, [statement.value])
        if not isinstance(statement, ir.Assign) or _is_the_compilers(statement):
            return
        target, expr = statement.target, statement.value
        kind, value = code.typeof(target.name), functools.partial(code.loadvar, target.name)
        if isinstance(expr, ir.Expr):
            self._log_whole_arrays(statement, "store")
            if isinstance(signature := code.typed.calltypes.get(expr), DeviceCall):
                self._log_line()  # Back in the caller.
            elif expr.op in ("binop", "inplace_binop"):
                self._log_if_not_finite(kind, value(), [expr.lhs, expr.rhs])
            elif expr.op == "call" and not getattr(signature, "cooperates", False):
                self._log_if_not_finite(kind, value(), expr.args)
        if self.shows_steps and not target.is_temp:
            self._log_variable(target.unversioned_name, kind, value())

    def _log_whole_arrays(self, statement: ir.Assign, action: Action) -> None:
        result = self.code.typeof(statement.target.name)
        for element, pointer in whole_array_accesses(self.code, statement.value, result, action):
            self.accessed(action, element, pointer)

    # The `Hooks` of everything else.

    def accessed(self, action: Action, element: types.Type, pointer: Value) -> None:
        size = self.code.itemsize(element)
        self._log(action, (_dtype(element), size), *self.indexed, source=pointer, size=min(size, DATA_BYTES))

    def allocated(self, kind: types.Array, array: Value, number: int) -> Value:
        self._log("allocate", (), I64(number), source=self.code.array(kind, array).data)
        return with_memory_number(self.code.context, self.builder, kind, array, number)

    def waited(self, kind: Wait) -> None:
        met, mask = (self.builder.load(word(self.builder, self.code.thread["slot"], f)) for f in (MET, MASK))
        self._log("wait", (kind, self.code.lines[1]), met, mask)

    def shuffled(self, present: Value, lane: Value, word: Value) -> Value:
        """Python chooses what a lane that is absent gives."""
        with self.builder.if_then(self.builder.not_(present), likely=False):
            self.code.send("absent_lane", (), lane)
        return self.builder.select(present, word, self.code.thread.setting(Control.values))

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
        if isinstance(kind, types.Array):
            return with_memory_number(context, builder, kind, zero, _MISSING)
        return zero
