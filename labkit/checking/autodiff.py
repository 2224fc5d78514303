"""Gradients under fixed random weights, by autograd and by torch.func."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from labkit.checking.tensors import TensorFunction, Tensors, seeded


def weights_for(outputs: Tensors, seed: int = 0) -> list[Tensor]:
    """Random incoming gradients, zero where an output is NaN or infinite (an empty segment's mean, say)."""
    generator = seeded(100 + seed)
    weights = []
    for output in outputs:
        # Exact in every floating type, never tiny, and never 1.
        sizes = torch.randint(33, 128, output.shape, generator=generator, device="cpu") * 2 + 1
        signs = torch.randint(2, output.shape, generator=generator, device="cpu") * 2 - 1
        weights.append((sizes * signs / 128).to(output) * output.isfinite())
    return weights


def as_leaves(tensors: Tensors, indices: Sequence[int]) -> list[Tensor]:
    return [tensor.detach().requires_grad_(index in indices) for index, tensor in enumerate(tensors)]


def vjp(outputs: Tensors, leaves: Tensors, weights: Tensors, **options: bool) -> Tensors:
    """Like autograd.grad, but dense, and with zeros where nothing is recorded."""
    recorded = [index for index, output in enumerate(outputs) if output.requires_grad]
    if not recorded:
        return [torch.zeros_like(leaf) for leaf in leaves]
    found = torch.autograd.grad(
        [outputs[index] for index in recorded],
        leaves,
        [weights[index] for index in recorded],
        allow_unused=True,
        **options,
    )
    return [
        torch.zeros_like(leaf) if g is None else g.to_dense() for leaf, g in zip(leaves, found, strict=True)
    ]


def gradient_of(
    function: TensorFunction,
    indices: Sequence[int],
    weights: Tensors | None = None,
    before_backward: Callable[[Tensors, Tensors], object] = lambda outputs, leaves: None,
) -> TensorFunction:
    """A function from inputs to the gradients of those at `indices`, by ordinary autograd."""

    def gradients(*tensors: Tensor) -> Tensors:
        inputs = as_leaves(tensors, indices)
        outputs, leaves = function(*inputs), [inputs[index] for index in indices]
        before_backward(outputs, leaves)
        return vjp(outputs, leaves, weights_for(outputs) if weights is None else weights)

    return gradients


def weighted_sum(outputs: Tensors, weights: Tensors) -> Tensor:
    terms = [(output * weight).sum() for output, weight in zip(outputs, weights, strict=True)]
    return sum(terms[1:], terms[0])


def func_gradient_of(
    function: TensorFunction, indices: Sequence[int], weights: Tensors | None = None
) -> TensorFunction:
    """The same gradients as `gradient_of`, by torch.func.grad."""

    def loss(*tensors: Tensor) -> Tensor:
        outputs = function(*tensors)
        return weighted_sum(outputs, weights_for(outputs) if weights is None else weights)

    return torch.func.grad(loss, tuple(indices))
