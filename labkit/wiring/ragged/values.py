"""A tensor for each segment of a ragged batch, held in one flat tensor."""

import functools
import hashlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from labkit.wiring.rules import Values


class Segments:
    """The segments of one call. Those of one kind have the same lengths, and so the same shapes and grid."""

    def __init__(self, lengths: np.ndarray) -> None:
        """`lengths` has a row for each segment, and a column for each ragged argument."""
        code = lengths[:, 0]
        for column in lengths.T[1:]:
            code = np.unique(code, return_inverse=True)[1] * (column.max() + 1) + column
        _, firsts, self.kinds, self.counts = np.unique(code, True, True, True)
        self.lengths, self.count = lengths[firsts], len(lengths)

    @functools.cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.kinds.tobytes()).digest()


@dataclass(frozen=True, eq=False)
class Layout:
    """Where each segment's tensor lies: one after another, or all in one place if they share it."""

    segments: Segments
    # A row for each kind of segment.
    shapes: np.ndarray
    shared: bool = False

    @classmethod
    def uniform(cls, segments: Segments, shape: Sequence[int], shared: bool = False) -> "Layout":
        return cls(segments, np.tile(np.array(shape, np.int64), (len(segments.counts), 1)), shared)

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        return self.shapes.prod(1)

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """For each segment, the place of its first element."""
        sizes = self.sizes[self.segments.kinds] * (not self.shared)
        return sizes.cumsum() - sizes

    @property
    def size(self) -> int:
        return int(self.sizes[0] if self.shared else self.sizes @ self.segments.counts)

    def has_shapes_of(self, other: "Layout") -> bool:
        return np.array_equal(self.shapes, other.shapes)

    @functools.cached_property
    def by_kind(self) -> np.ndarray:
        """The places of all the elements, with the segments of each kind together."""
        order = self.segments.kinds.argsort(kind="stable")
        sizes = self.sizes[self.segments.kinds[order]]
        return np.repeat(self.starts[order] - (sizes.cumsum() - sizes), sizes) + np.arange(sizes.sum())


@dataclass(frozen=True, eq=False)
class Ragged:
    flat: Tensor
    layout: Layout

    def stand_in(self, kind: int) -> Tensor:
        """The shape, the dtype and the device of one kind's tensor, with next to no memory."""
        zero = torch.zeros((), dtype=self.flat.dtype, device=self.flat.device)
        return zero.expand(self.layout.shapes[kind].tolist())

    def to(self, dtype: torch.dtype) -> "Ragged":
        return Ragged(self.flat.to(dtype), self.layout)

    def zeros(self) -> "Ragged":
        return Ragged(torch.zeros_like(self.flat), self.layout)

    def unshared(self) -> "Ragged":
        """With a copy for each segment."""
        if not self.layout.shared:
            return self
        segments = self.layout.segments
        return Ragged(self.flat.repeat(segments.count), Layout(segments, self.layout.shapes))

    def as_gradient_in(self, layout: Layout) -> Tensor:
        """The flat tensor, summed over the segments if they share what it is the gradient of."""
        if layout.shared and not self.layout.shared:
            return self.flat.reshape(layout.segments.count, layout.size).sum(0)
        return self.flat


def raggeds(values: Values, layouts: Sequence[Layout | None]) -> list[Any]:
    pairs = zip(values, layouts, strict=True)
    return [Ragged(value, own) if own and isinstance(value, Tensor) else value for value, own in pairs]


def flats(values: Values) -> list[Any]:
    return [value.flat if isinstance(value, Ragged) else value for value in values]


def layouts_of(values: Values) -> list[Layout | None]:
    return [value.layout if isinstance(value, Ragged) else None for value in values]


def ranks_in(layouts: Sequence[Layout | None]) -> tuple[int | None, ...]:
    return tuple(None if layout is None else layout.shapes.shape[1] for layout in layouts)


def stand_ins(values: Values, kind: int) -> list[Any]:
    return [value.stand_in(kind) if isinstance(value, Ragged) else value for value in values]


def signature(values: Values) -> tuple[tuple[Hashable, ...], list[tuple[int, ...]]]:
    """What `outputs` and `grid` can depend on: what the segments have in common, and each kind's sizes."""
    tensors = [value for value in values if isinstance(value, Ragged)]
    common: tuple[Any, ...] = tuple(
        (v.flat.dtype, v.layout.shapes.shape[1]) if isinstance(v, Ragged) else (type(v), v) for v in values
    )
    sizes = np.hstack([tensor.layout.shapes for tensor in tensors]).tolist()
    return (common, tensors[0].flat.device, torch.get_default_dtype()), list(map(tuple, sizes))


def kind_by_kind(segments: Segments, values: Values) -> list[list[Any]]:
    """For each kind, the values with an axis of its segments. It follows any axes that vmaps have added."""
    columns: list[Sequence[Any]] = []
    counts = segments.counts.tolist()
    for value in values:
        if not isinstance(value, Ragged):
            columns.append([value] * len(counts))
            continue
        flat, layout = value.flat, value.layout
        shapes, leading = layout.shapes.tolist(), flat.shape[:-1]
        if layout.shared:
            columns.append([flat.reshape(*leading, 1, *shapes[0])] * len(counts))
            continue
        in_order = flat.index_select(-1, torch.from_numpy(layout.by_kind).to(flat.device))
        pieces = in_order.split_with_sizes((layout.sizes * segments.counts).tolist(), -1)
        columns.append([piece.reshape(*leading, counts[k], *shapes[k]) for k, piece in enumerate(pieces)])
    return [list(row) for row in zip(*columns, strict=True)]


def map_by_kind(function: Callable[..., Values], segments: Segments, values: Values) -> list[Ragged]:
    """Torch code for one segment that returns a sequence of tensors, as a vmap for each kind."""
    is_mapped = [isinstance(value, Ragged) and not value.layout.shared for value in values]
    dims, rows = (0, *(0 if each else None for each in is_mapped)), []
    # The first argument gives vmap its size, also where the segments share everything else.
    mapped = torch.vmap(lambda _, *own: tuple(function(*own)), dims)
    for own, size in zip(kind_by_kind(segments, values), segments.counts.tolist(), strict=True):
        own = [t[0] if isinstance(t, Tensor) and not is_mapped[k] else t for k, t in enumerate(own)]
        rows.append(mapped(torch.empty(size, 0), *own))
    return [_joined(segments, pieces) for pieces in zip(*rows, strict=True)]


def _joined(segments: Segments, found: Sequence[Tensor]) -> Ragged:
    layout = Layout(segments, np.array([piece.shape[1:] for piece in found], np.int64))
    back = np.empty_like(layout.by_kind)
    back[layout.by_kind] = np.arange(len(back))
    flat = torch.cat([piece.reshape(piece.numel()) for piece in found])
    return Ragged(flat.index_select(0, torch.from_numpy(back).to(flat.device)), layout)
