"""Reading instructions, their widths and their source lines out of PTX text."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_FILE = re.compile(r'^\s*\.file\s+(\d+)\s+"([^"]*)"', re.MULTILINE)
_LOCATION = re.compile(r"\s*\.loc\s+(\d+)\s+(\d+)")
_OPCODE = re.compile(r"[\s{]*(?:@!?%?\w+\s+)?([a-z]\w*(?:\.[\w:]+)+)\s")
_SCALAR = re.compile(r"(?:[busf]|bf)(\d+)(?:x(\d+))?")
_VECTOR = re.compile(r"v(\d+)")
_OTHER_SPACES = ("local", "shared", "param", "const")


class Instruction(NamedTuple):
    opcode: tuple[str, ...]  # ld.global.v2.f32 is ("ld", "global", "v2", "f32").
    file: str
    line: int

    @property
    def is_float64(self) -> bool:
        """Arithmetic or conversion in float64. Merely moving 8 bytes costs nothing extra."""
        return "f64" in self.opcode and self.opcode[0] not in ("ld", "st", "mov")

    @property
    def width(self) -> int:
        bits = 1
        for part in self.opcode[1:]:
            if scalar := _SCALAR.fullmatch(part):
                bits *= int(scalar[1]) * int(scalar[2] or 1)
            elif vector := _VECTOR.fullmatch(part):
                bits *= int(vector[1])
        return bits // 8


def instructions(ptx: str) -> Iterator[Instruction]:
    files = dict(_FILE.findall(ptx))
    file, line = "", 0
    for text in ptx.splitlines():
        if location := _LOCATION.match(text):
            if int(location[2]):  # Line 0 is code that the optimiser moved; it stays with the line before.
                file, line = files.get(location[1], ""), int(location[2])
        elif opcode := _OPCODE.match(text):
            yield Instruction(tuple(opcode[1].split(".")), file, line)


def global_widths(code: Iterable[Instruction], *operations: str) -> dict[int, int]:
    """Bytes -> number of instructions. One that names no address space takes any pointer, so it counts."""
    widths = Counter(
        instruction.width
        for instruction in code
        if instruction.opcode[0] in operations
        and not any(part.startswith(_OTHER_SPACES) for part in instruction.opcode)
    )
    return dict(sorted(widths.items()))
