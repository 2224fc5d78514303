"""`print` in a kernel. It goes to `sys.stdout`, in a GPU's formats."""

import struct
from collections.abc import Sequence

from llvmlite.ir import Value
from numba import types

from labkit.base.numba_internals.compiler import cgutils
from labkit.runtime.cpu.complaints import Complaint, listed
from labkit.runtime.cpu.emitter import Emitter
from labkit.runtime.cpu.state import I64, MAX_VALUES

_READERS = {
    "signed": str,
    "unsigned": lambda word: str(word % 2**64),
    "bool": lambda word: str(bool(word)),
    "real": lambda word: "{:f}".format(*struct.unpack("d", struct.pack("q", word))),
}


def emit(code: Emitter, kinds: Sequence[types.Type], values: Sequence[Value]) -> None:
    readers, words = [], []

    def pattern(kind: types.Type, value: Value) -> str:
        if isinstance(kind, types.StringLiteral):
            return kind.literal_value.replace("%", "%%")
        if isinstance(kind, types.BaseTuple):
            items = map(pattern, kind, cgutils.unpack_tuple(code.builder, value, len(kind)))
            return f"({', '.join(items)}{',' * (len(kind) == 1)})"
        if isinstance(kind, types.Float):
            readers.append("real")
            words.append(code.builder.bitcast(code.cast(value, kind, types.float64), I64))
        elif isinstance(kind, types.Integer | types.Boolean):
            readers.append(
                "bool" if isinstance(kind, types.Boolean) else "signed" if kind.signed else "unsigned"
            )
            words.append(code.cast(value, kind, types.int64))
        else:
            raise Complaint(f"A kernel can print numbers, tuples and fixed text, but not {listed([kind])}.")
        return "%s"

    line = " ".join(map(pattern, kinds, values))
    if len(words) > MAX_VALUES:
        raise Complaint(f"A kernel can print at most {MAX_VALUES} numbers at once.")
    code.send("printed", (line, readers), *words)


def text(pattern: str, readers: Sequence[str], words: Sequence[int]) -> str:
    return pattern % tuple(_READERS[reader](word) for reader, word in zip(readers, words, strict=False))
