"""Where each lane's local arrays lie. As on a GPU, the lanes' copies of an element are neighbours."""

from collections import defaultdict
from typing import NamedTuple

from labkit.runtime.cpu.warps import LANES
from labkit.runtime.cpu.widening.graph import Block, Value, is_scalar, reach, size_of


class Place(NamedTuple):
    """In bytes: lane 0's start in the warp's local memory, and the step to the next lane's."""

    start: int
    step: int


def alignment_of(access: Value) -> int:
    return int(access.detail.rpartition("align ")[2])


def _is_fill(value: Value) -> bool:
    return value.op == "call" and value.detail.startswith("@llvm.memset")


def _element_size(pointers: set[Value], users: dict[Value, list[Value]]) -> int | None:
    """The size of all accesses through these pointers, if nothing else depends on the layout."""
    sizes, lengths = set(), [0]
    for pointer in pointers:
        for user in users[pointer]:
            if user.op in ("load", "store") and user.args.index(pointer) == len(user.args) - 1:
                kind = user.type if user.op == "load" else user.args[0].type
                if not is_scalar(kind) or alignment_of(user) < size_of(kind):
                    return None
                sizes.add(size_of(kind))
            elif _is_fill(user) and pointer.op == "alloca" and None not in (a.number for a in user.args[1:3]):
                lengths.append(int(user.args[2].detail))
            elif user not in pointers:
                return None
    size = max(sizes, default=1)
    return size if len(sizes) <= 1 and not any(length % size for length in lengths) else None


def _aliases(array: Value, users: dict[Value, list[Value]]) -> set[Value]:
    """The pointers that come from it, and all others that one of them may be chosen in place of."""

    def related(pointer: Value) -> list[Value]:
        return [user for user in users[pointer] if user.source_pointers] + pointer.source_pointers

    return set(reach([array], related))


def place_local_arrays(blocks: list[Block]) -> tuple[dict[Value, Place], int]:
    """Also gives the bytes that a warp needs. An interleaved array's `memset` becomes a "fill"."""
    arrays = [value for block in blocks for value in block.body if value.op == "alloca"]
    users = defaultdict(list)
    for value in (value for block in blocks for value in block.values() if arrays):
        for arg in value.inputs():
            users[arg].append(value)
    places, end, steps = {}, 0, dict[Value, int | None]()
    for array in arrays:
        if array not in steps:
            pointers = _aliases(array, users)
            is_local = all(pointer.op == "alloca" or pointer.source_pointers for pointer in pointers)
            size = _element_size(pointers, users) if is_local else None
            steps.update(dict.fromkeys(pointers, size))
            for pointer in pointers if size else ():
                pointer.scale *= LANES if pointer.op == "gep" else 1
                for user in filter(_is_fill, users[pointer]):
                    user.op, user.scale = "fill", size or 1
        padded = array.scale + -array.scale % 64
        places[array] = Place(end, steps[array] or padded)
        end += padded * LANES
    return places, end
