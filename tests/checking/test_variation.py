"""The samples that `check` invents are distinct and stay valid."""

import pytest
import torch

from labkit.checking.subject import Subject
from labkit.checking.value_checks import call


def samples_for(fn, *args):
    subject = Subject(fn, args, None, (), None, "eager")
    call(subject)
    return [torch.stack(column) for column in zip(*subject.samples, strict=True)]


@pytest.mark.parametrize("seed", range(5))
def test_samples_differ_and_keep_order_sign_and_range(seed):
    torch.manual_seed(seed)
    given = (
        torch.randn(3, 8).sort().values,
        torch.rand(20) + 1e-3,
        torch.randint(2, 6, (20,)),
        torch.tensor([0, 0, 1, 1, 1, 2, 4, 4]),
        torch.tensor([0, 1, 1, 20]),
    )
    # The function validates nothing, so it cannot be what keeps the rows valid.
    knots, positives, labels, batch_index, boundaries = samples_for(lambda *args: args[0].sum(), *given)
    assert (knots.diff() > 0).all()
    assert given[1].min() <= positives.min() and positives.max() <= given[1].max()
    assert torch.isin(labels, given[2]).all()
    assert (batch_index.diff() >= 0).all() and (batch_index[:, -1] == 4).all()
    assert (boundaries == given[4]).all()
    for samples in (knots, positives, labels):
        assert len(samples.unique(dim=0)) == len(samples)


def test_a_bold_variation_gives_way_to_one_that_the_function_accepts():
    def needs_a_triangle(matrix):
        if matrix.tril(-1).any():
            raise ValueError("matrix must be upper triangular")
        return matrix.sum()

    torch.manual_seed(0)
    (matrices,) = samples_for(needs_a_triangle, torch.randn(4, 4).triu())
    assert not matrices.tril(-1).any()
    assert len(matrices.unique(dim=0)) == len(matrices)
