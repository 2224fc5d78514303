from pathlib import Path

import nbformat
import numpy as np
import pytest
import torch

from labkit.lessons import table_lookup
from labkit.lessons.table_lookup import UnbatchedLookup, lookup_reference
from labkit.lessons.task import source_of

LESSON = Path(__file__).parents[2] / "notebooks" / "01_kernel_to_function.ipynb"


@pytest.mark.parametrize("function", [lookup_reference, UnbatchedLookup.apply])
@pytest.mark.parametrize(("size", "count"), [(2, 0), (2, 1), (7, 301)])
def test_it_is_numpys_interpolation(function, size, count):
    random = np.random.default_rng(0)
    table = random.normal(size=size)
    x = np.append(random.uniform(-0.3, 1.3, count), [0, 1, np.inf, -np.inf, np.nan] if count else [])
    # On a GPU, max(NaN, 0) is 0, so the kernel reads the first entry there. torch keeps the NaN.
    clamped = x if function is lookup_reference else np.fmax(x, 0)
    expected = np.interp(clamped, np.linspace(0, 1, size), table)
    np.testing.assert_allclose(function(torch.tensor(table), torch.tensor(x)), expected, atol=1e-12)


def test_its_gradients_match_finite_differences():
    table = torch.tensor([0.0, 3, 1, 2], dtype=torch.float64, requires_grad=True)
    x = torch.tensor([-0.2, 0.1, 0.2, 0.5, 0.9, 1.3], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(UnbatchedLookup.apply, (table, x))


@pytest.mark.parametrize(
    "name", ["lookup_reference", "locate", "lookup_kernel", "backward_kernel", "blocks_for", "lookup_forward"]
)
def test_it_is_the_code_that_lesson_1_shows(name):
    cells = nbformat.read(LESSON, as_version=4).cells
    assert any(source_of(getattr(table_lookup, name)).strip() in cell.source for cell in cells)
