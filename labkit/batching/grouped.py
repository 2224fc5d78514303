"""A function on a ragged batch, as one vmap for each distinct length."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from labkit.base.torch_internals import tree_flatten, tree_unflatten
from labkit.batching.conversions import rows_of
from labkit.batching.effects import Dims, Mapped, SideEffects
from labkit.batching.empty import EMPTY_VMAP_ERRORS, placeholder_row
from labkit.batching.results import Flat, flatten_result, line_up
from labkit.batching.segments import RaggedArguments, spread


class _SameLengths(NamedTuple):
    """Segments that run together."""

    lengths: list[int]
    # Their part of each tensor argument, with a leading axis of segments unless they share it.
    pieces: list[Tensor]


def describe_lengths(own: list[int]) -> str:
    return f"length {own[0]}" if len(set(own)) == 1 else f"lengths {tuple(own)}"


def map_by_length(
    fn: Callable[..., Any], arguments: RaggedArguments, ragged_output: Any, randomness: str
) -> Any:
    leaves, cuts = arguments.leaves, [cut.long() for cut in arguments.cuts]
    slots = [slot for slot, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    tensors, dims = [leaves[slot] for slot in slots], [arguments.dims[slot] for slot in slots]
    lengths = torch.stack([cut.diff() for cut in cuts], 1)
    effects = SideEffects(lengths.device, randomness, tensors)

    def on_segment(*own: Tensor) -> Any:
        given = dict(zip(slots, own, strict=True))
        inputs = [given.get(slot, leaf) for slot, leaf in enumerate(leaves)]
        result = fn(*tree_unflatten(inputs, arguments.structure))
        flatten_result(result, "fn")
        return result

    def run(group: _SameLengths) -> Mapped:
        try:
            return effects.vmap(on_segment, group.pieces, dims, 0, effects.one_at_a_time)
        except Exception as error:
            which = describe_lengths(group.lengths)
            error.add_note(f"ragged_vmap was applying fn to the segments of {which}.")
            raise

    while True:
        with effects.attempt():
            if effects.one_at_a_time and arguments.segments:
                order, rows = torch.arange(arguments.segments, device=lengths.device), []
                groups = _each_alone(tensors, dims, cuts)
            else:
                order, sizes = _group_by_lengths(lengths)
                rows = [rows_of(cut[order], lengths[order, k]) for k, cut in enumerate(cuts)]
                groups = _gathered(tensors, dims, rows, order, sizes)
            if not arguments.segments:
                flat = [_on_no_segments(run, groups[0], dims, effects)]
                return join(flat, ragged_output, str, order)
            results = [run(group) for group in effects.draws.alike(groups)]
            break
    for position in results[0].rewritten:
        is_ragged, pieces = position < len(cuts), [result.rewritten[position] for result in results]
        in_groups = torch.cat([piece.flatten(0, 1) for piece in pieces] if is_ragged else pieces)
        tensors[position].copy_(in_groups.index_select(0, (rows[position] if is_ragged else order).argsort()))
    flat = [tree_flatten(result.result) for result in results]
    return join(flat, ragged_output, lambda turn: describe_lengths(groups[turn].lengths), order)


def _gathered(
    tensors: Sequence[Tensor],
    dims: Dims,
    rows: list[Tensor],
    order: Tensor,
    sizes: list[tuple[int, list[int]]],
) -> list[_SameLengths]:
    """One gather and one split for all groups: backward then scatters once, not once per group."""
    shares: list[Sequence[Tensor]] = []
    for k, (tensor, dim) in enumerate(zip(tensors, dims, strict=True)):
        if dim is None:
            shares.append([tensor] * len(sizes))
        elif k >= len(rows):
            shares.append(tensor.index_select(0, order).split_with_sizes([count for count, _ in sizes]))
        else:
            pieces = tensor.index_select(0, rows[k]).split_with_sizes([n * own[k] for n, own in sizes])
            shares.append([p.unflatten(0, (n, own[k])) for p, (n, own) in zip(pieces, sizes, strict=True)])
    return [_SameLengths(own, pieces) for (_, own), *pieces in zip(sizes, *shares, strict=True)]


def _each_alone(tensors: Sequence[Tensor], dims: Dims, cuts: list[Tensor]) -> list[_SameLengths]:
    edges, groups = torch.stack(cuts, 1).tolist(), []
    for segment, (starts, ends) in enumerate(itertools.pairwise(edges)):
        pieces = [t if dims[k] is None else t[segment : segment + 1] for k, t in enumerate(tensors)]
        pieces[: len(cuts)] = [t[None, a:b] for t, a, b in zip(tensors, starts, ends, strict=False)]
        groups.append(_SameLengths([piece.shape[1] for piece in pieces[: len(cuts)]], pieces))
    return groups


def _on_no_segments(
    run: Callable[[_SameLengths], Mapped],
    group: _SameLengths,
    dims: Dims,
    effects: SideEffects,
) -> Flat:
    if not effects.one_at_a_time:
        with suppress(*EMPTY_VMAP_ERRORS):
            return tree_flatten(run(group).result)
    pieces = [t if dim is None else placeholder_row(t, 0) for t, dim in zip(group.pieces, dims, strict=True)]
    with effects.undone():
        outputs, structure = tree_flatten(run(group._replace(pieces=pieces)).result)
    return [output[:0] for output in outputs], structure


def _group_by_lengths(lengths: Tensor) -> tuple[Tensor, list[tuple[int, list[int]]]]:
    """The order that brings equal rows of `lengths` together, and each group's size and row."""
    order = torch.arange(len(lengths), device=lengths.device)
    if not len(lengths):
        # The output shapes are still needed, so fn maps over zero segments of one row.
        return order, [(0, [1] * lengths.shape[1])]
    for column in reversed(lengths.unbind(1)):
        order = order[column[order].argsort(stable=True)]
    in_order = lengths[order]
    starts = [0, *((in_order[1:] != in_order[:-1]).any(1).nonzero()[:, 0] + 1).tolist()]
    sizes = [end - start for start, end in zip(starts, [*starts[1:], len(lengths)], strict=True)]
    return order, list(zip(sizes, in_order[starts].tolist(), strict=True))


