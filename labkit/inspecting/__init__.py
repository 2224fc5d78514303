"""What a kernel does to memory and what it compiles to, found with no GPU."""

from labkit.inspecting.compiling import compile_report, compiler_available, compiler_fault
from labkit.inspecting.inspection import inspect_kernel
from labkit.inspecting.launches import FillEmpty
from labkit.inspecting.problems import Problem
from labkit.inspecting.records import TraceTooLong
from labkit.inspecting.requests import SECTOR_BYTES
from labkit.inspecting.sectors import Sectors
from labkit.inspecting.tracing import Trace, trace

__all__ = [
    "SECTOR_BYTES",
    "FillEmpty",
    "Problem",
    "Sectors",
    "Trace",
    "TraceTooLong",
    "compile_report",
    "compiler_available",
    "compiler_fault",
    "inspect_kernel",
    "trace",
]
