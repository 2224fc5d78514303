"""Loads and stores. An idle lane touches nothing."""

from typing import NamedTuple

from labkit.runtime.cpu.warps import LANES
from labkit.runtime.cpu.widening import affine
from labkit.runtime.cpu.widening.affine import LANE_NUMBERS, Scalars
from labkit.runtime.cpu.widening.graph import Value, is_scalar, size_of, wide
from labkit.runtime.cpu.widening.local_arrays import alignment_of
from labkit.runtime.cpu.widening.shapes import FLAT, Affine, Pattern
from labkit.runtime.cpu.widening.warp import Spread, Warp
from labkit.runtime.cpu.widening.writer import EVERY_LANE, FLAGS, suffix, vector_of

_RUN_LENGTHS = (32, 16, 8, 4)
_POINTERS = wide("ptr")


class Runs(NamedTuple):
    """Each run of `length` lanes touches neighbouring elements, or else one.

    If there is a `stride`, that is so only while this pattern's factor is the size of an element.
    """

    length: int
    is_contiguous: bool
    stride: Pattern | None = None


def _steps_by(pattern: Pattern, length: int, step: int) -> bool:
    return all(
        offset == pattern[lane - lane % length] + lane % length * step for lane, offset in enumerate(pattern)
    )


def runs_of(shape: Affine, size: int) -> Runs | None:
    for may_assume in False, True:
        for length in _RUN_LENGTHS:
            moving = [pattern for pattern in shape.scaled if not _steps_by(pattern, length, 0)]
            is_flat = _steps_by(shape.offsets, length, 0)
            if not moving and (is_flat or _steps_by(shape.offsets, length, size)):
                return Runs(length, not is_flat)
            if may_assume and is_flat and len(moving) == 1 and _steps_by(moving[0], length, 1):
                return Runs(length, True, moving[0])
    return None


def note(code: Warp, value: Value) -> None:
    """Keep, for `inspect_kernel`, how an access is spread."""
    if value.line is None:
        return
    is_atomic = value.op not in ("load", "store")
    kind = value.type if value.op == "load" else value.args[is_atomic].type
    spread: Spread = "gathered"
    if shape := code.shapes[value.args[0 if is_atomic else -1]]:
        runs = runs_of(shape, size_of(kind))
        spread = "strided" if not runs or runs.stride else "contiguous" if runs.is_contiguous else "uniform"
    code.accesses.append((value.line, "atomic" if is_atomic else value.op, spread))


def _comes_from_memory(code: Warp, pointer: Value) -> bool:
    """Whether lanes' addresses differ by what they have loaded, and so are hardly ever neighbours."""
    seen, stack = set(), [pointer]
    while stack:
        if (value := stack.pop()) not in seen and not code.shapes[value]:
            if value.op in ("load", "atomicrmw", "cmpxchg"):
                return True
            seen.add(value)
            stack += value.args
    return False


