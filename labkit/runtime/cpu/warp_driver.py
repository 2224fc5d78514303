"""The code around a widened kernel: one thread's function for widening to read, and the loops over warps."""

import contextlib
import functools
from collections.abc import Iterator

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types

from labkit.base.numba_internals.compiler import cgutils
from labkit.runtime.cpu import scheduler
from labkit.runtime.cpu.driver import CACHE_LINE, Driver, define
from labkit.runtime.cpu.state import (
    BYTES,
    FAILED,
    FINISHED,
    I1,
    I8,
    I32,
    I64,
    SLOT_BYTES,
    WAIT_BITS,
    WORDS,
    Control,
    Thread,
    Wait,
    call,
    word,
)
from labkit.runtime.cpu.warps import (
    LANES,
    ONE_BLOCK,
    ONE_THREAD,
    ONE_WARP,
    PARK,
    ROWS_BYTES,
    RUN_WARP,
    STOP,
    WAIT,
    WRAPPED,
    Frame,
    WarpLayout,
)
from labkit.runtime.cpu.widening import Widened

_BODY = "labkit.thread_body"
# A warp that never waits keeps its local arrays on the stack, up to this size.
_MAX_STACK_BYTES = 64 * 1024
_RUNNABLE = 1


def _one_thread(layout: WarpLayout) -> str:
    """What llvmlite cannot spell. With "no-builtins", a loop over a local array does not become a memset."""
    x, y, z = layout.tile or (LANES, 1, 1)
    limits = x if x < LANES else 1024, y if z > 1 else 1024, 64, 1024
    names = "x", "y", "z", "rank"
    ranges = ", ".join(
        f"i32 range(i32 0, {limit}) %{name}" for name, limit in zip(names, limits, strict=True)
    )
    pointers = "ptr %block, ptr %arguments, ptr %shared, ptr %dynamic_shared"
    return f"""
declare void @{STOP}() noreturn nounwind cold
declare i32 @{WAIT}.i32(i32, i32, i32, i32) convergent nomerge nounwind
declare i64 @{WAIT}.i64(i32, i64, i32, i32) convergent nomerge nounwind
declare i64 @{WRAPPED}(i64, i64) speculatable willreturn nounwind memory(none)
declare i32 @{_BODY}(ptr, ptr, ptr, ptr, i32, i32, i32, i32)

define void @{ONE_THREAD}({pointers}, {ranges}) convergent "no-builtins" {{
entry:
  %code = call i32 @{_BODY}({pointers}, i32 %x, i32 %y, i32 %z, i32 %rank)
  %finished = icmp eq i32 %code, {FINISHED}
  br i1 %finished, label %done, label %failed
failed:
  call void @{STOP}()
  unreachable
done:
  ret void
}}
"""


