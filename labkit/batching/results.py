"""Lining up what several calls returned, so that their tensors can be concatenated."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from labkit.base.torch_internals import TreeSpec, tree_flatten, tree_unflatten

Flat = tuple[list[Tensor], TreeSpec]

_, _ONE_LEAF = tree_flatten(0)


def flatten_result(result: Any, source: str) -> Flat:
    """The tensors in `result` and its structure. `source` names the function that returned it."""
    if isinstance(result, Tensor):
        return [result], _ONE_LEAF
    leaves, structure = tree_flatten(result)
    for leaf in leaves:
        if not isinstance(leaf, Tensor):
            raise TypeError(
                f"{source} must return tensors, alone or in tuples, lists and dicts, "
                f"but returned {type(leaf).__name__}."
            )
    return leaves, structure


def unflatten_result(leaves: list[Tensor], structure: TreeSpec) -> Any:
    return leaves[0] if structure is _ONE_LEAF else tree_unflatten(leaves, structure)


def line_up(
    results: Sequence[Flat], describe: Callable[[int], str], free_dims: Sequence[int], advice: str
) -> list[tuple[Tensor, ...]]:
    """For each output, its piece from every result. Only its first `free_dims` axes may differ."""

    def signature(result: Flat) -> list[tuple[Any, ...]]:
        pairs = zip(result[0], free_dims, strict=True)
        return [(leaf.shape[free:], leaf.dim(), leaf.dtype, leaf.device) for leaf, free in pairs]

    def show(result: Flat) -> str:
        leaves = [f"{leaf.dtype} {list(leaf.shape[1:])} on {leaf.device}" for leaf in result[0]]
        return str(tree_unflatten(leaves, result[1]))

    expected, structure = signature(results[0]), results[0][1]
    for position, result in enumerate(results[1:], 1):
        if (result[1] is not structure and result[1] != structure) or signature(result) != expected:
            raise ValueError(
                f"{describe(0)} returned {show(results[0])}, "
                f"but {describe(position)} returned {show(result)}. {advice}"
            )
    return list(zip(*(leaves for leaves, _ in results), strict=True))
