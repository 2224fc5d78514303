"""The code around a kernel: it takes the arguments from Python, and runs a range of blocks."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

from llvmlite import binding, ir
from llvmlite.ir import IRBuilder, Value
from numba import types

from labkit.base.numba_internals.compiler import PythonAPI, array_value, cgutils
from labkit.base.numba_internals.lowering import typed_parts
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
    Control,
    Thread,
    Wait,
    call,
    word,
)
from labkit.runtime.cpu.unit import CompilationUnit
from labkit.runtime.cpu.warps import MARGIN_BYTES

ENTRY, FRAME_BYTES = "labkit_entry", "labkit_frame_bytes"
CACHE_LINE = 64

_CALLS_TO_PYTHON = f"""
declare void @PyEval_RestoreThread(ptr)
declare ptr @PyEval_SaveThread()
declare ptr @PyObject_CallNoArgs(ptr)
declare void @Py_DecRef(ptr)

; An exception stays set while the kernel unwinds, and ctypes then raises it.
define i1 @labkit.call_host(ptr %launch) noinline cold {{
  %state.at = getelementptr i64, ptr %launch, i64 {Control.python_state}
  %host.at = getelementptr i64, ptr %launch, i64 {Control.host}
  %state = load ptr, ptr %state.at
  %host = load ptr, ptr %host.at
  call void @PyEval_RestoreThread(ptr %state)
  %result = call ptr @PyObject_CallNoArgs(ptr %host)
  call void @Py_DecRef(ptr %result)
  call ptr @PyEval_SaveThread()
  %raised = icmp eq ptr %result, null
  ret i1 %raised
}}

