"""Writing LLVM assembly. A mask is an i32, with a bit for each lane."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from labkit.runtime.cpu.state import FAILED
from labkit.runtime.cpu.warps import LANES
from labkit.runtime.cpu.widening.graph import bits_of, literal, signed, wide

EVERY_LANE, FLAGS = "-1", wide("i1")
LIKELY, UNLIKELY = ", !prof !0", ", !prof !1"
_WEIGHTS = '!0 = !{!"branch_weights", i32 2000, i32 1}\n!1 = !{!"branch_weights", i32 1, i32 2000}'
_FOLDS = {name: getattr(operator, name) for name in ("add", "sub", "mul", "xor")} | {
    "and": operator.and_,
    "or": operator.or_,
}
_IDENTITIES = {"add": 0, "or": 0, "xor": 0, "mul": 1, "and": -1}
_SUFFIXES = {"half": "f16", "bfloat": "bf16", "float": "f32", "double": "f64", "ptr": "p0"}

Argument = tuple[str, str]


def suffix(kind: str) -> str:
    """How an intrinsic's name spells a type."""
    if kind[0] != "<":
        return _SUFFIXES.get(kind, kind)
    count, element = kind[1:-1].split(" x ")
    return f"v{count}{suffix(element)}"


def vector_of(kind: str, items: Sequence[object]) -> str:
    return "<" + ", ".join(f"{kind} {item}" for item in items) + ">"


