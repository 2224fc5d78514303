"""Compiling a kernel to a cubin with NVIDIA's compiler, which needs no GPU."""

import functools
import linecache
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import NamedTuple

import numba
import numpy as np
from numba import cuda

from labkit.base.numba_internals.capability import assuming_capability
from labkit.base.numba_internals.functions import Jitted, is_jitable, jit_option, python_function
from labkit.inspecting import ptx as ptx_text
from labkit.inspecting.copies import kernel_function, named_arguments
from labkit.inspecting.display import TextReport, counted
from labkit.kernel import copy_kernel, first_reading, forget_reading, jit_like

HOW_TO_GET_THE_COMPILER = (
    "Registers, load widths and float64 instructions need NVIDIA's compiler, which does not work here. "
    'It needs no GPU: pip install "numba-cuda[cu13]" (Linux and Windows; there is none for macOS).'
)
# numba labels an inlined function's code with its own line numbers but its caller's file. Moving each
# such function to its own multiple of this many lines tells them apart again.
_LINE_SHIFT = 100_000


class Float64Line(NamedTuple):
    function: str
    line: int
    source: str
    instructions: int


@dataclass(frozen=True, repr=False)
class CompileReport(TextReport):
    """What NVIDIA's compiler made of a kernel. Instructions are counted in the PTX, not as executed."""

    kernel: str
    cc: tuple[int, int]
    registers: int
    spill_bytes: int
    stack_bytes: int
    shared_bytes: int
    loads: dict[int, int]  # Bytes moved by a global-memory instruction -> how many such instructions.
    stores: dict[int, int]
    atomics: dict[int, int]
    float64: tuple[Float64Line, ...]
    ptx: str
    cubin_bytes: int

    @property
    def float64_instructions(self) -> int:
        return sum(line.instructions for line in self.float64)

    def __repr__(self) -> str:
        def widths(counts: dict[int, int]) -> str:
            return ", ".join(f"{n} of {counted(size, 'byte')}" for size, n in counts.items()) or "none"

        return "\n".join(
            [
                f"{self.kernel} compiled for sm_{self.cc[0]}{self.cc[1]} (instructions in the code, not run)",
                f"registers a thread    {self.registers}",
                f"spills, stack, shared {self.spill_bytes}, {self.stack_bytes}, {self.shared_bytes} bytes",
                f"global loads          {widths(self.loads)}",
                f"global stores         {widths(self.stores)}",
                f"global atomics        {widths(self.atomics)}",
                f"float64 instructions  {self.float64_instructions or 'none'}",
                *(
                    f"  {at.instructions:3} in {at.function}, line {at.line}: {at.source}".rstrip(": ")
                    for at in self.float64
                ),
            ]
        )


def compile_report(kernel: Jitted, args: Sequence[object], cc: tuple[int, int] = (8, 0)) -> CompileReport:
    """Compile `kernel` for compute capability `cc`, with the types that a launch on `args` would give it."""
    function = kernel_function(kernel)
    signature = tuple(_numba_type(value) for _, value in named_arguments(function, args))
    if getattr(kernel, "specialized", False):  # It was declared with a signature.
        signature = kernel.signatures[0]
    validate_capability(cc)
    if fault := compiler_fault():
        raise RuntimeError(f"{HOW_TO_GET_THE_COMPILER} The cause: {fault}")
    options = {
        "fastmath": jit_option(kernel, "fastmath"),
        "launch_bounds": jit_option(kernel, "launch_bounds") or None,
    }
    copies = _NumberedCopy(frozen := first_reading(kernel).kernel)
    try:
        ptx = _to_ptx(copies.kernel, signature, cc, options)
    except Exception:
        ptx = None
    if ptx is None:  # Fail again on the original, so that the error quotes true line numbers.
        forget_reading(kernel)
        ptx = _to_ptx(function, signature, cc, options)
    libraries = _libraries(frozen.py_func, signature, cc, options) if ".extern .func" in ptx else []
    log, cubin_bytes = _to_cubin(ptx, cc, libraries)

    def logged(pattern: str) -> list[int]:
        return [int(number) for number in re.findall(pattern, log)]

    instructions = list(ptx_text.instructions(ptx))
    float64 = Counter(copies.locate(i.file, i.line) for i in instructions if i.is_float64)
    return CompileReport(
        kernel=function.__name__,
        cc=cc,
        registers=max(logged(r"Used (\d+) registers")),
        spill_bytes=sum(logged(r"(\d+) bytes spill")),
        stack_bytes=max(logged(r"(\d+) bytes stack frame")),
        shared_bytes=max(logged(r"(\d+) bytes smem"), default=0),
        loads=ptx_text.global_widths(instructions, "ld", "ldu"),
        stores=ptx_text.global_widths(instructions, "st"),
        atomics=ptx_text.global_widths(instructions, "atom", "red"),
        float64=tuple(Float64Line(*place, count) for place, count in sorted(float64.items())),
        ptx=ptx,
        cubin_bytes=cubin_bytes,
    )


