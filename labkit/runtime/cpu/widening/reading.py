"""Reading a function from LLVM's assembly. That is many times as quick as asking llvmlite for each part."""

import re
from collections.abc import Collection, Mapping

from labkit.runtime.cpu.warps import STOP, WAIT, WRAPPED
from labkit.runtime.cpu.widening.graph import (
    BINARY,
    CASTS,
    Block,
    Refusal,
    Value,
    constant,
    layout,
    members,
    size_of,
    split,
)

_WORDS = "nsw nuw nusw exact disjoint nneg samesign inbounds fast nnan ninf nsz arcp contract afn reassoc"
_FLAGS = re.compile(rf"(?:(?:{_WORDS.replace(' ', '|')}|atomic|volatile|weak|\w+cc) )*")
_ATTRIBUTES = re.compile(
    r"(?:(?:noundef|nonnull|noalias|nocapture|readonly|readnone|writeonly|writable|returned|immarg|signext"
    r"|zeroext|nofree|dead_on_\w+|align \d+|(?:dereferenceable\w*|range|captures|nofpclass)\([^)]*\)"
    r"|initializes\(\(.*?\)\)) )*"
)
_ORDERING = re.compile(r"(?: (?:unordered|monotonic|acquire|release|acq_rel|seq_cst))*(?:, align \d+)?$")
_DECORATION = re.compile(r", ![\w.]+ !\d+| #\d+|\s*;.*")
_HINTS = ("@llvm.assume", "@llvm.lifetime", "@llvm.experimental.noalias", "@llvm.dbg", "@llvm.sideeffect")
_COPIES = ("@llvm.annotation", "@llvm.expect")


def _typed(text: str) -> tuple[str, str]:
    """A leading type, and the rest."""
    end, depth = text.find(" ") % (len(text) + 1), 0
    if text[0] in "[{<":
        for end, character in enumerate(text, 1):  # noqa: B007
            if not (depth := depth + (character in "[{<") - (character in "]}>")):
                break
    return text[:end], text[end + 1 :]


def _after(pattern: re.Pattern[str], text: str) -> tuple[str, str]:
    end = found.end() if (found := pattern.match(text)) else 0
    return text[:end].strip(), text[end:]


def _escaped(name: re.Match[str]) -> str:
    """The same quoted name, with no character that means something outside quotes."""
    return re.sub(r'[^\w."\\$]', lambda character: f"\\{ord(character[0]):02X}", name[0])


