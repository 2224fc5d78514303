"""`ragged_vmap`: vmap over segments of different lengths, with no padding."""

import functools
from collections.abc import Callable
from typing import Any

from labkit.base.torch_internals import tree_flatten
from labkit.batching.conversions import reads_offsets, rows_of
from labkit.batching.grouped import map_by_length
from labkit.batching.one_launch import in_one_launch, spread_over_inputs
from labkit.batching.segments import is_jagged, ragged_arguments
from labkit.batching.validating import require_callable, require_randomness
from labkit.batching.writes import version


def ragged_vmap(
    fn: Callable[..., Any], in_dims: Any = 0, *, ragged_output: Any = False, randomness: str = "error"
) -> Callable[..., Any]:
    """Return `g(values, offsets, *per_segment)`, which calls `fn(segment, *its rows of per_segment)`.

    Segment `b` is `values[offsets[b]:offsets[b + 1]]`. Segments of equal length form one vmap, so `fn` is
    called once per distinct length and nothing is padded. A `labkit.op` takes one launch for all lengths.
    `values` may be a tuple, list or dict of tensors,
    and `offsets` may have the same structure. Jagged tensors bring their own offsets: `g(jagged, ...)`.

    Args:
        fn: Takes one segment at its true length. Returns tensors, alone or in tuples, lists and dicts.
        in_dims: For each argument after `offsets`, 0 if it has a row for each segment, or None if all
            segments share it, as they do keyword arguments.
        ragged_output: Concatenate the results in segment order, instead of stacking them as `(B, ...)`.
            To choose for each result, give it the results' structure.
        randomness: As in `torch.vmap`.

    >>> import torch, labkit
    >>> values, offsets, scales = torch.ones(6), torch.tensor([0, 1, 3, 6]), torch.tensor([1, 10, 100])
    >>> labkit.ragged_vmap(lambda x, scale: x.sum() * scale)(values, offsets, scales)
    tensor([  1.,  20., 300.])
    """
    require_callable("fn", fn)
    require_randomness(randomness)

    @reads_offsets
    def over_segments(values: Any, *rest: Any, **kwargs: Any) -> Any:
        rest = (kwargs.pop("offsets"), *rest) if "offsets" in kwargs and not rest else rest
        arguments = spread_over_inputs(fn, kwargs, ragged_arguments(values, rest, in_dims))
        if (result := in_one_launch(fn, kwargs, arguments, ragged_output)) is not None:
            return result
        # The rows of a jagged tensor with holes have been copied, and writes must reach the original.
        columns = tree_flatten(values)[0] if is_jagged(values) else []
        pairs = zip(columns, arguments.leaves, strict=False)
        copies = [(jagged, copy, version(copy)) for jagged, copy in pairs if jagged.lengths() is not None]
        result = map_by_length(functools.partial(fn, **kwargs), arguments, ragged_output, randomness)
        for jagged, copy, before in copies:
            if before is None or version(copy) != before:
                rows = rows_of(jagged.offsets()[:-1].long(), jagged.lengths().long())
                jagged.values()[rows] = copy
        return result

    return over_segments