class _Access:
    def __init__(self, code: Warp, value: Value) -> None:
        self.code, self.value, self.pointer = code, value, value.args[-1]
        self.is_load = value.op == "load"
        self.type = value.type if self.is_load else value.args[0].type
        self.size, self.alignment = size_of(self.type), alignment_of(value)
        self.result = wide(self.type) if self.is_load else "void"
        self.is_maskable = self.size in code.abilities.masked_sizes

    def emit(self) -> str:
        code, shape = self.code, self.code.shapes[self.pointer]
        if not shape:
            return self.apart() if _comes_from_memory(code, self.pointer) else self._try_contiguous()
        address, runs = code.scalars(self.pointer), runs_of(shape, self.size)
        if not self.is_load and shape.offsets == FLAT and not shape.scaled:
            return code.choose(address.holds, "void", lambda: self._store_last(address), self.in_turn)
        if not runs or not (runs.is_contiguous or self.is_load):
            return code.choose(address.holds, self.result, self.apart, self.in_turn)
        if not runs.stride:
            return self._in_runs_if(address.holds, address, runs)
        is_dense = code.all_of(
            address.holds, code.compare("eq", "i64", address.terms[runs.stride], self.size)
        )
        if not self._gathers():
            return self._in_runs_if(is_dense, address, runs)
        return code.choose(
            is_dense,
            self.result,
            lambda: self._in_runs_if("true", address, runs),
            lambda: code.choose(address.holds, self.result, self.apart, self.in_turn),
            odds="",
        )

    def in_turn(self) -> str:
        return self.code.lane_by_lane(self.value)

    def _gathers(self) -> bool:
        return self.is_load and self.code.abilities.gathers and self.size in (4, 8)

    def apart(self) -> str:
        """A scatter is no quicker than a loop, on any CPU."""
        code = self.code
        if not self._gathers():
            return self.in_turn()
        is_affine = code.shapes[self.pointer] is not None
        pointers = (
            affine.as_vector(code, code.scalars(self.pointer)) if is_affine else code.vector(self.pointer)
        )
        return code.call(
            self.result,
            f"@llvm.masked.gather.{suffix(self.result)}.{suffix(wide('ptr'))}",
            (wide("ptr"), pointers),
            ("i32", str(self.alignment)),
            (FLAGS, code.flags_of(code.mask)),
            (self.result, "zeroinitializer"),
        )

    def _try_contiguous(self) -> str:
        """Indices such as `i % n` are varying, yet mostly run on from lane to lane."""
        code, pointers = self.code, self.code.vector(self.pointer)
        steps = tuple(lane * self.size for lane in LANE_NUMBERS)
        backwards = vector_of("i64", [-step for step in steps])
        starts = code.let(f"getelementptr i8, {wide('ptr')} {pointers}, {wide('i64')} {backwards}")
        start = code.let(f"freeze ptr {code.let(f'extractelement {_POINTERS} {starts}, i32 0')}")
        strays = code.mask_of(code.compare("ne", _POINTERS, starts, code.splat("ptr", start)))
        is_dense = code.compare("eq", "i32", code.integer("and", "i32", strays, code.mask), 0)
        address, runs = Scalars("ptr", Affine(steps), start), Runs(LANES, True)
        return code.choose(
            is_dense, self.result, lambda: self._in_runs_if("true", address, runs), self.apart, odds=""
        )

    def _store_last(self, address: Scalars) -> str:
        code, lane = self.code, str(LANES - 1)
        if code.mask != EVERY_LANE:
            lane = code.integer(
                "xor", "i32", code.call("i32", "@llvm.ctlz.i32", ("i32", code.mask), ("i1", "true")), lane
            )
        return code.one(self.value, [code.reader(lane)(self.value.args[0]), address.base])

    def _in_runs_if(self, condition: str, address: Scalars, runs: Runs) -> str:
        code = self.code
        is_full = code.compare("eq", "i32", code.mask, EVERY_LANE)

        def whole() -> str:
            return self._in_runs(address, runs, EVERY_LANE)

        def masked() -> str:
            return self._in_runs(address, runs, code.mask)

        if runs.is_contiguous and not self.is_maskable:
            return code.choose(code.all_of(condition, is_full), self.result, whole, self.in_turn)
        if runs.is_contiguous and code.abilities.has_mask_registers:
            return code.choose(condition, self.result, masked, self.in_turn)
        return code.choose(
            condition,
            self.result,
            lambda: code.choose(is_full, self.result, whole, masked, odds=""),
            self.in_turn,
        )

    def _in_runs(self, address: Scalars, runs: Runs, mask: str) -> str:
        code, length = self.code, runs.length
        kind, pieces = f"<{length} x {self.type}>", []
        for first in range(0, LANES, length):
            lanes, place = range(first, first + length), affine.at_lane(code, address, first)
            bits = (
                code.resize(code.integer("lshr", "i32", mask, first), "i32", f"i{length}")
                if mask != EVERY_LANE
                else ""
            )
            if not runs.is_contiguous:
                pieces.append(self._broadcast(place, length, bits))
            elif self.is_load:
                pieces.append(self._run(place, length, bits, "zeroinitializer"))
            else:
                stored = code.vector(self.value.args[0])
                self._run(
                    place,
                    length,
                    bits,
                    code.shuffle(wide(self.type), stored, "poison", lanes) if length < LANES else stored,
                )
        while len(pieces) > 1:
            pairs, length = zip(pieces[::2], pieces[1::2], strict=True), 2 * length
            pieces = [code.shuffle(kind, one, other, range(length)) for one, other in pairs]
            kind = f"<{length} x {self.type}>"
        return pieces[0] if pieces else ""

    def _run(self, place: str, length: int, bits: str, values: str) -> str:
        """Load or store neighbouring elements. `bits` is their mask, unless all lanes are active."""
        code, kind = self.code, f"<{length} x {self.type}>"
        if bits:
            flags = f"<{length} x i1>", code.once(f"bitcast i{length} {bits} to <{length} x i1>")
            where = ("ptr", place), ("i32", str(self.alignment)), flags
            if self.is_load:
                return code.call(kind, f"@llvm.masked.load.{suffix(kind)}.p0", *where, (kind, values))
            return code.call("void", f"@llvm.masked.store.{suffix(kind)}.p0", (kind, values), *where)
        if self.is_load:
            return code.let(f"load {kind}, ptr {place}, align {self.alignment}")
        code.do(f"store {kind} {values}, ptr {place}, align {self.alignment}")
        return ""

    def _broadcast(self, place: str, length: int, bits: str) -> str:
        code, kind = self.code, f"<{length} x {self.type}>"
        if bits:
            place = code.let(
                f"select i1 {code.compare('ne', f'i{length}', bits, 0)}, ptr {place}, ptr %block"
            )
        element = code.let(f"load {self.type}, ptr {place}, align {min(self.alignment, 8)}")
        return code.shuffle(
            kind,
            code.let(f"insertelement {kind} poison, {self.type} {element}, i32 0"),
            "poison",
            [0] * length,
        )


def access(code: Warp, value: Value) -> str:
    """A load that is varying, or any store."""
    kind = value.type if value.op == "load" else value.args[0].type
    if value.flags or not is_scalar(kind) or (kind[0] == "i" and kind not in ("i8", "i16", "i32", "i64")):
        return code.lane_by_lane(value)
    return _Access(code, value).emit()


def fill(code: Warp, value: Value) -> None:
    """Set every byte of the active lanes' copies of an interleaved local array."""
    start, byte, length = map(code.scalar, value.args[:3])
    kind = f"i{8 * value.scale}"
    element = int.from_bytes(bytes([int(byte) % 256]) * value.scale, signed=True)
    with code.until_empty(str(int(length) // value.scale)) as rows:
        rows[0] = code.integer("add", "i32", rows[0], -1)
        place = code.offset(start, code.resize(rows[0], "i32", "i64"), value.scale * LANES)
        old = code.let(f"load {wide(kind)}, ptr {place}, align 1")
        new = code.blend(code.mask, kind, code.splat(kind, str(element)), old)
        code.do(f"store {wide(kind)} {new}, ptr {place}, align 1")
