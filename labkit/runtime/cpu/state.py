"""What generated code keeps for a launch, a thread and a wait, and how it calls back into Python."""

import linecache
from enum import IntEnum
from typing import NamedTuple

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value

from labkit.base.explaining import quote_line
from labkit.base.numba_internals.compiler import cgutils

I1, I8, I32, I64 = (ir.IntType(width) for width in (1, 8, 32, 64))
BYTES, WORDS = I8.as_pointer(), I64.as_pointer()

# A thread's code returns one of these, or a positive number that says where it waits.
FINISHED, FAILED = 0, -1

# Statements between two visits to Python, which is where Ctrl-C is heard: from 1 ms to about half a second.
FUEL = 2**25
MAX_VALUES = 80
# The functions that call Python have this name, and then their number of values.
SEND = "labkit.send"

# A launch is an array of int64 that Python fills and generated code reads. The last fields go the other way.
Control = IntEnum(
    "Control",
    "first last grid_x grid_y grid_z block_x block_y block_z shared_bytes fuel workspace block_stride "
    "slot_words resuming log log_rows logged copies copies_bytes python_state host message block rank values",
    start=0,
)


class Wait(IntEnum):
    """What a thread waits for. It reports `site << WAIT_BITS | kind`."""

    OTHERS = 0  # It polls memory in a loop, and lets the other threads run before it looks again.
    BLOCK = 1
    GRID = 2
    ACTIVE = 3
    SYNCWARP = 4
    SHUFFLE = 5
    VOTE = 6
    MATCH = 7


WAIT_BITS = 3
SPINNING = 1 << WAIT_BITS | Wait.OTHERS


def kind_of_wait(place: int) -> Wait:
    return Wait(place % 2**WAIT_BITS)


# The words in front of each thread's coroutine frame. It sets the first five, and the scheduler the rest.
WAITS_AT, OFFER, MASK, SOURCE, HANDLE, MET, RESULT = range(7)
SLOT_BYTES = 64


class Site(NamedTuple):
    """One expression of a kernel, reached through one chain of calls."""

    number: int
    function: str
    filename: str
    line: int

    @property
    def source(self) -> str:
        return linecache.getline(self.filename, self.line).strip()

    @property
    def quoted(self) -> str:
        return quote_line(self.filename, self.line, self.function)

    def __str__(self) -> str:
        return f"{self.function}, line {self.line}" + (f": {self.source}" if self.source else "")


class Message(NamedTuple):
    """One place where generated code calls Python. `kind` names the method of `Host` that answers."""

    kind: str
    site: Site
    detail: tuple


class DeclaredArray(NamedTuple):
    """A shared or local array. `start` is its place in shared memory, or None if it is dynamic."""

    name: str
    space: str
    shape: tuple[int, ...]
    itemsize: int
    start: int | None


_FIELDS = {
    **{f"{name}.{axis}": I32 for name in ("threadIdx", "blockIdx", "blockDim", "gridDim") for axis in "xyz"},
    "rank": I64,  # Within the block, x fastest.
    "block": I64,
    "launch": WORDS,
    "fuel": WORDS,
    "arguments": BYTES,
    "returned_locals": BYTES,
    "shared": BYTES,
    "dynamic_shared": BYTES,
    "slot": WORDS,
    "block_registers": BYTES,  # In a warp: the copy of these that the driver holds.
    "invariants": WORDS,
    "stack_top": I64,
    "iteration": I64,  # In a recording: a hash of the counters of the callers' loops.
}
# These masks change no value. They tell LLVM that sizes and indices are small, and not negative.
_GRID_MASKS = 0x7FFFFFFF, 0xFFFF, 0xFFFF
_MASKS = {"gridDim": _GRID_MASKS, "blockIdx": _GRID_MASKS, "blockDim": (0x7FF, 0x7FF, 0x7F)}
THREAD = ir.LiteralStructType(list(_FIELDS.values()))
_POSITIONS = {name: position for position, name in enumerate(_FIELDS)}


