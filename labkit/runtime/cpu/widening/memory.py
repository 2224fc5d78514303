"""Loads and stores. An idle lane touches nothing.

Gather and scatter instructions are not used: on the CPUs that were measured, plain loads are quicker. Nor is
a full warp's access masked, which would keep the CPU from fetching ahead.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from labkit.runtime.cpu.warps import LANES
from labkit.runtime.cpu.widening import affine, strides
from labkit.runtime.cpu.widening.affine import LANE_NUMBERS, Scalars
from labkit.runtime.cpu.widening.graph import Value, is_scalar, reach, size_of, wide
from labkit.runtime.cpu.widening.local_arrays import alignment_of
from labkit.runtime.cpu.widening.shapes import FLAT, Affine, Pattern, Shapes
from labkit.runtime.cpu.widening.warp import Spread, Warp
from labkit.runtime.cpu.widening.writer import EVERY_LANE, LIKELY, suffix, vector_of

_RUN_LENGTHS = (32, 16, 8, 4)
_INTS = wide("i32")
_PAGE_BYTES = 4096  # The least that any system has.
# A gather that is spelled out is a hundred instructions to compile. After this many, they are loops.
_MAX_UNROLLED_GATHERS = 32


class Runs(NamedTuple):
    """Each run of `length` lanes touches neighbouring elements, or else one.

    If there is a `stride`, that is so only while this pattern's factor is the size of an element.
    """

    length: int
    is_contiguous: bool
    stride: Pattern | None = None

    def holds(self, code: Warp, address: Scalars, size: int) -> str:
        is_dense = code.compare("eq", "i64", address.terms[self.stride], size) if self.stride else "true"
        return code.all_of(address.holds, is_dense)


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


def spread_of(shapes: Shapes, access: Value) -> Spread:
    is_atomic = access.op not in ("load", "store")
    if not (shape := shapes[access.args[0 if is_atomic else -1]]):
        return "gathered"
    runs = runs_of(shape, size_of(access.type if access.op == "load" else access.args[is_atomic].type))
    return "strided" if not runs or runs.stride else "contiguous" if runs.is_contiguous else "uniform"


def comes_from_memory(shapes: Shapes, value: Value) -> bool:
    """Whether lanes differ in it by what they have loaded."""
    sources = reach([value], lambda source: () if shapes[source] else source.args)
    return any(source.op in ("load", "atomicrmw", "cmpxchg") and not shapes[source] for source in sources)


def is_private(pointer: Value) -> bool:
    """Whether it points into shared or local memory, which only one core ever touches."""
    return all(
        value.source_pointers
        or value.op == "alloca"
        or (value.op == "parameter" and "shared" in value.detail)
        for value in reach([pointer], lambda value: value.source_pointers)
    )


def distances_of(code: Warp, pointer: Value) -> tuple[str, str] | None:
    """For a narrow address: the array's start, and a vector of distances in units of the pointer's scale."""
    if not pointer.is_narrow_address:
        return None
    start, distances = code.scalars(pointer.args[0]), code.vector(pointer.args[1])
    if not start.shape.is_uniform:  # A local array.
        if start.shape.offsets[1] % pointer.scale:
            return None
        steps = vector_of("i32", [offset // pointer.scale for offset in start.shape.offsets])
        distances = code.once(f"add {_INTS} {distances}, {steps}")
    return start.base, distances


class _LoadOrStore:
    def __init__(self, code: Warp, value: Value) -> None:
        self.code, self.value, self.pointer = code, value, value.args[-1]
        self.is_load = value.op == "load"
        self.type = value.type if self.is_load else value.args[0].type
        self.size = size_of(self.type)
        self.alignment = min(alignment_of(value), self.size)
        self.result = wide(self.type) if self.is_load else "void"
        self.is_full = code.compare("eq", "i32", code.mask, EVERY_LANE)

    def emit(self) -> str:
        code, shape = self.code, self.code.shapes[self.pointer]
        if not shape:
            return self._varying()
        address, runs = code.scalars(self.pointer), runs_of(shape, self.size)
        if not self.is_load and shape.offsets == FLAT and not shape.scaled:
            return code.choose(address.holds, "void", lambda: self._store_last(address), self._in_turn)
        if not runs or not (runs.is_contiguous or self.is_load):
            return self._strided(address)
        otherwise = (lambda: self._strided(address)) if runs.stride else self._in_turn
        return self._in_runs_if(runs.holds(code, address, self.size), address, runs, otherwise)

    def _in_turn(self) -> str:
        return self.code.lane_by_lane(self.value)

    def _may_unroll(self) -> bool:
        self.code.gathers += 1
        return self.code.gathers <= _MAX_UNROLLED_GATHERS

    def _gather(self, places: Iterable[str]) -> str:
        code, result = self.code, "poison"
        for lane, place in enumerate(places):
            element = code.load(self.type, place, self.alignment)
            result = code.let(f"insertelement {self.result} {result}, {self.type} {element}, i32 {lane}")
        return result

    def _strided(self, address: Scalars) -> str:
        code, is_regular = self.code, self.code.all_of(address.holds, self.is_full)
        may_permute = self.is_load or self.size in code.abilities.masked_sizes

        def permuted(offsets: Pattern) -> str:
            if self.is_load:
                return strides.load(code, self.type, address.base, offsets)
            return strides.store(code, self.type, address.base, offsets, code.vector(self.value.args[0]))

        def places() -> Iterable[str]:
            """Each from the last, so that LLVM does not keep 32 offsets in registers that it lacks."""
            yield (place := address.base)
            for lane in range(1, LANES):
                yield (place := code.offset(place, affine.step_to(code, address, lane)))

        def apart() -> str:
            return self._gather(places()) if self.is_load else self._in_turn()

        def triples() -> str:
            is_triple = code.compare("eq", "i64", address.factors[0], 3 * self.size)
            offsets = tuple(3 * self.size * lane for lane in LANE_NUMBERS)
            return code.choose(is_triple, self.result, lambda: permuted(offsets), apart, "")

        if may_permute and strides.is_near(address.shape, self.size):
            return code.choose(
                is_regular, self.result, lambda: permuted(address.shape.offsets), self._in_turn
            )
        # A lane for each row of a contiguous array. Rows of three, such as points and colours, are common.
        is_rows = (
            address.shape.form._replace(exact=True) == Affine(FLAT, (LANE_NUMBERS,))
            and self.pointer.scale > 1
        )
        if may_permute and is_rows and self._may_unroll():
            return code.choose(is_regular, self.result, triples, self._in_turn)
        return code.choose(
            is_regular if self.is_load and self._may_unroll() else "false", self.result, apart, self._in_turn
        )

    def _varying(self) -> str:
        code, scale = self.code, self.pointer.scale
        if not (narrow := distances_of(code, self.pointer)):
            return self._in_turn()
        start, distances = narrow

        def place(distance: str) -> str:
            return code.offset(start, code.resize(distance, "i32", "i64", "sext"), scale)

        def apart() -> str:
            if not (self.is_load and self._may_unroll()):
                return self._in_turn()
            # Idle lanes read the first element. Left in registers, the distances would be slower to get at.
            table, safe = code.buffer(0), code.blend(code.mask, "i32", distances, "zeroinitializer")
            code.do(f"store volatile {_INTS} {safe}, ptr {table}, align 64")
            return self._gather(
                place(code.load("i32", code.offset(table, 4 * lane))) for lane in LANE_NUMBERS
            )

        own_step = code.scalars(self.pointer.args[0]).shape.offsets[1]  # Of a local array.
        if (
            self.size % scale
            or own_step not in (0, self.size)
            or comes_from_memory(code.shapes, self.pointer)
        ):
            return apart()
        # Indices such as `i % n` are varying, yet mostly run on from lane to lane.
        steps = tuple(lane * self.size for lane in LANE_NUMBERS)
        firsts = code.let(f"sub {_INTS} {distances}, {vector_of('i32', [step // scale for step in steps])}")
        first = code.let(f"freeze i32 {code.let(f'extractelement {_INTS} {firsts}, i32 0')}")
        strays = code.mask_of(code.compare("ne", _INTS, firsts, code.splat("i32", first)))
        is_dense = code.compare("eq", "i32", code.integer("and", "i32", strays, code.mask), 0)
        return self._in_runs_if(
            is_dense, Scalars("ptr", Affine(steps), place(first)), Runs(LANES, True), apart
        )

    def _store_last(self, address: Scalars) -> str:
        code, lane = self.code, str(LANES - 1)
        if code.mask != EVERY_LANE:
            idle = code.call("i32", "@llvm.ctlz.i32", ("i32", code.mask), ("i1", "true"))
            lane = code.integer("xor", "i32", idle, lane)
        return code.one(self.value, [code.reader(lane)(self.value.args[0]), address.base])

    def _in_runs_if(self, condition: str, address: Scalars, runs: Runs, otherwise: Callable[[], str]) -> str:
        code, odds = self.code, LIKELY if otherwise == self._in_turn else ""
        if runs == Runs(LANES, True) and is_private(self.pointer):
            return code.choose(condition, self.result, lambda: self._privately(address.base), otherwise, odds)

        def whole() -> str:
            return self._in_runs(address, runs, EVERY_LANE)

        def masked() -> str:
            if runs.is_contiguous and self.size not in code.abilities.masked_sizes:
                return self._in_turn()
            return self._in_runs(address, runs, code.mask)

        def partly() -> str:
            if not (self.is_load and runs.is_contiguous and runs.length == LANES):
                return masked()
            # Idle lanes cannot fault on a page that an active one reads.
            within = code.integer(
                "and", "i64", code.once(f"ptrtoint ptr {address.base} to i64"), _PAGE_BYTES - 1
            )
            on_one_page = code.compare("ule", "i64", within, _PAGE_BYTES - LANES * self.size)
            return code.choose(on_one_page, self.result, whole, masked)

        return code.choose(
            condition,
            self.result,
            lambda: code.choose(self.is_full, self.result, whole, partly),
            otherwise,
            odds,
        )

    def _privately(self, start: str) -> str:
        """No other core sees this memory, and it has a margin, so idle lanes may read and rewrite it."""
        code = self.code
        if self.is_load:
            return self._run(start, LANES, "", "")
        values = code.vector(self.value.args[0])
        if code.mask != EVERY_LANE:
            old = code.load(wide(self.type), start, self.alignment)
            values = code.blend(code.mask, self.type, values, old)
        return self._run(start, LANES, "", values)

    def _in_runs(self, address: Scalars, runs: Runs, mask: str) -> str:
        code, length = self.code, runs.length
        kind, pieces = f"<{length} x {self.type}>", []
        for first in range(0, LANES, length):
            place, bits = affine.at_lane(code, address, first), ""
            if mask != EVERY_LANE:
                bits = code.resize(code.integer("lshr", "i32", mask, first), "i32", f"i{length}")
            if not runs.is_contiguous:
                pieces.append(self._broadcast(place, length, bits))
            elif self.is_load:
                pieces.append(self._run(place, length, bits, "zeroinitializer"))
            else:
                stored = code.part(self.type, code.vector(self.value.args[0]), first, length)
                self._run(place, length, bits, stored)
        while len(pieces) > 1:
            pairs, length = zip(pieces[::2], pieces[1::2], strict=True), 2 * length
            pieces = [code.shuffle(kind, one, other, range(length)) for one, other in pairs]
            kind = f"<{length} x {self.type}>"
        return pieces[0] if pieces else ""

    def _run(self, place: str, length: int, bits: str, values: str) -> str:
        """Load or store neighbouring elements. `bits` is their mask, unless all lanes are active."""
        code, kind = self.code, f"<{length} x {self.type}>"
        flags = f"<{length} x i1>", bits and code.once(f"bitcast i{length} {bits} to <{length} x i1>")
        if self.is_load and bits:
            where = ("ptr", place), ("i32", str(self.alignment)), flags
            return code.call(kind, f"@llvm.masked.load.{suffix(kind)}.p0", *where, (kind, values))
        if self.is_load:
            return code.load(kind, place, self.alignment)
        if bits:
            code.masked_store(kind, values, place, self.alignment, flags)
        else:
            code.store(kind, values, place, self.alignment)
        return ""

    def _broadcast(self, place: str, length: int, bits: str) -> str:
        code, kind = self.code, f"<{length} x {self.type}>"
        if bits:
            code.declarations["@labkit.zero"] = "@labkit.zero = private constant i64 0"
            is_needed = code.compare("ne", f"i{length}", bits, 0)
            place = code.let(f"select i1 {is_needed}, ptr {place}, ptr @labkit.zero")
        element = code.load(self.type, place, self.alignment)
        first = code.let(f"insertelement {kind} poison, {self.type} {element}, i32 0")
        return code.shuffle(kind, first, "poison", [0] * length)


def access(code: Warp, value: Value) -> str:
    """A load that is varying, or any store."""
    kind = value.type if value.op == "load" else value.args[0].type
    if value.flags or not is_scalar(kind) or (kind[0] == "i" and kind not in ("i8", "i16", "i32", "i64")):
        return code.lane_by_lane(value)
    return _LoadOrStore(code, value).emit()


def fill(code: Warp, value: Value) -> None:
    """Set every byte of the active lanes' copies of an interleaved local array."""
    start, byte, length = map(code.scalar, value.args[:3])
    kind = f"i{8 * value.scale}"
    element = int.from_bytes(bytes([int(byte) % 256]) * value.scale, signed=True)
    with code.until_empty(str(int(length) // value.scale)) as rows:
        rows[0] = code.integer("add", "i32", rows[0], -1)
        place = code.offset(start, code.resize(rows[0], "i32", "i64"), value.scale * LANES)
        old = code.load(wide(kind), place, 1)
        new = code.blend(code.mask, kind, code.splat(kind, str(element)), old)
        code.store(wide(kind), new, place, 1)
