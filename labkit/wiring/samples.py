"""Running torch code that was written for one sample on a whole batch."""

from collections.abc import Iterable
from typing import Any, Self

from torch import Tensor

from labkit.base import torch_internals as internals
from labkit.wiring.batch import Batch


class Samples:
    """Nested vmaps, as a `with` block. Unlike `torch.vmap`, it lets a shared result stay shared."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.levels: list[int] = []

    def __enter__(self) -> Self:
        self.levels = [internals.enter_vmap(size, "error") for size in self.batch.shape]
        return self

    def __exit__(self, *error: object) -> None:
        for _ in self.levels:
            internals.leave_vmap()

    def hide(self, values: Iterable[Any]) -> tuple[Any, ...]:
        """The values as one sample sees them, without their leading axes."""
        hidden = []
        for value in values:
            for level in self.levels if isinstance(value, Tensor) else ():
                value = value.squeeze(0) if value.shape[0] == 1 else internals.add_batch_dim(value, 0, level)
            hidden.append(value)
        return tuple(hidden)

    def show(self, values: Iterable[Any]) -> tuple[Any, ...]:
        """The values with leading axes again, of size 1 where they are the same for every sample."""
        shown = []
        for value in values:
            for level in reversed(self.levels) if isinstance(value, Tensor) else ():
                value = internals.remove_batch_dim(value, level, 1, 0)
            shown.append(value)
        return tuple(shown)

    def total(self, tensor: Tensor, leading: tuple[int, ...]) -> Tensor:
        """The sum of a shown tensor over the samples, along each axis where `leading` is 1."""
        if tensor.shape[: len(leading)] == leading == self.batch.shape:
            return tensor
        for axis, (size, wanted) in enumerate(zip(self.batch.shape, leading, strict=True)):
            if wanted == 1 and size != 1:
                tensor = tensor * size if tensor.shape[axis] == 1 else tensor.sum(axis, keepdim=True)
        return tensor.expand(*leading, *self.batch.sample_shape(tensor)) if leading else tensor
