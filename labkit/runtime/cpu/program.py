from labkit.runtime.cpu.target import target
from labkit.runtime.cpu.unit import CompilationUnit, Facts

__all__ = ["Facts", "Program"]


class Program(CompilationUnit):
    def __init__(self, recording: bool) -> None:
        super().__init__(target(), recording)
