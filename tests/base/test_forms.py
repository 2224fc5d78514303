"""The shorter ways through numba's compiler, against numba's own."""

import operator

import numba
import numpy as np
import pytest
from numba.core.compiler import run_frontend
from numba.core.ssa import reconstruct_ssa

from labkit.base.numba_internals.forms import plain_form
from labkit.base.numba_internals.njit import Pipeline


def tangled(x, out, n):
    total, other = 0.0, 1.0
    for i in range(n):
        if x[i, -1] < 0:
            continue
        k = 0
        while k < i:
            total, other = other, total + x[i, np.uint8(k % 2)]
            if total > 9:
                last = k
                break
            k += 1
        out[-1 - i] = n = n // 2
    if total > 9:
        out[0] = last
    return total - other**2


def with_a_closure(x, out, n):
    def double(y):
        return 2 * y

    for i in range(n):
        out[i] = double(x[i, 0])


@pytest.mark.parametrize("function", [tangled, with_a_closure])
def test_the_form_is_numbas_own_ssa(function):
    def statements(form):
        return [sorted(map(str, block.body)) for _, block in sorted(form.blocks.items())]

    ours, numbas = plain_form(function), reconstruct_ssa(run_frontend(function, inline_closures=True))
    if function is tangled:
        assert statements(ours) == statements(numbas)
    else:  # Inlining numbers its variables afresh each time.
        assert list(map(len, statements(ours))) == list(map(len, statements(numbas)))


def test_the_pipeline_gives_what_python_does():
    x, found, expected = np.random.default_rng(0).normal(2, 2, (9, 6))[:, ::2], np.zeros(9), np.zeros(9)
    assert numba.njit(tangled, pipeline_class=Pipeline)(x, found, 9) == tangled(x, expected, 9)
    assert found.any() and (found == expected).all()


def test_the_pipeline_checks_bounds_if_asked():
    with pytest.raises(IndexError):
        numba.njit(lambda x: x[3], pipeline_class=Pipeline, boundscheck=True)(np.zeros(4)[:3])


def test_an_operator_still_compiles_after_it_gains_an_overload():
    assert numba.njit(lambda x: -x, pipeline_class=Pipeline)(2.0) == -2
    numba.extending.overload(operator.neg)(lambda x: None)
    assert numba.njit(lambda x: -x, pipeline_class=Pipeline)(3.0) == -3
