"""`inspect_kernel`: the tracer's sector counts beside the compiler's report."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

from labkit.inspecting import compiling
from labkit.inspecting.compiling import CompileReport
from labkit.inspecting.display import Report
from labkit.inspecting.sectors import Sectors
from labkit.inspecting.tracing import Trace, trace


class NoCompiler(Report):
    """Takes a `CompileReport`'s place. It is false, and shows how to get the compiler."""

    def __bool__(self) -> bool:
        return False

    def __repr__(self) -> str:
        return compiling.HOW_TO_GET_THE_COMPILER

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"There is no {name}. {self!r}")


@dataclass(frozen=True, repr=False)
class Inspection(Report):
    trace: Trace
    compiled: CompileReport | NoCompiler

    @property
    def sectors(self) -> Sectors:
        return self.trace.sectors

    @property
    def ptx(self) -> str:
        return self.compiled.ptx

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, (self.trace, self.sectors, self.compiled)))


def inspect_kernel(
    kernel: Any,
    blocks: Any,
    threads: Any,
    *args: Any,
    cc: tuple[int, int] = (8, 0),
    outputs: Iterable[str] | None = None,
) -> Inspection:
    """Trace a launch and compile its kernel for compute capability `cc`. Neither needs a GPU."""
    compiling.validate_capability(cc)
    traced = trace(kernel, blocks, threads, *args, outputs=outputs)
    if not compiling.compiler_available():
        return Inspection(traced, NoCompiler())
    return Inspection(traced, compiling.compile_report(kernel, args, cc))
