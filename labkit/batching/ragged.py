"""`ragged_vmap`: vmap over segments of different lengths, with no padding."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from labkit.base.torch_internals import tree_flatten, tree_unflatten
from labkit.base.trees import named_leaves
from labkit.batching.conversions import from_jagged, reads_offsets, require_ragged, rows_of
from labkit.batching.empty import EMPTY_VMAP_ERRORS, placeholder_row
from labkit.batching.results import Flat, flatten_result, line_up
from labkit.batching.validating import require_callable, require_randomness


def ragged_vmap(
    fn: Callable[..., Any], *, ragged_output: Any = False, randomness: str = "error"
) -> Callable[..., Any]:
    """Return `g(values, offsets, *per_segment)`, which calls `fn(segment, *its rows of per_segment)`.

    Segment `b` is `values[offsets[b]:offsets[b + 1]]`. Segments of equal length form one vmap, so `fn` is
    called once per distinct length and nothing is padded. `values` may be a tuple, list or dict of tensors,
    and `offsets` may have the same structure. Jagged tensors bring their own offsets: `g(jagged, ...)`.

    Args:
        fn: Takes one segment at its true length. Returns tensors, alone or in tuples, lists and dicts.
        ragged_output: Concatenate the results in segment order, instead of stacking them as `(B, ...)`.
            To choose for each result, give it the results' structure.
        randomness: As in `torch.vmap`, within each group of equal length.

    >>> import torch, labkit
    >>> values, offsets, scales = torch.ones(6), torch.tensor([0, 1, 3, 6]), torch.tensor([1, 10, 100])
    >>> labkit.ragged_vmap(lambda x, scale: x.sum() * scale)(values, offsets, scales)
    tensor([  1.,  20., 300.])
    """
    require_callable("fn", fn)
    require_randomness(randomness)

    @reads_offsets
    def over_segments(values: Any, offsets: Any = None, *per_segment: Any) -> Any:
        columns, structure = tree_flatten(values)
        if not columns:
            raise ValueError(f"values must hold at least one tensor, but got {values!r}.")
        if all(isinstance(column, Tensor) and column.is_nested for column in columns):
            per_segment = per_segment if offsets is None else (offsets, *per_segment)
            values, offsets = (
                tree_unflatten(p, structure) for p in zip(*map(from_jagged, columns), strict=True)
            )
        elif offsets is None:
            raise TypeError("offsets is missing. Pass (values, offsets), or one jagged tensor.")
        cuts = _spread(offsets, values, "offsets", "values")
        _require_same_segments(values, cuts, per_segment)

        leaves, structure = tree_flatten((values, *per_segment))
        lengths = torch.stack([cut.long().diff() for cut in cuts], 1)
        order, groups = _group_by_lengths(lengths)
        # One gather and one split for all groups: backward then scatters once, not once per group.
        shares = []
        for column, cut in enumerate(cuts):
            gathered = leaves[column].index_select(0, rows_of(cut[order], lengths[order, column]))
            pieces = gathered.split_with_sizes([count * own[column] for count, own in groups])
            shares.append(
                [p.unflatten(0, (n, own[column])) for p, (n, own) in zip(pieces, groups, strict=True)]
            )
        for leaf in leaves[len(cuts) :]:
            shares.append(list(leaf.index_select(0, order).split_with_sizes([count for count, _ in groups])))

        def describe(turn: int) -> str:
            own = groups[turn][1]
            return f"length {own[0]}" if len(set(own)) == 1 else f"lengths {tuple(own)}"

        results = [
            _map_group(fn, tree_unflatten(arguments, structure), randomness, describe(turn))
            for turn, arguments in enumerate(zip(*shares, strict=True))
        ]
        return _join(results, ragged_output, lambda turn: f"fn on a segment of {describe(turn)}", order)

    return over_segments


def _spread(choice: Any, tree: Any, name: str, tree_name: str) -> list[Any]:
    """For each leaf of `tree`, its part of `choice`. One choice may stand for a whole branch."""
    containers = (tuple, list, Mapping)
    if not isinstance(choice, containers) or (name.startswith("offsets") and isinstance(tree, Tensor)):
        return [choice] * tree_flatten(tree)[1].num_leaves

    def keys(node: Any) -> Any:
        return node.keys() if isinstance(node, Mapping) else range(len(node))

    def outline(node: Any) -> str:
        if isinstance(node, Mapping):
            return f"has the keys {list(node)}"
        return f"has {len(node)} parts" if isinstance(node, containers) else "is one tensor"

    if not isinstance(tree, containers) or keys(choice) != keys(tree):
        raise ValueError(
            f"{name} must be one for all of {tree_name}, or have its structure, but {name} {outline(choice)} "
            f"and {tree_name} {outline(tree)}."
        )
    return [
        part
        for key in keys(tree)
        for part in _spread(choice[key], tree[key], f"{name}[{key!r}]", f"{tree_name}[{key!r}]")
    ]


def _require_same_segments(values: Any, cuts: list[Tensor], per_segment: tuple[Any, ...]) -> None:
    names = [name for name, _ in named_leaves(values, "values")]
    for name, column, cut in zip(names, tree_flatten(values)[0], cuts, strict=True):
        require_ragged(column, cut, name)
        if len(cut) != len(cuts[0]):
            raise ValueError(
                f"The offsets of {name} cut {len(cut) - 1} segments, but the offsets of {names[0]} cut "
                f"{len(cuts[0]) - 1}. For a segment with no rows, repeat the offset."
            )
    for name, leaf in named_leaves(per_segment, "per_segment"):
        if not isinstance(leaf, Tensor) or leaf.shape[:1] != (len(cuts[0]) - 1,):
            got = f"has shape {tuple(leaf.shape)}" if isinstance(leaf, Tensor) else f"is {leaf!r}"
            raise (ValueError if isinstance(leaf, Tensor) else TypeError)(
                f"{name} must be a tensor with one row for each of the {len(cuts[0]) - 1} segments, "
                f"but {got}. If all segments share it, let fn close over it."
            )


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


def _map_group(fn: Callable[..., Any], arguments: tuple[Any, ...], randomness: str, lengths: str) -> Flat:
    def checked(*own: Any) -> Any:
        result = fn(*own)
        flatten_result(result, "fn")
        return result

    mapped = torch.vmap(checked, randomness=randomness)
    try:
        return tree_flatten(mapped(*arguments))
    except Exception as error:
        leaves, structure = tree_flatten(arguments)
        if len(leaves[0]) == 0 and isinstance(error, EMPTY_VMAP_ERRORS):
            placeholder = tree_unflatten([placeholder_row(leaf, 0) for leaf in leaves], structure)
            outputs, structure = tree_flatten(mapped(*placeholder))
            return [output[:0] for output in outputs], structure
        error.add_note(f"ragged_vmap was applying fn to the segments of {lengths}.")
        raise


def _join(results: list[Flat], ragged_output: Any, describe: Callable[[int], str], order: Tensor) -> Any:
    """The groups' results as one, back in segment order."""
    is_ragged = _spread(ragged_output, tree_unflatten(*results[0]), "ragged_output", "fn's result")
    advice = (
        "Stacked results must agree, and concatenated ones may differ only in their first axis. "
        "For one result per row, pass ragged_output=True, or a choice for each result, such as (True, False)."
    )
    outputs = line_up(results, describe, [2 if ragged else 1 for ragged in is_ragged], advice)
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
