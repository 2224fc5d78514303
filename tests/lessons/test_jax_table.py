"""Lesson 5 has a table of PyTorch and JAX equivalents that the notebook does not run. This runs it."""

import re
from pathlib import Path

import nbformat
import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

import labkit

pytestmark = pytest.mark.slow
ROWS, CHUNK = 500, 30
DATA = np.random.default_rng(0).normal(size=(ROWS, 4)).astype(np.float32)


@pytest.fixture(scope="module")
def jax():
    return pytest.importorskip("jax")


@pytest.fixture(scope="module")
def table():
    notebook = nbformat.read(Path(__file__).parents[2] / "notebooks" / "05_chunking.ipynb", as_version=4)
    (text,) = [cell.source for cell in notebook.cells if "## The same in JAX" in cell.source]
    lines = re.findall(r"\| `([^`]+)` \| `([^`]+)` \|$", text, re.MULTILINE)
    assert len(lines) == 4
    return lines


def evaluate(code, library, data, **names):
    """The result of a table entry, and the shapes that its function saw."""
    seen = set()

    def density(rows):
        seen.add(tuple(rows.shape))
        return library.exp(-((rows[..., None, :] - data) ** 2).sum(-1)).mean(-1)

    return eval(code, {"X": data, "n": CHUNK, "f": density, "apply": density, **names}), seen


def test_both_columns_give_the_densities_and_see_the_same_shapes(jax, table):
    expected = np.exp(-cdist(DATA, DATA, "sqeuclidean")).mean(1)
    row, blocks = {(4,)}, {(CHUNK, 4), (ROWS % CHUNK, 4)}
    for (torch_code, jax_code), shapes in zip(table, (row, row, blocks, row), strict=True):
        for result, seen in (
            evaluate(torch_code, torch, torch.from_numpy(DATA), vmap=torch.vmap, labkit=labkit),
            evaluate(jax_code, jax.numpy, jax.numpy.asarray(DATA), jax=jax, jnp=jax.numpy),
        ):
            np.testing.assert_allclose(np.asarray(result), expected, rtol=1e-4)
            assert seen == shapes


def test_only_the_checkpointed_jax_line_bounds_backward(jax, table):
    def temporary_bytes(code):
        gradient = jax.grad(lambda data: evaluate(code, jax.numpy, data, jax=jax)[0].sum())
        return jax.jit(gradient).lower(DATA).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(table[3][1]) < ROWS * ROWS * 4 < temporary_bytes(table[1][1])
