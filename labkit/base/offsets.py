"""The rules for offsets: segment b of a flat tensor is `values[offsets[b]:offsets[b + 1]]`."""

import torch
from torch import Tensor

from labkit.base.torch_internals import is_wrapped

# Up to this length, a list is checked sooner than an array.
_SHORT = 128
_PER_ROW_IDS = "For per-row ids, use offsets_from(batch_index)."


def require_integer_vector(name: str, vector: object) -> None:
    """Raise unless `vector` is a 1-D int32 or int64 tensor. Reads no data."""
    if not isinstance(vector, Tensor):
        raise TypeError(
            f"{name} must be a tensor, but got {type(vector).__name__}. Use torch.tensor({name})."
        )
    if vector.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"{name} must be int32 or int64, but got {vector.dtype}. Use {name}.long().")
    if vector.dim() != 1:
        raise ValueError(f"{name} must be 1-D, but has shape {tuple(vector.shape)}.")


def require_offsets_form(offsets: Tensor) -> None:
    """Raise unless `offsets` is a 1-D int32 or int64 tensor with at least one element. Reads no data."""
    require_integer_vector("offsets", offsets)
    if offsets.shape[0] == 0:
        raise ValueError(
            "offsets must have B + 1 elements for B segments, but is empty. For B = 0, pass [0]."
        )


def require_offsets(offsets: Tensor, total: int, values_name: str = "values") -> None:
    """Raise unless `offsets` starts at 0, never falls and ends at `total`. Syncs a GPU once."""
    if offsets.shape[0] <= _SHORT and not is_wrapped(offsets):
        edges = offsets.tolist()
        if edges[0] == 0 and edges[-1] == total and edges == sorted(edges):
            return
    try:
        host = offsets.cpu().numpy()
    except RuntimeError:
        # Inside torch.func.grad no tensor lends its memory to NumPy.
        host = offsets.cpu()  # type: ignore[assignment]
    if host[0] != 0:
        raise ValueError(
            f"offsets must start at 0, but offsets[0] is {int(host[0])}. "
            "For segment lengths, use offsets_from_lengths(lengths)."
        )
    falls = host[1:] < host[:-1]
    if falls.any():
        at = falls.tolist().index(True) + 1
        raise ValueError(
            f"offsets must never fall, but offsets[{at}] is {int(host[at])} after {int(host[at - 1])}. "
            "For segment lengths, use offsets_from_lengths(lengths)."
        )
    if host[-1] != total:
        raise ValueError(
            f"offsets must end at len({values_name}) = {total}, but offsets[-1] is {int(host[-1])}. "
            + _PER_ROW_IDS
        )