def declare(builder: IRBuilder, name: str, result: ir.Type, *parameters: ir.Type) -> ir.Function:
    return cgutils.get_or_insert_function(builder.module, ir.FunctionType(result, parameters), name)


def call(builder: IRBuilder, name: str, result: ir.Type, *values: Value) -> Value:
    """Call an LLVM intrinsic, a C function, or one of the engine's own."""
    return builder.call(declare(builder, name, result, *(value.type for value in values)), values)


def word(builder: IRBuilder, words: Value, position: Value | int) -> Value:
    return builder.gep(words, [I64(int(position)) if isinstance(position, int) else position])


class Thread:
    """A thread's registers, as generated code sees them. LLVM keeps them in the CPU's own."""

    def __init__(self, builder: IRBuilder, pointer: Value) -> None:
        self.builder, self.pointer = builder, builder.bitcast(pointer, THREAD.as_pointer())

    def copy(self) -> "Thread":
        return Thread(self.builder, cgutils.alloca_once_value(self.builder, self.builder.load(self.pointer)))

    @property
    def address(self) -> Value:
        return self.builder.bitcast(self.pointer, BYTES)

    def __getitem__(self, name: str) -> Value:
        return self.builder.load(cgutils.gep_inbounds(self.builder, self.pointer, 0, _POSITIONS[name]))

    def __setitem__(self, name: str, value: Value) -> None:
        self.builder.store(value, cgutils.gep_inbounds(self.builder, self.pointer, 0, _POSITIONS[name]))

    def bound_registers(self) -> None:
        for name, masks in _MASKS.items():
            for axis, mask in zip("xyz", masks, strict=True):
                self[f"{name}.{axis}"] = self.builder.and_(self[f"{name}.{axis}"], I32(mask))

    def wide(self, name: str) -> Value:
        return self.builder.sext(self[name], I64)

    def position(self, axis: str) -> Value:
        """One axis of `cuda.grid`."""
        start = self.builder.mul(self.wide(f"blockIdx.{axis}"), self.wide(f"blockDim.{axis}"))
        return self.builder.add(start, self.wide(f"threadIdx.{axis}"))

    def lane(self) -> Value:
        return self.builder.and_(self["rank"], I64(31))

    def block_size(self) -> Value:
        x, y, z = (self.wide(f"blockDim.{axis}") for axis in "xyz")
        return self.builder.mul(self.builder.mul(x, y), z)

    def setting(self, field: int) -> Value:
        return self.builder.load(word(self.builder, self["launch"], field))

    def send(self, message: int, *values: Value) -> Value:
        """Call Python with a message. The result is true if that raised."""
        words = [I64(message), self["block"], self["rank"], *values]
        function = declare(self.builder, f"{SEND}.{len(values)}", I1, WORDS, *[I64] * len(words))
        if function.is_declaration:  # A single call, which a warp can make for one lane after another.
            function.linkage = "internal"
            for attribute in ("noinline", "cold"):
                function.attributes.add(attribute)
            builder, (launch, *given) = IRBuilder(function.append_basic_block()), function.args
            for position, value in enumerate(given, Control.message):
                builder.store(value, word(builder, launch, position))
            builder.ret(call(builder, "labkit.call_host", I1, launch))
        return self.builder.call(function, [self["launch"], *words])

    def stop_if(self, failed: Value) -> None:
        with self.builder.if_then(failed, likely=False):
            self.builder.ret(I32(FAILED))

    def suspend(self, place: int) -> None:
        suspended = self.builder.icmp_signed("!=", call(self.builder, "labkit.suspend", I8), I8(0))
        with self.builder.if_then(suspended):
            self.builder.ret(I32(place))

    def burn(self, amount: Value, message: int, may_pause: Value = cgutils.true_bit) -> None:
        """Use up fuel, and visit Python for more when it runs out."""
        builder, fuel = self.builder, self["fuel"]
        left = builder.sub(builder.load(fuel), amount)
        builder.store(left, fuel)
        with builder.if_then(builder.and_(may_pause, builder.icmp_signed("<", left, I64(0))), likely=False):
            self.stop_if(self.send(message))
            builder.store(self.setting(Control.fuel), fuel)
