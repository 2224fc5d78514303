"""The faults in a recording, each told by its first case."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from labkit.inspecting.display import counted, shown
from labkit.inspecting.races import Pair, cells, common_unit, follows, races
from labkit.inspecting.records import Access, Recording, element_name
from labkit.runtime import BadIndex, LoggedAccess, Memory, NotFinite

MAX_LISTED = 100_000  # Unwritten elements that a problem lists; it counts them all.
_VERBS = {"load": "reads", "store": "writes", "atomic": "atomically updates", "view": "takes"}
_RACE_ADVICE = {
    "write-write race": "Give each element one writer, or use cuda.atomic.",
    "read-write race": "Write to another array, or, within a block, put cuda.syncthreads() between them.",
}


@dataclass(frozen=True)
class Problem:
    """One fault: the first case of it in `message`, and every element affected in `elements`.

    `kind` is "out of range", "negative index", "never written", "write-write race", "read-write race",
    "uninitialised", "barrier" or "error".
    """

    kind: str
    array: str | None
    message: str
    elements: Sequence[int] = ()
    # Where a stepper shows it: a thread, counted through the launch, and a row of the log.
    thread: int | None = field(default=None, repr=False, compare=False)
    time: int = field(default=0, repr=False, compare=False)

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


class DoesNotCompile(Problem):
    def __init__(self, message: str) -> None:
        super().__init__("error", None, message)


def bad_access(bad: BadIndex) -> str:
    name, indices = bad.memory.name, list(bad.indices)
    target = f"{name}{indices}" if bad.shape == bad.memory.shape else f"{indices} of a view of {name}"
    return f"{_VERBS[bad.kind]} {target}"


def index_problems(recording: Recording) -> Iterator[Problem]:
    groups: dict[tuple, list[BadIndex]] = defaultdict(list)
    for bad in recording.log.bad_indices:
        groups[bad.fault, bad.memory, bad.site.number].append(bad)
    for cases in groups.values():
        bad, array = cases[0], cases[0].memory.name
        why = (
            f"but its shape is {bad.shape}"
            if bad.fault == "out of range"
            else "which wraps round to the far end"
        )
        message = f"{recording.name(bad.thread)} {bad_access(bad)}, {why}{_others(cases, 'case')}."
        elements = sorted({case.element for case in cases})
        yield Problem(bad.fault, array, f"{message}\n{bad.site}", elements, bad.thread, bad.time - 1)


def race_problems(recording: Recording) -> Iterator[Problem]:
    groups: dict[tuple[str, str], list[Pair]] = defaultdict(list)
    for kind, pair in races(recording):
        groups[kind, pair[0].array].append(pair)
    for (kind, array), pairs in groups.items():
        elements = sorted({first.element for first, _ in pairs})
        first, second = pairs[0]
        same = (first.array, first.element) == (second.array, second.element)
        message = (
            f"{_act(recording, first)} and {_act(recording, second)}{'' if same else ', the same memory'}, "
            f"in no fixed order{_others(elements, 'element')}. {_RACE_ADVICE[kind]}"
        )
        places = dict.fromkeys(str(access.site) for access in (first, second))
        yield Problem(kind, array, "\n".join([message, *places]), elements, second.thread, second.moment.time)


def uninitialised_problems(recording: Recording) -> Iterator[Problem]:
    for array, reads in (_unset_output_reads(recording) | _unset_shared_reads(recording)).items():
        act = f"{_act(recording, reads[0])} before any thread has set it"
        space = "Shared memory" if array in recording.shared else "An output from torch.empty"
        yield _uninitialised(array, act, space, reads, reads[0].moment.time)
    for memory, own in _unset_local_reads(recording).items():
        element = element_name(memory.name, memory.shape, own[0].element)
        act = f"{recording.name(own[0].thread)} reads {element} before it has set it"
        yield _uninitialised(memory.name, act, "Local memory", own, own[0].time)


def _uninitialised(
    array: str, act: str, space: str, reads: Sequence[Access | LoggedAccess], time: int
) -> Problem:
    elements = sorted({read.element for read in reads})
    message = f"{act}{_others(elements, 'element')}. {space} does not start at zero.\n{reads[0].site}"
    return Problem("uninitialised", array, message, elements, reads[0].thread, time)


def _unset_output_reads(recording: Recording) -> dict[str, list[Access]]:
    groups = defaultdict(list)
    for array, mask in recording.unset.items():
        is_unset = mask.copy()
        for access in (access for access in recording.accesses if access.array == array):
            if access.kind == "store":
                is_unset[access.element : _elements(recording, access).stop] = False
            elif is_unset[access.element]:
                groups[array].append(access)
    return groups


def _unset_shared_reads(recording: Recording) -> dict[str, list[Access]]:
    """Reads of shared memory that no thread has set. A write between the same barriers is a race instead."""
    history = [access for access in recording.accesses if access.array in recording.shared]
    unit = common_unit(history)
    first_store: dict[int, Access] = {}
    for access in history:
        for cell in cells(access, unit) if access.kind == "store" else ():
            first_store.setdefault(cell, access)
    groups: dict[str, list[Access]] = defaultdict(list)
    for access in history:
        store = first_store.get(access.address // unit)
        if store is None or (store.moment.time > access.moment.time and _in_order(recording, access, store)):
            groups[access.array].append(access)
    return groups


def _in_order(recording: Recording, first: Access, second: Access) -> bool:
    if first.thread == second.thread or first.barriers != second.barriers:
        return True
    same_warp = recording.warp(first.thread) == recording.warp(second.thread)
    return same_warp and follows(second, first, recording.lane(first.thread))


def _unset_local_reads(recording: Recording) -> dict[Memory, list[LoggedAccess]]:
    known: set[tuple] = set()
    groups = defaultdict(list)
    for access in recording.local_accesses:
        if access.kind == "store":
            known.update((access.thread, access.memory, access.offset + i) for i in range(access.size))
        elif (access.thread, access.memory, access.offset) not in known:
            groups[access.memory].append(access)
    return groups


def default_outputs(recording: Recording) -> list[str]:
    """The arguments that the kernel stores to, and that it does not expect the caller to have filled."""
    stored: dict[str, set[int]] = defaultdict(set)
    filled = set()
    for access in recording.accesses:
        if access.kind == "store":
            stored[access.array].update(_elements(recording, access))
        elif access.kind == "atomic" or access.element not in stored.get(access.array, ()):
            filled.add(access.array)
    return [name for name in stored if name not in filled and name not in recording.shared]


def unwritten_problems(recording: Recording, outputs: Mapping[str, np.ndarray]) -> Iterator[Problem]:
    """`outputs` has a flat mask of the elements that must be written, by array."""
    written: dict[str, list[int]] = defaultdict(list)
    for access in recording.accesses:
        if access.kind != "load":
            written[access.array] += _elements(recording, access)
    for name, needed in outputs.items():
        shape, unwritten = recording.shapes[name], needed.copy()
        unwritten[written[name]] = False
        if count := int(unwritten.sum()):
            first = element_name(name, shape, int(unwritten.argmax()))
            message = (
                f"no thread writes {first} ({count:,} of its {counted(unwritten.size, 'element')} missed)."
            )
            yield Problem("never written", name, message, np.flatnonzero(unwritten)[:MAX_LISTED].tolist())


def not_finite_notes(recording: Recording) -> list[Problem]:
    """Where the first NaN and the first infinity came from. They are no faults: a kernel may mean them."""
    notes = {is_nan: _made(recording, made) for is_nan, made in recording.log.not_finite.items()}
    # A NaN that was there already, in an argument or in unset memory.
    read = next((access for access in recording.accesses if access.value != access.value), None)
    if read and (True not in notes or read.moment.time < notes[True].time):
        message = f"the first appears when {_act(recording, read)}.\n{read.site}"
        notes[True] = Problem("NaN", read.array, message, (), read.thread, read.moment.time)
    return [notes[is_nan] for is_nan in (True, False) if is_nan in notes]


def _made(recording: Recording, made: NotFinite) -> Problem:
    operands = f", from {' and '.join(map(shown, made.operands))}" if made.operands else ""
    message = f"the first is made by {recording.name(made.thread)}{operands}, in {made.dtype}.\n{made.site}"
    return Problem("NaN" if math.isnan(made.value) else "infinity", None, message, (), made.thread, made.time)


def _elements(recording: Recording, access: Access) -> range:
    """More than one, if the access is through a view of a wider type."""
    return range(access.element, access.element + math.ceil(access.size / recording.itemsizes[access.array]))


def _act(recording: Recording, access: Access) -> str:
    element = recording.element_name(access.array, access.element)
    return f"{recording.name(access.thread)} {_VERBS[access.kind]} {element}"


def _others(cases: Sequence, noun: str) -> str:
    return f" ({counted(len(cases), noun)} in all)" if len(cases) > 1 else ""
