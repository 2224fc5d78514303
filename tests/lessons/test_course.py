"""What the lessons promise as a course: short notebooks, links that work, and recipes that pass `check`."""

import re
import runpy
from pathlib import Path

import nbformat
import pytest
import torch

import labkit
from labkit.lessons.table_lookup import lookup_reference
from labkit.wiring import Op

FOLDER = Path(__file__).parents[2] / "notebooks"
LESSONS = sorted(FOLDER.glob("[0-9]*.ipynb"))

each_lesson = pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)


def cells_of(path):
    return nbformat.read(path, as_version=4).cells


@each_lesson
def test_a_lesson_is_short(path):
    assert len(cells_of(path)) <= 36


@each_lesson
def test_its_links_lead_to_notebooks(path):
    targets = re.findall(r"\]\(([^)#]+\.ipynb)", "\n".join(cell.source for cell in cells_of(path)))
    assert [target for target in targets if not (FOLDER / target).exists()] == []


def table_and_positions():
    return torch.randn(6), 1.4 * torch.rand(11) - 0.2


def molecule():
    return (1.2 * torch.arange(7.0)[:, None] + 0.2 * torch.rand(7, 3),)


def energy_of_all_pairs(atoms):
    i, j = torch.tril_indices(len(atoms), len(atoms), -1)
    distances = (atoms[i] - atoms[j]).norm(dim=1)
    return 4 * (distances**-12 - distances**-6).sum(0, keepdim=True)


def with_positions(table, x):
    return [lookup_reference(table, x), x.clamp(0, 1)]


# Lesson 6 takes the same lookup through the whole audit.
_BRIEFLY = {"reference": lookup_reference, "only": ["values", "gradients"]}
RECIPES = {
    "00_tour": (table_and_positions, _BRIEFLY),
    "01_kernel_to_function": (table_and_positions, _BRIEFLY),
    "02_vmap_rules": (table_and_positions, {"reference": with_positions, "compile": "aot_eager"}),
    "04_ragged": (molecule, {"reference": energy_of_all_pairs}),
    "06_autocast": (table_and_positions, {"reference": lookup_reference}),
    "08_cooperating_threads": (
        lambda: (torch.randn(9), torch.tensor([0, 3, 3, 9])),
        {"reference": labkit.ragged_vmap(lambda segment: segment.softmax(0), ragged_output=True)},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("lesson", RECIPES)
def test_the_op_that_a_lesson_recommends_passes_check(lesson, tmp_path):
    """The cells tagged "recipe" hold the op and what it needs."""
    cells = cells_of(FOLDER / f"{lesson}.ipynb")
    source = "\n".join(cell.source for cell in cells if "recipe" in cell.metadata.get("tags", ()))
    (script := tmp_path / "recipe.py").write_text(source, "utf-8")
    (op,) = [value for value in runpy.run_path(str(script)).values() if isinstance(value, Op)]
    make_example, options = RECIPES[lesson]
    torch.manual_seed(0)
    report = labkit.check(op, *make_example(), **options)
    assert [row for row in report if row.status in ("fail", "unsupported")] == [], report
