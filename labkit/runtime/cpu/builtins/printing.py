"""`print` in a kernel. It goes to `sys.stdout`, in a GPU's formats."""

import ast
import contextlib
import dis
import json
import struct
from collections.abc import Iterator, Sequence
from types import FunctionType

from llvmlite.ir import Value
from numba import types

from labkit.base.numba_internals.compiler import cgutils
from labkit.runtime.cpu.complaints import Complaint, listed
from labkit.runtime.cpu.emitter import Emitter
from labkit.runtime.cpu.state import I64, MAX_VALUES, Site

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
            way_out = " Print one element, such as x[i]." * isinstance(kind, types.Array)
            raise Complaint(
                f"A kernel can print numbers, tuples and fixed text, but not {listed([kind])}.{way_out}"
            )
        return "%s"

    line = " ".join(map(pattern, kinds, values))
    if len(words) > MAX_VALUES:
        raise Complaint(f"A kernel can print at most {MAX_VALUES} numbers at once.")
    code.send("printed", (line, readers), *words)


def text(pattern: str, readers: Sequence[str], words: Sequence[int]) -> str:
    return pattern % tuple(_READERS[reader](word) for reader, word in zip(readers, words, strict=False))


def advice(function: FunctionType, site: Site) -> Complaint | None:
    """What to write instead, if a line that does not compile formats text or asks for a debugger."""
    code = function.__code__
    ops = [op for op in dis.get_instructions(code) if op.positions and op.positions.lineno == site.line]
    names = (
        {op.argval for op in ops if isinstance(op.argval, str)}
        if site.filename == code.co_filename
        else set()
    )
    if names & {"breakpoint", "set_trace"}:
        return Complaint(
            "A debugger cannot stop inside a kernel. To go through it line by line, take this out and use "
            'labkit.trace(kernel, blocks, threads, *args).stepper(). Or print: print("i is", i).',
            site,
        )
    is_f_string = site.filename == code.co_filename and any(op.opname.startswith("FORMAT_") for op in ops)
    if is_f_string or (
        "print" in names and (names & {"format", "str", "repr"} or any("%" in n for n in names))
    ):
        example = 'print("i is", i)'
        with contextlib.suppress(SyntaxError, StopIteration):  # The line may be part of a longer statement.
            text = next(node for node in ast.walk(ast.parse(site.source)) if isinstance(node, ast.JoinedStr))
            example = f"print({', '.join(_pieces(text))})"
        what = "use an f-string" if is_f_string else "format text"
        return Complaint(f"A kernel cannot {what}, here or on a GPU. Give print each piece: {example}.", site)
    return None


def _pieces(text: ast.JoinedStr) -> Iterator[str]:
    for part in text.values:
        if isinstance(part, ast.FormattedValue):
            yield ast.unparse(part.value)
        elif words := ast.literal_eval(part).strip():
            yield json.dumps(words, ensure_ascii=False)
