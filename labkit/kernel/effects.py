"""What a kernel does to each of its arrays, through any view, tuple or call."""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from labkit.kernel.flow import Access, Flow, Frame, Line
from labkit.kernel.formulas import Uniform, constant
from labkit.kernel.reading import Reading
from labkit.kernel.values import Parts, Rank, Static, Value, argument, views_in


@dataclass
class Uses:
    """The first line of each kind of `Access` to one argument."""

    lines: dict[str, Line] = field(default_factory=dict)

    @property
    def write(self) -> Line | None:
        return next((line for kind, line in self.lines.items() if kind != "read"), None)

    @property
    def has_atomics(self) -> bool:
        return "add" in self.lines or "atomic" in self.lines

    @property
    def only_adds(self) -> bool:
        return self.lines.keys() == {"add"}


@dataclass(frozen=True)
class Effects:
    names: tuple[str, ...]
    uses: tuple[Uses, ...]
    accesses: tuple[Access, ...]
    # The positions that it reads, such as "grid.x" and "thread.y".
    asks: frozenset[str]
    # Whether it has barriers or warp operations.
    cooperates: bool
    syncs_grid: bool
    # The number of elements of each shared array: 0 if the launch decides, and None if it is not known.
    shared_sizes: frozenset[object]


def _follow(function: FunctionType, ranks: Sequence[Rank]) -> tuple[Flow, Frame, tuple[str, ...]]:
    spec = inspect.getfullargspec(function)
    names = (*spec.args, *(f"{spec.varargs}[{k}]" for k in range(len(ranks) - len(spec.args))))[: len(ranks)]
    args = [
        argument(name, f"args[{k}]", rank) for k, (name, rank) in enumerate(zip(names, ranks, strict=True))
    ]
    count, flow = len(spec.args), Flow()
    return flow, flow.frame(function, [*args[:count], Parts(tuple(args[count:]))]), names


def effects_of(reading: Reading, ranks: tuple[Rank, ...]) -> Effects:
    """`ranks` has each array's number of axes, and None for a number."""

    def find() -> Effects:
        flow, frame, names = _follow(reading.kernel.py_func, ranks)
        uses = tuple(Uses() for _ in names)
        for access in frame.accesses:
            for name, found in zip(names, uses, strict=True):
                if name in access.roots and access.kind != "view":
                    found.lines.setdefault(access.kind, access.line)
        facts = frozenset(flow.asks), flow.cooperates, flow.syncs_grid, frozenset(flow.shared_sizes)
        return Effects(names, uses, tuple(frame.accesses), *facts)

    return reading.derived((Effects, ranks), find)


def aliases(function: FunctionType, ranks: Sequence[Rank]) -> dict[str, set[str]]:
    """For each variable, the parameters, global arrays and allocations that it may be a view of.

    An allocation has the name of the variable that it is first put in.
    """
    found: dict[str, set[str]] = defaultdict(set)
    for name, value in _follow(function, ranks)[1].values.items():
        for view in views_in(value):
            found[name.partition(".")[0]] |= view.roots
    return {name: roots for name, roots in found.items() if not name.startswith("$")}


def constants_in(form: Any) -> dict[str, object]:
    """The variables of numba's intermediate form of a function that hold a constant, and its value."""

    def value_of(value: Value) -> object:
        if isinstance(value, Parts):
            return None if None in (parts := tuple(map(value_of, value.items))) else parts
        if isinstance(value, Static) and len(value.options) == 1:
            return next(iter(value.options))
        return constant(value.formula) if isinstance(value, Uniform) else None

    found = {
        name: value_of(value) for name, value in Frame(Flow(follows_calls=False), form, []).values.items()
    }
    return {name: value for name, value in found.items() if value is not None}
