"""The launch path against `driver.c`, in a process that `../test_gpu.py` starts with it as libcuda.

The driver runs nothing. These tests show that kernels compile and reach it with the right arguments. They are
no evidence of a GPU's results or speed.
"""

import ctypes
from types import SimpleNamespace

import pytest
import torch


class Seen(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_int64) for name in ("launches", "device", "words_wanted")),
        ("words", ctypes.c_int64 * 64),
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_int64),
        ("waited_at", ctypes.c_int64),
    ]


@pytest.fixture
def seen(monkeypatch):
    """What the driver was last given. torch's current stream on device n has the handle 7000 + n."""
    monkeypatch.setattr(torch.cuda, "current_stream", lambda index: SimpleNamespace(cuda_stream=7000 + index))
    seen = Seen.in_dll(ctypes.CDLL("libcuda.so.1"), "seen")
    seen.launches = seen.waited_at = seen.words_wanted = 0
    return seen
