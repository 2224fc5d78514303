"""`ragged_vmap`: vmap over segments of different lengths, with no padding."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from labkit.base.torch_internals import tree_flatten, tree_unflatten
from labkit.batching.arguments import require_callable, require_randomness
from labkit.batching.conversions import from_jagged, require_ragged, rows_of
from labkit.batching.empty import EMPTY_VMAP_ERRORS, placeholder_row
from labkit.batching.results import Flat, flatten_result, line_up


def ragged_vmap(
    fn: Callable[[Any], Any], *, ragged_output: bool = False, randomness: str = "error"
) -> Callable[..., Any]:
    """Return `g(values, offsets)`, which applies `fn` to each segment `values[offsets[b]:offsets[b + 1]]`.

    Segments of equal length form one vmap, so `fn` is called once per distinct length and nothing is padded.
    `g` also takes one jagged tensor. `values` may be a tuple, list or dict of tensors with equal row counts.

    Args:
        fn: Takes one segment at its true length. Returns tensors, alone or in tuples, lists and dicts.
        ragged_output: Concatenate the results in segment order, instead of stacking them as `(B, ...)`.
        randomness: As in `torch.vmap`, within each group of equal length.
    """
    require_callable("fn", fn)
    require_randomness(randomness)

    def over_segments(values: Any, offsets: Tensor | None = None) -> Any:
        if offsets is None:
            if not (isinstance(values, Tensor) and values.is_nested):
                raise TypeError("offsets is missing. Pass (values, offsets), or one jagged tensor.")
            values, offsets = from_jagged(values)
        columns, structure = tree_flatten(values)
        if not columns:
            raise ValueError(f"values must hold at least one tensor, but got {values!r}.")
        for column in columns:
            require_ragged(column, offsets)

        sorted_lengths, order = offsets.long().diff().sort(stable=True)
        distinct, repeats = sorted_lengths.unique_consecutive(return_counts=True)
        # With no segments the output shapes are still needed, so fn maps over zero segments of one row.
        groups = list(zip(repeats.tolist(), distinct.tolist(), strict=True)) or [(0, 1)]

        # One gather and one split for all groups: backward then scatters once, not once per length.
        rows = rows_of(offsets[order], sorted_lengths)
        sizes = [count * length for count, length in groups]
        shares = [column.index_select(0, rows).split_with_sizes(sizes) for column in columns]
        results = []
        for turn, group in enumerate(groups):
            segments = tree_unflatten([share[turn].unflatten(0, group) for share in shares], structure)
            results.append(_map_group(fn, segments, group, randomness))

        join = _concatenate if ragged_output else _stack
        outputs = join(results, lambda turn: f"fn on a segment of length {groups[turn][1]}", order.argsort())
        return tree_unflatten(outputs, results[0][1])

    return over_segments


def _map_group(fn: Callable[[Any], Any], segments: Any, group: tuple[int, int], randomness: str) -> Flat:
    def checked(segment: Any) -> Any:
        result = fn(segment)
        flatten_result(result, "fn")
        return result

    count, length = group
    mapped = torch.vmap(checked, randomness=randomness)
    try:
        return tree_flatten(mapped(segments))
    except Exception as error:
        if count == 0 and isinstance(error, EMPTY_VMAP_ERRORS):
            columns, structure = tree_flatten(segments)
            placeholder = tree_unflatten([placeholder_row(column, 0) for column in columns], structure)
            outputs, structure = tree_flatten(mapped(placeholder))
            return [output[:0] for output in outputs], structure
        error.add_note(f"ragged_vmap was applying fn to the segments of length {length}.")
        raise


def _stack(results: list[Flat], describe: Callable[[int], str], inverse: Tensor) -> list[Tensor]:
    advice = "Results are stacked, so they must agree. For one result per row, pass ragged_output=True."
    return [torch.cat(pieces).index_select(0, inverse) for pieces in line_up(results, describe, 1, advice)]


def _concatenate(results: list[Flat], describe: Callable[[int], str], inverse: Tensor) -> list[Tensor]:
    outputs = []
    for pieces in line_up(results, describe, 2, "Results may differ only in their first axis."):
        if pieces[0].dim() < 2:
            raise ValueError(
                "With ragged_output=True, fn must return tensors with a first axis to concatenate, "
                "but returned a 0-d tensor. Leave ragged_output out to stack such results."
            )
        counts, widths = torch.tensor([piece.shape[:2] for piece in pieces], device=inverse.device).unbind(1)
        lengths = widths.repeat_interleave(counts)
        rows = rows_of((lengths.cumsum(0) - lengths)[inverse], lengths[inverse])
        outputs.append(torch.cat([piece.flatten(0, 1) for piece in pieces]).index_select(0, rows))
    return outputs
