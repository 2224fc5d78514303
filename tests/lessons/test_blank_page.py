"""The blank page promises that only its first two steps know the kernel's arguments."""

import sys
from pathlib import Path

import nbformat
import pytest

from tests.lessons.without_jupyter import run_cells

PAGE = Path(__file__).parents[2] / "notebooks" / "blank_page.ipynb"

# A matrix, labels and a number in; two outputs of different types; a grid of its own.
OTHER = {
    "kernel": """
@cuda.jit
def kernel(table, labels, scale, picked, even):
    row = cuda.blockIdx.x
    picked[row] = scale * table[row, labels[row]]
    even[row] = labels[row] % 2 == 0

def outputs(table, labels, scale):
    return table.new_empty(len(table)), torch.empty_like(labels, dtype=torch.bool)

grid = lambda table, labels, scale: (len(table), 1)
""",
    "reference": """
def reference(table, labels, scale):
    return scale * table.gather(1, labels[:, None])[:, 0], labels % 2 == 0

def make_inputs(n):
    return torch.randn(n, 3), torch.randint(3, (n,)), 0.5
""",
}


@pytest.mark.slow
def test_it_runs_with_a_kernel_of_other_arguments(briefly):
    cells = [cell for cell in nbformat.read(PAGE, as_version=4).cells if cell.cell_type == "code"]
    sources = [OTHER.get(cell.metadata.get("tags", [None])[0], cell.source) for cell in cells]
    run_cells([source.replace("labkit.check(", "report = labkit.check(") for source in sources], "other_page")
    page = sys.modules.pop("other_page")
    assert len(page.example) == 3 and not page.report.failures, page.report
    assert [row["status"] for row in page.race.wait().results] == ["ok", "ok"]
