"""What a kernel does to each of its arrays, through any view, tuple or call."""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FunctionType

from labkit.base.numba_internals.compiler import ir
from labkit.kernel.flow import Flow, Frame, Summary
from labkit.kernel.operations import ArrayAccess, Line, Threads
from labkit.kernel.reading import Reading
from labkit.kernel.values import Rank, argument, known, views_in


@dataclass
class Uses:
    """The first line of each kind of `ArrayAccess` to one argument."""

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


@dataclass(kw_only=True)
class Effects(Threads):
    names: tuple[str, ...]
    uses: tuple[Uses, ...]
    accesses: tuple[ArrayAccess, ...]


def _follow(flow: Flow, function: FunctionType, ranks: Sequence[Rank]) -> tuple[Summary, tuple[str, ...]]:
    spec = inspect.getfullargspec(function)
    names = (*spec.args, *(f"{spec.varargs}[{k}]" for k in range(len(ranks))))[: len(ranks)]
    args = [argument(names[k], f"args[{k}]", rank) for k, rank in enumerate(ranks)]
    return flow.call(function, args, {}), names


def effects_of(reading: Reading, ranks: tuple[Rank, ...]) -> Effects:
    """`ranks` has each array's number of axes, and None for a number."""

    def find() -> Effects:
        summary, names = _follow(flow := Flow(), reading.kernel.py_func, ranks)
        uses = tuple(Uses() for _ in names)
        for access in summary.accesses:
            for name, found in zip(names, uses, strict=True):
                if name in access.roots and access.kind != "place":
                    found.lines.setdefault(access.kind, access.line)
        return Effects(names=names, uses=uses, accesses=tuple(summary.accesses), **vars(flow.threads))

    return reading.derived((Effects, ranks), find)


def aliases(function: FunctionType, ranks: Sequence[Rank]) -> dict[str, set[str]]:
    """For each variable, the parameters, global arrays and allocations that it may be a view of.

    An allocation has the name of the variable that it is first put in.
    """
    found: dict[str, set[str]] = defaultdict(set)
    for name, value in _follow(Flow(), function, ranks)[0].values.items():
        for view in views_in(value):
            found[name.partition(".")[0]] |= view.roots
    return {name: roots for name, roots in found.items() if not name.startswith("$")}


def constants_in(form: ir.FunctionIR) -> dict[str, object]:
    """The constant that each variable holds, or None, in numba's intermediate form of one function."""
    values = Frame(Flow(follows_calls=False), form, []).run().values
    return {name: known(value) for name, value in values.items()}
