"""Four ways to describe a ragged batch: offsets, lengths, a per-row batch index and a jagged tensor."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from labkit.base import torch_internals as internals
from labkit.base.offsets import require_integer_vector, require_offsets, require_offsets_form
from labkit.batching.validating import whole_number

P = ParamSpec("P")
T = TypeVar("T")


def reads_offsets(function: Callable[P, T]) -> Callable[P, T]:
    """Keep `function` out of torch.compile's graphs, whose shapes cannot depend on values."""

    @functools.wraps(function)
    def between_graphs(*args: Any, **kwargs: Any) -> T:  # Dynamo fails on P.args here.
        if torch.compiler.is_dynamo_compiling():
            from labkit.batching import eager

            return eager.ragged(function, *args, **kwargs)
        return function(*args, **kwargs)

    return between_graphs


@reads_offsets
def offsets_from(batch_index: Tensor, count: int | None = None) -> Tensor:
    """Sorted per-row segment ids -> int64 offsets.

    The ids cannot show empty segments at the end. Give `count`, the number of segments, to keep those.

    >>> import torch, labkit
    >>> labkit.offsets_from(torch.tensor([0, 1, 1, 2, 2, 2]), count=4)
    tensor([0, 1, 3, 6, 6])
    """
    require_integer_vector("batch_index", batch_index)
    require_unbatched("batch_index", batch_index)
    if len(falls := (batch_index[1:] < batch_index[:-1]).nonzero()):
        at = int(falls[0]) + 1
        raise ValueError(
            f"batch_index must be sorted, but batch_index[{at}] is {int(batch_index[at])} after "
            f"{int(batch_index[at - 1])}. Reorder it and the rows with batch_index.argsort(stable=True)."
        )
    if len(batch_index) and batch_index[0] < 0:
        raise ValueError(f"batch_index must not be negative, but batch_index[0] is {int(batch_index[0])}.")
    needed = int(batch_index[-1]) + 1 if len(batch_index) else 0
    count = needed if count is None else whole_number("count", count, minimum=0)
    if count < needed:
        raise ValueError(f"count must be above the largest id in batch_index, {needed - 1}, but got {count}.")
    return torch.searchsorted(batch_index.contiguous(), torch.arange(count + 1, device=batch_index.device))


@reads_offsets
def offsets_from_lengths(lengths: Tensor) -> Tensor:
    """Segment lengths -> int64 offsets.

    >>> import torch, labkit
    >>> labkit.offsets_from_lengths(torch.tensor([1, 2, 3]))
    tensor([0, 1, 3, 6])
    """
    require_integer_vector("lengths", lengths)
    require_unbatched("lengths", lengths)
    negative = (lengths < 0).nonzero()
    if len(negative):
        at = int(negative[0])
        raise ValueError(f"lengths must not be negative, but lengths[{at}] is {int(lengths[at])}.")
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))


@reads_offsets
def lengths_from(offsets: Tensor) -> Tensor:
    """Offsets -> int64 segment lengths.

    >>> import torch, labkit
    >>> labkit.lengths_from(torch.tensor([0, 1, 3, 6]))
    tensor([1, 2, 3])
    """
    require_offsets_form(offsets)
    require_unbatched("offsets", offsets)
    require_offsets(offsets, int(offsets[-1]))
    return offsets.long().diff()


@reads_offsets
def batch_index_from(offsets: Tensor) -> Tensor:
    """Offsets -> each row's int64 segment id.

    >>> import torch, labkit
    >>> labkit.batch_index_from(torch.tensor([0, 1, 3, 6]))
    tensor([0, 1, 1, 2, 2, 2])
    """
    return torch.repeat_interleave(lengths_from(offsets))


@reads_offsets
def to_jagged(values: Tensor, offsets: Tensor) -> Tensor:
    """`(T, ...)` values and their offsets -> a `(B, j, ...)` jagged tensor over the same memory.

    >>> import torch, labkit
    >>> labkit.to_jagged(torch.arange(3), torch.tensor([0, 1, 3])).unbind()
    (tensor([0]), tensor([1, 2]))
    """
    require_ragged(values, offsets)
    lengths = offsets.diff()
    # Without the longest length, torch pads to T rows whenever it densifies.
    shortest, longest = map(int, lengths.aminmax()) if len(lengths) else (0, 0)
    return torch.nested.nested_tensor_from_jagged(values, offsets, min_seqlen=shortest, max_seqlen=longest)


@reads_offsets
def from_jagged(jagged: Tensor) -> tuple[Tensor, Tensor]:
    """A `(B, j, ...)` jagged tensor -> `(T, ...)` values with no holes, and int64 offsets.

    >>> import torch, labkit
    >>> labkit.from_jagged(labkit.to_jagged(torch.arange(3), torch.tensor([0, 1, 3])))
    (tensor([0, 1, 2]), tensor([0, 1, 3]))
    """
    if not isinstance(jagged, Tensor) or jagged.layout != torch.jagged:
        got = f"layout {jagged.layout}" if isinstance(jagged, Tensor) else type(jagged).__name__
        raise TypeError(
            f"jagged must be a nested tensor with layout=torch.jagged, but got {got}. "
            "Build one with to_jagged(values, offsets)."
        )
    if isinstance(jagged.shape[1], int):
        raise ValueError(
            f"jagged must be ragged along axis 1, but has shape {tuple(jagged.shape)}. Transpose it back."
        )
    values, offsets, lengths = jagged.values(), jagged.offsets().long(), jagged.lengths()
    if lengths is None:
        first, last = int(offsets[0]), int(offsets[-1])
        return (values if last - first == len(values) else values[first:last]), offsets - first
    return values.index_select(0, rows_of(offsets[:-1], lengths.long())), offsets_from_lengths(lengths)


def rows_of(starts: Tensor, lengths: Tensor) -> Tensor:
    """The ranges `starts[i]` to `starts[i] + lengths[i]`, one after another."""
    shifts = torch.repeat_interleave(starts - (lengths.cumsum(0) - lengths), lengths)
    return shifts + torch.arange(len(shifts), device=shifts.device)


def require_ragged(values: Tensor, offsets: Tensor, name: str = "values") -> None:
    """Raise unless `offsets` cuts the rows of `values` into segments."""
    if not isinstance(values, Tensor):
        raise TypeError(f"{name} must be a tensor, but got {type(values).__name__}.")
    if values.is_nested:
        raise TypeError(f"{name} is a nested tensor, which has its own offsets. Use from_jagged({name}).")
    if values.dim() == 0:
        raise ValueError(f"{name} must have shape (T, ...), but is 0-d.")
    require_offsets_form(offsets)
    require_unbatched("offsets", offsets)
    if offsets.device != values.device:
        raise ValueError(
            f"offsets must be on the device of {name}, {values.device}, but is on {offsets.device}. "
            "Use offsets.to(values.device)."
        )
    require_offsets(offsets, values.shape[0], name)


def require_unbatched(name: str, tensor: Tensor) -> None:
    if any(map(internals.is_batched, internals.layers(tensor))):
        raise ValueError(
            f"{name} cannot be batched by vmap, because it decides the shapes. "
            "Share it with in_dims=None, or join the batches into one longer list of segments."
        )
