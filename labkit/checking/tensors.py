"""Small helpers for the flat lists of tensors that an audit passes around."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from labkit.base.comparing import TOLERANCES

Tensors = Sequence[Tensor]
TensorFunction = Callable[..., Tensors]


def seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def copies(tensors: Tensors) -> list[Tensor]:
    return [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in tensors]


def replaced(tensors: Tensors, changes: Mapping[int, Tensor]) -> list[Tensor]:
    return [changes.get(index, tensor) for index, tensor in enumerate(tensors)]


def cast(tensors: Tensors, dtype: torch.dtype) -> list[Tensor]:
    return [tensor.to(dtype) if tensor.is_floating_point() else tensor for tensor in tensors]


def map_buffer(function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Apply an elementwise function, but keep the strides and the buffer: a fault may depend on them."""
    buffer = tensor.new_empty(0).set_(tensor.untyped_storage())
    return function(buffer).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def same_shapes(first: Tensors, second: Tensors) -> bool:
    return [tensor.shape for tensor in first] == [tensor.shape for tensor in second]


def coarsest(tensors: Iterable[Tensor]) -> torch.dtype:
    dtypes = [tensor.dtype for tensor in tensors if tensor.dtype in TOLERANCES]
    return max(dtypes, key=TOLERANCES.__getitem__, default=torch.float64)


def as_float64(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().double()


def finite_part(tensor: Tensor) -> Tensor:
    return as_float64(tensor).nan_to_num(0.0, 0.0, 0.0)


def typical_size(tensors: Tensors) -> float:
    """The mean magnitude of the floating tensor in which that is largest."""
    floats = [tensor for tensor in tensors if tensor.numel() and tensor.is_floating_point()]
    return max((float(finite_part(tensor).abs().mean()) for tensor in floats), default=0.0)
