"""Offsets, lengths, batch indices and jagged tensors, against plain Python."""

from itertools import accumulate

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import tensor
from torch.testing import assert_close

from labkit import batch_index_from, from_jagged, lengths_from, offsets_from, offsets_from_lengths, to_jagged
from labkit.base.offsets import require_offsets, require_offsets_form


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 4), max_size=8), st.sampled_from([torch.int32, torch.int64]))
@example([], torch.int64)
@example([0, 0], torch.int32)
@example([0, 2, 0, 0], torch.int64)
def test_all_descriptions_agree(sizes, dtype):
    lengths = tensor(sizes, dtype=torch.int64)
    offsets = tensor([0, *accumulate(sizes)])
    ids = tensor([b for b, size in enumerate(sizes) for _ in range(size)], dtype=torch.int64)
    assert_close(offsets_from_lengths(lengths.to(dtype)), offsets)
    assert_close(offsets_from(ids.to(dtype), len(sizes)), offsets)
    assert_close(lengths_from(offsets.to(dtype)), lengths)
    assert_close(batch_index_from(offsets.to(dtype)), ids)

    values = torch.arange(2.0 * len(ids)).view(len(ids), 2)
    jagged = to_jagged(values, offsets.to(dtype))
    assert jagged.shape[0] == len(sizes)
    if sizes:
        assert_close(jagged.unbind(), values.split(sizes))
    assert_close(from_jagged(jagged), (values, offsets))


def test_count_defaults_to_the_last_id():
    assert offsets_from(tensor([1, 1, 3])).tolist() == [0, 0, 2, 2, 3]
    assert offsets_from(tensor([], dtype=torch.int64)).tolist() == [0]


def test_jagged_round_trip_is_differentiable():
    values = torch.ones(3, 2, requires_grad=True)
    back, _ = from_jagged(to_jagged(values, tensor([0, 1, 3])) * 3)
    back.sum().backward()
    assert_close(values.grad, torch.full((3, 2), 3.0))


def test_holes_are_left_out():
    values = torch.arange(9.0).requires_grad_()
    jagged = torch.nested.nested_tensor_from_jagged(values, tensor([1, 4, 6, 9, 9]), tensor([2, 0, 3, 0]))
    packed, offsets = from_jagged(jagged)
    assert (packed.tolist(), offsets.tolist()) == ([1, 2, 6, 7, 8], [0, 2, 2, 5, 5])
    packed.sum().backward()
    assert values.grad.tolist() == [0, 1, 1, 0, 0, 0, 1, 1, 1]


def test_rows_outside_the_offsets_are_left_out():
    packed, offsets = from_jagged(
        torch.nested.nested_tensor_from_jagged(torch.arange(6.0), tensor([1, 2, 4]))
    )
    assert (packed.tolist(), offsets.tolist()) == ([1, 2, 3], [0, 1, 3])


def test_offsets_are_checked_inside_grad_too():
    with pytest.raises(ValueError, match=r"offsets\[2\] is 1 after 2"):
        torch.func.grad(lambda x: require_offsets(tensor([0, 2, 1]), 1))(tensor(1.0))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: require_offsets(tensor([1, 3]), 3), ValueError, r"start at 0, but offsets\[0\] is 1"),
        (lambda: require_offsets(tensor([0, 7]), 6, "positions"), ValueError, r"len\(positions\) = 6.* is 7"),
        (lambda: require_offsets_form([0, 1]), TypeError, "must be a tensor"),
        (lambda: require_offsets_form(tensor([0.0])), TypeError, "int32 or int64"),
        (lambda: require_offsets_form(tensor([[0]])), ValueError, "1-D"),
        (lambda: require_offsets_form(tensor([0])[:0]), ValueError, "is empty"),
        (lambda: offsets_from(tensor([0, 2, 1])), ValueError, r"sorted, but batch_index\[2\] is 1 after 2"),
        (lambda: offsets_from(tensor([-1, 0])), ValueError, "negative"),
        (lambda: offsets_from(tensor([0, 2]), 2), ValueError, "count must be above"),
        (lambda: offsets_from(tensor([0]), 1.5), TypeError, "whole number"),
        (lambda: offsets_from_lengths(tensor([1, -2])), ValueError, r"lengths\[1\] is -2"),
        (lambda: lengths_from(tensor([0, 3, 2])), ValueError, "never fall"),
        (lambda: batch_index_from(tensor([2, 3])), ValueError, "start at 0"),
        (lambda: to_jagged(torch.ones(2), tensor([0, 3])), ValueError, "end at"),
        (lambda: from_jagged(torch.ones(2)), TypeError, "layout=torch.jagged"),
        (
            lambda: from_jagged(to_jagged(torch.ones(2, 3), tensor([0, 2])).transpose(1, 2)),
            ValueError,
            "axis 1",
        ),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
