"""A correct two-Function op, `x * weight**2` along the last axis, for the wrong ops to vary.

NumPy on detached tensors stands in for a kernel: like one, it is invisible to autograd and to vmap.
"""

import inspect

import torch

from labkit.runtime.counting import record_launch


def kernel(function, *tensors):
    record_launch()
    return torch.from_numpy(function(*(tensor.detach().numpy() for tensor in tensors)).copy())


def flat_memory(tensor):
    """What a kernel sees when it takes a pointer and ignores the strides."""
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(tensor.shape)


def batch_first(info, in_dims, *tensors):
    return [
        tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
        for tensor, dim in zip(tensors, in_dims, strict=True)
    ]


class ScaleBackward(torch.autograd.Function):
    @staticmethod
    def forward(grad, x, weight):
        return (
            kernel(lambda g, w: g * (w * w)[..., None, :], grad, weight),
            kernel(lambda g, x, w: 2 * w * (g * x).sum(-2), grad, x, weight),
        )

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @classmethod
    def vmap(cls, info, in_dims, *tensors):
        return cls.apply(*batch_first(info, in_dims, *tensors)), (0, 0)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(x, weight):
        return kernel(lambda x, w: x * (w * w)[..., None, :], x, weight)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        return ScaleBackward.apply(grad, *ctx.saved_tensors)

    @classmethod
    def vmap(cls, info, in_dims, x, weight):
        return cls.apply(*batch_first(info, in_dims, x, weight)), 0


# Function.apply works out forward's signature on every call, which would be a fifth of an audit's time.
for forward in Scale.forward, ScaleBackward.forward:
    forward.__signature__ = inspect.signature(forward)


def scale(x, weight):
    return x * weight.square()[..., None, :]


def scale_gradients(grad, x, weight):
    return scale(grad, weight), 2 * weight * (grad * x).sum(-2)


def scale_arguments():
    return torch.randn(5, 4), torch.randn(4)
