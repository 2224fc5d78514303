"""Pins for the private torch names and behaviours that the checker relies on."""

import pytest
import torch

from labkit.base import torch_internals
from labkit.checking.isolation import isolated
from labkit.checking.verdicts import passed_through
from tests.checking.right_ops import Scale, scale, scale_arguments
from tests.checking.wrong_custom_ops import complete, no_rule
from tests.checking.wrong_rules import AssumesAllBatched


def test_the_fallback_can_be_silenced_and_made_to_raise(capfd):
    batched = torch.vmap(no_rule, in_dims=(None, 0))
    x, weights = torch.ones(5, 4), torch.ones(3, 4)
    with (
        torch_internals.vmap_fallback_raises(),
        pytest.raises(RuntimeError, match=torch_internals.FALLBACK_ERROR),
    ):
        batched(x, weights)
    with torch_internals.vmap_fallback_is_quiet():
        assert batched(x, weights).shape == (3, 5, 4)
    assert capfd.readouterr().err == ""


def test_ops_are_counted_once_each():
    x = torch.ones(3, 4, 4)
    with torch_internals.OpCounter() as ops:
        torch.bmm(x, x).sin()
    assert ops.count == 2


@pytest.mark.parametrize(("fn", "custom"), [(scale, False), (Scale.apply, True), (complete, True)])
def test_custom_code_is_told_from_plain_torch(fn, custom):
    arguments = scale_arguments()
    with torch_internals.CustomCodeDetector() as detector:
        fn(*arguments)
    assert detector.found == custom


def test_errors_in_custom_rules_pass_through_the_listed_modules():
    x, weight = scale_arguments()
    with pytest.raises(TypeError) as in_function:
        torch.vmap(AssumesAllBatched.apply, in_dims=(0, None))(x[None], weight)
    assert passed_through(in_function.value, *torch_internals.CUSTOM_RULE_MODULES)
    with pytest.raises(ValueError, match="broadcast") as in_op:
        torch.vmap(complete)(x[None], weight[None, :3])
    assert passed_through(in_op.value, *torch_internals.CUSTOM_OP_MODULES)


def test_empty_is_nan_during_an_audit():
    with isolated(torch.device("cpu")):
        assert torch.empty(100).isnan().all()