def join(results: list[Flat], ragged_output: Any, describe: Callable[[int], str], order: Tensor) -> Any:
    """The groups' results as one, back in segment order."""
    is_ragged = spread(ragged_output, tree_unflatten(*results[0]), "ragged_output", "fn's result")
    advice = (
        "Stacked results must agree, and concatenated ones may differ only in their first axis. "
        "For one result per row, pass ragged_output=True, or a choice for each result, such as (True, False)."
    )
    free_dims = [2 if ragged else 1 for ragged in is_ragged]
    outputs = line_up(results, lambda turn: f"fn on a segment of {describe(turn)}", free_dims, advice)
    inverse = order.argsort()
    joined = [
        _concatenate(pieces, inverse) if ragged else torch.cat(pieces).index_select(0, inverse)
        for pieces, ragged in zip(outputs, is_ragged, strict=True)
    ]
    return tree_unflatten(joined, results[0][1])


def _concatenate(pieces: tuple[Tensor, ...], inverse: Tensor) -> Tensor:
    if pieces[0].dim() < 2:
        raise ValueError(
            "Where ragged_output is True, fn must return a tensor with a first axis to concatenate, but "
            "returned a 0-d tensor. To stack that result, give a choice for each, such as (True, False)."
        )
    counts, widths = torch.tensor([piece.shape[:2] for piece in pieces], device=inverse.device).unbind(1)
    lengths = widths.repeat_interleave(counts)
    rows = rows_of((lengths.cumsum(0) - lengths)[inverse], lengths[inverse])
    return torch.cat([piece.flatten(0, 1) for piece in pieces]).index_select(0, rows)