define i1 @labkit.pause(ptr %launch, i64 %message) noinline cold {{
  %message.at = getelementptr i64, ptr %launch, i64 {Control.message}
  store i64 %message, ptr %message.at
  %raised = call i1 @labkit.call_host(ptr %launch)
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
    start = static_bytes + -static_bytes % CACHE_LINE
    return start, start + dynamic_bytes + -dynamic_bytes % CACHE_LINE + MARGIN_BYTES


def define(unit: CompilationUnit, name: str, result: ir.Type, *parameters: ir.Type) -> IRBuilder:
    function = cgutils.get_or_insert_function(unit.module, ir.FunctionType(result, parameters), name)
    return ir.IRBuilder(function.append_basic_block())


class Driver(ABC):
    def __init__(self, unit: CompilationUnit, kernel: Typed, given: tuple[types.Type, ...]) -> None:
        """`given` are the types of the values that Python passes, which a declared signature may convert."""
        self.unit, self.context, self.kernel, self.given = unit, unit.context, kernel, given
        unit.recursive = kernel.recursive
        # Only a kernel that cooperates anyway pays for letting single threads wait on each other's atomics.
        unit.may_suspend = unit.widening or (kernel.cooperates and not unit.recursive)
        self.body = lower(unit, kernel)
        self.statements = sum(1 for _ in kernel.statements()) + 50 * len(unit.functions)
        self.pause = unit.message("pause", kernel.site(None))
        self.arguments_type = ir.LiteralStructType(
            [self.context.get_value_type(kind) for kind in kernel.args]
        )
        self.next_memory = len(unit.facts.allocations) + 1

    @abstractmethod
    def run_threads(self, thread: Thread, slots: Value | None) -> None:
        """All those of one block. `slots` is where its workspace goes on after shared memory."""

    def emit_around_blocks(self) -> str:
        """Returns LLVM assembly to link with the unit's module."""
        self._emit_blocks()
        self._emit_entry()
        return _CALLS_TO_PYTHON

    def _emit_entry(self) -> None:
        builder = define(self.unit, ENTRY, I32, BYTES, BYTES, WORDS)
        host, objects, launch = builder.function.args
        python = self.context.get_python_api(builder)
        values = [
            self._unbox(builder, python, python.tuple_getitem(objects, position), given, kind)
            for position, (given, kind) in enumerate(zip(self.given, self.kernel.args, strict=True))
        ]
        arguments = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, values))
        state = call(builder, "PyEval_SaveThread", BYTES)
        for field, pointer in (Control.host, host), (Control.python_state, state):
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
        self.next_memory += 1
        return with_memory_number(context, builder, kind, native.value, self.next_memory - 1)

    def arguments(self, thread: Thread) -> list[Value]:
        builder = thread.builder
        pointer = builder.bitcast(thread["arguments"], self.arguments_type.as_pointer())
        values = cgutils.unpack_tuple(builder, builder.load(pointer), len(self.kernel.args))
        return list(map(functools.partial(self._with_known_size, builder), self.kernel.args, values))

    def _with_known_size(self, builder: IRBuilder, kind: types.Type, value: Value) -> Value:
        """Tell LLVM how size follows from shape, so that `if i < x.size` settles the check on `x[i]`."""
        if isinstance(kind, types.BaseTuple):
            items = [self._with_known_size(builder, *part) for part in typed_parts(builder, kind, value)]
            return self.context.make_tuple(builder, kind, items)
        if not isinstance(kind, types.Array):
            return value
        array = self.context.make_array(kind)(self.context, builder, value)
        shape = [builder.and_(size, I64(2**60 - 1)) for size in cgutils.unpack_tuple(builder, array.shape)]
        array.shape = cgutils.pack_array(builder, shape, I64)
        array.nitems = functools.reduce(builder.mul, shape, I64(1))
        return array_value(array)

    def run_kernel(self, thread: Thread, values: list[Value]) -> None:
        if size := self.unit.returned_local_bytes:
            space = cgutils.alloca_once(thread.builder, ir.ArrayType(I8, size))
            space.align = CACHE_LINE
            thread["returned_locals"] = thread.builder.bitcast(space, BYTES)
        call_lowered(self.context, thread, self.body, self.kernel, values)

    def call_engine(
        self, thread: Thread, function: Callable, kinds: Sequence[types.Type], values: Sequence[Value]
    ) -> Value:
        typed = engine_function(function, tuple(kinds))
        return call_lowered(self.context, thread, lower(self.unit, typed), typed, values)

    def run_scheduler(self, thread: Thread, slots: Value, frames: Value | None) -> None:
        builder, nothing = thread.builder, self.context.get_constant_null
        fresh = cgutils.is_null(builder, thread.setting(Control.resuming))
        warps = types.boolean if max(self.unit.facts.waits) >= Wait.ACTIVE else types.none
        kinds = scheduler.SLOTS, types.int64, scheduler.SLOTS if frames else types.none, types.boolean, warps
        step = thread.setting(Control.slot_words)
        values = [slots, step, frames or nothing(types.none), fresh, nothing(warps)]
        thread.stop_if(builder.not_(self.call_engine(thread, scheduler.run_block, kinds, values)))

    def _emit_blocks(self) -> None:
        builder = define(self.unit, "labkit.blocks", I32, WORDS, BYTES)
        builder.function.attributes.add("alwaysinline")
        thread = Thread(builder, cgutils.alloca_once_value(builder, ir.Constant(THREAD, None)))
        thread["launch"], thread["arguments"] = builder.function.args
        thread["fuel"] = cgutils.alloca_once_value(builder, thread.setting(Control.fuel))
        thread["stack_top"] = builder.ptrtoint(cgutils.alloca_once(builder, I8), I64)
        for name, field in ("gridDim", Control.grid_x), ("blockDim", Control.block_x):
            for offset, axis in enumerate("xyz"):
                thread[f"{name}.{axis}"] = builder.trunc(thread.setting(field + offset), I32)
        thread.bound_registers()
        cost = builder.mul(thread.block_size(), I64(0 if self.unit.recording else self.statements))
        with self._each_block(thread):
            thread.burn(cost, self.pause)
            self.run_threads(thread, self._prepare_workspace(thread))
        builder.ret(I32(FINISHED))

    @contextlib.contextmanager
    def _each_block(self, thread: Thread) -> Iterator[None]:
        """Increments blockIdx with a carry: a division would cost as much as a vectorised block's work."""
        builder, first = thread.builder, thread.setting(Control.first)
        counters, rest = [], first
        for axis in "xyz":
            size = thread.wide(f"gridDim.{axis}")
            counters.append(cgutils.alloca_once_value(builder, builder.trunc(builder.urem(rest, size), I32)))
            rest = builder.udiv(rest, size)
        with cgutils.for_range(builder, thread.setting(Control.last), start=first) as loop:
            thread["block"], carry = loop.index, I32(1)
            for axis, counter in zip("xyz", counters, strict=True):
                thread[f"blockIdx.{axis}"] = index = builder.load(counter)
                wraps = builder.icmp_signed(
                    "==", following := builder.add(index, carry), thread[f"gridDim.{axis}"]
                )
                builder.store(builder.select(wraps, I32(0), following), counter)
                carry = builder.zext(wraps, I32)
            thread.bound_registers()
            yield

    def _prepare_workspace(self, thread: Thread) -> Value | None:
        """Point the block at its shared memory, and mark that as unset. Returns where the slots start."""
        builder, facts = thread.builder, self.unit.facts
        if not facts.needs_workspace:
            return None
        offset = builder.mul(thread["block"], thread.setting(Control.block_stride))
        thread["shared"] = start = builder.inttoptr(
            builder.add(thread.setting(Control.workspace), offset), BYTES
        )
        dynamic_start = shared_extent(facts.shared_bytes, 0)[0]
        thread["dynamic_shared"] = builder.gep(start, [I64(dynamic_start)])
        padded = builder.add(thread.setting(Control.shared_bytes), I64(dynamic_start + CACHE_LINE - 1))
        size = builder.and_(padded, I64(-CACHE_LINE))
        with builder.if_then(cgutils.is_null(builder, thread.setting(Control.resuming))):
            cgutils.memset(builder, start, size, I8(UNSET))
        return builder.bitcast(builder.gep(start, [builder.add(size, I64(MARGIN_BYTES))]), WORDS)


