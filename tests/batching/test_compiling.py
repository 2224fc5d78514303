"""Under torch.compile, each helper compiles or says why it cannot."""

import pytest
import torch
from torch.testing import assert_close

import labkit

pytestmark = pytest.mark.slow
OFFSETS = torch.tensor([0, 1, 4])


def pick(label, x):
    return labkit.switch(label, [torch.sin, torch.cos], x)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x: torch.vmap(pick)((x > 0).long(), x), "labkit.switch cannot be part of one graph"),
        (lambda x: labkit.chunked_vmap(torch.sin, chunk_size=3)(x), "labkit.chunked_vmap cannot be part"),
        (lambda x: labkit.ragged_vmap(torch.sum)(x, OFFSETS), "offsets decide the shapes"),
        (lambda x: x * labkit.batch_index_from(OFFSETS), "offsets decide the shapes"),
    ],
)
def test_it_runs_between_graphs_and_fullgraph_hears_why(fn, reason):
    x = torch.randn(4)
    with pytest.raises(RuntimeError, match=reason):
        torch.compile(fn, backend="eager", fullgraph=True)(x)
    assert_close(torch.compile(fn, backend="eager")(x), fn(x))


@pytest.mark.parametrize("fn", [lambda x: labkit.map_blocks(torch.sin, x, 3), lambda x: pick(1, x)])
def test_it_compiles_whole(fn):
    x = torch.randn(4)
    assert_close(torch.compile(fn, backend="eager", fullgraph=True)(x), fn(x))
