"""Ops with one fault each, and the cause that `check` must give for it."""

import itertools
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch.autograd import Function

from tests.checking.right_ops import (
    Scale,
    ScaleBackward,
    batch_first,
    flat_memory,
    kernel,
    scale,
    scale_arguments,
    scale_gradients,
)


@dataclass
class Case:
    fn: object
    cause: str
    arguments: object
    options: dict


WRONG = {}


def wrong(cause, arguments=scale_arguments, **options):
    def register(fn):
        WRONG[fn.__name__] = Case(fn, cause, arguments, options)
        return fn

    return register


def vector():
    return (torch.linspace(-2, 2, 7)[torch.randperm(7)] + 0.1 * torch.rand(7),)


# One call


@wrong("raises")
def multiplies_the_wrong_way_round(x, weight):
    return weight @ x


@wrong("no-output")
def forgets_to_return(x, weight):
    scale(x, weight)


@wrong("wrong-values", reference=scale)
def forgets_the_square(x, weight):
    return x * weight


@wrong("mutates-input")
def scales_in_place(x, weight):
    return x.mul_(weight)


@wrong("uninitialised")
def leaves_the_last_row(x, weight):
    out = torch.empty_like(x)
    out[:-1] = scale(x, weight)[:-1]
    return out


_buffer = torch.zeros(5, 4)


@wrong("reused-buffer")
def returns_its_workspace(x, weight):
    return _buffer.copy_(scale(x, weight).detach())


@wrong("random")
def drops_out(x, weight):
    return F.dropout(x * weight)


_calls = itertools.count()


@wrong("not-repeatable")
def keeps_state(x, weight):
    return x * weight * (1 + next(_calls) % 2)


@wrong("input-strides")
class IgnoresStrides(Scale):
    @staticmethod
    def forward(x, weight):
        return Scale.forward(flat_memory(x), weight)

    @classmethod
    def vmap(cls, info, in_dims, x, weight):
        return cls.apply(*(tensor.contiguous() for tensor in batch_first(info, in_dims, x, weight))), 0


@wrong("low-precision", lambda: (torch.ones(4096, dtype=torch.float16),), only="values")
def sums_in_half(x):
    return kernel(lambda x: np.cumsum(x)[-1:], x)


# Backward


@wrong("not-differentiable", reference=scale, skip="vmap")
def has_no_function(x, weight):
    return Scale.forward(x, weight)


@wrong("backward-raises")
class ReturnsOneGradient(Scale):
    @staticmethod
    def backward(ctx, grad):
        return Scale.backward(ctx, grad)[0]


@wrong("wrong-gradient")
class OffByTwoPerMille(Scale):
    @staticmethod
    def backward(ctx, grad):
        grad_x, grad_weight = Scale.backward(ctx, grad)
        return grad_x, grad_weight * 1.002


@wrong("wrong-gradient")
class IgnoresIncomingGradient(Scale):
    @staticmethod
    def backward(ctx, grad):
        return Scale.backward(ctx, torch.ones_like(grad))


@wrong("wrong-gradient", lambda: (torch.randn(300, 100), torch.randn(100)), only="gradients")
class OneElementOfMany(Scale):
    @staticmethod
    def backward(ctx, grad):
        grad_x, grad_weight = Scale.backward(ctx, grad)
        grad_x[137, ctx.saved_tensors[1].abs().argmax()] = 0
        return grad_x, grad_weight


@wrong("wrong-gradient", lambda: (torch.randn(50),), only="gradients")
class Float32OnlyKinked(Function):
    @staticmethod
    def forward(ctx, x):
        if x.dtype != torch.float32:
            raise TypeError("x must be float32")
        ctx.save_for_backward(x)
        return F.leaky_relu(x, 0.2)

    @staticmethod
    def backward(ctx, grad):
        return torch.where(ctx.saved_tensors[0] > 0, grad, 0.1 * grad)


@wrong("low-precision")
class WrongInFloat32Only(Scale):
    @staticmethod
    def backward(ctx, grad):
        return Scale.backward(ctx, grad if grad.dtype == torch.float64 else 2 * grad)


