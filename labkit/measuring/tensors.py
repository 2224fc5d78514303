"""Finding the tensors in a call's arguments and results."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from labkit.base.trees import named_leaves


def tensors_used(tree: object) -> Iterator[torch.Tensor]:
    """The tensors in `tree`, and those of its modules."""
    for _, leaf in named_leaves(tree):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif isinstance(leaf, torch.nn.Module):
            yield from leaf.parameters()
            yield from leaf.buffers()


def bytes_in(tree: object) -> int:
    """Bytes that the tensors and arrays in `tree` keep alive. Views of one storage count once."""
    sizes = {id(leaf): leaf.nbytes for _, leaf in named_leaves(tree) if isinstance(leaf, np.ndarray)}
    for tensor in tensors_used(tree):
        if tensor.layout in (torch.strided, torch.jagged):
            storage = (tensor.values() if tensor.is_nested else tensor).untyped_storage()
            sizes[storage.data_ptr()] = storage.nbytes()
    return sum(sizes.values())


@contextmanager
def fresh_gradients(fn: Callable[..., object], args: tuple[object, ...]) -> Iterator[Callable[[], object]]:
    """Yield `fn(*args)` as a call that always starts with no `.grad`; put the caller's gradients back after.

    Otherwise the first backward pass would allocate gradients and later ones would add to them.
    """
    trainable = [tensor for tensor in tensors_used((fn, args)) if tensor.requires_grad and tensor.is_leaf]
    saved = [tensor.grad for tensor in trainable]

    def call() -> object:
        for tensor in trainable:
            tensor.grad = None
        return fn(*args)

    try:
        yield call
    finally:
        for tensor, gradient in zip(trainable, saved, strict=True):
            tensor.grad = gradient
