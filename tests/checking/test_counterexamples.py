"""A wrong value is shown at its first index, on the smallest input, with the thread that wrote it."""

import pytest
import torch
from numba import cuda

from labkit import check, op
from labkit.base.comparing import compare
from labkit.checking import Counterexample, smallest


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def example_of(fn, *args, only="reference", **options):
    (finding,) = check(fn, *args, only=only, **options).failures
    return finding.counterexample


def test_one_bad_value_among_many_is_cut_out_and_rounded():
    x = torch.rand(700, 3)
    x[456, 1] = 2.345678
    example = example_of(lambda x: x.clamp(max=2), x, reference=torch.clone)
    assert str(example) == "In the output, got 2 and expected 2.3.\nInput: x = [[2.3]]."


def test_a_fault_that_needs_a_size_keeps_just_that_size():
    example = example_of(
        lambda x: x * (torch.arange(len(x)) < 40), torch.rand(100) + 1, reference=torch.clone
    )
    x = example.inputs["x"]
    assert len(x) == 41 and example.mismatch.index == (40,)
    assert f"got 0 and expected {x[40]:.4g}" in str(example) and f"x[40] = {x[40]:.4g}" in str(example)


def test_the_numbers_have_enough_digits_to_differ():
    got, expected = torch.tensor([[1.5465301, 1.5465304], [1234567, 1234568]], dtype=torch.float64).T
    assert compare(got, expected, 0, margin=0).detail.endswith("got 1.5465301 and expected 1.5465304")
    assert compare(got[1].long(), expected[1].long(), margin=0).detail == "got 1234567 and expected 1234568"


def test_shrinking_keeps_strides_and_makes_no_ties_or_zeros():
    x = torch.tensor([[0.91234, 0.0001234, 0.5], [0.91834, 0.3, 0.4]]).T
    (small,) = smallest([x], lambda tensors: len(tensors[0]) > 1 and tensors[0].max() > 0.9, sizes=[3])
    assert small.stride() == x.stride()
    torch.testing.assert_close(small, torch.tensor([[0.912, 0.918], [0.0001, 0.3]]))


def test_fixed_arguments_and_sizes_that_unchecked_code_may_trust_are_left_alone():
    class Doubles(torch.autograd.Function):
        @staticmethod
        def forward(ctx, points, scale):
            shapes.add((points.shape[1], scale.item()))
            return 2 * points * scale

    shapes, scale = set(), torch.tensor(1.23456)
    example = example_of(Doubles, torch.rand(9, 3), scale, reference=torch.mul, fixed="scale")
    assert example.inputs["points"].shape == (1, 3) and shapes == {(3, scale.item())}


class WrongPastTheEnd(torch.autograd.Function):
    """Its derivatives of x * x lack the factor 2 from element 300 on."""

    @staticmethod
    def forward(x):
        return x * x

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.slope = inputs[0] * torch.where(torch.arange(len(inputs[0])) < 300, 2, 1)

    backward = jvp = staticmethod(lambda ctx, incoming: incoming * ctx.slope)


def test_a_wrong_gradient_is_located_and_its_true_value_given():
    example = example_of(WrongPastTheEnd, torch.rand(400) + 1, only="finite differences")
    x, grad, found = example.inputs["x"], example.inputs["grad"], example.mismatch
    assert len(x) == 301 and found.wrong.nonzero().tolist() == [[300]]
    assert found.got[300].item() == pytest.approx((x * grad)[300].item())
    assert found.expected[300].item() == pytest.approx(2 * (x * grad)[300].item(), rel=1e-4)


def test_a_wrong_tangent_is_located_and_its_true_value_given():
    class WrongJvp(WrongPastTheEnd):
        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.slope = 2 * inputs[0]

        jvp = staticmethod(lambda ctx, tangent: tangent * ctx.slope.clamp(min=0))

    example = example_of(WrongJvp, torch.randn(9), only="forward mode")
    x, tangent, found = example.inputs["x"], example.inputs["d_x"], example.mismatch
    assert len(x) == 1 and found.got.item() == 0
    assert found.expected.item() == pytest.approx(2 * (x * tangent).item(), rel=1e-4)


def test_a_kernels_wrong_element_leads_to_its_thread_and_line():
    @op(outputs=lambda x: torch.zeros_like(x))
    @cuda.jit
    def differences(x, out):
        i = cuda.grid(1)
        if 0 < i < x.size:
            out[i] = x[i] - x[max(i - 1, 1)]

    x = torch.tensor([0.31234, 0.72345, 0.1, 0.9, 0.5])
    report = check(differences, x, reference=lambda x: x.diff(prepend=x[:1]), only="reference")
    lines = str(report["reference"].counterexample).splitlines()
    assert lines[:2] == [
        "In the output, 1 of 2 elements differ; at [1], got 0 and expected 0.4.",
        "Input: x = [0.3, 0.7].",
    ]
    assert "thread 1 of block 0, after reading x[1] = 0.7" in lines[2] and "out[i] = x[i] -" in lines[-1]
    assert ".stepper()" in str(report) and report.stepper() is not None
    with pytest.raises(ValueError, match="No failure"):
        check(torch.sin, x, reference=torch.cos, only="reference").stepper()


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool, torch.complex64])
def test_the_picture_frames_the_wrong_elements_near_the_first(dtype):
    expected = torch.zeros(3, 40, 50, dtype=dtype)
    got = expected.clone()
    got[1, 20, 30:32] = got[2, 0, 0] = 1
    html = Counterexample(compare(got, expected, margin=0).mismatch, {"<b>": expected})._repr_html_()
    assert html.count("solid #e53935") == 2 and "got[1, 20]" in html and ">30<" in html
    assert "<b>" not in html and html.count("<td") < 200
