"""Turning a typed function into LLVM code for one thread.

Functions follow numba's calling convention, with one change: exceptions go straight to Python, so the
parameter that would describe them points to the `Thread` instead.
"""

import inspect
from collections.abc import Sequence
from typing import Any

from llvmlite.ir import IntType
from numba import types
from numba.core.errors import NumbaError

from labkit.base.numba_internals import compiler as internals
from labkit.base.numba_internals.compiler import cgutils, ir
from labkit.base.numba_internals.functions import jit_option
from labkit.runtime.cpu import complaints, rejections
from labkit.runtime.cpu.accesses import checked
from labkit.runtime.cpu.builtins import BUILTINS, REGISTERS, printing, read_register
from labkit.runtime.cpu.complaints import Complaint
from labkit.runtime.cpu.inference import Typed, attribute_of, builtin_path, engine_function
from labkit.runtime.cpu.kinds import Call, Named, Native
from labkit.runtime.cpu.loops import Loops
from labkit.runtime.cpu.program import Program
from labkit.runtime.cpu.state import BYTES, FAILED, I1, I32, I64, Row, Site, Thread, call
from labkit.runtime.cpu.whole_arrays import log_whole_arrays

# How much stack a recursive device function may use. A worker thread may have as little as 512 KiB.
_RECURSION_BYTES = 256 * 1024
_INDEXED = types.Array | types.NumpyFlatType


def lower(program: Program, typed: Typed, caller: "Code | None" = None) -> Any:
    """The LLVM function for `typed`. Where the place of a call matters, each call gets its own."""
    if typed in program.being_lowered:
        return program.being_lowered[typed]
    by_call = caller and (
        program.recording or typed.cooperates or typed.returns_array or caller.typed.is_users > typed.is_users
    )
    key = (typed, caller.path) if caller and by_call else typed
    if key not in program.functions:
        program.functions[key] = Code(program, typed, caller if by_call else None).emit()
    return program.functions[key]


def call_lowered(context: Any, thread: Thread, function: Any, typed: Typed, values: Sequence[Any]) -> Any:
    """Call a function of `lower`'s. If it fails or suspends, so does the caller."""
    builder = thread.builder
    status, result = internals.call_with(context, builder, function, typed, thread.pointer, values)
    with builder.if_then(status.is_error, likely=False):
        builder.ret(status.code)
    return internals.returned_value(context, builder, typed.result, status, result)


