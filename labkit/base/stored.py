"""Tensors in the forms that `labkit_kernels.storage` reads."""

import torch
from torch import Tensor

# The integer types that stand for stored values and pairs of them.
_VALUE_TYPES = {torch.float16: torch.uint16, torch.bfloat16: torch.int16}
_PAIR_TYPES = {
    torch.float16: torch.uint32,
    torch.bfloat16: torch.int32,
    torch.float32: torch.uint64,
    torch.float64: torch.complex128,
}


def bits(tensor: Tensor) -> Tensor:
    return tensor.view(_VALUE_TYPES[tensor.dtype]) if tensor.dtype in _VALUE_TYPES else tensor


def channel_pairs(grids: Tensor, storage: torch.dtype) -> Tensor:
    """`(..., C, D, H, W)` copied to `(..., D, H, W, C/2)` words of two channels each."""
    last = grids.movedim(-4, -1)
    return last.new_empty(last.shape, dtype=storage).copy_(last).view(_PAIR_TYPES[storage])
