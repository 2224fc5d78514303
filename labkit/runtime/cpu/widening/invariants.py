"""What a block's warps have in common is worked out once, such as which sample's rows they are on."""

from labkit.runtime.cpu.warps import ONE_BLOCK
from labkit.runtime.cpu.widening.graph import (
    BINARY,
    CASTS,
    DIVISIONS,
    Block,
    Value,
    is_scalar,
    size_of,
    spell,
)
from labkit.runtime.cpu.widening.writer import Writer

_NEVER_TRAP = (BINARY - DIVISIONS - {"frem"}) | CASTS | {"icmp", "fcmp", "select", "fneg", "freeze", "gep"}
_QUICK_INTRINSICS = ("@llvm.smin", "@llvm.smax", "@llvm.umin", "@llvm.umax", "@llvm.abs", "@llvm.usub.sat")
_SOURCES = ("block", "arguments")


def _reads_a_setting(value: Value) -> bool:
    if value.op != "load" or value.flags:
        return False
    pointer = value.args[0]
    while pointer.op == "gep" and pointer.args[1].op == "constant":
        pointer = pointer.args[0]
    return pointer.op == "parameter" and pointer.detail in _SOURCES


class Invariants(Writer):
    """The function that runs before a block's warps. It stores what they need, a word for each value."""

    def __init__(self, blocks: list[Block]) -> None:
        """Takes the instructions out of the blocks. Those that are still needed there become parameters."""
        super().__init__()
        self.names: dict[Value, str] = {}
        self.words: dict[str, int] = {}
        for block in blocks:
            block.body = [value for value in block.body if not self._take(value)]
        for value in self.names:
            value.op, value.detail, value.args = "parameter", self.names[value], []

    def _take(self, value: Value) -> bool:
        is_safe = value.op in _NEVER_TRAP or value.detail.startswith(_QUICK_INTRINSICS)
        if not (is_safe or _reads_a_setting(value)) or not is_scalar(value.type) or size_of(value.type) > 8:
            return False
        operands, kinds = [], [arg.type for arg in value.args]
        for arg in value.args:
            if arg.op == "parameter" and arg.detail in _SOURCES:
                operands.append(f"%{arg.detail}")
            elif arg.op == "constant" or arg in self.names:
                operands.append(self.names.get(arg, arg.detail))
            else:
                return False
        if value.op == "call":
            self.names[value] = self.call(value.type, value.detail, *zip(kinds, operands, strict=True))
        else:
            self.names[value] = self.let(spell(value, operands, kinds, value.type, value.flags))
        return True

    def offset_of(self, kind: str, name: str) -> int:
        """Where the warps find one of this function's values, in bytes."""
        if name not in self.words:
            self.words[name] = len(self.words)
            self.store(kind, name, self.offset("%invariants", self.words[name], 8))
        return 8 * self.words[name]

    def finish(self) -> str:
        self.do("ret i32 0")
        return self.assembly(
            f"define i32 @{ONE_BLOCK}(ptr %block, ptr %arguments, ptr %invariants) alwaysinline"
        )
