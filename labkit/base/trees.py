"""Tensors inside nested tuples, lists and dicts, found with torch's own tree walker."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from labkit.base import torch_internals as internals


def named_leaves(tree: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf with its path. Tuples of every kind and lists are all indexed by position.

    >>> from labkit.base.trees import named_leaves
    >>> dict(named_leaves([1, {"energy": 2}], "out"))
    {'out[0]': 1, "out[1]['energy']": 2}
    """
    try:
        found, _ = internals.tree_flatten_with_path(tree, _is_unusual)
    except ValueError:  # A class was registered with torch, but without names for its parts.
        found = [([f"[{i}]"], leaf) for i, leaf in enumerate(internals.tree_flatten(tree, _is_unusual)[0])]
    for keys, leaf in found:
        path = name + "".join(map(str, keys))
        if _is_unusual(leaf):
            yield from named_leaves(_usual(leaf), path)
        else:
            yield path, leaf


def named_tensors(tree: Any, name: str = "") -> dict[str, Tensor]:
    return {path: leaf for path, leaf in named_leaves(tree, name) if isinstance(leaf, Tensor)}


def tensors_in(tree: Any) -> list[Tensor]:
    """The tensors, in the order of `named_leaves`."""
    found: list[Tensor] = []
    for leaf in internals.tree_flatten(tree, _is_unusual)[0]:
        if _is_unusual(leaf):
            found += tensors_in(_usual(leaf))
        elif isinstance(leaf, Tensor):
            found.append(leaf)
    return found


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """`tree` with `function` applied to each tensor. A mapping of an unusual class becomes a dict."""

    def mapped(leaf: Any) -> Any:
        if not _is_unusual(leaf) or not tensors_in(leaf):
            return function(leaf) if isinstance(leaf, Tensor) else leaf
        parts = map_tensors(function, _usual(leaf))
        if isinstance(leaf, Mapping):
            return parts
        return type(leaf)(*parts) if hasattr(leaf, "_make") else type(leaf)(parts)

    return internals.tree_map(mapped, tree, is_leaf=_is_unusual)


def _is_unusual(node: Any) -> bool:
    """torch would take most such containers for leaves, and miss the tensors in them."""
    return type(node) not in (dict, list, tuple) and isinstance(node, (Mapping, list, tuple))


def _usual(node: Any) -> dict[Any, Any] | list[Any]:
    return dict(node) if isinstance(node, Mapping) else list(node)
