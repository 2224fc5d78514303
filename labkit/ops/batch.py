"""The batch that nested vmaps build up, and how a kernel sees it.

Every argument of a primitive has one leading axis per vmap level, of size 1 where it is shared.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

Shape = tuple[int, ...]

# Row tables of small batches are kept, since building one costs as much as a small kernel.
_LARGEST_KEPT_BATCH = 1024


def _row_table(shape: Shape, leading: tuple[Shape, ...], device: torch.device) -> Tensor:
    numbered = [torch.arange(math.prod(own), device=device).view(own).expand(shape) for own in leading]
    return torch.stack(numbered).view(len(leading), math.prod(shape))


_kept_row_table = functools.lru_cache(64)(_row_table)


class Batch:
    def __init__(self, levels: int, tensors: Sequence[Tensor]) -> None:
        self.levels = levels
        self.shape: Shape = tuple(
            next((tensor.shape[level] for tensor in tensors if tensor.shape[level] != 1), 1)
            for level in range(levels)
        )
        self.size = math.prod(self.shape)

    def item_shape(self, tensor: Tensor) -> Shape:
        """The shape that the user's function sees."""
        return tuple(tensor.shape[self.levels :])

    def flat(self, tensor: Tensor) -> Tensor:
        """The tensor with its leading axes as one axis of rows. What is shared stays shared."""
        return tensor.flatten(0, self.levels - 1) if self.levels else tensor.unsqueeze(0)

    def each(self, tensor: Tensor) -> Tensor:
        """The tensor with one row per batch item."""
        return self.flat(tensor.expand(*self.shape, *self.item_shape(tensor)) if self.levels else tensor)

    def rows(self, *tensors: Tensor) -> Tensor:
        """`rows[i, b]` is the row of `flat(tensors[i])` that batch item `b` uses."""
        # A tensor kept on a GPU could be read on one stream while another is still writing it.
        build = _kept_row_table if tensors[0].is_cpu and self.size <= _LARGEST_KEPT_BATCH else _row_table
        return build(self.shape, tuple(tuple(t.shape[: self.levels]) for t in tensors), tensors[0].device)
