"""Options, refusals, bad input and the caller's state."""

import random

import numpy as np
import pytest
import torch
from numba import cuda

from labkit import check, op
from tests.checking.right_ops import Scale, scale, scale_arguments
from tests.checking.wrong_ops import NoWeightGradient
from tests.checking.wrong_rules import NoRule, RawKernelInBackward, UsesTheFirstWeight


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_only_and_skip_take_groups_and_checks():
    assert check(NoRule, *scale_arguments(), only=["values", "gradients"])
    assert check(NoRule, *scale_arguments(), skip="vmap")
    assert check(RawKernelInBackward, *scale_arguments(), only="vmap")
    assert check(RawKernelInBackward, *scale_arguments(), skip="func.grad")
    report = check(Scale, *scale_arguments(), only="hidden loops")
    assert [each.name for each in report] == ["call", "repeatable", "mutation", "in_dims", "hidden loops"]


@pytest.mark.parametrize("fixed", ["weight", 1, [-1], ("weight",)])
def test_a_fixed_argument_is_not_varied_batched_or_differentiated(fixed):
    x, weight = scale_arguments()
    seen = []

    def spy(x, weight):
        seen.append(weight.float().tolist())  # This raises on a batched tensor.
        return NoWeightGradient.apply(x, weight)

    assert check(spy, x, weight, fixed=fixed, only=["gradients", "vmap"])
    assert all(values == weight.tolist() for values in seen)
    assert check(UsesTheFirstWeight, x, weight, fixed=fixed, only="in_dims")


def test_having_no_gradients_fails_only_when_they_are_demanded():
    def detached(x):
        return x.detach().sin()

    x = torch.randn(4)
    assert check(detached, x)["backward"].status == "unsupported"
    assert check(detached, x, reference=lambda x: np.sin(x.numpy()))["reference"].status == "pass"
    assert check(detached, x, differentiable=True)["backward"].status == "fail"
    assert check(detached, x, reference=torch.sin)["backward"].status == "fail"
    assert check(detached, x, reference=torch.sin, differentiable=False)


def refusing(error):
    class Refuses(Scale):
        @staticmethod
        def backward(ctx, grad):
            raise error

        @staticmethod
        def vmap(info, in_dims, x, weight):
            raise error

    return Refuses


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (NotImplementedError("Flatten the rays."), "unsupported"),
        (RuntimeError("This op is not differentiable and cannot run under vmap."), "unsupported"),
        (NotImplementedError(), "fail"),
        (ValueError("x must be 2-D"), "fail"),
    ],
)
def test_an_explained_refusal_is_not_a_failure(error, status):
    report = check(refusing(error), *scale_arguments())
    assert report["backward"].status == report["in_dims"].status == status


def test_a_rule_that_refuses_one_pattern_is_checked_on_the_others():
    class SharedWeightOnly(Scale):
        @classmethod
        def vmap(cls, info, in_dims, x, weight):
            if in_dims[1] is not None:
                raise NotImplementedError("weight cannot be batched")
            return cls.apply(x, weight), 0

    report = check(SharedWeightOnly, *scale_arguments())
    assert report["in_dims"].status == "unsupported"
    assert [finding.cause for finding in report.failures] == ["ignores-in-dims"]


def test_the_callers_tensors_generators_and_modes_are_untouched():
    layer = torch.nn.Linear(4, 2)
    x = torch.randn(3, 4, requires_grad=True)
    x.grad = torch.ones(3, 4)
    values = x.detach().clone()

    def states():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    before = states()
    assert check(layer, x)
    assert not check(torch.relu_, x)
    assert not check(lambda x: x + torch.rand(()) + random.random() + np.random.rand(), x)
    assert states() == before
    assert torch.equal(x, values) and torch.equal(x.grad, torch.ones(3, 4)) and layer.weight.grad is None
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_mode_does_not_hide_a_fault(mode):
    with mode():
        report = check(NoWeightGradient, *scale_arguments(), reference=scale)
    assert [finding.cause for finding in report.failures] == ["missing-gradient"]


def test_a_fault_in_torch_is_shown_but_is_not_the_functions():
    # torch's own rule for index_add loops over a batched index.
    report = check(lambda x: torch.zeros(4).index_add(0, x, torch.ones(5)), torch.tensor([3, 0, 2, 0, 1]))
    assert report.ok
    assert (report["hidden loops"].status, report["hidden loops"].cause) == ("unsupported", "torch-fault")


