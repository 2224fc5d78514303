"""The warp's function while it is written: where each value is kept, and the forms in which it can be had."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from labkit.runtime.cpu.warps import FRAME_HEADER_BYTES
from labkit.runtime.cpu.widening import affine
from labkit.runtime.cpu.widening.affine import MIRRORED, OPPOSITES, Scalars, changed
from labkit.runtime.cpu.widening.graph import Refusal, Value, is_scalar, members, size_of, spell, wide
from labkit.runtime.cpu.widening.invariants import Invariants
from labkit.runtime.cpu.widening.shapes import Shapes, is_uniform
from labkit.runtime.cpu.widening.writer import EVERY_LANE, FLAGS, Writer, suffix

# Intrinsics whose last operand stays a scalar in their vector form.
_WITH_OPTION = ("@llvm.abs.", "@llvm.ctlz.", "@llvm.cttz.", "@llvm.is.fpclass.")
_FLOAT_OPS = ("fadd", "fsub", "fmul", "fdiv", "fneg", "fcmp", "call")

Spread = Literal["uniform", "contiguous", "strided", "gathered"]
Lane = Callable[[Value], str]


class Abilities(NamedTuple):
    """What the CPU does in one instruction. LLVM would spell out the rest lane by lane."""

    masked_sizes: tuple[int, ...]  # Of the elements that it loads and stores under a mask.
    swapped_bytes: int  # The most that one compare-and-swap takes.
    converts_int64: bool


class Warp(Writer):
    """A value is a vector's name if it is varying, and otherwise its `Scalars`."""

    def __init__(
        self, shapes: Shapes, invariants: Invariants, abilities: Abilities, in_frame: set[Value]
    ) -> None:
        """`in_frame` are the values that have to outlast a suspension."""
        super().__init__()
        self.shapes, self.abilities, self.in_frame = shapes, abilities, in_frame
        self.mask = EVERY_LANE
        self.gathers = 0
        # The name that each invariant has here, and in the function that works it out.
        self.invariants, self._loaded, self._origins = invariants, dict[str, str](), dict[str, str]()
        self.frame_bytes = FRAME_HEADER_BYTES
        # For `inspect_kernel`: the sites that run lane by lane and why, and how each access is spread.
        self.serial: list[tuple[int | None, str]] = []
        self.accesses: list[tuple[int | None, str, Spread]] = []
        self._homes: dict[tuple[Value, bool], list[str]] = {}
        # Parameters, and values that turned out to be constant.
        self.everywhere: dict[Value, Scalars] = {}

    def invariant(self, kind: str, origin: str) -> str:
        if origin not in self._loaded:
            place, name, offset = self.name(), self.name(), self.invariants.offset_of(kind, origin)
            self.prologue.append(f"{place} = getelementptr i8, ptr %invariants, i64 {offset}")
            self.prologue.append(f"{name} = load {kind}, ptr {place}")
            self._loaded[origin], self._origins[name] = name, origin
        return self._loaded[origin]

    def _hoisted(self, *operands: str | int) -> list[str] | None:
        """The operands as the invariants' function has them, if it has them all."""
        names = [str(operand) for operand in operands if str(operand)[0] == "%"]
        if names and all(name in self._origins for name in names):
            return [self._origins.get(str(operand), str(operand)) for operand in operands]
        return None

    def integer(self, op: str, kind: str, left: str | int, right: str | int) -> str:
        if not (operands := self._hoisted(left, right)):
            return super().integer(op, kind, left, right)
        result = self.invariants.integer(op, kind, *operands)
        return self.invariant(kind, result) if result[0] == "%" else result

    def intrinsic(self, name: str, kind: str, *values: str) -> str:
        if operands := self._hoisted(*values):
            return self.invariant(kind, self.invariants.intrinsic(name, kind, *operands))
        return super().intrinsic(name, kind, *values)

    # Values that pass from block to block go through memory. LLVM turns that back into registers.

    def _fields(self, value: Value) -> list[str]:
        if not (shape := self.shapes[value]):
            return ["i32" if value.type == "i1" else wide(value.type)]
        integer = "i64" if value.type == "ptr" else value.type
        return [value.type, *[integer] * len(shape.scaled), *["i1"] * (not shape.exact)]

    def _place_in_frame(self, kind: str) -> str:
        size = size_of(kind)
        start = self.frame_bytes + -self.frame_bytes % (alignment := min(size & -size, 64))
        self.frame_bytes = start + size
        self.prologue.append(f"{(name := self.name())} = getelementptr i8, ptr %frame, i64 {start}")
        return f"{name}, align {alignment}"

    def _home(self, value: Value, in_frame: bool = False) -> Iterator[tuple[str, str]]:
        """The type of each part, and its address."""
        kinds = self._fields(value)
        if (value, in_frame) not in self._homes:
            self._homes[value, in_frame] = list(
                map(self._place_in_frame if in_frame else self.variable, kinds)
            )
        return zip(kinds, self._homes[value, in_frame], strict=True)

    def keep(self, value: Value, held: str | Scalars) -> None:
        if isinstance(held, str):
            parts = [self.mask_of(held) if value.type == "i1" else held]
        else:
            parts = [held.base, *held.factors, held.holds]
            if value.op not in ("phi", "wait") and not any(part[0] == "%" for part in parts):
                self.everywhere[value] = held
                return
        for in_frame in {False, value in self.in_frame}:
            for (kind, place), part in zip(self._home(value, in_frame), parts, strict=False):
                self.store(kind, part, place)

    def restore(self, value: Value) -> None:
        """From the frame, after a suspension."""
        if value not in self.everywhere:
            for (kind, kept), (_, place) in zip(self._home(value, True), self._home(value), strict=True):
                self.store(kind, self.load(kind, kept), place)

    def fetch(self, value: Value) -> Any:
        parts = [self.load(kind, place) for kind, place in self._home(value)]
        if not (shape := self.shapes[value]):
            return self.flags_of(parts[0]) if value.type == "i1" else parts[0]
        holds = "true" if shape.exact else parts.pop()
        return Scalars(value.type, shape, parts[0], tuple(parts[1:]), holds)

    def _held(self, value: Value) -> Any:
        if value not in self.cache:
            self.cache[value] = self.everywhere.get(value) or self.fetch(value)
        return self.cache[value]

    def given(self, value: Value, vector: str) -> Value:
        """Add a varying value that one thread's code does not have."""
        self.shapes.set_varying(value)
        self.cache[value] = vector
        return value

    @contextlib.contextmanager
    def under(self, mask: str) -> Iterator[None]:
        outer, self.mask = self.mask, mask
        yield
        self.mask = outer

    # The forms of a value.

    def scalars(self, value: Value) -> Scalars:
        if value.op == "constant" and (shape := self.shapes[value]):
            return Scalars(value.type, shape, value.detail)
        return self._held(value)

    def scalar(self, value: Value) -> str:
        return self.scalars(value).base

    def vector(self, value: Value) -> str:
        if (key := ("vector", value)) not in self.cache:
            self.cache[key] = self._vector(value)
        return self.cache[key]

    def _vector(self, value: Value) -> str:
        if self.shapes.compares_with_uniform(value):
            lanes, predicate, bound = self.comparison(value)
            if lanes.shape.exact and not lanes.factors:
                return self.flags_of(affine.usually_passing_lanes(self, lanes, predicate, bound))
        if self.shapes.is_deferred(value):
            return self.elementwise(value)
        if not self.shapes[value]:
            return self._held(value)
        if is_scalar(value.type):
            return affine.as_vector(self, self.scalars(value))
        whole, result = self.scalar(value), "poison"
        for position, kind in enumerate(members(value.type) if wide(value.type) else ()):
            field = self.splat(kind, self.let(f"extractvalue {value.type} {whole}, {position}"))
            result = self.let(f"insertvalue {wide(value.type)} {result}, {wide(kind)} {field}, {position}")
        return result

    def comparison(self, value: Value, outcome: bool = True) -> tuple[Scalars, str, str]:
        """The affine side, the predicate by which it gives this outcome, and the uniform side."""
        predicate, (left, right) = value.detail if outcome else changed(value.detail, OPPOSITES), value.args
        if not is_uniform(self.shapes[right]):
            predicate, left, right = changed(predicate, MIRRORED), right, left
        return self.scalars(left), predicate, self.scalar(right)

    def lanes_where(self, condition: Value, outcome: bool = True) -> str:
        """The mask of the active lanes for which an i1 has this outcome."""
        lanes = self.mask_of(self.vector(condition))
        return self.integer("and", "i32", self.integer("xor", "i32", lanes, 0 if outcome else -1), self.mask)

    # The forms of an instruction.

    def one(self, value: Value, operands: Sequence[str], flags: str | None = None) -> str:
        """The instruction for one thread."""
        kinds, flags = [arg.type for arg in value.args], value.flags if flags is None else flags
        if value.op == "call":
            return self.call(value.type, value.detail, *zip(kinds, operands, strict=True), flags=flags)
        text = spell(value, operands, kinds, value.type, flags)
        if value.type != "void":
            return self.let(text)
        self.do(text)
        return ""

    def elementwise(self, value: Value) -> str:
        """The instruction for all lanes. Idle ones may overflow, so integers lose their promises not to."""
        stay_scalar = [
            (value.op == "gep" or (value.op == "select" and not position)) and is_uniform(self.shapes[arg])
            for position, arg in enumerate(value.args)
        ]
        stay_scalar[-1] |= value.detail.startswith(_WITH_OPTION)
        pairs = list(zip(value.args, stay_scalar, strict=True))
        kinds = [arg.type if stays else wide(arg.type) for arg, stays in pairs]
        operands = [self.scalar(arg) if stays else self.vector(arg) for arg, stays in pairs]
        flags = value.flags if value.op in _FLOAT_OPS else ""
        if value.op == "call":
            callee = f"{value.detail.rpartition('.')[0]}.{suffix(kinds[0])}"
            return self.call(wide(value.type), callee, *zip(kinds, operands, strict=True), flags=flags)
        if value.op == "select" and kinds[0] == FLAGS and not is_scalar(value.type):
            raise Refusal("its threads choose between two structures", value.line)
        return self.let(spell(value, operands, kinds, wide(value.type), flags))

    # One lane at a time.

    def reader(self, lane: str, spilled: dict[Value, str] | None = None) -> Lane:
        """A function that gives any value as one lane has it."""
        known: dict[Value, str] = {}

        def read(value: Value) -> str:
            if value in known:
                return known[value]
            if self.shapes.is_deferred(value):
                found = self.one(value, [read(arg) for arg in value.args], "")
            elif self.shapes[value]:
                found = affine.at_lane(self, self.scalars(value), lane)
            elif not is_scalar(value.type):
                raise Refusal("each thread passes on a structure of its own", value.line)
            elif spilled and value in spilled:
                place = self.offset(spilled[value], self.resize(lane, "i32", "i64"), size_of(value.type))
                found = self.load(value.type, place)
            else:
                found = self.let(f"extractelement {wide(value.type)} {self.vector(value)}, i32 {lane}")
            return known.setdefault(value, found)

        return read

    def spill(self, values: Iterable[Value], first_buffer: int = 0) -> dict[Value, str]:
        """Put the vectors behind these values in memory, from which a loop can read one lane cheaply."""
        spilled: dict[Value, str] = {}
        for value in self.shapes.sources(values):
            if not self.shapes[value] and not self.shapes.is_deferred(value) and _fills_bytes(value.type):
                spilled[value] = self.buffer(first_buffer + len(spilled))
                self.store(wide(value.type), self.vector(value), spilled[value], 64)
        return spilled

    @contextlib.contextmanager
    def each_lane(self, values: Sequence[Value], first_buffer: int = 0) -> Iterator[tuple[str, Lane]]:
        """A loop over the active lanes that will read these values. It yields the lane, and its reader."""
        spilled = self.spill(values, first_buffer)
        for value in self.shapes.sources(values):  # Once, and not for each lane.
            if self.shapes[value]:
                self.scalars(value)
        with self.until_empty(self.mask) as rest:
            yield (lane := self.first_lane(rest[0])), self.reader(lane, spilled)
            rest[0] = self.integer("and", "i32", rest[0], self.integer("add", "i32", rest[0], -1))

    @contextlib.contextmanager
    def each_group(self, kind: str, keys: str) -> Iterator[tuple[str, str]]:
        """A loop over the different keys of the active lanes. It yields a key, and the lanes that have it."""
        with self.until_empty(self.mask) as rest:
            key = self.let(f"extractelement {wide(kind)} {keys}, i32 {self.first_lane(rest[0])}")
            same = self.mask_of(self.compare("eq", wide(kind), keys, self.splat(kind, key)))
            yield key, (group := self.integer("and", "i32", same, rest[0]))
            rest[0] = self.integer("xor", "i32", rest[0], group)

    def lane_by_lane(self, value: Value, run: Callable[[Value, list[str]], str] | None = None) -> str:
        """The instruction itself, or what `run` puts in its place, for each active lane in turn."""
        is_plain = is_scalar(value.type)
        kinds = [] if value.type == "void" else [value.type] if is_plain else members(value.type)
        stored = [
            kind if _fills_bytes(kind) else f"i{8 * size_of(kind)}" for kind in kinds if wide(value.type)
        ]
        with self.each_lane(value.args, len(kinds)) as (lane, read):
            result = (run or self.one)(value, [read(arg) for arg in value.args])
            for position, kind in enumerate(kinds):
                field = result if is_plain else self.let(f"extractvalue {value.type} {result}, {position}")
                place = self.offset(self.buffer(position), self.resize(lane, "i32", "i64"), size_of(kind))
                self.store(stored[position], self.resize(field, kind, stored[position]), place)
        whole = "poison"
        for position, kind in enumerate(kinds):
            field = self.load(wide(stored[position]), self.buffer(position), 64)
            if stored[position] != kind:
                field = self.let(f"trunc {wide(stored[position])} {field} to {wide(kind)}")
            if is_plain:
                return field
            whole = self.let(f"insertvalue {wide(value.type)} {whole}, {wide(kind)} {field}, {position}")
        return whole


def _fills_bytes(kind: str) -> bool:
    return is_scalar(kind) and (kind[0] != "i" or kind == f"i{8 * size_of(kind)}")
