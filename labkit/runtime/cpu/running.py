"""Running a build: the threads of a block in turn, and blocks spread over cores."""

import functools
import math
import time
import warnings
from collections.abc import Callable

import numpy as np

from labkit.runtime.cpu.building import Build
from labkit.runtime.cpu.driver import shared_extent
from labkit.runtime.cpu.host import Abandoned, Host, workspace_bytes, workspace_for
from labkit.runtime.cpu.privatising import FEWEST_ADDITIONS, PrivateCopies
from labkit.runtime.cpu.state import Control
from labkit.runtime.errors import InvalidKernelWarning
from labkit.runtime.geometry import MAX_COOPERATIVE_THREADS, MAX_SHARED_BYTES, Dim3
from labkit.runtime.workers import run_ranges

_MAX_GRID_BYTES = 2**30
_TRIPS = 16  # A guess at how often a loop goes round.


def check_launch(build: Build, shared_bytes: int, stacklevel: int) -> None:
    """Refuse what a GPU would refuse to launch, and warn of what it would refuse to compile."""
    if shared_bytes and (static := build.facts.shared_bytes) + shared_bytes > MAX_SHARED_BYTES:
        raise ValueError(
            f"kernel {build.name} has {static:,} bytes of static shared memory and {shared_bytes:,} of "
            f"dynamic, but a GPU allows {MAX_SHARED_BYTES:,} in all."
        )
    for rejection in build.facts.rejections:
        warn_of_rejection(build.name, rejection, stacklevel + 1)


def warn_of_rejection(name: str, rejection: str, stacklevel: int) -> None:
    warnings.warn(
        f"A GPU's compiler rejects kernel {name}. {rejection}", InvalidKernelWarning, stacklevel + 1
    )


def run(build: Build, grid: Dim3, block: Dim3, shared_bytes: int, args: tuple[object, ...]) -> None:
    if build.syncs_grid:
        run_phase = functools.partial(_run_blocks, build, grid, block, shared_bytes, args)
        run_in_phases(Host(build, grid, block, shared_bytes, {}), run_phase)
    elif grid == (1, 1, 1):  # Nothing to share, and too short to say how long a thread takes.
        Host(build, grid, block, shared_bytes, {}).run(0, 1, args)
    else:
        _run_blocks(build, grid, block, shared_bytes, args)


def _run_blocks(
    build: Build,
    grid: Dim3,
    block: Dim3,
    shared_bytes: int,
    args: tuple[object, ...],
    workspace: np.ndarray | None = None,
    resuming: bool = False,
) -> None:
    blocks, block_size = grid[0] * grid[1] * grid[2], block[0] * block[1] * block[2]
    failures: dict[int, BaseException] = {}
    paces, copies = [], None
    additions = blocks * block_size * (_TRIPS if build.facts.has_loops else 1)
    if build.summed and additions >= FEWEST_ADDITIONS and workspace is None:
        copies = PrivateCopies(args, build.summed, additions)

    def run_range(first: int, last: int) -> None:
        host, start = Host(build, grid, block, shared_bytes, failures), time.perf_counter()
        own_args = args
        if copies and copies.arrays:
            own_args, memory = copies.for_this_core()
            host.words[Control.copies], host.words[Control.copies_bytes] = memory.ctypes.data, memory.nbytes
        try:
            host.run(first, last, own_args, workspace, resuming)
        except Abandoned:
            return
        paces.append((time.perf_counter() - start) / (last - first))

    try:
        run_ranges(run_range, blocks, build.seconds_per_thread * blocks * block_size, failures)
    finally:
        if copies:
            copies.add_up()
    # The quickest range, not the whole launch: on a busy machine, waiting for a core would pass for work,
    # and even tiny launches would go on being shared.
    build.seconds_per_thread = min(paces) / block_size


def run_in_phases(host: Host, run_all: Callable[[np.ndarray, bool], None]) -> None:
    """Run every block up to a grid-wide sync, again and again. All their threads' state is kept meanwhile."""
    build, shared_bytes = host.build, host.words[Control.shared_bytes]
    blocks, block_size = math.prod(host.grid), math.prod(host.block)
    slots_start = shared_extent(build.facts.shared_bytes, shared_bytes)[1]
    needed = blocks * workspace_bytes(build, host.block, shared_bytes)
    if blocks * block_size > MAX_COOPERATIVE_THREADS or needed > _MAX_GRID_BYTES:
        raise ValueError(
            f"kernel {build.name} syncs the whole grid, so all its threads must be held at once. "
            f"The limit is {MAX_COOPERATIVE_THREADS:,} threads and {_MAX_GRID_BYTES >> 20:,} MiB, "
            f"but it has {blocks * block_size:,} and needs {needed >> 20:,} MiB. "
            "Use fewer blocks and a grid-stride loop."
        )
    workspace = workspace_for(build, host.block, shared_bytes, blocks)
    places = workspace.view(np.int64)[:, slots_start // 8 :: build.slot_bytes // 8][:, :block_size]
    run_all(workspace, False)
    # The scheduler has seen to it that the threads of one block wait at one place.
    while (waiting := places.max(1)).any():
        one = int(waiting.argmax())
        if (waiting != waiting[one]).any():
            other = int((waiting != waiting[one]).argmax())
            host.never_meet(
                *((int(places[block].argmax()), block, int(waiting[block])) for block in (one, other))
            )
        run_all(workspace, True)
