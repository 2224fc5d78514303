"""CPU versions of all that a kernel calls on `cuda` and `math`. Each module adds to the tables."""

from labkit.runtime.cpu.builtins import (  # noqa: F401
    arithmetic,
    atomics,
    cooperation,
    halves,
    libdevice,
    memory,
    printing,
    vectors,
)
from labkit.runtime.cpu.builtins.registers import REGISTERS, read_register
from labkit.runtime.cpu.builtins.table import BUILTINS, NAMESPACES, OPERATORS, choose

__all__ = ["BUILTINS", "NAMESPACES", "OPERATORS", "REGISTERS", "choose", "printing", "read_register"]
