"""The private names of numba behind `emulate_gpu` and `peak_bytes`. The stub driver pins the launcher's."""

from contextlib import ExitStack
from unittest import mock

import numba
import numpy as np

from labkit.base.numba_internals import driver
from labkit.base.numba_internals.allocator import allocates


def test_every_name_that_emulation_replaces_is_one_of_numbas():
    with mock.patch.object(driver, "patch", mock.MagicMock()) as patch, ExitStack() as undo:
        driver.replace_driver(undo, mock.Mock(), print, print)
    replaced = [(call.args[0], name) for call in patch.multiple.call_args_list for name in call.kwargs]
    # numba makes these on first use, in `__getattr__`.
    late = {"lst", "cuProfilerStart", "cuProfilerStop"}
    assert {name for owner, name in replaced if name not in dir(owner)} - {"create"} <= late
    assert len(replaced) > 20


def test_compiled_code_is_seen_to_allocate():
    allocate = numba.njit(lambda: np.empty(8))
    allocate()
    assert allocates(allocate) and not allocates(lambda: np.empty(8))