class ThreadDriver(Driver):
    """Runs one thread after another. If they wait for each other, each is a coroutine."""

    def emit(self) -> str:
        """Add the driver to the unit's module. Returns LLVM assembly to link with it."""
        if not self.unit.facts.waits:
            return self.emit_around_blocks()
        self._emit_thread()
        return self.emit_around_blocks() + _COROUTINE

    def _emit_thread(self) -> None:
        builder = define(self.unit, "labkit.thread", I32, WORDS, BYTES, I64, I64, I64, I64)
        builder.function.attributes.add("alwaysinline")
        slot, block, rank, *position = builder.function.args
        thread = Thread(builder, block).copy()
        thread["slot"], thread["rank"] = slot, builder.and_(rank, I64(0x3FF))
        for axis, index in zip("xyz", position, strict=True):
            thread[f"threadIdx.{axis}"] = builder.and_(builder.trunc(index, I32), I32(0x3FF))
        self.run_kernel(thread, self.arguments(thread))
        builder.ret(I32(FINISHED))

    def run_threads(self, thread: Thread, slots: Value | None) -> None:
        if slots and self.unit.facts.waits:
            self.run_scheduler(thread, slots, None)
            return
        builder, values = thread.builder, self.arguments(thread)
        with (
            cgutils.for_range(builder, thread["blockDim.z"]) as z,
            cgutils.for_range(builder, thread["blockDim.y"]) as y,
            cgutils.for_range(builder, thread["blockDim.x"]) as x,
        ):
            thread["threadIdx.x"], thread["threadIdx.y"], thread["threadIdx.z"] = x.index, y.index, z.index
            row = builder.add(builder.mul(z.index, thread["blockDim.y"]), y.index)
            thread["rank"] = builder.zext(builder.add(builder.mul(row, thread["blockDim.x"]), x.index), I64)
            self.run_kernel(thread, values)
