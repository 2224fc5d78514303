import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from numba import njit

from labkit.base.stored import bits
from labkit_kernels.storage import narrow, widen


def convert(stored, wide, values, narrowed):
    for i in range(len(stored)):
        wide[i] = widen(stored[i])
    for i in range(len(values)):
        narrowed[i] = narrow(values[i], narrowed)


def assert_conversions_match_torch(function, step=1):
    for dtype in (torch.float16, torch.bfloat16):
        stored = torch.arange(-(2**15), 2**15, step).short().view(dtype)
        # Every 16-bit value, every tie between two of them, and the float32 values next to each tie.
        ties = (stored.double() + (stored.view(torch.int16) + 1).view(dtype).double()).div(2).float()
        extremes = torch.tensor([65519.9, 65520, 1e38, 3.4e38, 1e-45])
        values = torch.cat(
            [stored.float(), ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), extremes]
        )
        wide, narrowed = torch.empty(len(stored)), torch.empty(len(values), dtype=dtype)
        with np.errstate(all="ignore"):
            function(bits(stored).numpy(), wide.numpy(), values.numpy(), bits(narrowed).numpy())
        torch.testing.assert_close(
            (wide, narrowed), (stored.float(), values.to(dtype)), rtol=0, atol=0, equal_nan=True
        )


def test_compiled_conversions_are_exact():
    assert_conversions_match_torch(njit(convert))


def test_python_conversions_are_exact():
    assert_conversions_match_torch(convert, step=17)


@pytest.mark.slow
def test_a_cpu_with_no_optional_instructions(tmp_path):
    script = (
        "from tests.kernels.test_storage import *; from tests.ops.test_encode import *\n"
        "test_compiled_conversions_are_exact()\n"
        "args = inputs('cpu', torch.float32, n=300)\n"
        "assert_all_close([ops.encode(*args[:4], args[4].half())], expected_gradients(args)[:1], 1e-3)"
    )
    generic = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": str(tmp_path)}
    paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], env=os.environ | generic | paths, check=True)