@pytest.mark.slow
def test_compile_checks_are_opt_in_and_survive_many_audits():
    assert "torch.compile" not in [each.name for each in check(torch.sin, torch.randn(3))]
    for size in (1, 2):
        with torch._dynamo.config.patch(recompile_limit=2):  # Enough for one function, with and without grad.
            report = check(torch.sin, torch.randn(size), only="call", compile=True)
        assert report["torch.compile"].status == report["compile(vmap)"].status == "pass", report


def test_a_result_that_is_all_nan_is_noted():
    assert "All of the output is NaN" in str(check(torch.log, -torch.rand(3)))


@pytest.mark.parametrize(
    ("arguments", "options", "error", "match"),
    [
        ((torch.ones(2), torch.ones(2)), {}, TypeError, r"not check\(f\(x\)\)"),
        ((torch.sin, 1.0), {}, TypeError, "needs a tensor"),
        ((torch.sin, torch.eye(2).to_sparse()), {}, TypeError, "needs dense"),
        ((torch.sin, torch.ones(1).expand(10**12)), {}, ValueError, "at most 1,000,000"),
        ((lambda x: x.expand(10**12), torch.ones(1)), {}, ValueError, "The results hold"),
        ((torch.sin, torch.ones(2)), {"reference": torch.ones(2)}, TypeError, "reference must be a function"),
        ((torch.sin, torch.ones(2)), {"reference": torch.mm}, ValueError, "reference must accept"),
        ((scale, *scale_arguments()), {"fixed": "wieght"}, ValueError, r"\['x', 'weight'\]"),
        ((scale, *scale_arguments()), {"fixed": 2}, ValueError, "positions below 2"),
        ((torch.sin, torch.ones(2)), {"only": "grads"}, ValueError, "only holds 'grads'"),
        ((torch.sin, torch.ones(2)), {"only": "vmap", "skip": "vmap"}, ValueError, "no check to run"),
    ],
)
def test_bad_input_is_refused(arguments, options, error, match):
    with pytest.raises(error, match=match):
        check(*arguments, **options)


def test_dicts_pair_with_the_reference_by_key():
    def reference(x):
        return x, {"cos": x.cos(), "sin": x.sin()}

    def status(function):
        return check(function, torch.randn(5), reference=reference, only="reference")["reference"].status

    assert status(lambda x: [x + 0, {"sin": x.sin(), "cos": x.cos()}]) == "pass"
    assert status(lambda x: [x + 0, {"sin": x.cos(), "cos": x.sin()}]) == "fail"
    assert status(lambda x: [x + 0, {"cos": x.cos(), "tan": x.sin()}]) == "fail"
    assert status(lambda x: [x + 0, x.cos(), x.sin()]) == "pass"


def test_a_wrong_sparse_gradient_fails():
    class Rows(torch.autograd.Function):
        forward = staticmethod(lambda ctx, table: table[:2].clone())
        backward = staticmethod(lambda ctx, grad: torch.cat([grad[:1] * 0, grad]).to_sparse())

    assert check(Rows, torch.randn(3, 2), only="gradients")["finite differences"].cause == "wrong-gradient"


def test_a_backward_that_frees_an_inner_graph_is_only_noted():
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            with torch.enable_grad():
                ctx.x = x.detach().requires_grad_()
                ctx.y = ctx.x.sin()
            return ctx.y.detach()

        backward = staticmethod(lambda ctx, grad: torch.autograd.grad(ctx.y, ctx.x, grad))

    report = check(Sine, torch.randn(3), only="gradients")
    assert report.ok and "cannot run for the second time" in str(report)


def test_an_op_has_its_kernels_argument_names_and_answers_for_its_own_faults():
    @op(outputs=lambda values, factor: torch.empty_like(values))
    @cuda.jit
    def scaled(values, factor, out):
        pass

    @scaled.register_cpu
    def _(batch, values, factor, out):
        out.copy_(values.flip(0))  # Right for one sample, but it turns a batch round.

    report = check(scaled, torch.randn(3), 2.0, only="in_dims")
    assert report.call == "scaled(values: float32[3], factor=2.0)"
    assert [finding.cause for finding in report.failures] == ["wrong-vmap-rule"]
