import math

import numpy as np
import pytest
import torch

from labkit.base.comparing import compare, identical
from labkit.measuring import peak_bytes

NAN, INF = math.nan, math.inf


def test_error_is_relative_in_norm_and_takes_little_memory():
    expected = torch.randn(2001, 1999).T
    result = (expected + 0.01 * torch.randn(expected.shape)).contiguous()
    wide, exact = result.double().numpy(), expected.double().numpy()
    assert compare(result, expected).error == pytest.approx(
        np.linalg.norm(wide - exact) / np.linalg.norm(exact)
    )
    assert peak_bytes(compare, result, expected) < expected.nbytes / 2


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_rounding_passes_and_a_wrong_value_does_not(dtype):
    exact = torch.randn(500, dtype=torch.float64)
    assert compare(exact.to(dtype), exact).ok
    assert not compare((exact * (1 + max(1e-3, 8 * torch.finfo(dtype).eps))).to(dtype), exact).ok
    assert compare((exact * 1.1).to(dtype), exact, tolerance=0.2).ok


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ((torch.ones(2), {"a": 3}), [np.ones(2), {"a": 3}]),
        (torch.tensor([NAN, -INF, 1]), torch.tensor([NAN, -INF, 1])),
        (torch.empty(0, 3), torch.empty(0, 3)),
        (torch.zeros(2), torch.zeros(2)),
        (torch.tensor([1j]), np.array([1j])),
        ((None, "text", True), (None, "text", True)),
    ],
)
def test_equal(result, expected):
    comparison = compare(result, expected)
    assert comparison.ok and comparison.error == 0


@pytest.mark.parametrize(
    ("result", "expected", "words"),
    [
        (torch.ones(2, 1), torch.ones(2), "shape [2, 1] instead of [2]"),
        ([torch.ones(1)], torch.ones(1), "instead of a single value"),
        ({"a": 1.0, "b": 2.0}, {"a": 1.0, "b": 3.0}, "result['b'] has relative error 0.33"),
        (torch.tensor([NAN, 1]), torch.ones(2), "NaN"),
        (torch.tensor([INF]), torch.tensor([-INF]), "infinity"),
        (torch.tensor([NAN, 2]), torch.tensor([NAN, 1]), "relative error 1,"),
        (torch.tensor([10**6 + 1]), torch.tensor([10**6]), "tolerance 0"),
        (torch.ones(1), torch.zeros(1), "relative error inf"),
        (None, torch.ones(1), "None instead of a Tensor"),
    ],
)
def test_different(result, expected, words):
    assert words in compare(result, expected).problem


def test_a_nan_in_one_piece_of_a_large_result_is_found():
    result = torch.ones(2**19 + 1)
    result[-1] = NAN
    assert "NaN" in compare(result, torch.ones_like(result)).problem


def test_dicts_pair_by_key_and_parts_take_the_names_given():
    one, two = torch.ones(2), torch.full((2,), 2.0)
    assert compare({"a": one, "b": two}, {"b": two, "a": one}).ok
    assert "['c']" in compare({"a": one, "c": two}, {"a": one, "b": two}).problem
    names = ["the result", "the gradient of x"]
    assert compare((one, one), (one, two), names=names).problem.startswith("the gradient of x has")


def test_a_margin_judges_each_element_alone():
    got, expected = torch.tensor([1e6, 1, 2e-6]), torch.tensor([1e6, 2, 0])
    assert compare(got, expected).ok
    comparison = compare(got, expected, margin=1e-5)
    assert comparison.problem == "the result has other values"
    assert comparison.detail == "1 of 3 elements differ; at [1], got 1 and expected 2"
    assert compare([got], [expected], margin=[torch.tensor([0, 1, 1e-5])]).ok
    assert not compare(torch.ones(1), torch.tensor([INF]), margin=0).ok
    assert not compare(torch.tensor(2**60 + 1), torch.tensor(2**60), margin=5).ok


def test_dtypes_matter_only_on_request_and_layouts_never():
    x = torch.eye(2)
    assert compare(x.to_sparse(), x.double()).ok
    assert "has dtype float32 instead of float64" in compare(x, x.double(), same_dtype=True).problem
    assert identical(x / 0, x / 0) and not identical(x, x[None])
