"""The batch that nested vmaps build up, as a launch sees it."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from labkit.base.numba_internals.functions import Jitted
from labkit.kernel import effects_of, first_reading
from labkit.runtime import MAX_COOPERATIVE_THREADS, DeadlockError, launch_eagerly, launch_shape, ranks_of
from labkit.wiring.folding import batched_kernel, stack_grids

Shape = tuple[int, ...]
Extent = int | Sequence[int]
# Blocks, threads, and bytes of dynamic shared memory.
Grid = tuple[Extent, Extent, int]

# Row tables of small batches are kept, since building one costs as much as a small kernel.
_LARGEST_KEPT_BATCH = 1024


def _row_table(shape: Shape, leading: tuple[Shape, ...]) -> np.ndarray:
    numbered = [np.broadcast_to(np.arange(math.prod(own)).reshape(own), shape) for own in leading]
    return np.stack(numbered).reshape(len(leading), math.prod(shape))


_kept_row_table = functools.lru_cache(64)(_row_table)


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

    def launch(
        self, kernel: Jitted, blocks: Extent, threads: Extent, *args: Any, shared_bytes: int = 0
    ) -> None:
        """Run a one-sample kernel on every sample in one launch, or do nothing if there are no blocks."""
        if blocks == 0 or (isinstance(blocks, tuple | list) and 0 in blocks) or not self.size:
            return
        if not self.levels:
            return launch_eagerly(kernel, blocks, threads, *args, shared_bytes=shared_bytes)
        reading = first_reading(kernel)
        effects = effects_of(reading, ranks := ranks_of(args, self.levels))

        def launch_all() -> None:
            stacking, stacked = stack_grids(launch_shape(blocks, threads)[0], self.size)
            batched = batched_kernel(reading, stacking, self.levels, ranks)
            launch_eagerly(batched, stacked, threads, self.shape, *args, shared_bytes=shared_bytes)

        if not effects.syncs_grid:
            return launch_all()
        written = [arg for arg, use in zip(args, effects.uses, strict=True) if use.write]
        grid, block = launch_shape(blocks, threads)
        # A deeper grid would be stacked with spare blocks, which would miss a sync.
        if grid[2] == 1 and sync_together(launch_all, self.size * math.prod(grid + block), args, written):
            return
        for sample in itertools.product(*map(range, self.shape)):
            own = (
                arg[tuple(map(min, sample, (n - 1 for n in arg.shape)))] if isinstance(arg, Tensor) else arg
                for arg in args
            )
            launch_eagerly(kernel, blocks, threads, *own, shared_bytes=shared_bytes)


def sync_together(
    launch: Callable[[], None], threads: int, args: Sequence[Any], written: Sequence[Any]
) -> bool:
    """Try samples that sync their grids in one launch. False if that fails, and then nothing has changed.

    They may sync a different number of times. A GPU would hang, but the CPU raises.
    """
    if threads > MAX_COOPERATIVE_THREADS or not all(arg.is_cpu for arg in args if isinstance(arg, Tensor)):
        return False
    starts = [(tensor, tensor.clone()) for tensor in written if isinstance(tensor, Tensor)]
    try:
        launch()
    except DeadlockError:
        for tensor, start in starts:
            tensor.copy_(start)
        return False
    return True


ONE_SAMPLE = Batch(0, ())
