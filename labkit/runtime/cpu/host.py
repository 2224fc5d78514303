"""Python's side of a running kernel: it answers the kernel's messages, and raises to stop it."""

import ctypes
import math
import struct
from collections.abc import Mapping, Sequence
from typing import NoReturn

import numpy as np

from labkit.base.numba_internals.compiler import stored_exception
from labkit.runtime.cpu.building import Build
from labkit.runtime.cpu.builtins import printing
from labkit.runtime.cpu.driver import shared_extent
from labkit.runtime.cpu.state import FUEL, MAX_VALUES, WAIT_BITS, Control, Site, Wait
from labkit.runtime.cpu.warps import MARGIN_BYTES
from labkit.runtime.errors import DeadlockError
from labkit.runtime.geometry import Dim3

_Words = ctypes.c_int64 * (Control.values + MAX_VALUES)
_write_settings = struct.Struct("8q").pack_into


class Abandoned(Exception):
    """Stops a range of blocks because another has failed."""


def unravel(number: int, shape: Dim3) -> Dim3:
    return number % shape[0], number // shape[0] % shape[1], number // (shape[0] * shape[1])


def workspace_bytes(build: Build, block: Dim3, shared_bytes: int) -> int:
    """A block's shared memory, its threads' slots, its warps' space, and the next block's margin."""
    facts, threads = build.facts, math.prod(block)
    warps = facts.layout.warp_count(block) if facts.layout and facts.waits else 1
    size = shared_extent(facts.shared_bytes, shared_bytes)[1] + MARGIN_BYTES
    return size + threads * build.slot_bytes + warps * facts.warp_bytes


def workspace_for(build: Build, block: Dim3, shared_bytes: int, blocks: int = 1) -> np.ndarray:
    """A row for each block."""
    size = workspace_bytes(build, block, shared_bytes)
    memory = np.empty(MARGIN_BYTES + blocks * size + 64, np.uint8)
    start = MARGIN_BYTES + -memory.ctypes.data % 64
    return memory[start : start + blocks * size].reshape(blocks, size)


class Host:
    """One call of a kernel's machine code, on one core."""

    fuel = FUEL

    def __init__(
        self, build: Build, grid: Dim3, block: Dim3, shared_bytes: int, failures: Mapping[int, BaseException]
    ) -> None:
        self.build, self.grid, self.block, self.failures = build, grid, block, failures
        self.words = _Words()
        _write_settings(self.words, 16, *grid, *block, shared_bytes, self.fuel)

    def run(
        self,
        first: int,
        last: int,
        args: tuple[object, ...],
        workspace: np.ndarray | None = None,
        resuming: bool = False,
    ) -> None:
        """Run a range of blocks. With a `workspace` for the whole grid, only up to its next sync."""
        words, build = self.words, self.build
        words[0], words[1] = first, last
        if build.needs_workspace:
            stride = 0 if workspace is None else workspace.shape[1]
            if workspace is None:
                workspace = workspace_for(build, self.block, words[Control.shared_bytes])
            settings = [workspace.ctypes.data, stride, build.slot_bytes // 8, resuming]
            words[Control.workspace : Control.log] = settings
        if build.named_arguments is not None:
            args = (*args[: build.named_arguments], args[build.named_arguments :])
        build.entry(self, args, words)

    def __call__(self) -> None:
        message = self.build.facts.messages[self.words[Control.message]]
        getattr(self, message.kind)(message.site, self.words[Control.values :], *message.detail)

    def thread_name(self, rank: int | None = None, block: int | None = None) -> str:
        rank = self.words[Control.rank] if rank is None else rank
        block = self.words[Control.block] if block is None else block
        return f"thread {unravel(rank, self.block)} of block {unravel(block, self.grid)}"

    def pause(self, site: Site, values: Sequence[int]) -> None:
        """Running any Python is enough for an interrupt to be raised."""
        if self.failures:
            raise Abandoned

    def printed(self, site: Site, values: Sequence[int], pattern: str, readers: list[str]) -> None:
        if self.failures:
            raise Abandoned
        print(printing.text(pattern, readers, values) + "\n", end="")  # One write, so that lines stay whole.

    def out_of_range(self, site: Site, values: Sequence[int], name: str, axis: int, own: Site) -> NoReturn:
        raise IndexError(
            f"kernel {self.build.name}, {self.thread_name()}: index {values[0]} is out of range "
            f"for axis {axis} (size {values[1]}) of {f'`{name}`' if name else 'an array'} "
            f"at line {own.line} of {own.function}. A GPU would touch other memory and say nothing. "
            f"Guard spare threads with `if i < n`, and clamp indices that come from data.\n{site.quoted}"
        )

    def raised(self, site: Site, values: Sequence[int], kind: type[BaseException], args: tuple) -> NoReturn:
        error = kind(*args)
        error.add_note(f"Raised by kernel {self.build.name}, {self.thread_name()}.\n{site.quoted}")
        raise error

    def raised_by_numba(self, site: Site, values: Sequence[int]) -> NoReturn:
        self.raised(site, values, *stored_exception(values[0]))

    def deadlock(self, site: Site, values: Sequence[int]) -> NoReturn:
        block = self.words[Control.block]
        self.never_meet((values[0], block, values[1]), (values[2], block, values[3]))

    def never_meet(self, one: tuple[int, int, int], other: tuple[int, int, int]) -> NoReturn:
        """Each is a thread's rank, its block, and the code of the place where it waits."""
        first, second = (self.thread_name(rank, block) for rank, block, _ in (one, other))
        here, there = (self.build.facts.sites[place >> WAIT_BITS] for _, _, place in (one, other))
        if one == other:
            text = f"{first} is not in the mask that it gave. A mask must name every lane that uses it."
        elif not other[2]:
            gone = unravel(other[1], self.grid)
            text = f"{first} waits for the whole grid, but all the threads of block {gone} have returned."
        elif one[2] % 2**WAIT_BITS in (Wait.BLOCK, Wait.GRID):
            text = (
                f"{first} ({here}) and {second} ({there}) wait at different barriers. "
                "Move the barrier out of the branch."
            )
        else:
            text = (
                f"{first} ({here}) waits for lane {other[0] % 32}, which never comes: {second} waits "
                f"{'with another mask' if here == there else f'elsewhere ({there})'}. "
                "Every lane in a mask must make the same call, with the same mask."
            )
        self.stuck(one[1] * math.prod(self.block) + one[0], here, text)

    def stuck(self, thread: int, site: Site, text: str) -> NoReturn:
        raise DeadlockError(f"kernel {self.build.name}: {text}\n{site.quoted}")
