"""One thread's LLVM code, in a form that Python can change. Types are kept as LLVM spells them."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from labkit.runtime.cpu.warps import LANES

_BINARY = "add sub mul shl lshr ashr and or xor udiv sdiv urem srem fadd fsub fmul fdiv frem"
_CASTS = "trunc zext sext fptrunc fpext fptoui fptosi uitofp sitofp ptrtoint ptrtoaddr inttoptr bitcast"
BINARY, CASTS = frozenset(_BINARY.split()), frozenset(_CASTS.split())
DIVISIONS = frozenset(["sdiv", "udiv", "srem", "urem"])
_BITS = {"half": 16, "bfloat": 16, "float": 32, "double": 64, "ptr": 64}
_PUNCTUATION = re.compile(r"[(\[{<>}\]),]")


class Refusal(Exception):
    """The kernel has to run thread by thread. `line` is a site's number, where one is to blame."""

    def __init__(self, reason: str, line: int | None = None) -> None:
        super().__init__(reason)
        self.line = line


@dataclass(eq=False)
class Value:
    """An instruction, or else a "constant" or a "parameter".

    `detail` is a constant's text, a parameter's name, a comparison's predicate, a callee, or the text that
    follows the operands. Two instructions are not LLVM's. A "gep" adds `args[1] * scale` bytes to `args[0]`.
    A "guard" stops the launch with its `failure` unless `args[0]` equals `detail`. If it has a second
    operand, that is a quicker test, which implies that it passes.
    """

    op: str
    type: str
    args: list["Value"] = field(default_factory=list)
    detail: str = ""
    flags: str = ""
    line: int | None = None
    scale: int = 1
    has_effects: bool = False
    is_rare: bool = False  # It is an arm of a `select` that few threads take.
    is_cold: bool = False  # Only a check that may fail needs it.
    sources: list["Block"] = field(default_factory=list)  # Where each of a phi's values comes from.
    failure: list["Value"] = field(default_factory=list)

    @property
    def number(self) -> int | None:
        return literal(self.detail) if self.op == "constant" else None

    @property
    def is_undefined(self) -> bool:
        return self.op == "constant" and self.detail in ("undef", "poison")

    @property
    def is_narrow_address(self) -> bool:
        """Whether it is an array's start plus an i32."""
        return self.op == "gep" and self.args[1].type == "i32"

    @property
    def source_pointers(self) -> list["Value"]:
        """Those that it is an offset from, or a choice among."""
        return [arg for arg in self.args if arg.type == "ptr"] if self.op in ("gep", "phi", "select") else []

    def coming_from(self, source: "Block") -> "Value":
        return self.args[self.sources.index(source)]

    def inputs(self) -> list["Value"]:
        inner = (arg for step in self.failure for arg in step.args if arg not in self.failure)
        return [*self.args, *inner] if self.failure else self.args


@dataclass(eq=False)
class Block:
    """With two successors, the first is taken if `condition` holds. A successor of None is a return.

    A barrier or a warp operation is the last thing that its block does.
    """

    phis: list[Value] = field(default_factory=list)
    body: list[Value] = field(default_factory=list)
    condition: Value | None = None
    successors: list["Block | None"] = field(default_factory=list)

    @property
    def targets(self) -> list["Block"]:
        return [block for block in self.successors if block]

    @property
    def wait(self) -> Value | None:
        return self.body[-1] if self.body and self.body[-1].op == "wait" else None

    def values(self) -> list[Value]:
        return self.phis + self.body

    def reads(self, of_body: bool = True) -> Iterator[Value]:
        """All that it uses, with what it hands to its successors' phis."""
        for value in self.body if of_body else ():
            yield from value.inputs()
        if self.condition:
            yield self.condition
        for target in self.targets:
            yield from (phi.coming_from(self) for phi in target.phis)


Node = TypeVar("Node", Block, Value)


def reach(starts: Iterable[Node], edges: Callable[[Node], Iterable[Node]]) -> dict[Node, None]:
    """The starts and all that follows from them. It is an ordered set, so that the code is repeatable."""
    seen: dict[Node, None] = {}
    stack = list(starts)
    while stack:
        if (node := stack.pop()) not in seen:
            seen[node] = None
            stack += edges(node)
    return seen


def constant(kind: str, value: object) -> Value:
    return Value("constant", kind, detail=str(value))


def literal(text: str) -> int | None:
    return int(text) if text.removeprefix("-").isdigit() else None


def signed(number: int, bits: int) -> int:
    return (number + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def split(text: str) -> list[str]:
    """At the commas that are in no brackets."""
    parts, start, depth = [], 0, 0
    for found in _PUNCTUATION.finditer(text):
        depth += (found[0] in "([{<") - (found[0] in ")]}>")
        if found[0] == "," and not depth:
            parts.append(text[start : found.start()].strip())
            start = found.end()
    return [*parts, text[start:].strip()] if text.strip() else []


def is_scalar(kind: str) -> bool:
    return kind[0] == "i" or kind in _BITS


def bits_of(kind: str) -> int:
    return _BITS.get(kind) or int(kind[1:])


def members(kind: str) -> list[str]:
    """The types in a structure, an array or a vector."""
    if "{" in kind[:2]:
        return split(kind.strip("<>")[1:-1])
    count, element = kind[1:-1].split(" x ", 1)
    return [element] * int(count)


@functools.cache
def layout(kind: str) -> tuple[int, int, tuple[int, ...]]:
    """A type's size and alignment in bytes, and where a structure's fields start."""
    if is_scalar(kind):
        size = 1 << ((bits_of(kind) - 1) // 8).bit_length()
        return size, size, ()
    if "{" not in kind[:2]:
        count, element = kind[1:-1].split(" x ", 1)
        size, alignment, _ = layout(element)
        if kind[0] == "[":
            return size * int(count), alignment, ()
        return (size := 1 << (size * int(count) - 1).bit_length()), size, ()
    end, widest, starts = 0, 1, []
    for size, alignment, _ in map(layout, members(kind)):
        alignment = 1 if kind[0] == "<" else alignment
        starts.append(end + -end % alignment)
        end, widest = starts[-1] + size, max(widest, alignment)
    return end + -end % widest, widest, tuple(starts)


def size_of(kind: str) -> int:
    return layout(kind)[0]


@functools.cache
def wide(kind: str) -> str:
    """The type that holds a value for each lane. A structure becomes a structure of vectors."""
    if is_scalar(kind):
        return f"<{LANES} x {kind}>"
    if kind[0] == "{" and all(map(is_scalar, members(kind))):
        return f"{{ {', '.join(map(wide, members(kind)))} }}"
    raise Refusal(f"each thread holds a value of LLVM's type {kind}, which has no vector form")


def spell(value: Value, operands: Sequence[str], types: Sequence[str], result: str, flags: str) -> str:
    """Any instruction but a call, with other operands and types."""
    op, typed = value.op, ", ".join(map("{} {}".format, types, operands))
    if op in BINARY or op in ("icmp", "fcmp"):
        return f"{op} {flags} {value.detail} {types[0]} {operands[0]}, {operands[1]}"
    if op in CASTS:
        return f"{op} {flags} {typed} to {result}"
    if op == "gep":
        return f"getelementptr [{value.scale} x i8], {typed}"
    if op == "load":
        return f"load {flags} {result}, {typed}{value.detail}"
    return f"{op} {flags} {typed}{value.detail}"
