"""Finding the tensors in a call's arguments and results."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf of nested tuples, lists and dicts, with its path, such as "[0]['energy']"."""
    if isinstance(tree, Mapping | tuple | list):
        for key, branch in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from leaves(branch, f"{path}[{key!r}]")
    else:
        yield path, tree


def tensors_in(tree: Any) -> Iterator[torch.Tensor]:
    for _, leaf in leaves(tree):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif isinstance(leaf, torch.nn.Module):
            yield from leaf.parameters()
            yield from leaf.buffers()


def bytes_in(tree: Any) -> int:
    """Bytes that the tensors and arrays in `tree` keep alive. Views of one storage count once."""
    sizes = {id(leaf): leaf.nbytes for _, leaf in leaves(tree) if isinstance(leaf, np.ndarray)}
    for tensor in tensors_in(tree):
        if tensor.layout in (torch.strided, torch.jagged):
            storage = (tensor.values() if tensor.is_nested else tensor).untyped_storage()
            sizes[storage.data_ptr()] = storage.nbytes()
    return sum(sizes.values())


@contextmanager
def fresh_gradients(fn: Callable[..., Any], args: tuple[Any, ...]) -> Iterator[Callable[[], Any]]:
    """Yield `fn(*args)` as a call that always starts with no `.grad`; put the caller's gradients back after.

    Otherwise the first backward pass would allocate gradients and later ones would add to them.
    """
    trainable = [tensor for tensor in tensors_in((fn, args)) if tensor.requires_grad and tensor.is_leaf]
    saved = [tensor.grad for tensor in trainable]

    def call() -> Any:
        for tensor in trainable:
            tensor.grad = None
        return fn(*args)

    try:
        yield call
    finally:
        for tensor, gradient in zip(trainable, saved, strict=True):
            tensor.grad = gradient


def detached(tree: Any) -> Any:
    """`tree` without the autograd graphs that its tensors keep alive."""
    if isinstance(tree, Mapping):
        return {key: detached(branch) for key, branch in tree.items()}
    if isinstance(tree, tuple | list):
        return [detached(branch) for branch in tree]
    return tree.detach() if isinstance(tree, torch.Tensor) else tree
