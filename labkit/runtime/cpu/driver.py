"""The code around a kernel: it takes the arguments from Python, and runs a range of blocks."""

import contextlib
import functools
from collections.abc import Iterator

from llvmlite import binding, ir
from llvmlite.ir import IRBuilder, Value
from numba import types

from labkit.base.numba_internals.compiler import PythonAPI, array_value, cgutils
from labkit.runtime.cpu import scheduler
from labkit.runtime.cpu.builtins.memory import UNSET
from labkit.runtime.cpu.hooks import with_memory_number
from labkit.runtime.cpu.inference import engine_function
from labkit.runtime.cpu.kinds import Typed
from labkit.runtime.cpu.lowering import call_lowered, lower
from labkit.runtime.cpu.state import (
    BYTES,
    FINISHED,
    HANDLE,
    I8,
    I32,
    I64,
    SLOT_BYTES,
    THREAD,
    WORDS,
    Launch,
    Thread,
    Wait,
    call,
    word,
)
from labkit.runtime.cpu.unit import CompilationUnit

ENTRY, FRAME_BYTES = "labkit_entry", "labkit_frame_bytes"
_CACHE_LINE = 64

_CALLS_TO_PYTHON = f"""
declare void @PyEval_RestoreThread(ptr)
declare ptr @PyEval_SaveThread()
declare ptr @PyObject_CallNoArgs(ptr)
declare void @Py_DecRef(ptr)

; An exception stays set while the kernel unwinds, and ctypes then raises it.
define i1 @labkit.call_host(ptr %launch) noinline cold {{
  %state.at = getelementptr i64, ptr %launch, i64 {Launch.python_state}
  %host.at = getelementptr i64, ptr %launch, i64 {Launch.host}
  %state = load ptr, ptr %state.at
  %host = load ptr, ptr %host.at
  call void @PyEval_RestoreThread(ptr %state)
  %result = call ptr @PyObject_CallNoArgs(ptr %host)
  call void @Py_DecRef(ptr %result)
  call ptr @PyEval_SaveThread()
  %raised = icmp eq ptr %result, null
  ret i1 %raised
}}
"""

# A barrier is a suspension. It returns through every inlined caller to here, and LLVM works out what
# the thread must keep meanwhile. With no slot, `start` only says how many bytes that is.
_COROUTINE = f"""
declare token @llvm.coro.id(i32, ptr, ptr, ptr)
declare i64 @llvm.coro.size.i64()
declare ptr @llvm.coro.begin(token, ptr)
declare i8 @llvm.coro.suspend(token, i1)
declare END @llvm.coro.end(ptr, i1, token)
declare void @llvm.coro.resume(ptr)
declare i32 @labkit.thread(ptr, ptr, i64, i64, i64, i64)

define i64 @labkit.start(ptr %slot, ptr %block, i64 %rank, i64 %x, i64 %y, i64 %z) presplitcoroutine {{
  %id = call token @llvm.coro.id(i32 0, ptr null, ptr null, ptr null)
  %asked = icmp eq ptr %slot, null
  br i1 %asked, label %measure, label %run
measure:
  %size = call i64 @llvm.coro.size.i64()
  ret i64 %size
run:
  %frame = getelementptr i8, ptr %slot, i64 {SLOT_BYTES}
  %handle = call ptr @llvm.coro.begin(token %id, ptr %frame)
  %handle.at = getelementptr i64, ptr %slot, i64 {HANDLE}
  store ptr %handle, ptr %handle.at
  %code = call i32 @labkit.thread(ptr %slot, ptr %block, i64 %rank, i64 %x, i64 %y, i64 %z)
  %place = sext i32 %code to i64
  store volatile i64 %place, ptr %slot
  call END @llvm.coro.end(ptr %handle, i1 false, token none)
  ret i64 0
}}

define i8 @labkit.suspend() alwaysinline {{
  %state = call i8 @llvm.coro.suspend(token none, i1 false)
  ret i8 %state
}}

define i32 @labkit.resume(ptr %slot) alwaysinline {{
  %handle.at = getelementptr i64, ptr %slot, i64 {HANDLE}
  %handle = load ptr, ptr %handle.at
  call void @llvm.coro.resume(ptr %handle)
  ret i32 0
}}

define i64 @{FRAME_BYTES}() {{
  %size = call i64 @labkit.start(ptr null, ptr null, i64 0, i64 0, i64 0, i64 0)
  ret i64 %size
}}
""".replace("END", "void" if binding.llvm_version_info >= (22,) else "i1")