class Code(internals.Lower):
    """One function's code. Builtins get it as their first argument."""

    def __init__(self, program: Program, typed: Typed, caller: "Code | None") -> None:
        self.program, self.typed, self.caller = program, typed, caller
        # The engine's own Python has bounded loops, and is no part of what a recording shows.
        self.is_engines = (typed.function.__module__ or "").startswith(__package__)
        self.recording = program.recording and not self.is_engines
        self.statement: Any = None
        self.label = 0
        self.accessing: tuple[Any, Any] | None = None
        super().__init__(program.context, program, internals.describe_function(typed), typed.form)

    def emit(self) -> Any:
        for reason, line in self.typed.rejections:
            self.program.reject(reason, self.typed.site(line))
        self.lower_normal_function(self.fndesc)
        del self.program.being_lowered[self.typed]
        # CUDA fuses multiplies and adds unless told not to. Its fast mode still has NaN and infinity.
        fast = jit_option(self.typed.source, "fastmath")
        internals.allow(self.function, ["contract", *["afn", "arcp", "nsz", "reassoc"] * bool(fast)])
        return self.function

    def pre_lower(self) -> None:
        super().pre_lower()
        self.builder.code = self
        self.function.linkage = "internal"
        self.program.being_lowered[self.typed] = self.function
        self.thread = Thread(self.builder, self.function.args[1])
        self.loops = Loops(self)

    # Where the code is.

    @property
    def path(self) -> tuple[int, ...]:
        """The statement, and the chain of calls that leads to it."""
        return (*(self.caller.path if self.caller else (id(self.typed),)), id(self.statement))

    @property
    def lines(self) -> tuple[Any, ...]:
        """Like `path`, but the same for all the copies that Python may make of a statement."""
        return (*(self.caller.lines if self.caller else ()), self.typed.function, self.loc.line)

    def own_site(self) -> Site:
        return self.typed.site(self.loc.line)

    def users_site(self) -> Site:
        return self.caller.users_site() if self.caller and not self.typed.is_users else self.own_site()

    def site(self) -> Site:
        return self.program.site(self.path, self.own_site() if self.recording else self.users_site())

    def callees(self, block: Any) -> list[Typed]:
        signatures = (self.typed.calltypes.get(expr) for expr in block.find_exprs("call"))
        return [signature.callee for signature in signatures if isinstance(signature, Call)]

    def assigned_name(self) -> str | None:
        """The variable that the statement's result ends up in, if it has one."""
        target = self.statement.target
        for statement in self.blocks[self.label].find_insts(ir.Assign):
            if target.is_temp and isinstance(statement.value, ir.Var) and statement.value.name == target.name:
                target = statement.target
        return None if target.is_temp else target.unversioned_name

    # What builtins can do.

    def cast(self, value: Any, source: Any, target: Any) -> Any:
        return self.context.cast(self.builder, value, source, target)

    def send(self, kind: str, detail: tuple[Any, ...], *values: Any) -> None:
        self.thread.stop_if(self.thread.send(self.program.message(kind, self.site(), detail), *values))

    def fail(self, kind: str, detail: tuple[Any, ...], *values: Any) -> None:
        self.thread.send(self.program.message(kind, self.site(), detail), *values)
        self.builder.ret(I32(FAILED))

    def burn(self, amount: Any, may_pause: Any = cgutils.true_bit) -> None:
        if not self.is_engines:
            self.thread.burn(amount, self.program.message("pause", self.site()), may_pause)

    def call_python(self, function: Any, kinds: Sequence[Any], values: Sequence[Any], result: Any) -> Any:
        """Call a part of the engine that is written in Python."""
        typed = engine_function(function, tuple(kinds))
        found = call_lowered(self.context, self.thread, lower(self.program, typed), typed, values)
        return self.cast(found, typed.result, result)

    def log(self, kind: Row, value: Any, memory: Any = None, size: int = 0, element: Any = None) -> None:
        if self.recording:
            builder, thread, site = self.builder, self.thread, self.site()
            number = builder.add(builder.mul(thread["block"], thread.block_size()), thread["rank"])
            row = [I64(int(kind)), I64(site.number), number, self.loops.turn(self.label), memory or I64(0)]
            row += [value, I64(size), element or I64(-1)]
            with builder.if_then(call(builder, "labkit.log", I1, thread["launch"], *row), likely=False):
                self.send("log_is_full", ())

    def log_access(self, kind: Row, element_type: Any, pointer: Any) -> None:
        if self.recording:
            size = self.context.get_abi_sizeof(self.context.get_data_type(element_type))
            memory, element = self.accessing or (None, None)
            self.log(kind, self.builder.ptrtoint(pointer, I64), memory, size, element)

    # numba's lowering, where the engine differs.

    def lower_block(self, block: Any) -> None:
        self.label = next(label for label, other in self.blocks.items() if other is block)
        self.pre_block(block)
        self.statement, self.loc = block, block.body[0].loc
        self.loops.enter(self.label)
        for self.statement in block.body:
            self.loc = self.statement.loc
            try:
                self.lower_inst(self.statement)
            except (NumbaError, NotImplementedError) as error:
                complaint = complaints.from_numba(error)
                complaint.site = complaint.site or self.users_site()
                raise complaint from error
        self.post_block(block)

    def lower_inst(self, statement: Any) -> None:
        if isinstance(statement, ir.Branch):
            taken = self._cast_var(statement.cond, types.boolean)
            self.log(Row.BRANCH, self.builder.zext(taken, I64))
        if reason := rejections.of_statement(self.typed, statement):
            self.program.reject(reason, self.users_site())
        super().lower_inst(statement)

    def lower_assign(self, kind: Any, statement: Any) -> Any:
        if isinstance(statement.value, ir.Global | ir.FreeVar):
            return self._constant(kind, statement.value.value)
        return super().lower_assign(kind, statement)

    def _constant(self, kind: Any, value: Any) -> Any:
        if (path := builtin_path(value)) in REGISTERS:
            return read_register(self, path)
        return self.context.get_constant_generic(self.builder, kind, value)

    def lower_expr(self, kind: Any, expr: Any) -> Any:
        signature = self.typed.calltypes.get(expr)
        if isinstance(signature, Native | Call) and signature.cooperates:
            self._settle_totals()
        if isinstance(signature, Native):
            return self.cast(self._builtin(signature, expr), signature.return_type, kind)
        if isinstance(signature, Call):
            return self.cast(self._call(signature, expr), signature.callee.result, kind)
        if expr.op == "getattr" and isinstance(owner := self.typeof(expr.value.name), Named | types.Module):
            return self._constant(kind, attribute_of(owner, expr.attr))
        if self.recording:
            log_whole_arrays(self, expr, kind)
        value = super().lower_expr(kind, expr)
        if expr.op == "getiter":
            self.loops.start_range(self.blocks[self.label], kind, value)
        return value

    def _settle_totals(self) -> None:
        """Hide where each running total came from. LLVM would keep its terms over a wait, and add again."""
        builder, body, nothing = self.builder, self.blocks[self.label].body, BYTES(None)
        position = next(number for number, statement in enumerate(body) if statement is self.statement)
        for name in sorted(internals.live_variables(self.typed.form, self.label, position)):
            is_reassigned = "." in name and not name.startswith("$")
            if is_reassigned and isinstance(kind := self.typeof(name), types.Integer | types.Float):
                value, bits = self.loadvar(name), IntType(kind.bitwidth)
                hide = f"llvm.annotation.{bits}.p0"
                hidden = call(builder, hide, bits, builder.bitcast(value, bits), nothing, nothing, I32(0))
                self.storevar(builder.bitcast(hidden, value.type), name)

    def operands(self, expr: Any) -> list[Any]:
        if expr.op != "call":
            return [expr.value] if expr.op == "unary" else [expr.lhs, expr.rhs]
        given = internals.positional_arguments(expr, self.typed.typemap)
        if not expr.kws:
            return given
        typer = BUILTINS[self.typeof(expr.func.name).name]
        return list(inspect.signature(typer).bind(*given, **dict(expr.kws)).args)

    def _builtin(self, signature: Native, expr: Any) -> Any:
        if signature.rejected:
            self.program.reject(signature.rejected, self.users_site())
        values = map(self._cast_var, self.operands(expr), signature.args)
        return signature.generate(self, *values) or self.context.get_dummy_value()

    def _call(self, signature: Call, expr: Any) -> Any:
        callee, builder = signature.callee, self.builder
        values = self.fold_call_args(None, signature, list(expr.args), expr.vararg, expr.kws)
        if callee in self.program.being_lowered:
            if callee.cooperates:
                raise Complaint(
                    "On the CPU, a recursive function cannot use barriers, warps or shared memory."
                )
            depth = builder.ptrtoint(call(builder, "llvm.frameaddress.p0", BYTES, I32(0)), I64)
            used = builder.sub(self.thread["stack_top"], depth)
            with builder.if_then(builder.icmp_signed(">", used, I64(_RECURSION_BYTES)), likely=False):
                self.fail(
                    "raised", (RecursionError, (f"{callee.function.__name__} calls itself too deeply.",))
                )
            self.burn(I64(1 if self.recording else sum(1 for _ in callee.statements())))
        if self.recording:
            self.thread["turn"] = self.loops.turn(self.label)
        return call_lowered(self.context, self.thread, lower(self.program, callee, self), callee, values)

    def _access(self, action: str, array: Any, index: Any, signature: Any, result: Any, perform: Any) -> Any:
        kinds = signature.args[:2]
        if not isinstance(kinds[0], _INDEXED) or isinstance(kinds[1], types.StringLiteral):
            return perform()
        values = self._cast_var(array, kinds[0]), self._cast_var(index, kinds[1])
        return checked(self, action, internals.variable_name(array), kinds, values, result, perform)

    def lower_getitem(self, kind: Any, expr: Any, array: Any, index: Any, signature: Any) -> Any:
        load = super().lower_getitem
        return self._access(
            "load", array, index, signature, kind, lambda: load(kind, expr, array, index, signature)
        )

    def lower_setitem(self, array: Any, index: Any, value: Any, signature: Any) -> None:
        store = super().lower_setitem
        self._access(
            "store", array, index, signature, types.none, lambda: store(array, index, value, signature)
        )

    def lower_print(self, statement: Any) -> None:
        given = internals.positional_arguments(statement, self.typed.typemap)
        kinds = self.typed.calltypes[statement].args
        kinds = [
            types.literal(text) if isinstance(text := statement.consts.get(n), str) else kind
            for n, kind in enumerate(kinds)
        ]
        values = [
            None if isinstance(kind, types.StringLiteral) else self._cast_var(item, kind)
            for item, kind in zip(given, kinds, strict=True)
        ]
        printing.emit(self, kinds, values)
