"""Stepping out of a running vmap and back in, so that its samples can be regrouped.

`stack` turns the hidden batch axes into one ordinary leading axis, and `unstack` hides it again. Each is the
other's derivative. That is exact as long as the code in between keeps the rows apart, and it makes
per-sample gradients of any order work with no recomputation.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from labkit.base import torch_internals as internals
from labkit.batching.closures import leaves_behind

UNSEEN_CLOSURE = (
    "A branch of switch uses a tensor that an enclosing vmap or grad tracks, in a way that switch cannot "
    "follow (inside TorchScript, or as the argument of another grad). Pass that tensor as an operand."
)


class _Stack(torch.autograd.Function):
    """Exposes, outermost first, the batch axis of every vmap that batches `marker`."""

    @staticmethod
    def forward(tensor: Tensor, marker: Tensor) -> Tensor:
        raise RuntimeError("This batched tensor has outlived its vmap.")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])
        ctx.save_for_forward(inputs[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Unstack.apply(grad, *ctx.saved_tensors), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return _Stack.apply(tangent, *ctx.saved_tensors)

    @staticmethod
    def vmap(info: Any, in_dims: Any, tensor: Tensor, marker: Tensor) -> tuple[Tensor, int | None]:
        dim, marker_dim = in_dims
        if marker_dim is None:
            # This vmap does not batch the marker. Its axis goes last, out of the way of the new ones.
            return _through(_Stack, tensor.movedim(dim, -1), marker), tensor.dim() - 1 + _depth(marker)
        tensor = tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
        if internals.forward_mode_is_on():
            tensor = tensor.contiguous()  # a tangent takes its primal's strides, and stride 0 cannot hold one
        return _through(_Stack, tensor, marker), None


class _Unstack(torch.autograd.Function):
    """Hands the leading axes back to the vmaps that batch `marker`."""

    forward = staticmethod(_Stack.forward)
    setup_context = staticmethod(_Stack.setup_context)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Stack.apply(grad, *ctx.saved_tensors), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return _Unstack.apply(tangent, *ctx.saved_tensors)

    @staticmethod
    def vmap(info: Any, in_dims: Any, tensor: Tensor, marker: Tensor) -> tuple[Tensor, int]:
        dim, marker_dim = in_dims
        if marker_dim is None:
            return _through(_Unstack, tensor.movedim(dim, -1), marker), tensor.dim() - 1 - _depth(marker)
        if dim is not None:
            raise RuntimeError(UNSEEN_CLOSURE)
        return _through(_Unstack, tensor, marker), 0


def _depth(marker: Tensor) -> int:
    return sum(map(internals.is_batched, internals.layers(marker)))


def _through(function: type[torch.autograd.Function], tensor: Tensor, marker: Tensor) -> Tensor:
    """Apply `function` for the vmaps further out, if any of them batches `marker`."""
    # A fresh view, because torch gives a rule's unchanged input its old batch axis back.
    return function.apply(tensor, marker) if _depth(marker) else tensor.view_as(tensor)


def _is_stack(node: Node) -> bool:
    return node.name().startswith(_Stack.__name__)


class SampleTable:
    """The samples of all the running vmaps that batch `marker`, as the rows of one table."""

    def __init__(self, marker: Tensor) -> None:
        self._marker = marker
        self._levels = {internals.level_of(t) for t in internals.layers(marker) if internals.is_batched(t)}
        transforms = internals.running_transforms()
        self.vmaps = [transform for transform in transforms if transform.level in self._levels]
        self._shape = [transform.batch_size for transform in self.vmaps]
        self.count = math.prod(self._shape)
        self._depth = len(transforms)
        inside = transforms[min(self._levels) - 1 :]
        # A derivative taken inside one of the vmaps is per sample, even that of a shared tensor.
        self._grad_levels = {transform.level for transform in inside if transform.kind == "Grad"}
        self._jvp_levels = {transform.level for transform in inside if transform.kind == "Jvp"}
        # With no other transform in the way, the wrappers come off directly, ten times as fast.
        self._direct = len(inside) == len(self.vmaps)

    def differ_in(self, tensor: Tensor) -> bool:
        """Whether `tensor`, or a derivative with respect to it, can differ between samples."""
        for layer in internals.layers(tensor):
            level = internals.level_of(layer)
            if level in self._levels or (level in self._grad_levels and layer.requires_grad):
                return True
            if level in self._jvp_levels and (layer.is_floating_point() or layer.is_complex()):
                return True
        return False

    def have_their_own(self, tensor: Tensor) -> bool:
        """Whether each sample has memory of its own in `tensor`."""
        return self._levels <= set(map(internals.level_of, internals.layers(tensor)))

    def stack(self, tensor: Tensor) -> Tensor:
        """One sample's `(...)` -> all samples' `(count, ...)`."""
        if self._direct:
            for vmap in reversed(self.vmaps):
                tensor = internals.remove_batch_dim(tensor, vmap.level, vmap.batch_size, 0)
        else:
            tensor = _Stack.apply(tensor, self._marker)
        return tensor if len(self.vmaps) == 1 else tensor.flatten(0, len(self.vmaps) - 1)

    def stack_from_within(self, tensor: Tensor) -> Tensor:
        """`stack` for callers that have started further transforms since."""
        for layer in internals.layers(tensor):
            if internals.level_of(layer) > self._depth and not internals.is_batched(layer):
                raise RuntimeError(UNSEEN_CLOSURE)
        return _Stack.apply(tensor, self._marker).flatten(0, len(self.vmaps) - 1)

    def unstack(self, table: Tensor) -> Tensor:
        """All samples' `(count, ...)` -> one sample's `(...)`."""
        for layer in internals.layers(table):
            level = internals.level_of(layer)
            if level in self._levels or (level in self._grad_levels and leaves_behind([layer], _is_stack)):
                raise RuntimeError(UNSEEN_CLOSURE)
        if len(self.vmaps) > 1:
            table = table.unflatten(0, self._shape)
        if not self._direct:
            return _Unstack.apply(table, self._marker)
        for vmap in self.vmaps:
            table = internals.add_batch_dim(table, 0, vmap.level)
        return table
