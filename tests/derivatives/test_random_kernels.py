"""Random kernels against torch's autograd in float64. `random_kernels.py` says how to run many more."""

import pytest

from tests.derivatives import random_kernels

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", range(1, 9))
def test_first_and_second_derivatives_as_plain_python(seed):
    random_kernels.check(seed)


def test_first_derivatives_compiled():
    random_kernels.check(1, compiled=True)
