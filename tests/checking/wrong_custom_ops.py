"""Faults of torch.library ops, and of Functions over them."""

import torch

from tests.checking.right_ops import Scale, batch_first, scale_gradients
from tests.checking.wrong_ops import wrong


def define(name, backward=None, rule=None):
    @torch.library.custom_op(f"labkit_check_tests::{name}", mutates_args=())
    def op(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return Scale.forward(x, weight)

    op.register_fake(lambda x, weight: x.new_empty(x.shape))
    if backward:
        op.register_autograd(backward, setup_context=Scale.setup_context)
    if rule:
        op.register_vmap(lambda info, in_dims, *tensors: (rule(op, *batch_first(info, in_dims, *tensors)), 0))
    return op


def right_backward(ctx, grad):
    return scale_gradients(grad, *ctx.saved_tensors)


def folded(op, x, weight):
    return op(x, weight)


no_rule = define("no_rule", right_backward)
complete = define("complete", right_backward, folded)
looping = define("looping", right_backward, lambda op, x, weight: torch.stack(list(map(op, x, weight))))
forward_only = define("forward_only", rule=folded)
passes_opcheck = define(
    "passes_opcheck",
    lambda ctx, grad: right_backward(ctx, 2 * grad),
    lambda op, x, weight: op(x.flip(0), weight),
)


@torch.library.custom_op("labkit_check_tests::as_list", mutates_args=())
def as_list(x: torch.Tensor, weight: torch.Tensor) -> list[torch.Tensor]:
    return [Scale.forward(x, weight)]


@wrong("no-vmap-rule", only="vmap")
def returns_a_list(x, weight):
    return as_list(x, weight)


@wrong("vmap-fallback", only="vmap")
def falls_back(x, weight):
    return no_rule(x, weight)


@wrong("launch-loop", only="hidden loops")
def rule_loops_over_the_op(x, weight):
    return looping(x, weight)


@wrong("custom-op-autograd", skip="transforms")
def registers_autograd(x, weight):
    return complete(x, weight)


@wrong("jvp-zeros", skip="vmap gradients")
def drops_tangents(x, weight):
    return complete(x, weight)


@wrong("compile-gradient", only="compile(vmap)")
class TracedThrough(Scale):
    @staticmethod
    def forward(x, weight):
        return forward_only(x.detach(), weight.detach())

    @staticmethod
    def backward(ctx, grad):
        return right_backward(ctx, grad)


@torch.library.custom_op("labkit_check_tests::undeclared_write", mutates_args=())
def undeclared_write(x: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    out.copy_(2 * x)
    return x.new_zeros(())


undeclared_write.register_fake(lambda x, out: x.new_empty(()))


@wrong("compile-values", only="torch.compile", differentiable=False)
def hides_a_mutation(x, weight):
    out = torch.zeros_like(x)
    undeclared_write(x, out)
    return out * weight
