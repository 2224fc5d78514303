import pytest
import torch

from labkit.lessons.table_lookup import lookup_reference
from labkit.lessons.wirings import RAISES, RIGHT, TRANSFORMS, WRONG, survival

EAGER = {name: transform for name, transform in TRANSFORMS.items() if "compile" not in name}
COMPILED = {name: transform for name, transform in TRANSFORMS.items() if name not in EAGER}


def run(op, transforms, name="op"):
    generator = torch.Generator().manual_seed(0)
    tables, positions = torch.randn(3, 5, generator=generator), torch.rand(3, 8, generator=generator)
    return survival({name: op}, lookup_reference, tables, positions, transforms)


def transforms_with(outcome, result):
    return {name for name, row in result.outcomes.items() if row["op"] == outcome}


def by_hat_functions(table, x):
    distance = x.clamp(0, 1)[:, None] * (len(table) - 1) - torch.arange(len(table))
    return (1 - distance.abs()).relu() @ table


def with_half_the_gradient(table, x):
    values = lookup_reference(table, x)
    return (values + values.detach()) / 2


@pytest.mark.parametrize("transforms", [EAGER, pytest.param(COMPILED, marks=pytest.mark.slow)])
def test_outcomes_are_judged_by_value(transforms):
    assert transforms_with(RIGHT, run(by_hat_functions, transforms)) == set(transforms)
    wrong = transforms_with(WRONG, run(with_half_the_gradient, transforms))
    assert wrong == set(transforms) - {"vmap", "vmap(vmap)"}


def test_an_error_is_kept():
    result = run(lambda table, x: lookup_reference(table, x) + 0 * x[0].item(), EAGER)
    assert transforms_with(RAISES, result) == {name for name in EAGER if "vmap" in name}
    assert ".item()" in str(result.errors["vmap"]["op"])


def test_names_stay_text():
    result = run(lookup_reference, {"<i>": EAGER["vmap"]}, name="<b>")
    assert repr(result).split() == ["<b>", "<i>", RIGHT]
    assert "&lt;b&gt;" in result._repr_html_() and "<i>" not in result._repr_html_()


def test_unbatched_inputs_are_refused():
    with pytest.raises(ValueError, match=r"must be \(B, K\)"):
        survival({}, lookup_reference, torch.zeros(5), torch.zeros(8))
