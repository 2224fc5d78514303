"""Taking turns among the threads of a block. This is compiled, with each kernel that needs it.

Each thread has a slot: a few words through which it and the scheduler talk. `slots[at]` is the first word of
one thread's, and `slots[at + step]` that of the next thread's. Behind the words lies a frame.

Run thread by thread, each is a coroutine, and `frames` is None. Run as warps, the scheduler takes over only
once a warp has split. Lanes that wait together then share a copy of their warp's frame, in one of its slots.
"""

from llvmlite.ir import Value
from numba import cuda, types

from labkit.base.numba_internals.compiler import Signature, cgutils
from labkit.runtime.cpu.builtins.table import concrete
from labkit.runtime.cpu.emitter import Emitter
from labkit.runtime.cpu.kinds import Generate, Named
from labkit.runtime.cpu.state import (
    FAILED,
    FINISHED,
    HANDLE,
    I32,
    I64,
    MASK,
    MET,
    OFFER,
    RESULT,
    SLOT_BYTES,
    SOURCE,
    SPINNING,
    WAIT_BITS,
    WAITS_AT,
    Wait,
    call,
    word,
)
from labkit.runtime.cpu.warps import MASKS_ROW, OFFERS_ROW, RUN_WARP, SOURCES_ROW, Frame

Slots = list[int]  # As Python sees it. Compiled, it is a pointer.
SLOTS = types.CPointer(types.int64)
_KIND = (1 << WAIT_BITS) - 1
_GRID, _ACTIVE, _SHUFFLE, _MATCH = (kind.value for kind in (Wait.GRID, Wait.ACTIVE, Wait.SHUFFLE, Wait.MATCH))
_RANK, _LANES, _VOTES, _ELSEWHERE, _IS_SPLIT = (
    field.value for field in (Frame.rank, Frame.lanes, Frame.votes, Frame.elsewhere, Frame.is_split)
)
_SLOT_WORDS = SLOT_BYTES // 8


def _primitive(name: str, result: types.Type, count: int, generate: Generate) -> Named:
    """A function of a pointer to words and `count` integers."""
    concrete(f"scheduler.{name}", [result(SLOTS, *[types.int64] * count)], generate)
    return Named(f"scheduler.{name}")


def _emit_start(code: Emitter, _: Signature, slots: Value, at: Value, *position: Value) -> None:
    call(code.builder, "labkit.start", I64, word(code.builder, slots, at), code.thread.address, *position)


def _emit_resume(code: Emitter, _: Signature, slots: Value, at: Value) -> None:
    call(code.builder, "labkit.resume", I32, word(code.builder, slots, at))


