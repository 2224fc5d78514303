"""The same shape in other memory layouts."""

from collections.abc import Iterator

import torch
from torch import Tensor


def strided_views(tensor: Tensor) -> Iterator[Tensor]:
    """Transposed, gapped and offset views that hold `tensor`'s values, then one with a stride of 0.

    Each lies in a buffer that is at least as large as `tensor` and holds only its values,
    so a kernel that ignores strides gets wrong answers without reading outside the buffer.
    """
    if tensor.ndim == 0 or tensor.numel() < 2:
        return
    tensor = tensor.detach()
    backwards = list(reversed(range(tensor.ndim)))
    transposed = tensor.permute(backwards).contiguous().permute(backwards)
    if not transposed.is_contiguous():
        yield transposed
    decoy = tensor.flatten().roll(1).view(tensor.shape)
    yield torch.stack([tensor, decoy], dim=-1)[..., 0]
    yield torch.cat([decoy, tensor], dim=-1)[..., tensor.shape[-1] :]
    if len(tensor) > 1:
        yield tensor.clone()[:1].expand(tensor.shape)


def one_value_expanded(tensor: Tensor) -> Tensor:
    """What `.sum()` sends backward: one element, with every stride 0."""
    return tensor.detach().clone().as_strided(tensor.shape, [0] * tensor.ndim)
