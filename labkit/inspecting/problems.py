"""Finding faults in a recording. Races are found from who could run together, not from who ran first."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from labkit.inspecting.display import counted
from labkit.inspecting.records import Access, BadIndex, Recording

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

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


def index_problems(recording: Recording) -> Iterator[Problem]:
    groups: dict[tuple, list[BadIndex]] = defaultdict(list)
    for bad in recording.bad_indices:
        groups[bad.fault, bad.array, bad.site].append(bad)
    for cases in groups.values():
        bad = cases[0]
        view = bad.shape != recording.shapes.get(bad.array, bad.shape)
        target = (
            f"{list(bad.indices)} of a view of {bad.array}" if view else f"{bad.array}{list(bad.indices)}"
        )
        why = (
            f"but its shape is {bad.shape}"
            if bad.fault == "out of range"
            else "which wraps round to the far end"
        )
        message = f"{recording.name(bad.thread)} {_VERBS[bad.kind]} {target}, {why}{_others(cases, 'case')}."
        yield Problem(
            bad.fault, bad.array, f"{message}\n{bad.site}", sorted({case.element for case in cases})
        )


def race_problems(recording: Recording) -> Iterator[Problem]:
    unit = _common_unit(recording.accesses)
    written = {
        cell for access in recording.accesses if access.kind != "load" for cell in _cells(access, unit)
    }
    by_cell: dict[int, list[Access]] = defaultdict(list)
    for access in recording.accesses:
        for cell in _cells(access, unit):
            if cell in written:
                by_cell[cell].append(access)

    groups: dict[tuple[str, str], list[tuple[Access, Access]]] = defaultdict(list)
    for accesses in by_cell.values():
        if len(accesses) == 1:
            continue
        loads = [access for access in accesses if access.kind == "load"]
        stores = [access for access in accesses if access.kind == "store"]
        writes = [access for access in accesses if access.kind != "load"]
        # `out[k] += x` is both kinds of race, and one mistake: the first is enough.
        if pair := _unordered_pair(stores, writes, recording.block_size):
            groups["write-write race", pair[0].array].append(pair)
        elif pair := _unordered_pair(writes, loads, recording.block_size):
            groups["read-write race", pair[0].array].append(pair)

    for (kind, array), pairs in groups.items():
        elements = sorted({first.element for first, _ in pairs})
        first, second = pairs[0]
        same = (first.array, first.element) == (second.array, second.element)
        message = (
            f"{_act(recording, first)} and {_act(recording, second)}{'' if same else ', the same memory'}, "
            f"in no fixed order{_others(elements, 'element')}. {_RACE_ADVICE[kind]}"
        )
        places = dict.fromkeys(str(access.site) for access in (first, second))
        yield Problem(kind, array, "\n".join([message, *places]), elements)


def _unordered_pair(
    these: list[Access], those: list[Access], block_size: int
) -> tuple[Access, Access] | None:
    """One access from each list that nothing orders: from two blocks, or two threads between barriers."""
    # Two candidates of each sort are enough, since an access can share its block or thread with only one.
    blocks: dict[int, Access] = {}
    phases: dict[tuple[int, int], dict[int, Access]] = defaultdict(dict)
    for access in those:
        if len(blocks) < 2:
            blocks.setdefault(access.thread // block_size, access)
        if len(threads := phases[access.thread // block_size, access.barriers]) < 2:
            threads.setdefault(access.thread, access)
    for access in these:
        block = access.thread // block_size
        rivals = [
            other for thread, other in phases[block, access.barriers].items() if thread != access.thread
        ]
        rivals += [other for other_block, other in blocks.items() if other_block != block]
        if rivals:
            return access, rivals[0]
    return None


def uninitialised_problems(recording: Recording) -> Iterator[Problem]:
    """Reads of shared memory that no thread has set. A write in the same phase is a race instead."""
    accesses = [access for access in recording.accesses if access.array in recording.shared]
    unit = _common_unit(accesses)
    first_store: dict[int, tuple[int, Access]] = {}
    for order, access in enumerate(accesses):
        if access.kind == "store":
            for cell in _cells(access, unit):
                first_store.setdefault(cell, (order, access))
    groups: dict[str, list[Access]] = defaultdict(list)
    for order, access in enumerate(accesses):
        stored_at, store = first_store.get(access.address // unit, (math.inf, None))
        racing = store and store.barriers == access.barriers and store.thread != access.thread
        if stored_at > order and not racing:
            groups[access.array].append(access)
    for array, reads in groups.items():
        elements = sorted({read.element for read in reads})
        message = (
            f"{_act(recording, reads[0])} before any thread has set it{_others(elements, 'element')}. "
            f"Shared memory does not start at zero.\n{reads[0].site}"
        )
        yield Problem("uninitialised", array, message, elements)


def unwritten_problems(recording: Recording, outputs: Iterable[str] | None) -> Iterator[Problem]:
    writes: dict[str, list[Access]] = defaultdict(list)
    for access in recording.accesses:
        if access.kind != "load" and access.array not in recording.shared:
            writes[access.array].append(access)
    if outputs is None:  # An array that takes atomics is an accumulator, which the caller has filled.
        outputs = [name for name, done in writes.items() if all(access.kind == "store" for access in done)]
    for name in outputs:
        shape = recording.shapes[name]
        unwritten = np.ones(math.prod(shape), bool)
        for access in writes[name]:
            unwritten[
                access.element : access.element + math.ceil(access.size / recording.itemsizes[name])
            ] = False
        if count := int(unwritten.sum()):
            first = _element(recording, name, int(unwritten.argmax()))
            message = (
                f"no thread writes {first} ({count:,} of its {counted(unwritten.size, 'element')} missed)."
            )
            yield Problem("never written", name, message, np.flatnonzero(unwritten)[:MAX_LISTED].tolist())


def _common_unit(accesses: list[Access]) -> int:
    """The most bytes that no access splits, so that views of different widths can be compared."""
    return math.gcd(16, *{access.size for access in accesses}, *{access.address % 16 for access in accesses})


def _cells(access: Access, unit: int) -> range:
    return range(access.address // unit, (access.address + access.size) // unit)


def _element(recording: Recording, array: str, element: int) -> str:
    return f"{array}{[int(i) for i in np.unravel_index(element, recording.shapes[array])]}"


def _act(recording: Recording, access: Access) -> str:
    element = _element(recording, access.array, access.element)
    return f"{recording.name(access.thread)} {_VERBS[access.kind]} {element}"


def _others(cases: Sequence, noun: str) -> str:
    return f" ({counted(len(cases), noun)} in all)" if len(cases) > 1 else ""
