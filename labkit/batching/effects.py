"""Giving a vmapped function's in-place writes the effect that they would have in a loop.

Most functions write only to tensors of their own making, and pay nothing here. Any other write is stopped
before it happens, and the run starts again in a way that can carry it:

- A write to a sample's own rows goes to a copy of them, which the caller writes back once.
- A write to anything that samples share makes each depend on the one before, so they run one at a time.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from labkit.base import torch_internals as internals
from labkit.batching import writes
from labkit.batching.draws import Draws
from labkit.batching.writes import address, tensors_among

Dims = Sequence[int | None]


class StartAgain(BaseException):
    """Abandons a run. It is no Exception, so that the function's own handlers let it through."""

    def __init__(self, effects: "SideEffects") -> None:
        self.effects = effects


class Mapped(NamedTuple):
    result: Any
    # The new values of the arguments that the function wrote to, by position.
    rewritten: dict[int, Tensor]


class SideEffects:
    """What one call has learnt about its function's side effects."""

    def __init__(self, device: torch.device, randomness: str, arguments: Sequence[Tensor] = ()) -> None:
        self.draws, self.arguments = Draws(device, randomness), arguments
        self.rewritten: set[int] = set()
        self.one_at_a_time = False
        # Shared memory, and a copy of it from before the first write. None where no write will be undone.
        self.journal: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] | None = None

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Leave the block early, as if it had not run, if it has to start again."""
        state = self.draws.state()
        try:
            yield
        except StartAgain as signal:
            if signal.effects is not self:
                raise
            signal.__traceback__ = None  # Its frames hold the abandoned tensors.
            self.draws.restore(state)

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Take back the block's draws, and its writes to shared memory."""
        outer, self.journal = self.journal, {}
        try:
            with self.draws.undone():
                yield
        finally:
            _copy_into(list(self.journal.values()))
            self.journal = outer

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Inside the block, shared memory is as it was before the first write."""
        past = list((self.journal or {}).values())
        with internals.transforms_paused():
            present = [(storage, storage.clone()) for storage, _ in past]
        try:
            _copy_into(past)
            yield
        finally:
            _copy_into(present)

    def vmap(
        self, fn: Callable[..., Any], pieces: Sequence[Tensor], in_dims: Dims, out_dims: Any, alone: bool
    ) -> Mapped:
        """`torch.vmap(fn, in_dims, out_dims)(*pieces)`, where `pieces` are some samples of the arguments.

        If `alone`, there is one sample, and `fn` gets plain views of it, as in a loop.
        """
        randomness = self.draws.randomness
        if alone:
            sample = [t if dim is None else t.squeeze(dim) for t, dim in zip(pieces, in_dims, strict=True)]
            # A vmap that batches nothing, only to refuse random draws if it should.
            internals.enter_vmap(1, "error" if randomness == "error" else "same")
            try:
                with _Guard(self, {}, {}, alone):
                    result = fn(*sample)
            finally:
                internals.leave_vmap()
            leaves, structure = internals.tree_flatten(result)
            pairs = zip(leaves, dims_of_result(out_dims, structure), strict=True)
            lifted = [leaf if dim is None else leaf.unsqueeze(dim) for leaf, dim in pairs]
            return Mapped(internals.tree_unflatten(lifted, structure), {})

        copies = {position: pieces[position].clone() for position in self.rewritten}
        rows = {k: piece for k, piece in enumerate(pieces) if in_dims[k] is not None and k not in copies}
        versions = {position: writes.version(piece) for position, piece in rows.items()}

        def guarded(*tensors: Tensor) -> Any:
            with _Guard(self, rows, copies, alone):
                return fn(*tensors)

        guarded.__name__ = fn.__name__  # vmap's errors quote it
        own = [copies.get(position, piece) for position, piece in enumerate(pieces)]
        result = torch.vmap(guarded, tuple(in_dims), out_dims, randomness)(*own)
        for position, before in versions.items():
            # A write that the guard could not see. If it has reached the argument itself, it is done.
            piece = pieces[position]
            if writes.version(piece) != before and address(piece) != address(self.arguments[position]):
                self.rewrite(position)
        return Mapped(result, copies)

    def rewrite(self, position: int) -> None:
        """Start again, with a way to carry writes to the rows of one argument."""
        argument = self.arguments[position]
        is_passed_twice = [*map(address, self.arguments)].count(address(argument)) > 1
        if is_passed_twice or writes.may_overlap_itself(argument):
            self.take_turns()
        self.rewritten.add(position)
        raise StartAgain(self)

    def take_turns(self) -> None:
        """Start again, one sample at a time."""
        self.one_at_a_time = True
        raise StartAgain(self)


def dims_of_result(out_dims: Any, structure: internals.TreeSpec) -> list[int | None]:
    if structure.is_leaf() and isinstance(out_dims, tuple) and len(out_dims) == 1:
        return list(out_dims)  # vmap takes (dim,) for a bare tensor.
    if (dims := internals.broadcast_to_leaves(out_dims, structure)) is None:
        raise ValueError(f"out_dims must be an int, or mirror the result of fn, but got {out_dims}.")
    return dims


def _copy_into(pairs: Sequence[tuple[torch.UntypedStorage, torch.UntypedStorage]]) -> None:
    with internals.transforms_paused():
        for storage, contents in pairs:
            storage.copy_(contents)


class _Guard(TorchFunctionMode):
    """Sees each write before it happens."""

    def __init__(self, effects: SideEffects, rows: dict[int, Tensor], copies: dict[int, Tensor], alone: bool):
        super().__init__()
        self._effects, self._rows, self._alone = effects, rows, alone
        self._level = internals.current_level()
        self._made = set(map(address, copies.values()))
        # A read of these would miss the writes that have gone to their copies.
        self._stale = {address(effects.arguments[position]) for position in copies} - {0}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if "generator" in kwargs:
            self._effects.draws.note(kwargs["generator"])
        for tensor in writes.written_by(name, args, kwargs):
            self._before_write(name, tensor, tensors_among(*args, *kwargs.values()))
        result = func(*args, **kwargs)
        if not (results := tensors_among(result)):
            return result
        # What vmap batches is an argument or the function's own, so only the rest need be remembered.
        unbatched = [tensor for tensor in results if internals.level_of(tensor) != self._level]
        if unbatched or self._stale:
            read = set(map(address, tensors_among(*args, *kwargs.values())))
            if read & self._stale:
                self._effects.take_turns()
            self._made |= set(map(address, unbatched)) - read
        return result

    def _before_write(self, name: str, tensor: Tensor, operands: list[Tensor]) -> None:
        effects, where = self._effects, address(tensor)
        if not where or where in self._made:
            return
        if any(internals.level_of(layer) == self._level for layer in internals.layers(tensor)):
            for position, piece in self._rows.items():
                if address(piece) == where:
                    effects.rewrite(position)
            return
        if not self._alone:
            effects.take_turns()
        if effects.journal is None:
            return
        differentiable = torch.is_grad_enabled() and name not in writes.UPDATE_ON_THE_SIDE
        if differentiable and any(operand.requires_grad for operand in operands):
            raise RuntimeError(
                f"fn writes in place ({name}) to a tensor from outside, and a gradient would flow through "
                "that from each row to the next, so no row could be rerun on its own in backward. Return "
                "the value from fn instead, or make the write under torch.no_grad()."
            )
        if where not in effects.journal and (storage := writes.storage_of(tensor)) is not None:
            with internals.transforms_paused():
                effects.journal[where] = storage, storage.clone()
