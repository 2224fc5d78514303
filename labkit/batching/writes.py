"""Which memory a torch operation writes to."""

import functools
import re
from typing import Any

import torch
from torch import Tensor

from labkit.base import torch_internals as internals

_IN_PLACE = re.compile(r".*[^_]_|__setitem__|__i(add|sub|mul|\w*div|mod|pow|and|or|xor|[lr]shift)__")
_KEEP_VALUES = {"requires_grad_", "detach_", "squeeze_", "unsqueeze_", "t_", "transpose_", "share_memory_"}
# These update statistics or weights on the side, and no gradient flows through that.
UPDATE_ON_THE_SIDE = {"batch_norm", "instance_norm", "embedding", "embedding_bag"}


def tensors_among(*values: object) -> list[Tensor]:
    """The tensors in some arguments or results of a torch operation."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (tuple, list)):
            found += [item for item in value if isinstance(item, Tensor)]
    return found


@functools.cache
def _is_in_place(name: str) -> bool:
    name = name.partition(".")[0]  # torch.ops names an overload, as in "add_.Tensor"
    return bool(_IN_PLACE.fullmatch(name)) and name not in _KEEP_VALUES


def written_by(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments whose values a torch operation changes, going by torch's naming rules."""
    if _is_in_place(name) or kwargs.get("inplace"):
        return tensors_among(args[0] if args else next(iter(kwargs.values())))
    if name not in UPDATE_ON_THE_SIDE:
        return tensors_among(kwargs["out"]) if "out" in kwargs else []
    if kwargs.get("max_norm") is not None:
        return tensors_among(args[1])
    if kwargs.get("training") or kwargs.get("use_input_stats"):  # As torch.nn.functional passes them.
        return tensors_among(*args[1:3], kwargs.get("running_mean"), kwargs.get("running_var"))
    return tensors_among(*args[3:5]) if name.endswith("_norm") and len(args) > 5 and args[5] else []


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    with internals.torch_functions_paused():
        plain = torch.func.debug_unwrap(tensor)
        return plain.untyped_storage() if plain.layout == torch.strided else None


def address(tensor: Tensor) -> int:
    """Equal for all the views of one piece of memory, and 0 where there is none."""
    storage = storage_of(tensor)
    return 0 if storage is None else storage.data_ptr()


def version(tensor: Tensor) -> int | None:
    """Rises with every write, also one by code that cannot be watched, such as TorchScript."""
    with internals.torch_functions_paused():
        return internals.version_of(torch.func.debug_unwrap(tensor))


def may_overlap_itself(tensor: Tensor) -> bool:
    """Whether two elements may lie at one address, as after `expand` or `unfold`."""
    with internals.torch_functions_paused():
        plain, reach = torch.func.debug_unwrap(tensor), 0
        for stride, size in sorted(zip(plain.stride(), plain.shape, strict=True)):
            if size > 1 and stride <= reach:
                return True
            reach += stride * (size - 1)
    return False


def overlap(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors have an element in common."""
    if not address(first) or address(first) != address(second):
        return False
    with internals.torch_functions_paused(), internals.transforms_paused():
        first, second = torch.func.debug_unwrap(first), torch.func.debug_unwrap(second)
        if first.itemsize != second.itemsize:
            return True
        elements = first.untyped_storage().nbytes() // first.itemsize
        marks = torch.zeros(elements, dtype=torch.bool, device="cpu")
        marks.as_strided(first.shape, first.stride(), first.storage_offset()).fill_(True)
        return bool(marks.as_strided(second.shape, second.stride(), second.storage_offset()).any())
