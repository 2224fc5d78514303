"""The arguments of one `ragged_vmap` call, flattened and checked."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from labkit.base.torch_internals import TreeSpec, tree_flatten, tree_unflatten
from labkit.base.trees import named_leaves
from labkit.batching.conversions import from_jagged, require_ragged


class RaggedArguments(NamedTuple):
    """The leaves of `(values, *others)`. The first are those of `values`, one for each of `cuts`."""

    leaves: list[Any]
    structure: TreeSpec
    cuts: list[Tensor]
    # For each leaf, 0 if it has a row for each element or each segment, and None if the segments share it.
    dims: list[int | None]

    @property
    def segments(self) -> int:
        return len(self.cuts[0]) - 1


def is_jagged(values: object) -> bool:
    return all(isinstance(column, Tensor) and column.is_nested for column in tree_flatten(values)[0])


def ragged_arguments(values: Any, rest: tuple[Any, ...], in_dims: Any) -> RaggedArguments:
    """`rest` is what follows `values`: the offsets, unless `values` is jagged, and then the others."""
    columns, structure = tree_flatten(values)
    if not columns:
        raise ValueError(f"values must hold at least one tensor, but got {values!r}.")
    if is_jagged(values):
        others = rest
        values, offsets = (tree_unflatten(p, structure) for p in zip(*map(from_jagged, columns), strict=True))
    elif not rest or rest[0] is None:
        raise TypeError("offsets is missing. Pass (values, offsets), or one jagged tensor.")
    else:
        offsets, others = rest[0], rest[1:]
    cuts = spread(offsets, values, "offsets", "values")
    _require_same_segments(values, cuts)
    if isinstance(in_dims, (tuple, list)) and len(in_dims) != len(others):
        raise ValueError(
            f"in_dims must have one entry for each of the {len(others)} arguments after offsets, "
            f"but is {in_dims}. It has none for values or offsets."
        )
    dims = spread(in_dims, others, "in_dims", "per_segment")
    for (name, leaf), dim in zip(_named(others, "per_segment"), dims, strict=True):
        _require_row_for_each(name, leaf, dim, len(cuts[0]) - 1)
    leaves, structure = tree_flatten((values, *others))
    return RaggedArguments(leaves, structure, cuts, [0] * len(cuts) + dims)


def spread(choice: Any, tree: Any, name: str, tree_name: str) -> list[Any]:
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
    parts = (spread(choice[k], tree[k], f"{name}[{k!r}]", f"{tree_name}[{k!r}]") for k in keys(tree))
    return [leaf for part in parts for leaf in part]


def _named(tree: Any, name: str) -> list[tuple[str, Any]]:
    """As many as `tree_flatten` finds, which takes a container of an unusual class for one leaf."""
    found, leaves = list(named_leaves(tree, name)), tree_flatten(tree)[0]
    return found if len(found) == len(leaves) else [(name, leaf) for leaf in leaves]


def _require_same_segments(values: Any, cuts: list[Tensor]) -> None:
    columns = _named(values, "values")
    for (name, column), cut in zip(columns, cuts, strict=True):
        require_ragged(column, cut, name)
        if len(cut) != len(cuts[0]):
            raise ValueError(
                f"The offsets of {name} cut {len(cut) - 1} segments, but the offsets of {columns[0][0]} cut "
                f"{len(cuts[0]) - 1}. For a segment with no rows, repeat the offset."
            )


def _require_row_for_each(name: str, leaf: object, dim: object, segments: int) -> None:
    if dim is None:
        return
    if dim != 0 or not isinstance(dim, int):
        raise ValueError(
            f"in_dims must hold 0, for a row for each segment, or None, but holds {dim!r} for {name}. "
            "Use movedim to bring the segments' axis first."
        )
    if not isinstance(leaf, Tensor) or leaf.shape[:1] != (segments,):
        got = f"has shape {tuple(leaf.shape)}" if isinstance(leaf, Tensor) else f"is {leaf!r}"
        raise (ValueError if isinstance(leaf, Tensor) else TypeError)(
            f"{name} must be a tensor with one row for each of the {segments} segments, "
            f"but {got}. If all segments share it, give it None in in_dims."
        )