class _Parser:
    def __init__(self, pure: Collection[str], lines: Mapping[str, int]) -> None:
        self.pure, self.lines = pure, lines
        self.values: dict[str, Value] = {}
        self.blocks: dict[str, Block] = {}
        self.block = Block()

    def value(self, kind: str, text: str) -> Value:
        if text[0] != "%":
            return constant(kind, text)
        return self.values.get(text) or self.values.setdefault(text, Value("", kind))

    def operand(self, text: str) -> Value:
        kind, rest = _typed(text)
        return self.value(kind, _after(_ATTRIBUTES, rest)[1])

    def labelled(self, label: str) -> Block:
        return self.blocks.setdefault(label.removeprefix("label ").removeprefix("%"), Block())

    def read_line(self, text: str) -> None:
        place = re.search(r"!dbg (!\d+)", text) if self.lines else None
        text = _DECORATION.sub("", text).strip()
        if not text or text[0] == "#":
            return
        if text[-1] == ":":
            self.block = self.labelled(text[:-1])
            return
        name, text = text.split(" = ", 1) if text[0] == "%" else ("", text)
        op, _, rest = re.sub(r"^(no)?tail ", "", text).partition(" ")
        if op == "br":
            *condition, last = split(rest)
            self.block.condition = self.operand(condition[0]) if condition else None
            self.block.successors = [self.labelled(label) for label in (*condition[1:], last)]
        elif op == "ret":
            self.block.successors = [None]
        elif op != "unreachable" and not any(hint in rest for hint in _HINTS):
            value = self.value("", name) if name else Value("", "")
            value.op, value.type, value.line = op, "void", self.lines.get(place[1]) if place else None
            value.flags, rest = _after(_FLAGS, rest)
            self._fill(value, rest)
            (self.block.phis if op == "phi" else self.block.body).append(value)

    def _fill(self, value: Value, text: str) -> None:
        op = value.op
        if op in BINARY or op in ("icmp", "fcmp"):
            value.detail, text = ("", text) if op in BINARY else text.split(" ", 1)
            kind, rest = _typed(text)
            value.args = [self.value(kind, part) for part in split(rest)]
            value.type = kind if op in BINARY else re.sub(r"\w+(?=>?$)", "i1", kind)
        elif op in CASTS:
            source, value.type = text.rsplit(" to ", 1)
            value.args = [self.operand(source)]
        elif op == "phi":
            value.type, rest = _typed(text)
            for incoming, label in (split(pair[1:-1]) for pair in split(rest)):
                value.args.append(self.value(value.type, incoming))
                value.sources.append(self.labelled(label))
        elif op == "call":
            self._call(value, text)
        elif op == "getelementptr":
            self._address(value, *split(text))
        elif op == "alloca":
            kind, *options = split(text)
            count = self.operand(options[0]).number if len(options) > 1 else 1
            if count is None:
                raise Refusal("it reserves stack space of a size that is not constant", value.line)
            value.type, value.scale = "ptr", count * size_of(kind)
        elif op in ("load", "store", "atomicrmw", "cmpxchg", "fence"):
            self._access(value, text)
        else:
            self._other(value, split(text))

    def _access(self, value: Value, text: str) -> None:
        value.has_effects = value.op != "load" or bool(value.flags)
        if value.op == "fence":
            value.detail = text
            return
        if value.op == "atomicrmw":
            value.flags, text = text.split(" ", 1)
        value.detail = _ORDERING.findall(text)[0]
        parts = split(text.removesuffix(value.detail))
        if value.op == "load":
            value.type = parts.pop(0)
        value.args = [self.operand(part) for part in parts]
        if value.op in ("atomicrmw", "cmpxchg"):
            kind = value.args[1].type
            value.type = kind if value.op == "atomicrmw" else f"{{ {kind}, i1 }}"

    def _other(self, value: Value, parts: list[str]) -> None:
        indices = [part for part in parts if part.isdigit()]
        value.args = [self.operand(part) for part in parts if not part.isdigit()]
        value.detail = "".join(f", {index}" for index in indices)
        value.type = value.args[value.op == "select"].type
        if value.op in ("extractvalue", "extractelement"):
            for index in indices or ["0"]:
                value.type = members(value.type)[int(index)]
        elif value.op == "shufflevector":
            value.type = f"<{len(members(value.args[2].type))} x {members(value.type)[0]}>"
        elif value.op not in ("select", "fneg", "freeze", "insertvalue", "insertelement"):
            raise Refusal(f"it uses LLVM's `{value.op}`, which has no vector form", value.line)

    def _call(self, value: Value, text: str) -> None:
        value.type, rest = _typed(_after(_ATTRIBUTES, text)[1])
        if rest[0] != "@":
            raise Refusal("it calls a function through a pointer, or one with `...`", value.line)
        value.detail, arguments = rest[:-1].split("(", 1)
        value.args = [self.operand(part) for part in split(arguments)]
        value.has_effects = value.detail[1:] not in self.pure
        if value.detail.startswith(f"@{WAIT}"):
            value.op = "wait"
        elif value.detail.startswith(f"@{STOP}"):
            value.op = "stop"
        elif value.detail.startswith(f"@{WRAPPED}"):
            value.op, value.detail, value.is_rare = "add", "", True
        elif value.detail.startswith(_COPIES):
            value.op, value.detail, value.has_effects = "bitcast", "", False
            del value.args[1:]

    def _address(self, value: Value, kind: str, pointer: str, *indices: str) -> None:
        """A "gep" for each index."""
        address = self.operand(pointer)
        for position, index in enumerate(map(self.operand, indices)):
            if position and "{" in kind[:2]:
                field = int(index.detail)
                index, scale, kind = constant("i64", layout(kind)[2][field]), 1, members(kind)[field]
            else:
                kind = kind[1:-1].split(" x ", 1)[1] if position else kind
                scale = size_of(kind)
            if index.number is not None:
                index = constant("i64", index.number)
            elif index.type != "i64":
                self.block.body.append(index := Value("sext", "i64", [index]))
            self.block.body.append(address := Value("gep", "ptr", [address, index], scale=scale))
        self.block.body.pop()
        value.op, value.type, value.flags, value.args, value.scale = "gep", "ptr", "", address.args, scale


def read(assembly: str, pure: Collection[str], lines: Mapping[str, int]) -> Block:
    """The entry block of a function that has no `switch`, and whose parameters and entry block have names.

    `pure` names the functions that touch no memory. `lines` has a site's number for each debug location.
    """
    parser = _Parser(pure, lines)
    assembly = re.sub(r'"[^"\n]*"', _escaped, assembly)
    header, first, *body, _ = assembly[assembly.index("define ") :].strip().splitlines()
    for parameter in map(parser.operand, split(header[header.index("(") + 1 : header.rindex(")")])):
        parameter.op = "parameter"
    for name, parameter in parser.values.items():
        parameter.detail = name[1:]
    parser.read_line(first)
    entry = parser.block
    for line in body:
        parser.read_line(line)
    return entry
