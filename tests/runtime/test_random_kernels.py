"""Random kernels give the same bits and errors, widened and thread by thread.

These are a few small ones. `python -m tests.runtime.random_kernels 0 100` tries more.
"""

import pytest

from tests.runtime.random_kernels.comparing import disagreement, kernel_of, shrunk
from tests.runtime.random_kernels.writing import INPUTS, OUTPUTS, Statement, Writer

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("seed", "threads"), [(114, (64,)), (33, (33,)), (219, (16, 3)), (175, (7, 4, 3)), (321, (4, 4, 4))]
)
def test_they_agree(seed, threads):
    assert disagreement(kernel_of(Writer(seed).module()), threads, seed) == ""


def test_a_difference_is_found_and_shrunk():
    """A warp's lanes run in step, so they lose the updates that threads in turn would keep."""
    race = Statement("totals[0, 0] += 1")
    module = [Statement(f"@cuda.jit\ndef kernel({INPUTS}, {OUTPUTS}):", [Statement("if n > 0:", [race])])]
    (kernel,) = shrunk(
        module, lambda smaller: disagreement(kernel_of(smaller), (32,), 0).startswith("values")
    )
    assert kernel.body == [race]
