"""Taking turns among the threads of a block. This is compiled, with each kernel whose threads wait.

Each thread is a coroutine with a slot: a few words through which it and the scheduler talk. `slots[at]` is
the first word of one thread's, and `slots[at + step]` that of the next thread's.
"""

from llvmlite.ir import Value
from numba import cuda, types

from labkit.base.numba_internals.compiler import Signature, cgutils
from labkit.runtime.cpu.builtins.table import concrete
from labkit.runtime.cpu.emitter import Emitter
from labkit.runtime.cpu.kinds import Generate, Named
from labkit.runtime.cpu.state import (
    BYTES,
    FAILED,
    FINISHED,
    I32,
    I64,
    MASK,
    MET,
    OFFERED,
    OFFERS,
    SPINNING,
    VOTES,
    WAIT_BITS,
    WAITS_AT,
    Wait,
    call,
    word,
)

Slots = list[int]  # As Python sees it. Compiled, it is a pointer.
SLOTS = types.CPointer(types.int64)
_KIND = (1 << WAIT_BITS) - 1
_GRID, _ACTIVE = Wait.GRID.value, Wait.ACTIVE.value


def _primitive(name: str, count: int, generate: Generate) -> Named:
    """A function of `slots` and `count` integers."""
    concrete(f"scheduler.{name}", [types.none(SLOTS, *[types.int64] * count)], generate)
    return Named(f"scheduler.{name}")


def _emit_start(code: Emitter, _: Signature, slots: Value, at: Value, *position: Value) -> None:
    block = code.builder.bitcast(code.thread.pointer, BYTES)
    call(code.builder, "labkit.start", I64, word(code.builder, slots, at), block, *position)


def _emit_resume(code: Emitter, _: Signature, slots: Value, at: Value) -> None:
    call(code.builder, "labkit.resume", I32, word(code.builder, slots, at))


def _emit_deadlock(code: Emitter, _: Signature, slots: Value, *numbers: Value) -> None:
    with code.builder.if_then(cgutils.true_bit):
        code.fail("deadlock", (), *numbers)


_start = _primitive("start", 5, _emit_start)
_resume = _primitive("resume", 1, _emit_resume)
# Takes the rank of a thread and where it waits, then the same for the thread that it waits for.
_deadlock = _primitive("deadlock", 4, _emit_deadlock)


def _lanes_to_meet(slots: Slots, first: int, step: int, lane: int, alive: int) -> int:
    """The lanes that a waiting lane needs and that are not at a matching operation."""
    kind, mask = slots[first + lane * step + WAITS_AT] & _KIND, slots[first + lane * step + MASK] & alive
    missing, rest = ~mask & 1 << lane, mask
    while rest:
        other = cuda.ffs(rest) - 1
        rest &= rest - 1
        at = first + other * step
        if slots[at + WAITS_AT] & _KIND != kind or slots[at + MASK] & alive != mask:
            missing |= 1 << other
    return missing


def _release(slots: Slots, first: int, step: int, lanes: int) -> bool:
    """Let lanes that have met go on. Their offers are copied first, since each may soon make its next."""
    votes, rest = 0, lanes
    while rest:
        lane = cuda.ffs(rest) - 1
        rest &= rest - 1
        slots[first + lane * step + OFFERED] = offer = slots[first + lane * step + OFFERS]
        votes |= (offer & 1) << lane
    rest = lanes
    while rest:
        at = first + (cuda.ffs(rest) - 1) * step
        rest &= rest - 1
        slots[at + MET], slots[at + VOTES] = lanes, votes
        _resume(slots, at)
        if slots[at + WAITS_AT] == FAILED:
            return False
    return True


def _settle_warp(slots: Slots, step: int, rank: int, count: int) -> bool:
    """Run a warp's operations until each lane has returned, spins or is at a barrier. False on a failure."""
    first = rank * step
    while True:
        alive = waiting = asking = earliest = spinning = 0
        for lane in range(count):
            place = slots[first + lane * step + WAITS_AT]
            alive |= (place != FINISHED) << lane
            spinning |= place == SPINNING
            waiting |= (place & _KIND > _ACTIVE) << lane
            # `activemask` names no lanes, so it comes last, and its earliest use first. That is
            # how lanes that took different branches come together again.
            if place & _KIND == _ACTIVE and (not asking or place <= earliest):
                asking, earliest = (asking if place == earliest else 0) | 1 << lane, place
        ready, rest = 0 if spinning else asking, waiting
        while rest:
            lane = cuda.ffs(rest) - 1
            rest &= rest - 1
            if not _lanes_to_meet(slots, first, step, lane, alive):
                ready = slots[first + lane * step + MASK] & alive
                break
        if ready:
            if not _release(slots, first, step, ready):
                return False
        elif waiting and not spinning:
            one = rank + cuda.ffs(waiting) - 1
            other = rank + cuda.ffs(_lanes_to_meet(slots, first, step, one - rank, alive)) - 1
            _deadlock(slots, one, slots[one * step + WAITS_AT], other, slots[other * step + WAITS_AT])
        else:
            return True


def run_block(slots: Slots, step: int, fresh: bool, warps: bool | None) -> bool:
    """Run a block until it ends or reaches a grid-wide sync. `warps` is None if it has no warp operation."""
    count = cuda.blockDim.x * cuda.blockDim.y * cuda.blockDim.z
    width = 1 if warps is None else 32
    x = y = z = votes = met = 0
    passing = True  # False while the barrier stays shut, because some thread still spins.
    while True:
        barrier = leader = next_votes = next_met = 0
        all_wait = True
        for warp in range(0, count, width):
            end = warp + 1 if warps is None else min(warp + 32, count)
            for rank in range(warp, end):
                at = rank * step
                if fresh:
                    _start(slots, at, rank, x, y, z)
                    x += 1
                    if x == cuda.blockDim.x:
                        x, y = 0, y + 1
                        if y == cuda.blockDim.y:
                            y, z = 0, z + 1
                elif slots[at + WAITS_AT] != FINISHED and (passing or slots[at + WAITS_AT] == SPINNING):
                    slots[at + VOTES], slots[at + MET] = votes, met
                    _resume(slots, at)
                if slots[at + WAITS_AT] == FAILED:
                    return False
            if warps is not None and not _settle_warp(slots, step, warp, end - warp):
                return False
            # A thread that has returned no longer takes part, as on Volta and later GPUs.
            for rank in range(warp, end):
                place = slots[rank * step + WAITS_AT]
                if place == SPINNING or (warps is not None and place & _KIND >= _ACTIVE):
                    all_wait = False
                elif place != FINISHED:
                    if place != barrier:
                        if barrier:
                            _deadlock(slots, leader, barrier, rank, place)
                        barrier, leader = place, rank
                    next_votes += slots[rank * step + OFFERS]
                    next_met += 1
        if all_wait and (barrier == FINISHED or barrier & _KIND == _GRID):
            return True
        fresh, passing, votes, met = False, all_wait, next_votes, next_met
