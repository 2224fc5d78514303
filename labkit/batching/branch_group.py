"""The samples that picked one branch of a `switch`, and what that branch reads and writes from outside."""

import itertools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from labkit.base import torch_internals as internals
from labkit.batching.choices import Path
from labkit.batching.closures import running_modules, state_of
from labkit.batching.effects import SideEffects, StartAgain
from labkit.batching.sample_table import SampleTable
from labkit.batching.writes import address, overlap, tensors_among, version, written_by


class Grouping(NamedTuple):
    """The samples in groups, each of which takes one branch."""

    order: Tensor
    inverse: Tensor
    counts: list[int]
    branches: Sequence[int]


class Group:
    """The samples that picked the running branch, under a vmap level of their own.

    One group moves from branch to branch, so that its contexts are entered only once.
    """

    def __init__(
        self,
        samples: SampleTable,
        enclosing: Self | None,
        grouping: Grouping,
        effects: SideEffects,
        path: Path,
    ) -> None:
        self._samples, self._enclosing, self._effects, self._path = samples, enclosing, effects, path
        self._order, self._counts, self._branches = grouping.order, grouping.counts, grouping.branches
        self._rows = self._order.split_with_sizes(self._counts)
        # Closed-over tensors that differ between samples, with each group's share once two have asked.
        # Like every dict here it keeps the original alive, so that its id is not reused.
        self._shares: dict[int, tuple[Tensor, Sequence[Tensor]]] = {}
        # For each tensor that a branch has written to: it, the rows, and their new values.
        self._new_values: dict[int, tuple[Tensor, list[Tensor], list[Tensor]]] = {}
        # Rows are copied for writing only once a branch has tried to write.
        self._may_write = bool(effects.rewritten) or effects.one_at_a_time

    def move_to(self, number: int, level: int) -> None:
        self._number, self._level, self._switches = number, level, itertools.count()
        self._made: set[int] = set()
        # What the branch has got from outside, with what it got in its place.
        self._localised: dict[int, tuple[Tensor, Tensor]] = {}
        self._written: dict[int, tuple[Tensor, Tensor]] = {}
        self._versions: dict[int, int | None] = {}

    def next_path(self) -> Path:
        """That of a switch inside the running branch."""
        return (*self._path, self._branches[self._number], next(self._switches))

    def operand(self, tensor: Tensor, rows: Tensor) -> Tensor:
        """What the branch gets for an operand, given this group's rows of it."""
        if id(tensor) not in self._localised:
            own = rows.clone() if self._may_write else rows
            self._localised[id(tensor)] = tensor, internals.add_batch_dim(own, 0, self._level)
            self._versions[id(tensor)] = version(own)
        return self._localised[id(tensor)][1]

    def localise(self, tensor: Tensor) -> Tensor:
        """This group's rows of a tensor that the branch closes over; any other tensor as it is."""
        level = internals.level_of(tensor)
        if level == self._level or (level == -1 and id(tensor) in self._made):
            return tensor
        if level > self._level and self._level in map(internals.level_of, internals.layers(tensor)):
            return tensor
        if id(tensor) in self._localised:
            return self._localised[id(tensor)][1]
        with Running(None), torch.enable_grad():
            outer = tensor if self._enclosing is None else self._enclosing.localise(tensor)
            if id(outer) not in self._localised:
                local = self._own_rows(outer) if self._samples.differ_in(outer) else outer
                if local is tensor and (level > self._level or id(tensor) in self._made):
                    return tensor
                self._localised[id(outer)] = outer, local
        return self._localised[id(outer)][1]

    def _own_rows(self, tensor: Tensor) -> Tensor:
        rows = self._rows[self._number]
        if id(tensor) not in self._shares:
            table = self._samples.stack_from_within(tensor)
            self._shares[id(tensor)] = tensor, ()
        else:
            # A gather for each group would cost a full-size gradient for each: sort once, and split.
            if not self._shares[id(tensor)][1]:
                in_order = self._samples.stack_from_within(tensor).index_select(0, self._order)
                self._shares[id(tensor)] = tensor, in_order.split_with_sizes(self._counts)
            table = self._shares[id(tensor)][1][self._number]
            with internals.transforms_paused():
                rows = torch.arange(len(rows), device=rows.device)
        # A 0-d index would be read with .item() under grad.
        return table[internals.add_batch_dim(rows, 0, self._level)[None]][0]

    def swap(self, tensor: Tensor) -> Tensor:
        # A switch inside this branch takes over, and asks for what it needs through `localise`.
        return self.localise(tensor) if running.get() is self else tensor

    def run(self, operation: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = getattr(operation, "__name__", "")
        if "generator" in kwargs:
            self._effects.draws.note(kwargs["generator"])
        for written in written_by(name, args, kwargs):
            where = address(written)
            for original, local in self._localised.values() if where else ():
                if address(local) == where:
                    self._before_write(name, original, local)
        result = operation(*args, **kwargs)
        self._made.update(map(id, tensors_among(result)))
        return result

    def _before_write(self, name: str, original: Tensor, local: Tensor) -> None:
        if local is not original and self._samples.have_their_own(original):
            if not self._may_write:
                self._effects.rewritten.add(0)
                raise StartAgain(self._effects)
            self._written[id(original)] = original, local
            return
        state = (tensor for module in running_modules() for tensor in state_of(module).values())
        if local is not original or address(original) not in map(address, state):
            # One that the vmapped function made for each sample looks just like one that outlives the call.
            raise RuntimeError(
                f"branches[{self._branches[self._number]}] writes in place ({name}) to a tensor from outside "
                "that vmap does not batch, so switch cannot give each sample its own write. Return the new "
                "value from the branch instead."
            )
        if not self._effects.one_at_a_time:  # A module updates its own state, as spectral_norm does.
            self._effects.take_turns()

    def finish_branch(self, size: int) -> None:
        for key, before in self._versions.items():
            if version(self._localised[key][1]) != before:
                self._before_write("unseen by torch's Python interface", *self._localised[key])
        for original, local in self._written.values():
            others = (other for other, _ in self._localised.values() if other is not original)
            if any(overlap(other, original) for other in others):
                raise RuntimeError(
                    f"branches[{self._branches[self._number]}] writes in place to a tensor, and also uses "
                    "another view of its memory, which would not see the write. Take views inside the branch."
                )
            _, rows, values = self._new_values.setdefault(id(original), (original, [], []))
            rows.append(self._rows[self._number])
            values.append(internals.remove_batch_dim(local, self._level, size, 0))

    def write_back(self) -> None:
        """Give each sample's tensors what its branch wrote to them."""
        for original, rows, values in self._new_values.values():
            table = self._samples.stack(original).index_put((torch.cat(rows),), torch.cat(values))
            original.copy_(self._samples.unstack(table))


running: ContextVar[Group | None] = ContextVar("labkit_branch", default=None)


class Running:
    """Marks the group whose branch is running, or None while `switch` does its own work."""

    def __init__(self, group: Group | None) -> None:
        self._group = group

    def __enter__(self) -> None:
        self._token = running.set(self._group)

    def __exit__(self, *_: object) -> None:
        running.reset(self._token)