def shared_extent(static_bytes: int, dynamic_bytes: int) -> tuple[int, int]:
    """Where a block's dynamic shared memory starts in its workspace, and where its threads' slots do."""
    start = static_bytes + -static_bytes % _CACHE_LINE
    return start, start + dynamic_bytes + -dynamic_bytes % _CACHE_LINE


def _define(unit: CompilationUnit, name: str, result: ir.Type, *parameters: ir.Type) -> IRBuilder:
    function = cgutils.get_or_insert_function(unit.module, ir.FunctionType(result, parameters), name)
    return ir.IRBuilder(function.append_basic_block())


def _leaves(builder: IRBuilder, kind: types.Type, value: Value) -> Iterator[tuple[types.Type, Value]]:
    if isinstance(kind, types.BaseTuple):
        for item_type, item in zip(kind, cgutils.unpack_tuple(builder, value, len(kind)), strict=True):
            yield from _leaves(builder, item_type, item)
    else:
        yield kind, value


class Driver:
    def __init__(self, unit: CompilationUnit, kernel: Typed, given: tuple[types.Type, ...]) -> None:
        """`given` are the types of the values that Python passes, which a declared signature may convert."""
        self.unit, self.context, self.kernel, self.given = unit, unit.context, kernel, given
        self.body = lower(unit, kernel)
        self.pause = unit.message("pause", kernel.site(None))
        self.arguments_type = ir.LiteralStructType(
            [self.context.get_value_type(kind) for kind in kernel.args]
        )
        self.next_memory = len(unit.facts.allocations) + 1

    def emit(self) -> str:
        """Add the driver to the unit's module. Returns LLVM assembly to link with it."""
        waits = self.unit.facts.waits
        if waits:
            self._emit_thread()
        self._emit_blocks()
        self._emit_entry()
        return _CALLS_TO_PYTHON + _COROUTINE * bool(waits)

    def _emit_entry(self) -> None:
        builder = _define(self.unit, ENTRY, I32, BYTES, BYTES, WORDS)
        host, objects, launch = builder.function.args
        python = self.context.get_python_api(builder)
        values = [
            self._unbox(builder, python, python.tuple_getitem(objects, position), given, kind)
            for position, (given, kind) in enumerate(zip(self.given, self.kernel.args, strict=True))
        ]
        arguments = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, values))
        state = call(builder, "PyEval_SaveThread", BYTES)
        for field, pointer in (Launch.host, host), (Launch.python_state, state):
            builder.store(builder.ptrtoint(pointer, I64), word(builder, launch, field))
        code = call(builder, "labkit.blocks", I32, launch, builder.bitcast(arguments, BYTES))
        call(builder, "PyEval_RestoreThread", ir.VoidType(), state)
        builder.ret(code)

    def _unbox(
        self, builder: IRBuilder, python: PythonAPI, item: Value, given: types.Type, kind: types.Type
    ) -> Value:
        context = self.context
        if isinstance(kind, types.BaseTuple):
            items = [python.tuple_getitem(item, position) for position in range(len(kind))]
            unbox = functools.partial(self._unbox, builder, python)
            return context.make_tuple(builder, kind, list(map(unbox, items, given, kind)))
        given = kind if isinstance(kind, types.Array) else types.float64 if given == types.float16 else given
        native = python.to_native_value(given, item)
        if native.cleanup:  # The caller holds the object for as long as the kernel runs.
            native.cleanup()
        with builder.if_then(native.is_error, likely=False):
            builder.ret(I32(-1))
        if not isinstance(kind, types.Array):
            return context.cast(builder, native.value, given, kind)
        # Tell LLVM how the size follows from the shape, so that `if i < x.size` settles the check on `x[i]`.
        array = context.make_array(kind)(context, builder, native.value)
        shape = [
            builder.and_(size, I64(2**63 - 1))
            for size in cgutils.unpack_tuple(builder, array.shape, kind.ndim)
        ]
        array.shape = cgutils.pack_array(builder, shape, I64)
        array.nitems = functools.reduce(builder.mul, shape, I64(1))
        self.next_memory += 1
        return with_memory_number(context, builder, kind, array_value(array), self.next_memory - 1)

    def _arguments(self, thread: Thread) -> list[Value]:
        builder = thread.builder
        pointer = builder.bitcast(thread["arguments"], self.arguments_type.as_pointer())
        return cgutils.unpack_tuple(builder, builder.load(pointer), len(self.kernel.args))

    def _run_kernel(self, thread: Thread, values: list[Value]) -> None:
        if size := self.unit.returned_local_bytes:
            space = cgutils.alloca_once(thread.builder, ir.ArrayType(I8, size))
            space.align = _CACHE_LINE
            thread["returned_locals"] = thread.builder.bitcast(space, BYTES)
        call_lowered(self.context, thread, self.body, self.kernel, values)

    def _emit_thread(self) -> None:
        builder = _define(self.unit, "labkit.thread", I32, WORDS, BYTES, I64, I64, I64, I64)
        builder.function.attributes.add("alwaysinline")
        slot, block, rank, *position = builder.function.args
        thread = Thread(
            builder, cgutils.alloca_once_value(builder, builder.load(Thread(builder, block).pointer))
        )
        thread["slot"], thread["rank"] = slot, builder.and_(rank, I64(0x3FF))
        for axis, index in zip("xyz", position, strict=True):
            thread[f"threadIdx.{axis}"] = builder.and_(builder.trunc(index, I32), I32(0x3FF))
        self._run_kernel(thread, self._arguments(thread))
        builder.ret(I32(FINISHED))

    def _emit_blocks(self) -> None:
        builder = _define(self.unit, "labkit.blocks", I32, WORDS, BYTES)
        builder.function.attributes.add("alwaysinline")
        thread = Thread(builder, cgutils.alloca_once_value(builder, ir.Constant(THREAD, None)))
        thread["launch"], thread["arguments"] = builder.function.args
        thread["fuel"] = cgutils.alloca_once_value(builder, thread.setting(Launch.fuel))
        thread["stack_top"] = builder.ptrtoint(cgutils.alloca_once(builder, I8), I64)
        # The masks change no value. They tell LLVM that indices are small and not negative.
        grid_masks, block_masks = (0x7FFFFFFF, 0xFFFF, 0xFFFF), (0x7FF, 0x7FF, 0x7F)
        for name, field, masks in (
            ("gridDim", Launch.grid_x, grid_masks),
            ("blockDim", Launch.block_x, block_masks),
        ):
            for offset, (axis, mask) in enumerate(zip("xyz", masks, strict=True)):
                thread[f"{name}.{axis}"] = builder.and_(
                    builder.trunc(thread.setting(field + offset), I32), I32(mask)
                )
        statements = sum(1 for _ in self.kernel.statements()) + 50 * len(self.unit.functions)
        cost = builder.mul(thread.block_size(), I64(0 if self.unit.recording else statements))
        with self._each_block(thread, grid_masks):
            thread.burn(cost, self.pause)
            slots = self._prepare_workspace(thread)
            if self.unit.facts.waits:
                self._run_as_coroutines(thread, slots)
            else:
                self._run_in_a_loop(thread)
        builder.ret(I32(FINISHED))

    @contextlib.contextmanager
    def _each_block(self, thread: Thread, masks: tuple[int, ...]) -> Iterator[None]:
        """Increments blockIdx with a carry: a division would cost as much as a vectorised block's work."""
        builder, first = thread.builder, thread.setting(Launch.first)
        counters, rest = [], first
        for axis in "xyz":
            size = thread.wide(f"gridDim.{axis}")
            counters.append(cgutils.alloca_once_value(builder, builder.trunc(builder.urem(rest, size), I32)))
            rest = builder.udiv(rest, size)
        with cgutils.for_range(builder, thread.setting(Launch.last), start=first) as loop:
            thread["block"], carry = loop.index, I32(1)
            for axis, counter, mask in zip("xyz", counters, masks, strict=True):
                thread[f"blockIdx.{axis}"] = index = builder.and_(builder.load(counter), I32(mask))
                wraps = builder.icmp_signed(
                    "==", following := builder.add(index, carry), thread[f"gridDim.{axis}"]
                )
                builder.store(builder.select(wraps, I32(0), following), counter)
                carry = builder.zext(wraps, I32)
            yield

    def _prepare_workspace(self, thread: Thread) -> Value | None:
        """Point the block at its shared memory, and mark that as unset. Returns where the slots start."""
        builder, facts = thread.builder, self.unit.facts
        if not facts.needs_workspace:
            return None
        offset = builder.mul(thread["block"], thread.setting(Launch.block_stride))
        thread["shared"] = start = builder.inttoptr(
            builder.add(thread.setting(Launch.workspace), offset), BYTES
        )
        dynamic_start = shared_extent(facts.shared_bytes, 0)[0]
        thread["dynamic_shared"] = builder.gep(start, [I64(dynamic_start)])
        padded = builder.add(thread.setting(Launch.shared_bytes), I64(dynamic_start + _CACHE_LINE - 1))
        size = builder.and_(padded, I64(-_CACHE_LINE))
        with builder.if_then(cgutils.is_null(builder, thread.setting(Launch.resuming))):
            cgutils.memset(builder, start, size, I8(UNSET))
        return builder.bitcast(builder.gep(start, [size]), WORDS)

    def _run_as_coroutines(self, thread: Thread, slots: Value) -> None:
        builder, waits = thread.builder, self.unit.facts.waits
        thread["slot_words"] = step = thread.setting(Launch.slot_words)
        fresh = cgutils.is_null(builder, thread.setting(Launch.resuming))
        warps = types.boolean if max(waits) >= Wait.ACTIVE else types.none
        typed = engine_function(scheduler.run_block, (scheduler.SLOTS, types.int64, types.boolean, warps))
        values = [slots, step, fresh, self.context.get_constant_null(warps)]
        succeeded = call_lowered(self.context, thread, lower(self.unit, typed), typed, values)
        thread.stop_if(builder.not_(succeeded))

    def _run_in_a_loop(self, thread: Thread) -> None:
        builder, values = thread.builder, self._arguments(thread)
        arrays = [
            (kind, value)
            for argument in zip(self.kernel.args, values, strict=True)
            for kind, value in _leaves(builder, *argument)
            if isinstance(kind, types.Array)
        ]
        lengths = [
            self.context.make_array(kind)(self.context, builder, value).nitems for kind, value in arrays
        ]

        def run_row(first_rank: Value, covered: list[Value]) -> None:
            with cgutils.for_range(builder, thread["blockDim.x"]) as x:
                thread["threadIdx.x"], thread["rank"] = (
                    x.index,
                    builder.add(first_rank, builder.zext(x.index, I64)),
                )
                for length in covered:
                    builder.assume(builder.icmp_signed(">=", position := thread.position("x"), I64(0)))
                    builder.assume(builder.icmp_signed("<", position, length))
                    builder.assume(builder.icmp_unsigned("<", position, length))
                self._run_kernel(thread, values)

        with (
            cgutils.for_range(builder, thread["blockDim.z"]) as z,
            cgutils.for_range(builder, thread["blockDim.y"]) as y,
        ):
            thread["threadIdx.y"], thread["threadIdx.z"] = y.index, z.index
            row = builder.add(builder.mul(z.index, thread["blockDim.y"]), y.index)
            first_rank = builder.zext(builder.mul(row, thread["blockDim.x"]), I64)
            if self.unit.recording or not arrays or any(kind.ndim != 1 for kind, _ in arrays):
                run_row(first_rank, [])
                return
            # The same loop twice. In the first, `if i < x.size` and the checks on `x[i]` fold away, which
            # lets LLVM vectorise an elementwise kernel. Every other index is still checked.
            end = builder.mul(builder.add(thread.wide("blockIdx.x"), I64(1)), thread.wide("blockDim.x"))
            reach = functools.reduce(
                builder.and_, [builder.icmp_signed(">=", length, end) for length in lengths]
            )
            with builder.if_else(reach) as (elementwise, otherwise):
                with elementwise:
                    run_row(first_rank, lengths)
                with otherwise:
                    run_row(first_rank, [])
