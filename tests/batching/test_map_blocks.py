"""`map_blocks` gives what one call on all rows gives."""

import pytest
import torch
from torch.testing import assert_close

from labkit import map_blocks


@pytest.mark.parametrize(
    ("rows", "block_size", "blocks"), [(7, 3, [3, 3, 1]), (6, 3, [3, 3]), (2, 10**20, [2]), (0, 3, [0])]
)
def test_blocks_against_all_rows(rows, block_size, blocks):
    x = torch.randn(rows, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).requires_grad_()
    seen = []

    def fn(block):
        seen.append(len(block))
        return {"density": (block @ x.T).exp().sum(1), "positive": (block > 0,)}

    got = map_blocks(fn, x, block_size)
    assert seen == blocks
    expected = fn(x)
    assert_close(got, expected)
    assert_close(*(torch.autograd.grad(result["density"].sum(), x) for result in (got, expected)))


def test_a_block_may_return_any_number_of_rows():
    assert map_blocks(lambda block: block[block % 2 == 0], torch.arange(7), 3).tolist() == [0, 2, 4, 6]


def test_inside_vmap():
    x = torch.arange(14.0).view(2, 7)
    assert_close(torch.vmap(lambda row: map_blocks(torch.sin, row, 3))(x), x.sin())


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((torch.sin, torch.ones(3), 0), ValueError, "block_size must be at least 1"),
        ((torch.sin, torch.ones(3), True), TypeError, "whole number"),
        ((torch.sin, [1.0], 1), TypeError, "x must be a tensor"),
        ((torch.sin, torch.ones(()), 1), ValueError, "0-d"),
        ((None, torch.ones(3), 1), TypeError, "fn must be a function"),
        ((torch.sum, torch.ones(3), 2), ValueError, r"result\[None\]"),
        ((len, torch.ones(3), 2), TypeError, "must return tensors"),
        ((lambda b: b @ b.T, torch.ones(3, 1), 2), ValueError, "block 0 returned.*block 1 returned"),
    ],
)
def test_bad_arguments(args, error, message):
    with pytest.raises(error, match=message):
        map_blocks(*args)