def _emit_frame_of(code: Emitter, _: Signature, frames: Value, rank: Value) -> Value:
    number = code.builder.lshr(rank, I64(5))
    return word(code.builder, frames, code.builder.mul(number, I64(code.unit.facts.warp_bytes // 8)))


def _emit_deadlock(code: Emitter, _: Signature, slots: Value, *numbers: Value) -> None:
    with code.builder.if_then(cgutils.true_bit):
        code.fail("deadlock", (), *numbers)


_start = _primitive("start", types.none, 5, _emit_start)
_resume_coroutine = _primitive("resume", types.none, 1, _emit_resume)
_frame_of = _primitive("frame_of", SLOTS, 1, _emit_frame_of)
_run_warp = _primitive(
    "run_warp",
    types.int32,
    0,
    lambda code, _, frame: call(code.builder, RUN_WARP, I32, code.thread.address, frame),
)
# Takes the rank of a thread and where it waits, then the same for the thread that it waits for.
_deadlock = _primitive("deadlock", types.none, 4, _emit_deadlock)


def _lanes_from(rank: int) -> int:
    """How many threads the warp that starts at `rank` has."""
    return min(cuda.blockDim.x * cuda.blockDim.y * cuda.blockDim.z - rank, 32)


def park(slots: Slots, step: int, frame: Slots, place: int) -> None:
    """Leave the lanes that a warp's frame names waiting in their slots, as single threads would."""
    rank, lanes = frame[_RANK], frame[_LANES] if place else 0
    taken = 0
    for lane in range(_lanes_from(rank)):
        at = (rank + lane) * step
        if not frame[_IS_SPLIT]:
            slots[at + WAITS_AT] = FINISHED
        elif slots[at + WAITS_AT] != FINISHED:
            taken |= 1 << slots[at + HANDLE]
    frame[_IS_SPLIT] = 1
    frame[_ELSEWHERE] |= lanes
    free = cuda.ffs(~taken) - 1
    for position in range(step - _SLOT_WORDS if lanes else 0):
        slots[(rank + free) * step + _SLOT_WORDS + position] = frame[position]
    while lanes:
        lane = cuda.ffs(lanes) - 1
        lanes &= lanes - 1
        at = (rank + lane) * step
        slots[at + WAITS_AT], slots[at + HANDLE] = place, free
        slots[at + OFFER] = frame[_VOTES] >> lane & 1 if place & _KIND < _ACTIVE else frame[OFFERS_ROW + lane]
        slots[at + MASK], slots[at + SOURCE] = frame[MASKS_ROW + lane], frame[SOURCES_ROW + lane]


def _resume_parked(slots: Slots, step: int, frame: Slots, rank: int, lanes: int) -> bool:
    """Those of the lanes that were parked together go on together."""
    while lanes:
        leader = (rank + cuda.ffs(lanes) - 1) * step
        handle, group, elsewhere = slots[leader + HANDLE], 0, 0
        for lane in range(_lanes_from(rank)):
            at = (rank + lane) * step
            if lanes >> lane & 1 and slots[at + HANDLE] == handle:
                group |= 1 << lane
                slots[at + WAITS_AT], frame[OFFERS_ROW + lane] = FINISHED, slots[at + RESULT]
            elsewhere |= (slots[at + WAITS_AT] != FINISHED) << lane
        for position in range(step - _SLOT_WORDS):
            frame[position] = slots[(rank + handle) * step + _SLOT_WORDS + position]
        frame[_LANES], frame[_ELSEWHERE], frame[_VOTES] = group, elsewhere, slots[leader + RESULT]
        place = _run_warp(frame)
        if place == FAILED:
            return False
        if place != FINISHED:
            park(slots, step, frame, place)
        lanes ^= group
    return True


def _resume(slots: Slots, step: int, frames: Slots | None, rank: int, lanes: int) -> bool:
    """Run these lanes of the warp that starts at `rank`, until each waits again. False on a failure."""
    if frames is not None:
        return _resume_parked(slots, step, _frame_of(frames, rank), rank, lanes)
    while lanes:
        at = (rank + cuda.ffs(lanes) - 1) * step
        lanes &= lanes - 1
        _resume_coroutine(slots, at)
        if slots[at + WAITS_AT] == FAILED:
            return False
    return True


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


def _offering(slots: Slots, first: int, step: int, lanes: int, offer: int) -> int:
    found = 0
    while lanes:
        lane = cuda.ffs(lanes) - 1
        lanes &= lanes - 1
        found |= (slots[first + lane * step + OFFER] == offer) << lane
    return found


def _exchange(slots: Slots, first: int, step: int, lanes: int) -> None:
    """Give each of the lanes that have met its result, as `builtins.cooperation` describes."""
    kind = slots[first + (cuda.ffs(lanes) - 1) * step + WAITS_AT] & _KIND
    votes, rest = _offering(slots, first, step, lanes, 1), lanes
    while rest:
        lane = cuda.ffs(rest) - 1
        rest &= rest - 1
        at = first + lane * step
        if kind == _MATCH:
            votes = _offering(slots, first, step, lanes, slots[at + OFFER])
        slots[at + MET], slots[at + RESULT] = lanes, votes | lanes << 32
        if kind == _SHUFFLE:
            source = slots[at + SOURCE] if 0 <= slots[at + SOURCE] < 32 else lane
            slots[at + RESULT] = slots[first + source * step + OFFER] if lanes >> source & 1 else 0


def _settle_warp(slots: Slots, step: int, frames: Slots | None, rank: int) -> bool:
    """Run a warp's operations until each lane has returned, spins or is at a barrier. False on a failure."""
    first = rank * step
    while True:
        alive = waiting = asking = earliest = spinning = 0
        for lane in range(_lanes_from(rank)):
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
            _exchange(slots, first, step, ready)
            if not _resume(slots, step, frames, rank, ready):
                return False
        elif waiting and not spinning:
            one = rank + cuda.ffs(waiting) - 1
            other = rank + cuda.ffs(_lanes_to_meet(slots, first, step, one - rank, alive)) - 1
            _deadlock(slots, one, slots[one * step + WAITS_AT], other, slots[other * step + WAITS_AT])
        else:
            return True


def _start_warp(slots: Slots, step: int, frames: Slots | None, first: int) -> bool:
    if frames is None:
        x, row = first % cuda.blockDim.x, first // cuda.blockDim.x
        y, z = row % cuda.blockDim.y, row // cuda.blockDim.y
        for rank in range(first, first + _lanes_from(first)):
            _start(slots, rank * step, rank, x, y, z)
            if slots[rank * step + WAITS_AT] == FAILED:
                return False
            x += 1
            if x == cuda.blockDim.x:
                x, y = 0, y + 1
                if y == cuda.blockDim.y:
                    y, z = 0, z + 1
    return True


def run_block(slots: Slots, step: int, frames: Slots | None, fresh: bool, warps: bool | None) -> bool:
    """Run a block until it ends or reaches a grid-wide sync. `warps` is None if it has no warp operation.

    Unless it is `fresh`, its threads go on from such a sync.
    """
    votes = met = 0
    passing = not fresh  # False while the barrier stays shut, because some thread has yet to reach it.
    while True:
        barrier = leader = next_votes = next_met = 0
        all_wait = True
        for first in range(0, cuda.blockDim.x * cuda.blockDim.y * cuda.blockDim.z, 32):
            if fresh and not _start_warp(slots, step, frames, first):
                return False
            ready = 0
            for lane in range(0 if fresh else _lanes_from(first)):
                at = (first + lane) * step
                if slots[at + WAITS_AT] != FINISHED and (passing or slots[at + WAITS_AT] == SPINNING):
                    slots[at + RESULT], slots[at + MET] = votes, met
                    ready |= 1 << lane
            if not _resume(slots, step, frames, first, ready):
                return False
            if warps is not None and not _settle_warp(slots, step, frames, first):
                return False
            # A thread that has returned no longer takes part, as on Volta and later GPUs.
            for rank in range(first, first + _lanes_from(first)):
                place = slots[rank * step + WAITS_AT]
                if place == SPINNING or (warps is not None and place & _KIND >= _ACTIVE):
                    all_wait = False
                elif place != FINISHED:
                    if place != barrier:
                        if barrier:
                            _deadlock(slots, leader, barrier, rank, place)
                        barrier, leader = place, rank
                    next_votes += slots[rank * step + OFFER]
                    next_met += 1
        if all_wait and (barrier == FINISHED or barrier & _KIND == _GRID):
            return True
        fresh, passing, votes, met = False, all_wait, next_votes, next_met
