"""Turning a typed function into LLVM code for one thread.

Functions follow numba's calling convention, with one change: exceptions go straight to Python, so the
parameter that would describe them points to the `Thread` instead.
"""

import inspect
from collections.abc import Callable, Sequence

from llvmlite.ir import Function, IntType, Value
from numba import types

from labkit.base.numba_internals import compiler as internals
from labkit.base.numba_internals.compiler import CPUContext, NumbaError, Signature, ir
from labkit.base.numba_internals.functions import jit_option
from labkit.runtime.cpu import complaints, rejections
from labkit.runtime.cpu.accesses import checked
from labkit.runtime.cpu.builtins import BUILTINS, REGISTERS, printing, read_register
from labkit.runtime.cpu.complaints import Complaint
from labkit.runtime.cpu.emitter import Action, Emitter
from labkit.runtime.cpu.hooks import RecordingHooks
from labkit.runtime.cpu.inference import attribute_of, builtin_path, engine_function
from labkit.runtime.cpu.kinds import DeviceCall, Named, Native, Typed
from labkit.runtime.cpu.loops import LoopEmitter
from labkit.runtime.cpu.recursion import called_by_a_lane
from labkit.runtime.cpu.rewriting import fuse, let_integers_wrap, mark_wraparounds
from labkit.runtime.cpu.state import BYTES, I32, I64, Site, Thread, call
from labkit.runtime.cpu.unit import CompilationUnit

# How much stack a recursive device function may use. A worker thread may have as little as 512 KiB.
_RECURSION_BYTES = 256 * 1024
_INDEXED = types.Array | types.NumpyFlatType


def lower(unit: CompilationUnit, typed: Typed, caller: Emitter | None = None) -> Function:
    """The LLVM function for `typed`. Where the place of a call matters, each call gets its own."""
    if typed in unit.being_lowered:
        return unit.being_lowered[typed]
    by_call = caller and (
        unit.recording or typed.cooperates or typed.returns_array or caller.typed.is_users > typed.is_users
    )
    key = (typed, caller.path) if caller and by_call else typed
    if key not in unit.functions:
        unit.functions[key] = Lowering(unit, typed, caller if by_call else None).emit()
    return unit.functions[key]


def call_lowered(
    context: CPUContext, thread: Thread, function: Function, typed: Typed, values: Sequence[Value]
) -> Value:
    """Call a function of `lower`'s. If it fails or suspends, so does the caller."""
    builder = thread.builder
    code, failed, result = internals.call_with(
        context, builder, function, typed.args, typed.result, thread.pointer, values
    )
    with builder.if_then(failed, likely=False):
        builder.ret(code)
    return result


