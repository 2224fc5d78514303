"""What a derivative is told of its launch, what it assumes of later ones, and the arrays that it needs."""

from collections.abc import Sequence
from numbers import Integral
from typing import Literal, NamedTuple

import numpy as np

Shape = tuple[int, ...]
# For each of a launch's `extents`, the least and the most that it may be.
Limits = dict[str, tuple[int, int]]


class Launch(NamedTuple):
    """One sample's launch of the original kernel."""

    # The shape of each array, the value of each integer, and None for any other number.
    arguments: tuple[Shape | int | None, ...]
    blocks: Shape
    threads: Shape
    shared_bytes: int = 0
    # The positions of the inputs to whose gradients other samples may add meanwhile.
    shared_gradients: tuple[int, ...] = ()

    @property
    def extents(self) -> dict[str, int]:
        found = {f"shared gradient {position}": 1 for position in self.shared_gradients}
        found["shared_bytes"] = self.shared_bytes
        for register, sizes in (("gridDim", self.blocks), ("blockDim", self.threads)):
            found |= {f"cuda.{register}.{x}": size for x, size in zip("xyz", (*sizes, 1, 1), strict=False)}
        return found

    def is_within(self, limits: Limits) -> bool:
        extents = self.extents
        return all(least <= extents.get(key, 0) <= most for key, (least, most) in limits.items())

    @property
    def is_symbolic(self) -> bool:
        """Whether a tracer's symbols stand for some of its sizes."""
        parts = (each if isinstance(each, tuple) else [each] for each in (*self.arguments, *self[1:]))
        return not all(size is None or isinstance(size, Integral) for part in parts for size in part)


class Assumptions:
    """A shortcut may rest on what is true of these launches. One for which it is not gets another kernel."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        self.launches = launches
        self.limits: Limits = {}
        self.declined: list[Limits] = []

    def assume(self, limits: Limits) -> bool:
        """Whether the launches are within these limits. If so, every later one must be."""
        if not all(launch.is_within(limits) for launch in self.launches):
            self.declined += [limits] * (limits not in self.declined)
            return False
        for key, (least, most) in limits.items():
            old = self.limits.get(key, (least, most))
            self.limits[key] = max(least, old[0]), min(most, old[1])
        return True


class Buffer(NamedTuple):
    """An array that a derivative's kernel writes to, and that its caller must provide."""

    name: str
    dtype: np.dtype
    # It starts as zeros, as a copy of an output's gradient, as an output's starting value, or as anything.
    start: Literal["zeros", "gradient", "output", "empty"]
    # The position of the original kernel's argument that it is about, and has the shape of.
    like: int | None = None
    # Or else its sizes: numbers, "blocks", "threads", "dynamic" elements, or a loop's variable for its turns.
    axes: tuple[int | str, ...] = ()
