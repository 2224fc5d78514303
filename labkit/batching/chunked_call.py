"""One call of a vmapped function, cut into chunks of rows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from labkit.base import torch_internals as internals
from labkit.batching.closures import Runner, Swap, Watching
from labkit.batching.effects import Mapped, SideEffects, dims_of_result

T = TypeVar("T")


class Span(NamedTuple):
    """The rows of one chunk."""

    start: int
    rows: int
    # One row, which runs as it would in a loop. See `SideEffects.vmap`.
    alone: bool = False
    # For a trial: the row at `start`, over and over.
    repeated: bool = False

    def cut(self, tensors: Sequence[Tensor], dims: Sequence[int | None]) -> list[Tensor]:
        return [t if dim is None else self.of(t, dim) for t, dim in zip(tensors, dims, strict=True)]

    def of(self, tensor: Tensor, dim: int) -> Tensor:
        if self.repeated:
            return tensor.narrow(dim, self.start, 1).expand(resized(tensor, dim, self.rows))
        return tensor.narrow(dim, self.start, self.rows)


def resized(tensor: Tensor, dim: int, size: int) -> list[int]:
    shape = list(tensor.shape)
    shape[dim] = size
    return shape


class ChunkedCall:
    """The function, its flattened arguments and the ambient state that a rerun has to reproduce."""

    def __init__(
        self, fn: Callable[..., Any], args: tuple, kwargs: dict, in_dims: Any, out_dims: Any, randomness: str
    ) -> None:
        self._fn, self._kwargs, self._out_dims = fn, kwargs, out_dims
        leaves, self._in_structure = internals.tree_flatten(args)
        dims = _dims_per_leaf(in_dims, leaves, self._in_structure)
        self._constants = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        self._slots = [slot for slot, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        self.inputs: list[Tensor] = [leaves[slot] for slot in self._slots]
        self.in_dims: list[int | None] = [dims[slot] for slot in self._slots]

        mapped = [(t, dim) for t, dim in zip(self.inputs, self.in_dims, strict=True) if dim is not None]
        sizes = [tensor.shape[dim] for tensor, dim in mapped]
        if len(set(sizes)) != 1:
            raise ValueError(
                f"The mapped axes must all have one size, but in_dims={in_dims} gives {sizes}."
                if sizes
                else f"in_dims={in_dims} maps none of the {len(args)} arguments. Map at least one tensor."
            )
        self.rows = sizes[0]
        self.device = mapped[0][0].device
        self.effects = SideEffects(self.device, randomness, self.inputs)
        self._autocast = {
            kind: (torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in {"cpu", self.device.type}
            if torch.amp.is_autocast_available(kind)
        }
        # Known once a chunk has run.
        self.out_dims: list[int | None] = []
        self.out_structure: internals.TreeSpec

    def run(self, chunk: Sequence[Tensor], alone: bool, watch: tuple[Swap, Runner] | None = None) -> Mapped:
        """The flattened outputs for one chunk. `watch` is what `Watching` takes."""

        def on_one_row(*tensors: Tensor) -> Any:
            leaves = list(self._constants)
            for slot, tensor in zip(self._slots, tensors, strict=True):
                leaves[slot] = tensor
            with Watching(*watch) if watch else nullcontext():
                result = self._fn(*internals.tree_unflatten(leaves, self._in_structure), **self._kwargs)
            if watch is None:
                return result
            return internals.tree_map(
                lambda leaf: watch[0](leaf) if isinstance(leaf, Tensor) else leaf, result
            )

        on_one_row.__name__ = getattr(self._fn, "__name__", "fn")
        result, rewritten = self.effects.vmap(on_one_row, chunk, self.in_dims, self._out_dims, alone)
        outputs, self.out_structure = internals.tree_flatten(result)
        self.out_dims = dims_of_result(self._out_dims, self.out_structure)
        return Mapped(outputs, rewritten)

    @contextmanager
    def original_autocast(self) -> Iterator[None]:
        with ExitStack() as stack:
            for kind, (dtype, enabled) in self._autocast.items():
                if enabled or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            yield


class Chunker:
    """Cuts a call into chunks of `limit` rows."""

    def __init__(self, call: ChunkedCall, limit: int) -> None:
        self.call, self.limit = call, limit

    def span_from(self, start: int) -> Span:
        if self.call.effects.one_at_a_time:
            return Span(start, 1, alone=True)
        return Span(start, min(self.limit, self.call.rows - start))

    def guarding(self, span: Span) -> AbstractContextManager[None]:
        """Around a chunk's run, which may then be made to start again on fewer rows."""
        return nullcontext()

    def each(self, run: Callable[[Span], T]) -> Iterator[tuple[Span, T]]:
        """Each chunk in turn, with what `run` makes of it."""
        start = 0

        def turns() -> Iterator[None]:
            while start < self.call.rows:
                yield

        for _ in self.call.effects.draws.alike(turns()):
            done = [self._run_from(start, run)]
            start += done[0][0].rows
            yield done.pop()  # Not kept here, where it would live through the next chunk.

    def _run_from(self, start: int, run: Callable[[Span], T]) -> tuple[Span, T]:
        while True:
            with self.call.effects.attempt():
                span = self.span_from(start)
                with self.guarding(span):
                    return span, run(span)


def _dims_per_leaf(in_dims: Any, leaves: list[Any], structure: internals.TreeSpec) -> list[int | None]:
    dims = internals.broadcast_to_leaves(in_dims, structure)
    if dims is None:
        raise ValueError(
            f"in_dims must be an int, or a tuple that mirrors the arguments "
            f"{internals.tree_unflatten(['*'] * len(leaves), structure)}, but got {in_dims}."
        )
    for leaf, dim in zip(leaves, dims, strict=True):
        if dim is None:
            continue
        if not isinstance(dim, int):
            raise TypeError(f"in_dims must hold ints and None, but holds {dim!r}.")
        if not isinstance(leaf, Tensor):
            raise ValueError(
                f"in_dims maps axis {dim} of a {type(leaf).__name__}. Use None for that argument."
            )
        if not -leaf.dim() <= dim < leaf.dim():
            raise ValueError(f"in_dims maps axis {dim} of a tensor with shape {tuple(leaf.shape)}.")
    return dims
