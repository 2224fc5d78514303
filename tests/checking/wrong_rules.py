"""Ops that are right in a plain call, and have one fault under a transform."""

import torch
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from tests.checking.right_ops import (
    Scale,
    ScaleBackward,
    batch_first,
    scale,
    scale_gradients,
)
from tests.checking.wrong_ops import vector, wrong

# vmap rules


@wrong("no-vmap-rule")
class NoRule(Scale):
    vmap = Function.vmap


@wrong("no-setup-context")
class TakesCtx(Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return Scale.forward(x, weight)

    @staticmethod
    def backward(ctx, grad):
        return ScaleBackward.apply(grad, *ctx.saved_tensors)


@wrong("data-dependent", lambda: (torch.randn(4), torch.tensor(2)))
def indexes_a_list(x, label):
    return [1.0, 2.0, 3.0][label] * x


@wrong("data-dependent-size", vector)
def keeps_positives(x):
    return x[x > 0]


@wrong("in-place-under-vmap", vector)
def fills_a_plain_tensor(x):
    return torch.zeros(7, dtype=x.dtype).add_(x)


@wrong("not-batchable", vector, only="vmap")
def writes_through_out(x):
    return torch.sin(x, out=torch.empty_like(x))


@wrong("wrong-vmap-rule")
class WrongOutDims(Scale):
    @classmethod
    def vmap(cls, info, in_dims, x, weight):
        return cls.apply(*batch_first(info, in_dims, x, weight)), 1


@wrong("wrong-vmap-rule")
class UnfoldsInTheWrongOrder(Scale):
    @classmethod
    def vmap(cls, info, in_dims, x, weight):
        out = cls.apply(*batch_first(info, in_dims, x, weight))
        return out.transpose(0, 1).reshape(out.shape), 0


def casting_rule(name, dtype):
    def vmap(cls, info, in_dims, x, weight):
        return cls.apply(*batch_first(info, in_dims, x, weight)).to(dtype), 0

    wrong("rule-dtype", only="vmap")(type(name, (Scale,), {"vmap": classmethod(vmap)}))


casting_rule("RuleWidens", torch.float64)
casting_rule("RuleNarrows", torch.bfloat16)
casting_rule("RuleAlwaysGivesFloat32", torch.float32)


@wrong("shared-argument")
class AssumesAllBatched(Scale):
    @classmethod
    def vmap(cls, info, in_dims, x, weight):
        return cls.apply(x.movedim(in_dims[0], 0), weight.movedim(in_dims[1], 0)), 0


@wrong("batched-argument")
class UsesTheFirstWeight(Scale):
    @classmethod
    def vmap(cls, info, in_dims, x, weight):
        x, weight = batch_first(info, in_dims, x, weight)
        return cls.apply(x, weight[0]), 0


@wrong("ignores-in-dims")
class AssumesAxisZero(Scale):
    @classmethod
    def vmap(cls, info, in_dims, x, weight):
        return cls.apply(*batch_first(info, [None if dim is None else 0 for dim in in_dims], x, weight)), 0


@wrong("rule-strides", only="vmap")
class ViewsAMovedAxis(Scale):
    @classmethod
    def vmap(cls, info, in_dims, x, weight):
        x, weight = batch_first(info, in_dims, x, weight)
        return cls.apply(x if in_dims[0] is None else x.view(x.numel()).view(x.shape), weight), 0


@wrong("nested-vmap")
class FoldsOnlyOnce(Scale):
    @staticmethod
    def forward(x, weight):
        return Scale.forward(x, weight[0] if weight.ndim > 2 else weight)


@wrong("batch-of-one")
class Squeezes(Scale):
    @classmethod
    def vmap(cls, info, in_dims, x, weight):
        return cls.apply(*batch_first(info, in_dims, x, weight)).squeeze(), 0


@wrong("empty-batch")
class InfersASize(Scale):
    @classmethod
    def vmap(cls, info, in_dims, x, weight):
        x, weight = batch_first(info, in_dims, x, weight)
        return cls.apply(x, weight).reshape(info.batch_size, -1).view(x.shape), 0


@wrong("launch-loop", skip="empty batch")
class LoopsOverLaunches(Scale):
    @classmethod
    def vmap(cls, info, in_dims, x, weight):
        return torch.stack(list(map(cls.apply, *batch_first(info, in_dims, x, weight)))), 0


@wrong("python-loop", skip="empty batch")
class LoopsOverTorchOps(Scale):
    @classmethod
    def vmap(cls, info, in_dims, x, weight):
        return torch.stack(list(map(scale, *batch_first(info, in_dims, x, weight)))), 0


@wrong("rule-drops-gradient", skip="nested vmap")
class RuleCallsTheKernel(Scale):
    @classmethod
    def vmap(cls, info, in_dims, x, weight):
        return cls.forward(*batch_first(info, in_dims, x, weight)), 0


@wrong("vmap-gradient")
class BackwardSumsOverTheBatch(Scale):
    @staticmethod
    def backward(ctx, grad):
        grad_x, grad_weight = Scale.backward(ctx, grad)
        return grad_x, grad_weight.reshape(-1, 4).sum(0).expand_as(grad_weight)


# Backward under torch.func


@wrong("kernel-in-backward")
class RawKernelInBackward(Scale):
    @staticmethod
    def backward(ctx, grad):
        return ScaleBackward.forward(grad, *ctx.saved_tensors)


@wrong("func-gradient", only="func.grad")
class DependsOnGradMode(Scale):
    @staticmethod
    def backward(ctx, grad):
        # torch.func runs backward with grad mode on, and .backward() does not.
        return Scale.backward(ctx, 2 * grad if torch.is_grad_enabled() else grad)


def with_backward(backward_function):
    def backward(ctx, grad):
        return backward_function.apply(grad, *ctx.saved_tensors)

    return type(backward_function.__name__, (Scale,), {"backward": staticmethod(backward)})


@wrong("backward-rule")
@with_backward
class BackwardHasNoRule(ScaleBackward):
    vmap = Function.vmap


@wrong("backward-rule")
@with_backward
class BackwardRuleMixesRows(ScaleBackward):
    @classmethod
    def vmap(cls, info, in_dims, *tensors):
        grad_x, grad_weight = cls.apply(*batch_first(info, in_dims, *tensors))
        return (grad_x, grad_weight.sum(0)), (0, None)


@wrong("launch-loop")
@with_backward
class BackwardRuleLoops(ScaleBackward):
    @classmethod
    def vmap(cls, info, in_dims, *tensors):
        rows = map(cls.apply, *batch_first(info, in_dims, *tensors))
        return tuple(map(torch.stack, zip(*rows, strict=True))), (0, 0)


# Other transforms


@wrong("second-order")
class OnceDifferentiable(Scale):
    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return scale_gradients(grad, *ctx.saved_tensors)


@wrong("nested-jvp")
class WithJvp(Scale):
    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def jvp(ctx, dx, dweight):
        x, weight = ctx.saved_tensors
        return scale(dx, weight) + 2 * x * weight * dweight


@wrong("wrong-jvp")
class JvpForgetsATerm(WithJvp):
    @staticmethod
    def jvp(ctx, dx, dweight):
        x, weight = ctx.saved_tensors
        return scale(dx, weight) + x * weight * dweight


@wrong("autocast-rounds-inputs", lambda: (torch.rand(9),))
def casts_its_coordinates(points):
    if torch.is_autocast_enabled("cpu"):
        points = points.to(torch.get_autocast_dtype("cpu")).float()
    return torch.sin(512 * points)


@wrong("autocast-values", vector)
def reads_bfloat16_as_float16(x):
    if torch.is_autocast_enabled("cpu"):
        x = x.to(torch.get_autocast_dtype("cpu")).view(torch.float16).float()
    return x * 2