class Writer:
    """One function's body. Values are their names or their literal text."""

    def __init__(self) -> None:
        self.prologue: list[str] = []
        self.lines: list[str] = []
        self.declarations: dict[str, str] = {}
        self.label = "entry"
        # Values that have been worked out on the way to here.
        self.cache: dict[object, Any] = {}
        self._numbers = itertools.count()
        self._buffers: dict[int, str] = {}

    def assembly(self, header: str) -> str:
        body = "\n".join([header + " {", "entry:", *self.prologue, *self.lines])
        return "\n".join([*self.declarations.values(), body, f"failed:\nret i32 {FAILED}\n}}", _WEIGHTS])

    def name(self) -> str:
        return f"%v{next(self._numbers)}"

    def do(self, text: str) -> None:
        self.lines.append(text)

    def let(self, text: str) -> str:
        self.lines.append(f"{(name := self.name())} = {text}")
        return name

    def once(self, text: str) -> str:
        """For an instruction that touches no memory."""
        if text not in self.cache:
            self.cache[text] = self.let(text)
        return self.cache[text]

    def load(self, kind: str, place: str, alignment: int = 0) -> str:
        return self.let(f"load {kind}, ptr {place}" + f", align {alignment}" * bool(alignment))

    def store(self, kind: str, value: str | int, place: str, alignment: int = 0) -> None:
        self.do(f"store {kind} {value}, ptr {place}" + f", align {alignment}" * bool(alignment))

    def masked_store(self, kind: str, values: str, place: str, alignment: int, flags: Argument) -> None:
        callee = f"@llvm.masked.store.{suffix(kind)}.p0"
        self.call("void", callee, (kind, values), ("ptr", place), ("i32", str(alignment)), flags)

    def update(self, op: str, kind: str, place: str, operand: str | int) -> str:
        """Combine an integer in memory with another. Returns the new value."""
        self.store(kind, result := self.integer(op, kind, self.load(kind, place), operand), place)
        return result

    def variable(self, kind: str, initial: str | None = None) -> str:
        self.prologue.append(f"{(name := self.name())} = alloca {kind}")
        if initial:
            self.prologue.append(f"store {kind} {initial}, ptr {name}")
        return name

    def buffer(self, number: int) -> str:
        """Scratch memory that can hold any vector."""
        if number not in self._buffers:
            self._buffers[number] = self.variable(f"[{16 * LANES} x i8], align 64")
        return self._buffers[number]

    def call(self, result: str, callee: str, *args: Argument, flags: str = "") -> str:
        self.declarations.setdefault(
            callee, f"declare {result} {callee}({', '.join(arg[0] for arg in args)})"
        )
        text = f"call {flags} {result} {callee}({', '.join(map(' '.join, args))})"
        if result != "void":
            return self.let(text)
        self.do(text)
        return ""

    def intrinsic(self, name: str, kind: str, *values: str) -> str:
        """One whose operands and result all have one type."""
        if (key := (name, kind, *values)) not in self.cache:
            self.cache[key] = self.call(
                kind, f"@llvm.{name}.{suffix(kind)}", *((kind, value) for value in values)
            )
        return self.cache[key]

    # Arithmetic, done at once where the operands are known.

    def integer(self, op: str, kind: str, left: str | int, right: str | int) -> str:
        one, other = literal(left := str(left)), literal(right := str(right))
        if op in _FOLDS and one is not None and other is not None:
            return str(signed(_FOLDS[op](one, other), bits_of(kind)))
        if other == _IDENTITIES.get(op, 0):
            return left
        if one is not None and one == _IDENTITIES.get(op):
            return right
        if op in ("mul", "and") and 0 in (one, other):
            return "0"
        return self.once(f"{op} {kind} {left}, {right}")

    def compare(self, predicate: str, kind: str, left: str | int, right: str | int) -> str:
        if predicate in ("eq", "ne") and None not in (literal(str(left)), literal(str(right))):
            return str((str(left) == str(right)) == (predicate == "eq")).lower()
        return self.once(f"icmp {predicate} {kind} {left}, {right}")

    def resize(self, value: str, source: str, target: str, extend: str = "zext") -> str:
        if source == target:
            return value
        if (number := literal(value)) is not None:
            return str(
                signed(number % (1 << bits_of(source)) if extend == "zext" else number, bits_of(target))
            )
        return self.once(
            f"{extend if bits_of(source) < bits_of(target) else 'trunc'} {source} {value} to {target}"
        )

    def all_of(self, *conditions: str) -> str:
        result = "true"
        for condition in dict.fromkeys(conditions):
            if "false" in (result, condition):
                return "false"
            if condition != "true":
                result = condition if result == "true" else self.once(f"and i1 {result}, {condition}")
        return result

    def offset(self, pointer: str, distance: str | int, scale: int = 1) -> str:
        if str(distance) == "0":
            return pointer
        return self.once(f"getelementptr [{scale} x i8], ptr {pointer}, i64 {distance}")

    # Vectors and masks.

    def splat(self, kind: str, value: str) -> str:
        if value[0] != "%":
            return f"splat ({kind} {value})"
        first = self.once(f"insertelement {wide(kind)} poison, {kind} {value}, i32 0")
        return self.shuffle(wide(kind), first, "poison", [0] * LANES)

    def shuffle(self, kind: str, one: str, other: str, order: Sequence[int]) -> str:
        picks = vector_of("i32", order) if any(order) else "zeroinitializer"
        return self.once(f"shufflevector {kind} {one}, {kind} {other}, <{len(order)} x i32> {picks}")

    def part(self, kind: str, vector: str, first: int, count: int) -> str:
        return (
            self.shuffle(wide(kind), vector, "poison", range(first, first + count))
            if count < LANES
            else vector
        )

    def flags_of(self, mask: str) -> str:
        """A mask as a vector of i1."""
        if mask == EVERY_LANE:
            return "splat (i1 true)"
        flags = self.once(f"bitcast i32 {mask} to {FLAGS}")
        self.cache["mask of", flags] = mask
        return flags

    def mask_of(self, flags: str) -> str:
        """Idle lanes may hold poison, which must not spread to the others' bits."""
        if ("mask of", flags) in self.cache:
            return self.cache["mask of", flags]
        return self.once(f"bitcast {FLAGS} {self.once(f'freeze {FLAGS} {flags}')} to i32")

    def blend(self, mask: str, kind: str, chosen: str, otherwise: str) -> str:
        if mask == EVERY_LANE:
            return chosen
        return self.once(
            f"select {FLAGS} {self.flags_of(mask)}, {wide(kind)} {chosen}, {wide(kind)} {otherwise}"
        )

    def blend_masks(self, mask: str, chosen: str, otherwise: str) -> str:
        """Each is read once, since one that has never been set may differ from read to read."""
        kept = self.integer("and", "i32", otherwise, self.integer("xor", "i32", mask, EVERY_LANE))
        return self.integer("or", "i32", self.integer("and", "i32", chosen, mask), kept)

    def first_lane(self, mask: str) -> str:
        return (
            "0" if mask == EVERY_LANE else self.call("i32", "@llvm.cttz.i32", ("i32", mask), ("i1", "true"))
        )

    def has_lanes(self, mask: str) -> str:
        return self.compare("ne", "i32", mask, 0)

    # Control.

    def new_label(self) -> str:
        return f"b{next(self._numbers)}"

    def begin(self, label: str) -> None:
        self.label = label
        self.do(f"{label}:")

    def jump(self, label: str) -> None:
        self.do(f"br label %{label}")

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """For code that not every path runs, so that its values are of no use afterwards."""
        cache, self.cache = self.cache, dict(self.cache)
        yield
        self.cache = cache

    @contextlib.contextmanager
    def when(
        self, condition: str, odds: str = "", holds: bool = True, returns: bool = True
    ) -> Iterator[None]:
        """The body runs if `condition` equals `holds`. Unless it `returns`, it must end with a jump."""
        body, after = self.new_label(), self.new_label()
        first, second = (body, after) if holds else (after, body)
        self.do(f"br i1 {condition}, label %{first}, label %{second}{odds}")
        with self.aside():
            self.begin(body)
            yield
            if returns:
                self.jump(after)
        self.begin(after)

    def choose(
        self,
        condition: str,
        kind: str,
        then: Callable[[], str],
        otherwise: Callable[[], str],
        odds: str = LIKELY,
    ) -> str:
        if condition in ("true", "false"):
            return then() if condition == "true" else otherwise()
        *labels, after = (self.new_label() for _ in range(3))
        self.do(f"br i1 {condition}, label %{labels[0]}, label %{labels[1]}{odds}")
        results = []
        for label, emit in zip(labels, (then, otherwise), strict=True):
            with self.aside():
                self.begin(label)
                results.append(f"[{emit()}, %{self.label}]")
                self.jump(after)
        self.begin(after)
        return "" if kind == "void" else self.let(f"phi {kind} {', '.join(results)}")

    @contextlib.contextmanager
    def until_empty(self, mask: str) -> Iterator[list[str]]:
        """A loop. It yields [the lanes that are left], and the body puts there what it leaves of them."""
        before, loop, after = self.label, self.new_label(), self.new_label()
        self.jump(loop)
        self.begin(loop)
        position, rest = len(self.lines), [left := self.name()]
        with self.aside():
            yield rest
            self.lines.insert(position, f"{left} = phi i32 [{mask}, %{before}], [{rest[0]}, %{self.label}]")
            self.do(f"br i1 {self.has_lanes(rest[0])}, label %{loop}, label %{after}, !llvm.loop !2")
        self.declarations["!2"] = '!2 = distinct !{!2, !3}\n!3 = !{!"llvm.loop.unroll.disable"}'
        self.begin(after)