def compiler_available() -> bool:
    return compiler_fault() is None


@functools.cache
def compiler_fault() -> str | None:
    """Why nothing compiles here, or None.

    Only a real compilation tells: a system toolkit can be found and still be partial or too old.
    """

    def probe(x: np.ndarray) -> None:
        x[0] = math.exp(x[0])

    try:
        _to_cubin(_to_ptx(probe, (numba.float32[::1],), (8, 0), {}), (8, 0))
    except Exception as error:
        return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
    return None


def validate_capability(cc: object) -> None:
    if not (isinstance(cc, tuple) and len(cc) == 2 and all(type(part) is int for part in cc)):
        raise TypeError(f"cc must be a pair of ints such as (8, 0), but it is {cc!r}.")


def _numba_type(value: object) -> numba.types.Type:
    if isinstance(value, tuple):
        return numba.types.BaseTuple.from_types([_numba_type(part) for part in value], type(value))
    if not isinstance(value, np.ndarray | np.generic):
        return numba.typeof(value)
    element = numba.types.float16 if value.dtype == np.float16 else numba.from_dtype(value.dtype)
    if isinstance(value, np.generic):
        return element
    broadcast = 0 in value.strides and value.size > 0
    layout = (
        "A" if broadcast else "C" if value.flags.c_contiguous else "F" if value.flags.f_contiguous else "A"
    )
    return numba.types.Array(element, value.ndim, layout)


class _NumberedCopy:
    """The kernel over fresh device functions that carry line numbers, leaving the user's own untouched."""

    def __init__(self, kernel: Jitted) -> None:
        self._compiled: list[CodeType] = []
        self._inlined: list[CodeType] = []
        self._root = kernel
        self.kernel = copy_kernel(kernel, wrap=self._wrap)

    def _wrap(self, original: object, copy: FunctionType) -> object:
        code = copy.__code__
        if jit_option(original, "inline") in ("always", True):
            self._inlined.append(code)
            copy.__code__ = code.replace(
                co_firstlineno=code.co_firstlineno + _LINE_SHIFT * len(self._inlined)
            )
        else:
            self._compiled.append(code)
        if original is self._root or not (python_function(original) or is_jitable(original)):
            return copy
        return jit_like(original, copy, device=True, lineinfo=True)

    def locate(self, file: str, line: int) -> tuple[str, int, str]:
        """The function, line and source text behind a position in the PTX."""
        shift, line = divmod(line, _LINE_SHIFT)
        # The PTX holds absolute paths, which a notebook cell's name need not be.
        same_file = [
            code for code in self._compiled if file.endswith(re.split(r"[/\\]", code.co_filename)[-1])
        ]
        for code in [self._inlined[shift - 1]] if shift else same_file:
            if any(line == known for *_, known in code.co_lines()):
                return code.co_name, line, linecache.getline(code.co_filename, line).strip()
        return "a helper function", line, ""


def _to_ptx(function: Callable, signature: tuple, cc: tuple[int, int], options: dict[str, object]) -> str:
    with assuming_capability(cc):
        return cuda.compile_ptx(function, signature, lineinfo=True, cc=cc, **options)[0]


def _libraries(
    function: FunctionType, signature: tuple, cc: tuple[int, int], options: dict[str, object]
) -> list[bytes]:
    """The C++ that a kernel calls, such as float16 arithmetic. With no driver it compiles only to LTO-IR."""
    with assuming_capability(cc):
        modules, _ = cuda.compile_all(function, signature, device=False, abi="numba", cc=cc, **options)
    return [bytes(module.code) for module in modules[1:]]


def _to_cubin(ptx: str, cc: tuple[int, int], libraries: Sequence[bytes] = ()) -> tuple[str, int]:
    """The assembler's log and the cubin's size. nvJitLink matches the compiler; a system ptxas may not."""
    from cuda.bindings import nvjitlink

    # A cached result would come back without its log.
    options = [f"-arch=sm_{cc[0]}{cc[1]}", "-verbose", "-no-cache", *["-lto"] * bool(libraries)]
    linker = nvjitlink.create(len(options), options)
    try:
        data = ptx.encode()
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, data, len(data), "kernel")
        for library in libraries:
            nvjitlink.add_data(linker, nvjitlink.InputType.LTOIR, library, len(library), "library")
        nvjitlink.complete(linker)
        log = bytearray(nvjitlink.get_info_log_size(linker))
        nvjitlink.get_info_log(linker, log)
        return log.decode(errors="replace"), nvjitlink.get_linked_cubin_size(linker)
    finally:
        nvjitlink.destroy(linker)
