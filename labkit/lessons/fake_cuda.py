"""Asking CUDA's autocast which dtypes it would choose, on a machine with no GPU."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from labkit.base import torch_internals as internals


@contextmanager
def fake_cuda_autocast() -> Iterator[None]:
    """Tensors made inside have a shape, a dtype and any device, but no data. CUDA's autocast is on."""
    # torch.autocast("cuda") would find no GPU and turn itself off.
    before = torch.is_autocast_enabled("cuda")
    torch.set_autocast_enabled("cuda", True)
    try:
        with internals.FakeTensorMode():
            yield
    finally:
        torch.set_autocast_enabled("cuda", before)
        torch.clear_autocast_cache()
