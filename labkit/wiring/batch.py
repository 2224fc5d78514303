"""The batch that nested vmaps build up, as a launch sees it."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from labkit.runtime import launch, launch_shape
from labkit.wiring.folding import batched_kernel
from labkit.wiring.sample_grid import stack_grids

Shape = tuple[int, ...]
Extent = int | Sequence[int]

THREADS = 256
# Row tables of small batches are kept, since building one costs as much as a small kernel.
_LARGEST_KEPT_BATCH = 1024


def _row_table(shape: Shape, leading: tuple[Shape, ...]) -> np.ndarray:
    numbered = [np.broadcast_to(np.arange(math.prod(own)).reshape(own), shape) for own in leading]
    return np.stack(numbered).reshape(len(leading), math.prod(shape))


_kept_row_table = functools.lru_cache(64)(_row_table)


def covering(count: int) -> tuple[int, int]:
    """Blocks and threads, in whole warps, for at least `count` threads."""
    threads = THREADS if count >= THREADS else (count + 31) // 32 * 32 or 32
    return (count + threads - 1) // threads, threads


class Batch:
    """What a function given to `register_cpu` or `register_launch` gets before its tensors.

    Each tensor has one leading axis for each vmap around the call, of size 1 where the samples share it.
    `levels` is the number of those axes (0 for a plain call), `shape` their sizes, and `size` their product.
    """

    def __init__(self, levels: int, inputs: Sequence[Any]) -> None:
        self.levels = levels
        self.shape: Shape = ()
        for level in range(levels):
            sizes = (value.shape[level] for value in inputs if isinstance(value, Tensor))
            self.shape += (next((size for size in sizes if size != 1), 1),)
        self.size = math.prod(self.shape)

    def sample_shape(self, tensor: Tensor) -> Shape:
        """The shape that one sample sees."""
        return tuple(tensor.shape[self.levels :])

    def flat(self, tensor: Tensor) -> Tensor:
        """The tensor with its leading axes as one axis of rows. What is shared stays shared."""
        return tensor.flatten(0, self.levels - 1) if self.levels else tensor.unsqueeze(0)

    def expand(self, tensor: Tensor) -> Tensor:
        """A view of the tensor in which nothing is shared."""
        return tensor.expand(*self.shape, *self.sample_shape(tensor)) if self.levels else tensor

    def array(self, tensor: Tensor) -> np.ndarray:
        """`flat(tensor)` as a contiguous NumPy array. That of an output shares its memory."""
        array = (tensor.detach() if tensor.requires_grad else tensor).contiguous().numpy()
        if not self.levels:
            return array[None]
        return array.reshape(math.prod(array.shape[: self.levels]), *array.shape[self.levels :])

    def rows(self, *tensors: Tensor) -> np.ndarray:
        """`rows[i, b]` is the row of `flat(tensors[i])` that sample `b` uses. Do not change it."""
        if not self.levels:
            return _kept_row_table((), ((),) * len(tensors))
        build = _kept_row_table if self.size <= _LARGEST_KEPT_BATCH else _row_table
        return build(self.shape, tuple(tuple(tensor.shape[: self.levels]) for tensor in tensors))

    def launch(self, kernel: Any, blocks: Extent, threads: Extent, *args: Any, shared_bytes: int = 0) -> None:
        """Run a one-sample kernel on every sample in one launch, or do nothing if there are no blocks."""
        if blocks == 0 or (isinstance(blocks, tuple | list) and 0 in blocks) or not self.size:
            return
        if self.levels:
            layout, blocks = stack_grids(launch_shape(blocks, threads)[0], self.size)
            ranks = tuple(arg.dim() if isinstance(arg, Tensor) else None for arg in args)
            kernel, args = batched_kernel(kernel, layout, self.levels, ranks), (self.shape, *args)
        launch(kernel, blocks, threads, *args, shared_bytes=shared_bytes)


ONE_SAMPLE = Batch(0, ())