class Lowering(internals.Lower, Emitter):
    """numba's lowering, where the engine differs."""

    hooks: RecordingHooks | None

    def __init__(self, unit: CompilationUnit, typed: Typed, caller: Emitter | None) -> None:
        self.unit, self.typed, self.caller = unit, typed, caller
        super().__init__(
            unit.context,
            unit,
            internals.describe_function(typed.form, typed.typemap, typed.result, typed.calltypes),
            typed.form,
        )

    def emit(self) -> Function:
        for reason, line in self.typed.rejections:
            self.unit.reject(reason, self.typed.site(line))
        self.lower_normal_function(self.fndesc)
        del self.unit.being_lowered[self.typed]
        fuse(self.function, is_fast=bool(jit_option(self.typed.source, "fastmath")))
        if self.unit.widening:
            mark_wraparounds(self.function)
        let_integers_wrap(self.function)
        return self.function

    def pre_lower(self) -> None:
        super().pre_lower()
        self.builder.emitter = self
        self.function.linkage = "internal"
        self.unit.being_lowered[self.typed] = self.function
        self.thread = Thread(self.builder, self.function.args[1])
        self.loops = LoopEmitter(self)
        # Of the engine's own Python, only what stands in for a call in the kernel is recorded.
        is_recorded = self.caller.hooks if self.caller else self.unit.recording and not self.typed.is_engines
        self.hooks = RecordingHooks(self) if is_recorded else None

    def own_site(self) -> Site:
        return self.caller.own_site() if self.caller and self.typed.is_engines else super().own_site()

    def call_python(
        self, function: Callable, kinds: Sequence[types.Type], values: Sequence[Value], result: types.Type
    ) -> Value:
        typed = engine_function(function, tuple(kinds))
        found = call_lowered(self.context, self.thread, lower(self.unit, typed), typed, values)
        return self.cast(found, typed.result, result)

    def lower_block(self, block: ir.Block) -> None:
        self.label = next(label for label, other in self.blocks.items() if other is block)
        self.pre_block(block)
        self.statement, self.loc = block, block.body[0].loc
        self.mark_line()
        if self.hooks:
            self.hooks.enter_block()
        self.loops.enter(self.label)
        for self.statement in block.body:
            self.loc = self.statement.loc
            self.mark_line()
            try:
                self.lower_inst(self.statement)
            except (NumbaError, NotImplementedError) as error:
                complaint = complaints.from_numba(error)
                complaint.site = complaint.site or self.users_site()
                raise complaint from error
        self.post_block(block)

    def lower_inst(self, statement: ir.Stmt) -> None:
        if reason := rejections.of_statement(self.typed, statement):
            self.unit.reject(reason, self.users_site())
        if self.hooks:
            self.hooks.before(statement)
        super().lower_inst(statement)
        if self.hooks:
            self.hooks.after(statement)

    def lower_assign(self, kind: types.Type, statement: ir.Assign) -> Value:
        if isinstance(statement.value, ir.Global | ir.FreeVar):
            return self._constant(kind, statement.value.value)
        return super().lower_assign(kind, statement)

    def _constant(self, kind: types.Type, value: object) -> Value:
        if (path := builtin_path(value)) in REGISTERS:
            return read_register(self, path)
        return self.context.get_constant_generic(self.builder, kind, value)

    def lower_expr(self, kind: types.Type, expr: ir.Expr) -> Value:
        signature = self.typed.calltypes.get(expr)
        if isinstance(signature, Native | DeviceCall) and signature.cooperates and not self.unit.widening:
            self._prevent_rematerialisation()
        if isinstance(signature, Native):
            return self.cast(self._builtin(signature, expr), signature.return_type, kind)
        if isinstance(signature, DeviceCall):
            return self.cast(self._call(signature, expr), signature.callee.result, kind)
        if expr.op == "getattr" and isinstance(owner := self.typeof(expr.value.name), Named | types.Module):
            return self._constant(kind, attribute_of(owner, expr.attr))
        if expr.op == "iternext" and self.label in self.loops.strided:
            return self.loops.next_in_range(kind, self.loadvar(expr.value.name))
        value = super().lower_expr(kind, expr)
        if expr.op == "getiter":
            self.loops.start_range(self.blocks[self.label], expr, kind, value)
        return value

    def _prevent_rematerialisation(self) -> None:
        """Make each live accumulator opaque to LLVM, before the thread suspends.

        Otherwise LLVM spills all its operands to the coroutine's frame, and recomputes it after the barrier.
        """
        builder, body, nothing = self.builder, self.blocks[self.label].body, BYTES(None)
        position = next(number for number, statement in enumerate(body) if statement is self.statement)
        for name in sorted(internals.live_variables(self.typed.form, self.label, position)):
            is_reassigned = "." in name and not name.startswith("$")
            if is_reassigned and isinstance(kind := self.typeof(name), types.Integer | types.Float):
                value, bits = self.loadvar(name), IntType(kind.bitwidth)
                intrinsic = f"llvm.annotation.{bits}.p0"
                opaque = call(
                    builder, intrinsic, bits, builder.bitcast(value, bits), nothing, nothing, I32(0)
                )
                self.storevar(builder.bitcast(opaque, value.type), name)

    def operands(self, expr: ir.Expr) -> list[ir.Var]:
        if expr.op != "call":
            return [expr.value] if expr.op == "unary" else [expr.lhs, expr.rhs]
        given = internals.positional_arguments(expr, self.typed.typemap)
        if not expr.kws:
            return given
        typer = BUILTINS[self.typeof(expr.func.name).name]
        return list(inspect.signature(typer).bind(*given, **dict(expr.kws)).args)

    def _builtin(self, signature: Native, expr: ir.Expr) -> Value:
        if signature.rejected:
            self.unit.reject(signature.rejected, self.users_site())
        values = map(self._cast_var, self.operands(expr), signature.args)
        return signature.generate(self, *values) or self.context.get_dummy_value()

    def _call(self, signature: DeviceCall, expr: ir.Expr) -> Value:
        callee, builder = signature.callee, self.builder
        values = self.fold_call_args(None, signature, list(expr.args), expr.vararg, expr.kws)
        if self.unit.widening and callee in self.unit.recursive:
            with self.unit.not_widening():
                function = called_by_a_lane(lower(self.unit, callee, self))
            return call_lowered(self.context, self.thread, function, callee, values)
        if callee in self.unit.being_lowered:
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
            self.burn(I64(1 if self.hooks else sum(1 for _ in callee.statements())))
        return call_lowered(self.context, self.thread, lower(self.unit, callee, self), callee, values)

    def _access(
        self,
        action: Action,
        array: ir.Var,
        index: ir.Var,
        signature: Signature,
        result: types.Type,
        perform: Callable[[], Value],
    ) -> Value:
        kinds = signature.args[:2]
        if not isinstance(kinds[0], _INDEXED) or isinstance(kinds[1], types.StringLiteral):
            return perform()
        values = self._cast_var(array, kinds[0]), self._cast_var(index, kinds[1])
        return checked(self, action, internals.variable_name(array), kinds, values, result, perform)

    def lower_getitem(
        self, kind: types.Type, expr: ir.Expr, array: ir.Var, index: ir.Var, signature: Signature
    ) -> Value:
        load = super().lower_getitem
        return self._access(
            "load", array, index, signature, kind, lambda: load(kind, expr, array, index, signature)
        )

    def lower_setitem(self, array: ir.Var, index: ir.Var, value: ir.Var, signature: Signature) -> None:
        store = super().lower_setitem
        self._access(
            "store", array, index, signature, types.none, lambda: store(array, index, value, signature)
        )

    def lower_print(self, statement: ir.Print) -> None:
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