@wrong("missing-gradient")
class NoWeightGradient(Scale):
    @staticmethod
    def backward(ctx, grad):
        return Scale.backward(ctx, grad)[0], None


@wrong("needs-input-grad")
class AsksAboutTheWrongInput(Scale):
    @staticmethod
    def backward(ctx, grad):
        return Scale.backward(ctx, grad) if ctx.needs_input_grad[0] else (None, None)


@wrong("backward-mutates")
class OverwritesIncomingGradient(Scale):
    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        grad_weight = scale_gradients(grad, x, weight)[1]
        return grad.mul_(weight.square()), grad_weight


@wrong("shared-state", only="backward")
class KeepsInputsOnItsClass(Scale):
    @staticmethod
    def setup_context(ctx, inputs, output):
        KeepsInputsOnItsClass.inputs = [tensor.detach() for tensor in inputs]

    @staticmethod
    def backward(ctx, grad):
        return ScaleBackward.apply(grad, *KeepsInputsOnItsClass.inputs)


_last = {}


@wrong("shared-state", lambda: (*vector(), 3.0), only="backward")
class KeepsANumberInAGlobal(Function):
    @staticmethod
    def forward(ctx, x, factor):
        _last["factor"] = factor
        return x * factor

    @staticmethod
    def backward(ctx, grad):
        return grad * _last["factor"], None


@wrong("shared-state", vector, only="backward")
class KeepsASizeInAGlobal(Function):
    @staticmethod
    def forward(ctx, x):
        _last["size"] = len(x)
        return x.mean()

    @staticmethod
    def backward(ctx, grad):
        return grad.expand(_last["size"]) / _last["size"]


@wrong("shared-state", vector, only="backward")
class SavesASharedWorkspace(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = _last.setdefault((x.shape, x.dtype), torch.zeros_like(x)).copy_(x.cos())
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.slope


@wrong("reused-buffer", only="backward")
class ReturnsItsGradientWorkspace(Scale):
    @staticmethod
    def backward(ctx, grad):
        grad_x, grad_weight = Scale.backward(ctx, grad)
        return _buffer.copy_(grad_x), grad_weight


def spoiling(spoil):
    class Sine(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.slope = x.cos()
            ctx.save_for_backward(x.cos())
            return x.sin()

        backward = staticmethod(lambda ctx, grad: spoil(ctx, grad))

    Sine.__name__ = spoil.__name__
    return wrong("spoils-saved-state", vector, only="backward")(Sine)


@spoiling
def scales_an_attribute_in_place(ctx, grad):
    return ctx.slope.mul_(grad).clone()


@spoiling
def scales_a_saved_tensor_in_place(ctx, grad):
    return ctx.saved_tensors[0].mul_(grad).clone()


@spoiling
def uses_a_saved_tensor_as_scratch_in_a_kernel(ctx, grad):
    result = ctx.saved_tensors[0] * grad
    ctx.saved_tensors[0].numpy()[:] = 0
    return result


@spoiling
def deletes_what_it_saved(ctx, grad):
    return grad * ctx.__dict__.pop("slope")


@wrong("gradient-strides", only="gradients")
class IgnoresGradientStrides(Scale):
    @staticmethod
    def backward(ctx, grad):
        return Scale.backward(ctx, flat_memory(grad))


@wrong("gradient-strides", only="gradients")
class HandlesOnlyStrideZero(Scale):
    @staticmethod
    def backward(ctx, grad):
        return Scale.backward(ctx, grad if 0 in grad.stride() else flat_memory(grad))


@wrong("saved-strides", only=["values", "gradients"])
class SavesTheStridedInput(Scale):
    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return ScaleBackward.apply(grad, flat_memory(x), weight)


@wrong("nan-gradient", vector)
def selects_a_root(x):
    return torch.where(x > 0, x.sqrt(), -x)


@wrong("nan-gradient", lambda: (torch.tensor([0.0, 0.5, -1.0]),))
def selects_a_quotient(x):
    return torch.where(x == 0, 1.0, x.sin() / x)


@wrong("nan-gradient", vector, only="backward")
def conds_under_vmap(x):
    return torch.vmap(lambda x: torch.cond(x > 0, torch.sqrt, torch.neg, (x,)))(x)
