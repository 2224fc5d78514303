"""`map_blocks`: mini-batches for a function that already works on many rows."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from labkit.batching.results import flatten_result, line_up, unflatten_result
from labkit.batching.validating import require_callable, whole_number


def map_blocks(fn: Callable[[Tensor], Any], x: Tensor, block_size: int) -> Any:
    """Call `fn` on blocks of `block_size` rows of `x`, the last one shorter, and concatenate the results.

    `fn` returns tensors, alone or in tuples, lists and dicts. An empty `x` is one block with no rows.

    >>> import torch, labkit
    >>> labkit.map_blocks(lambda block: block - block[0], torch.arange(5), block_size=2)
    tensor([0, 1, 0, 1, 0])
    """
    require_callable("fn", fn)
    block_size = whole_number("block_size", block_size, minimum=1)
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, but got {type(x).__name__}.")
    if x.dim() == 0:
        raise ValueError("x must have shape (N, ...), but is 0-d.")
    results = []
    for block in x.split(min(block_size, max(x.shape[0], 1))):
        results.append(flatten_result(fn(block), "fn"))
        if any(leaf.dim() == 0 for leaf in results[-1][0]):
            raise ValueError(
                "fn must return tensors with a first axis to concatenate, but returned a 0-d tensor. "
                "For one number per block, return result[None]."
            )
    advice = "Those are the shapes of one row, and they must agree for blocks to be concatenated."
    outputs = line_up(results, lambda number: f"fn on block {number}", [1] * len(results[0][0]), advice)
    return unflatten_result([torch.cat(pieces) for pieces in outputs], results[0][1])
