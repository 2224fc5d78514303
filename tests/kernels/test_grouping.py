import numpy as np
import pytest

from labkit_kernels.grouping_cpu import group_rows


@pytest.mark.parametrize("label_count", [1, 3, 300])
@pytest.mark.parametrize("rows", [0, 1, 7, 1000])
def test_matches_a_stable_sort(rows, label_count):
    labels = np.random.default_rng(rows).integers(label_count, size=rows)
    order, inverse, counts = group_rows(labels, label_count)
    expected = labels.argsort(kind="stable")
    assert order.tolist() == expected.tolist()
    assert inverse.tolist() == expected.argsort().tolist()
    assert counts.tolist() == np.bincount(labels, minlength=label_count).tolist()


@pytest.mark.parametrize("bad", [-1, 3, 2**32, -(2**63)])
def test_refuses_a_label_out_of_range(bad):
    with pytest.raises(IndexError):
        group_rows(np.array([0, bad, 2]), 3)
