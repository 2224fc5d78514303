"""One row of the benchmark: a piece of work, and the ways of doing it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, TypeVar

import torch

LABKIT, EAGER, COMPILED, JAX = "labkit", "eager", "torch.compile", "JAX"
Result = TypeVar("Result")


@dataclass(frozen=True)
class Setup:
    device: torch.device
    # Sizes are divided by this, for a trial run or a small machine.
    shrink: int = 1
    compile: bool = True
    # `jax_peers`, where JAX is installed and takes part.
    jax: ModuleType | None = None

    def sized(self, count: int) -> int:
        return max(1, count // self.shrink)

    def past_cache(self, count: int) -> int:
        """`sized`, times 16 on a GPU, whose cache (50 MB on an H100) would hold the CPU's sizes."""
        return self.sized(count * (16 if self.device.type == "cuda" else 1))


@dataclass
class Entry:
    call: Callable[[], object]
    # Puts the result in the common layout. It is not timed, so each peer returns the layout that suits it.
    to_common: Callable[[Any], object] = lambda result: result
    # False where the allocator is not one that `measure` sees.
    memory_is_visible: bool = True


@dataclass
class Contest:
    """The first entry is labkit's, and the rest are its baselines."""

    name: str
    items: int
    unit: str
    entries: dict[str, Entry] = field(default_factory=dict)
    # Inputs read once and outputs written once: the least traffic that any method needs.
    least_bytes: int | None = None
    # The floating-point operations in the plain formula, with a multiply and an add as two.
    least_flops: int | None = None
    tolerance: float | None = None
    # The share of a result's elements that may miss the tolerance.
    outliers: float = 0

    def add(self, name: str, function: Callable[..., object], *args: object) -> "Contest":
        self.entries[name] = Entry(lambda: function(*args))
        return self

    def add_compiled(self, setup: Setup, function: Callable[..., object], *args: object) -> "Contest":
        return self.add(COMPILED, compiled(function), *args) if setup.compile else self

    def add_torch(self, setup: Setup, function: Callable[..., object], *args: object) -> "Contest":
        """The same function, eager and compiled."""
        return self.add(EAGER, function, *args).add_compiled(setup, function, *args)


def compiled(function: Callable[..., Result]) -> Callable[..., Result]:
    # A fresh start for each size, so that it gets static shapes and never meets the recompilation limit.
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=False)


def total_bytes(*tensors: torch.Tensor) -> int:
    return sum(tensor.nbytes for tensor in tensors)
