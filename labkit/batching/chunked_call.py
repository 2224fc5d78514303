"""One call of a vmapped function, cut into chunks of rows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from labkit.base import torch_internals as internals
from labkit.batching.closures import Observer, Swap, Watching


class ChunkedCall:
    """The function, its flattened arguments and the ambient state that a rerun has to reproduce."""

    def __init__(
        self, fn: Callable[..., Any], args: tuple[Any, ...], in_dims: Any, out_dims: Any, randomness: str
    ) -> None:
        self._fn, self._out_dims, self.randomness = fn, out_dims, randomness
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
        self._autocast = {
            kind: (torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in {"cpu", self.device.type}
            if torch.amp.is_autocast_available(kind)
        }
        # Known once a chunk has run.
        self.out_dims: list[int | None] = []
        self.out_structure: internals.TreeSpec

    def spans(self, chunk_size: int) -> Iterator[tuple[int, int]]:
        """The first row and the row count of each chunk. With randomness="same", all draw alike."""
        state = self.random_state() if self.randomness == "same" else None
        for start in range(0, self.rows, chunk_size):
            self.set_random_state(state)
            yield start, min(chunk_size, self.rows - start)

    def cut(self, inputs: Sequence[Tensor], start: int, count: int) -> list[Tensor]:
        pairs = zip(inputs, self.in_dims, strict=True)
        return [tensor if dim is None else tensor.narrow(dim, start, count) for tensor, dim in pairs]

    def run(self, chunk: Sequence[Tensor], watch: tuple[Swap, Observer] | None = None) -> list[Any]:
        """The flattened outputs for one chunk. `watch` is what `Watching` takes."""

        def on_one_row(*tensors: Tensor) -> Any:
            leaves = list(self._constants)
            for slot, tensor in zip(self._slots, tensors, strict=True):
                leaves[slot] = tensor
            with nullcontext() if watch is None else Watching(*watch):
                result = self._fn(*internals.tree_unflatten(leaves, self._in_structure))
            if watch is None:
                return result
            outputs, structure = internals.tree_flatten(result)
            return internals.tree_unflatten(
                [watch[0](o) if isinstance(o, Tensor) else o for o in outputs], structure
            )

        on_one_row.__name__ = getattr(self._fn, "__name__", "fn")  # vmap's errors quote it
        result = torch.vmap(on_one_row, tuple(self.in_dims), self._out_dims, self.randomness)(*chunk)
        outputs, self.out_structure = internals.tree_flatten(result)
        # vmap has accepted out_dims, so only its special case of (dim,) for a bare tensor fails to broadcast.
        self.out_dims = internals.broadcast_to_leaves(self._out_dims, self.out_structure) or list(
            internals.tree_flatten(self._out_dims)[0][: len(outputs)]
        )
        return outputs

    @contextmanager
    def original_autocast(self) -> Iterator[None]:
        with ExitStack() as stack:
            for kind, (dtype, enabled) in self._autocast.items():
                if enabled or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            yield

    def random_state(self) -> list[Tensor] | None:
        if self.randomness == "error":
            return None
        with internals.transforms_paused():
            if self.device.type == "cpu":
                return [torch.get_rng_state()]
            return [torch.get_rng_state(), torch.get_device_module(self.device).get_rng_state(self.device)]

    def set_random_state(self, state: list[Tensor] | None) -> None:
        if state is not None:
            with internals.transforms_paused():
                torch.set_rng_state(state[0])
                if self.device.type != "cpu":
                    torch.get_device_module(self.device).set_rng_state(state[1], self.device)

    @contextmanager
    def random_state_kept(self) -> Iterator[None]:
        state = self.random_state()
        try:
            yield
        finally:
            self.set_random_state(state)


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
