"""Learning a function's output shapes from a batch with no rows.

Many of torch's batching rules fail on an empty batch, indexing and `reshape(-1)` among them. The function
then runs on one placeholder row, and that row's result is cut off again.
"""

import torch
from torch import Tensor

EMPTY_VMAP_ERRORS = (RuntimeError, IndexError)


def placeholder_row(empty: Tensor, dim: int) -> Tensor:
    """One row along `dim`, tied to the graph of `empty`: 0 is a valid index, and 1 a valid divisor."""
    shape = list(empty.shape)
    shape[dim] = 1
    value = int(empty.is_floating_point() or empty.is_complex())
    return torch.cat([empty, empty.new_full(shape, value)], dim)