class WarpDriver(Driver):
    layout: WarpLayout
    widened: Widened

    def emit_thread(self, layout: WarpLayout) -> str:
        """Add one thread's function to the unit's module. Returns LLVM assembly to link that into."""
        if layout.padded and self.unit.facts.waits - {Wait.BLOCK}:
            layout = layout._replace(tile=None, padded=False)
        self.layout, builder = layout, define(self.unit, _BODY, I32, *[BYTES] * 4, *[I32] * 4)
        builder.function.attributes.add("alwaysinline")
        block, *given, x, y, z, rank = builder.function.args
        thread = Thread(builder, block).copy()
        thread["arguments"], thread["shared"], thread["dynamic_shared"] = given
        thread["block_registers"] = block
        thread.bound_registers()
        if layout.padded:
            rank = builder.add(
                builder.mul(builder.add(builder.mul(z, thread["blockDim.y"]), y), thread["blockDim.x"]), x
            )
        elif layout.tile and layout.tile[0] < LANES:
            thread["blockDim.x"] = I32(layout.tile[0])
        elif layout.all_full:
            thread["blockDim.x"] = builder.and_(thread["blockDim.x"], I32(-LANES))
        for name in (f"{name}.{axis}" for name in ("blockDim", "gridDim") for axis in "xyz"):
            builder.assume(builder.icmp_signed(">", thread[name], I32(0)))
        if not layout.tile:
            row = builder.udiv(rank, thread["blockDim.x"])
            x = builder.sub(rank, builder.mul(row, thread["blockDim.x"]))
            z = builder.udiv(row, thread["blockDim.y"])
            y = builder.sub(row, builder.mul(z, thread["blockDim.y"]))
            x, y, z = (builder.and_(index, I32(0x3FF)) for index in (x, y, z))
        thread["threadIdx.x"], thread["threadIdx.y"], thread["threadIdx.z"] = x, y, z
        thread["rank"] = builder.zext(rank, I64)
        self.run_kernel(thread, self.arguments(thread))
        builder.ret(I32(FINISHED))
        return _one_thread(layout)

    def emit_around(self, widened: Widened) -> str:
        """Add the rest of the driver, to a module of its own. Returns LLVM assembly to link with it."""
        self.widened, facts = widened, self.unit.facts
        self.unit.start_module()
        self.rows_bytes = ROWS_BYTES * widened.may_split
        # An odd number of cache lines, so that the warps' frames do not all fall into a few cache sets.
        size = self.rows_bytes + widened.frame_bytes + widened.local_bytes | CACHE_LINE
        facts.warp_bytes = size if widened.suspends or widened.local_bytes > _MAX_STACK_BYTES else 0
        self.syncs_grid = Wait.GRID in facts.waits  # Python looks in the slots to see where a block waits.
        facts.slot_bytes = (
            SLOT_BYTES + widened.frame_bytes if widened.may_split else SLOT_BYTES * self.syncs_grid
        )
        if not widened.suspends:
            facts.waits.clear()
        self._emit_run_warp()
        if widened.may_split:
            self._emit_park()
        return self.emit_around_blocks()

    def _emit_run_warp(self) -> None:
        builder = define(self.unit, RUN_WARP, I32, BYTES, WORDS)
        builder.function.attributes.add("alwaysinline")
        block, frame = builder.function.args
        thread, size = Thread(builder, block), self.widened.local_bytes
        if self.unit.facts.warp_bytes:
            locals_ = word(builder, frame, self.widened.frame_bytes // 8)
        else:
            locals_ = builder.bitcast(_aligned(builder, size), WORDS)
        pointers = [
            thread[name] for name in ("arguments", "shared", "dynamic_shared", "launch", "invariants")
        ]
        builder.ret(call(builder, ONE_WARP, I32, block, *pointers, frame, locals_, thread["fuel"]))

    def _emit_park(self) -> None:
        builder = define(self.unit, PARK, I32, BYTES, WORDS, I32)
        builder.function.attributes.add("noinline")
        block, frame, place = builder.function.args
        thread = Thread(builder, block)
        values = [thread["slot"], thread.setting(Control.slot_words), frame, builder.sext(place, I64)]
        self.call_engine(thread, scheduler.park, (scheduler.SLOTS, types.int64) * 2, values)
        builder.ret(I32(FINISHED))

    def run_threads(self, thread: Thread, slots: Value | None) -> None:
        builder, facts = thread.builder, self.unit.facts
        thread["invariants"] = builder.bitcast(_aligned(builder, 8 * self.widened.invariant_words), WORDS)
        call(builder, ONE_BLOCK, I32, thread.address, thread["arguments"], thread["invariants"])
        if slots and facts.warp_bytes:
            thread["slot"] = slots
            start = builder.mul(thread.block_size(), I64(facts.slot_bytes // 8))
            frames = word(builder, word(builder, slots, start), self.rows_bytes // 8)
        else:
            frames = builder.bitcast(_aligned(builder, self.widened.frame_bytes), WORDS)
        if not self.widened.suspends:
            with self._start_warps(thread, frames, 0) as frame:
                self._run_warp(thread, frame)
            return
        is_fresh = cgutils.is_null(builder, thread.setting(Control.resuming))
        with builder.if_then(is_fresh), self._start_warps(thread, frames, facts.warp_bytes // 8) as frame:
            builder.store(I64(_RUNNABLE), word(builder, frame, Frame.place))
        if not self.widened.may_split:
            _, barrier, leader = self._run_in_step(thread, frames)
            if self.syncs_grid:
                cgutils.memset(builder, slots, builder.mul(thread.block_size(), I64(SLOT_BYTES)), 0)
                builder.store(barrier, word(builder, slots, builder.mul(leader, I64(SLOT_BYTES // 8))))
            return
        needs_scheduler = cgutils.alloca_once_value(builder, cgutils.true_bit)
        with builder.if_then(is_fresh):
            builder.store(
                builder.or_(self._run_in_step(thread, frames)[0], I1(self.syncs_grid)), needs_scheduler
            )
        with builder.if_then(builder.load(needs_scheduler)):
            with builder.if_then(is_fresh), self._each_frame(thread, frames) as frame:
                place = builder.trunc(builder.load(word(builder, frame, Frame.place)), I32)
                call(builder, PARK, I32, thread.address, frame, place)
            self.run_scheduler(thread, slots, frames)

    def _run_warp(self, thread: Thread, frame: Value) -> Value:
        builder = thread.builder
        place = call(builder, RUN_WARP, I32, thread.address, frame)
        thread.stop_if(builder.icmp_signed("==", place, I32(FAILED)))
        return builder.sext(place, I64)

    def _warp_count(self, thread: Thread) -> Value:
        builder, extents = thread.builder, [(thread.block_size(), LANES)]
        if self.layout.tile and self.layout.padded:
            extents = [
                (thread.wide(f"blockDim.{axis}"), n) for axis, n in zip("xyz", self.layout.tile, strict=True)
            ]
        counts = (builder.udiv(builder.add(size, I64(extent - 1)), I64(extent)) for size, extent in extents)
        return functools.reduce(builder.mul, counts)

    def _lanes(self, thread: Thread, fields: dict[Frame, Value]) -> Value:
        """The mask of those that lie in the block."""
        builder = thread.builder

        def first(count: Value, most: int, width: int = 1) -> Value:
            count = builder.mul(call(builder, "llvm.umin.i64", I64, count, I64(most)), I64(width))
            return builder.sub(builder.shl(I64(1), count), I64(1))

        if not (self.layout.tile and self.layout.padded):
            left = (
                I64(LANES) if self.layout.all_full else builder.sub(thread.block_size(), fields[Frame.rank])
            )
            return first(left, LANES)
        width, height, _ = self.layout.tile
        columns, rows = (builder.sub(thread.wide(f"blockDim.{axis}"), fields[Frame[axis]]) for axis in "xy")
        each_row = I64(sum(1 << row * width for row in range(height)))
        return builder.and_(builder.mul(first(columns, width), each_row), first(rows, height, width))

    @contextlib.contextmanager
    def _each_frame(self, thread: Thread, frames: Value) -> Iterator[Value]:
        builder = thread.builder
        with cgutils.for_range(builder, self._warp_count(thread)) as loop:
            yield word(builder, frames, builder.mul(loop.index, I64(self.unit.facts.warp_bytes // 8)))

    @contextlib.contextmanager
    def _start_warps(self, thread: Thread, frames: Value, step: int) -> Iterator[Value]:
        """A loop that fills in each warp's frame."""
        builder = thread.builder
        corner = {axis: cgutils.alloca_once_value(builder, I64(0)) for axis in "xyz"}
        with cgutils.for_range(builder, self._warp_count(thread)) as loop:
            frame = word(builder, frames, builder.mul(loop.index, I64(step)))
            fields = {field: I64(0) for field in Frame} | {Frame.rank: builder.mul(loop.index, I64(LANES))}
            carry = cgutils.true_bit
            for axis, extent in zip("xyz", self.layout.tile or (), strict=False):
                fields[Frame[axis]] = index = builder.load(corner[axis])
                following = builder.add(index, builder.select(carry, I64(extent), I64(0)))
                carry = builder.icmp_signed(">=", following, thread.wide(f"blockDim.{axis}"))
                builder.store(builder.select(carry, I64(0), following), corner[axis])
            if self.layout.padded:
                x, y, z = (fields[Frame[axis]] for axis in "xyz")
                row = builder.add(builder.mul(z, thread.wide("blockDim.y")), y)
                fields[Frame.rank] = builder.add(builder.mul(row, thread.wide("blockDim.x")), x)
            fields[Frame.lanes] = self._lanes(thread, fields)
            for field, value in fields.items():
                builder.store(value, word(builder, frame, field))
            yield frame

    def _run_in_step(self, thread: Thread, frames: Value) -> tuple[Value, Value, Value]:
        """Run each warp to the barrier, again and again, until all have returned or wait for the grid.

        Returns whether it stopped because a warp split, the last barrier, and a thread that waits there.
        """
        builder, counts = thread.builder, self.widened.counts_votes
        votes = cgutils.alloca_once_value(builder, I64(0))
        again, done = builder.append_basic_block("round"), builder.append_basic_block("rounds.done")
        builder.branch(again)
        builder.position_at_end(again)
        last_votes = builder.load(votes)
        barrier, leader, is_split = (cgutils.alloca_once_value(builder, I64(0)) for _ in range(3))
        builder.store(I64(0), votes)
        with self._each_frame(thread, frames) as frame:
            place_at, votes_at, split_at = (
                word(builder, frame, at) for at in (Frame.place, Frame.votes, Frame.is_split)
            )
            with builder.if_then(cgutils.is_not_null(builder, builder.load(place_at)), likely=True):
                if counts:
                    builder.store(last_votes, votes_at)
                builder.store(place := self._run_warp(thread, frame), place_at)
                if self.widened.may_split:
                    builder.store(builder.or_(builder.load(is_split), builder.load(split_at)), is_split)
                with builder.if_then(cgutils.is_not_null(builder, place), likely=True):
                    if counts:
                        builder.store(
                            builder.add(builder.load(votes), builder.ctpop(builder.load(votes_at))), votes
                        )
                    self._meet(thread, frame, place, barrier, leader)
        has_split, place = cgutils.is_not_null(builder, builder.load(is_split)), builder.load(barrier)
        is_over = builder.icmp_signed("!=", builder.and_(place, I64(2**WAIT_BITS - 1)), I64(Wait.BLOCK.value))
        builder.cbranch(builder.or_(is_over, has_split), done, again)
        builder.position_at_end(done)
        return has_split, place, builder.load(leader)

    def _meet(self, thread: Thread, frame: Value, place: Value, barrier: Value, leader: Value) -> None:
        """The first warp of a round sets the barrier that all the others must come to."""
        builder = thread.builder
        with builder.if_then(builder.icmp_signed("!=", place, expected := builder.load(barrier))):
            first = builder.cttz(builder.load(word(builder, frame, Frame.lanes)), cgutils.true_bit)
            if self.layout.tile and self.layout.padded:
                row, column = (part(first, I64(self.layout.tile[0])) for part in (builder.udiv, builder.urem))
                first = builder.add(builder.mul(row, thread.wide("blockDim.x")), column)
            rank = builder.add(builder.load(word(builder, frame, Frame.rank)), first)
            with builder.if_then(cgutils.is_not_null(builder, expected), likely=False):
                message = self.unit.message("deadlock", self.kernel.site(None))
                thread.send(message, builder.load(leader), expected, rank, place)
                builder.ret(I32(FAILED))
            builder.store(place, barrier)
            builder.store(rank, leader)


def _aligned(builder: IRBuilder, size: int) -> Value:
    with builder.goto_entry_block():
        space = builder.alloca(ir.ArrayType(I8, size))
    space.align = CACHE_LINE
    return space
