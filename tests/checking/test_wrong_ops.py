"""Every wrong op is flagged, with its own cause and no other."""

import pytest
import torch

from labkit import check
from labkit.checking.causes import CAUSES
from tests.checking import wrong_custom_ops, wrong_kernels, wrong_rules  # noqa: F401 (importing registers)
from tests.checking.right_ops import Scale, scale, scale_arguments
from tests.checking.wrong_ops import WRONG

IN_TEST_THREADS = {"unset-read", "bad-barrier", "tuned-kernel"}
SLOW = {"TracedThrough", "conds_under_vmap", "hides_a_mutation"}


# Finding these depends on the values, so they get a second set. They also give a counterexample.
NUMERICAL = {"wrong-values", "wrong-gradient", "missing-gradient", "wrong-jvp", "jvp-zeros", "nested-jvp"}
NUMERICAL |= {"second-order", "low-precision", "autocast-values", "autocast-rounds-inputs"}
RUNS = [pytest.param(name, 0, marks=[pytest.mark.slow] * (name in SLOW)) for name in WRONG]
RUNS += [pytest.param(name, 1, marks=pytest.mark.slow) for name in WRONG if WRONG[name].cause in NUMERICAL]


def differs_only_in_its_rule(fn):
    """Then the checks with no vmap would run only Scale's code, which passes below."""
    parts = ("forward", "setup_context", "backward", "jvp")
    return all(getattr(fn, part, None) is getattr(Scale, part) for part in parts)


@pytest.mark.parametrize(("name", "seed"), RUNS)
def test_the_cause_is_found(name, seed):
    case = WRONG[name]
    torch.manual_seed(seed)
    options = case.options | ({"skip": "vmap"} if seed else {})  # The first set has tried vmap.
    if not options and differs_only_in_its_rule(case.fn):
        options = {"only": ["vmap", "vmap gradients"]}
    report = check(case.fn, *case.arguments(), **options)
    assert {finding.cause for finding in report.failures} == {case.cause}, report
    for finding in report.failures:
        assert finding.call
        assert finding.lesson == CAUSES[case.cause][0]
        if case.cause in NUMERICAL or "has other values" in finding.message:
            assert finding.counterexample or "shape" in finding.message, report
    assert report._repr_html_()


def test_every_cause_has_a_wrong_op():
    assert {case.cause for case in WRONG.values()} == set(CAUSES) - {"torch-fault", *IN_TEST_THREADS}


def test_the_op_that_the_wrong_ones_vary_passes():
    torch.manual_seed(0)
    report = check(Scale.apply, *scale_arguments(), reference=scale)
    assert report.ok, report
    assert all(
        each.status == "pass"
        for each in report
        if "forward mode" not in each.name and each.name != "second order"
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_kernels_that_the_wrong_ones_vary_pass(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    torch.manual_seed(0)
    report = check(
        wrong_kernels.make_lookup(),
        *(tensor.to(device) for tensor in wrong_kernels.lookup_arguments()),
        reference=lambda x, labels, table: x * table[labels],
        only=wrong_kernels.BEFORE_TORCH_FUNC,
    )
    assert {each.status for each in report} == {"pass"}, report


@pytest.mark.slow
def test_opcheck_passes_an_op_with_a_wrong_backward_and_a_wrong_rule():
    torch.manual_seed(0)
    arguments = [tensor.requires_grad_() for tensor in scale_arguments()]
    assert set(torch.library.opcheck(wrong_custom_ops.passes_opcheck, arguments).values()) == {"SUCCESS"}
    report = check(wrong_custom_ops.passes_opcheck, *arguments)
    assert report["finite differences"].cause == "wrong-gradient"
    assert report["in_dims"].status == "fail"
