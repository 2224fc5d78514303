"""What a traced launch leaves behind: who touched which bytes, from where in the code."""

import math
import sys
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Literal, NamedTuple

from labkit.inspecting.display import source_line

Kind = Literal["load", "store", "atomic"]
Dim3 = tuple[int, int, int]
WARP_SIZE = 32
MAX_ACCESSES = 500_000


class TraceTooLong(ValueError):
    """The launch passed one of the tracer's limits."""


class Site(NamedTuple):
    """One indexing expression, reached through one chain of calls."""

    number: int
    function: str
    line: int
    source: str

    def __str__(self) -> str:
        return f"{self.function}, line {self.line}" + (f": {self.source}" if self.source else "")


class Access(NamedTuple):
    thread: int  # Counted through the whole launch: block by block, x fastest.
    kind: Kind
    array: str
    element: int  # Row-major position in the argument, whatever its strides.
    address: int
    size: int
    site: Site
    barriers: int  # How many barriers the thread had passed.


class BadIndex(NamedTuple):
    thread: int
    fault: str  # "out of range" or "negative index"
    kind: str
    array: str
    element: int
    indices: tuple[int, ...]
    shape: tuple[int, ...]
    site: Site


@dataclass(eq=False)
class Recording:
    blocks: Dim3
    threads: Dim3
    accesses: list[Access] = field(default_factory=list)
    bad_indices: list[BadIndex] = field(default_factory=list)
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    itemsizes: dict[str, int] = field(default_factory=dict)
    shared: set[str] = field(default_factory=set)
    # The thread that is running now. Only one ever is.
    thread: int = 0
    barriers: int = 0
    entry: CodeType | None = None
    _sites: dict[tuple, Site] = field(default_factory=dict)
    _sites_by_offsets: dict[tuple, Site] = field(default_factory=dict)

    @property
    def block_size(self) -> int:
        return math.prod(self.threads)

    def add(self, kind: Kind, array: str, element: int, address: int, size: int) -> None:
        self._check_room()
        self.accesses.append(
            Access(self.thread, kind, array, element, address, size, self.site(), self.barriers)
        )

    def add_bad_index(
        self, fault: str, kind: str, array: str, element: int, index: tuple[int, ...], shape: tuple[int, ...]
    ) -> None:
        self._check_room()
        self.bad_indices.append(BadIndex(self.thread, fault, kind, array, element, index, shape, self.site()))

    def _check_room(self) -> None:
        if len(self.accesses) + len(self.bad_indices) >= MAX_ACCESSES:
            raise TraceTooLong(
                f"The tracer records at most {MAX_ACCESSES:,} array accesses, and {self.name(self.thread)} "
                "passed that. Look for a loop that never ends, or trace a smaller input."
            )

    def site(self) -> Site:
        """Where the kernel is now: its frames, innermost first, without the tracer's own."""
        frames = []
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            if frame.f_globals.get("__package__") != __package__:
                frames.append(frame)
                if frame.f_code is self.entry:
                    break
            frame = frame.f_back
        offsets = tuple([(id(frame.f_code), frame.f_lasti) for frame in frames])
        if offsets not in self._sites_by_offsets:
            # Python emits some expressions twice (a while loop's test), so source positions are the identity.
            positions = tuple((f.f_code, list(f.f_code.co_positions())[f.f_lasti // 2]) for f in frames)
            code, line = frames[0].f_code, frames[0].f_lineno
            new = Site(len(self._sites), code.co_name, line, source_line(code.co_filename, line))
            self._sites_by_offsets[offsets] = self._sites.setdefault(positions, new)
        return self._sites_by_offsets[offsets]

    def name(self, thread: int) -> str:
        block, within = divmod(thread, self.block_size)
        return f"thread {_position(within, self.threads)} of block {_position(block, self.blocks)}"


def unravel(number: int, shape: Dim3) -> Dim3:
    return number % shape[0], number // shape[0] % shape[1], number // (shape[0] * shape[1])


def _position(number: int, shape: Dim3) -> str:
    x, y, z = unravel(number, shape)
    return str((x, y, z) if shape[2] > 1 else (x, y) if shape[1] > 1 else x)
