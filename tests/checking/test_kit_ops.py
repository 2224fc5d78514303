"""The kit's own ops raise no alarm."""

import pytest
import torch
from torch import rand, randint, randn

import labkit

ARGUMENTS = {
    "encode": lambda: (
        rand(7, 3) * 2 - 1,
        randn(2, 4),
        rand(2, 3) + 0.5,
        0.1 * randn(2, 3),
        randn(2, 2, 4, 5, 6),
    ),
    "piecewise": lambda: (randn(7) + 2, randint(3, (7,)), (rand(3, 6) + 0.1).cumsum(1), randn(3, 6)),
    "segment_reduce": lambda: (randn(7, 2), torch.tensor([0, 1, 1, 3, 7])),
    "pair_energy": lambda: (
        torch.arange(7.0)[:, None] * 0.7 + 0.2 * rand(7, 3),
        torch.tensor([0, 1, 1, 3, 7]),
    ),
    "sample_rays": lambda: (rand(5, 3) - 2, rand(5, 3) + 1, -torch.ones(3), torch.ones(3), 0.3),
}
CASES = [
    ("encode", ()),
    ("piecewise", ()),
    *(("segment_reduce", (reduce,)) for reduce in ("sum", "mean", "max")),
    ("pair_energy", ()),
]


def audit(name, extra=(), **options):
    torch.manual_seed(0)
    report = labkit.check(getattr(labkit.ops, name), *ARGUMENTS[name](), *extra, **options)
    assert report.ok, report
    return report


@pytest.mark.slow
@pytest.mark.parametrize(("name", "extra"), CASES)
def test_every_check_passes(name, extra):
    # Generated derivatives take long to compile, and the ops' own tests hold them to references.
    skip = ["reference", "forward mode", "second order"]
    # So do the CUDA sources, which tests/kernels traces. One op stands for all.
    skip += ["threads", "backward threads", "tuned kernel"] * (name != "piecewise")
    report = audit(name, extra, skip=skip, fixed=["scales", "translations"] * (name == "encode"))
    assert {finding.status for finding in report} == {"pass"}, report


@pytest.mark.slow
def test_the_refusals_of_sample_rays_are_recognised():
    report = audit("sample_rays", only=["in_dims", "backward"])
    assert report["in_dims"].status == report["backward"].status == "unsupported"
