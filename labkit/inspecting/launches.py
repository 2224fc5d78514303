"""The launch that `trace` or `inspect_kernel` is asked about: a kernel's as given, or an op's own."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from labkit.base.numba_internals.functions import Jitted
from labkit.inspecting.copies import kernel_function
from labkit.inspecting.records import Dim3
from labkit.runtime import launch_shape
from labkit.wiring import Op

_ALLOCATORS = (torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty)


class KernelLaunch(NamedTuple):
    kernel: Jitted
    blocks: Dim3
    threads: Dim3
    args: Sequence[object]
    shared_bytes: int
    # Of an op, by argument: a flat mask of the elements that `outputs` left as `torch.empty` made them.
    unset: dict[int, np.ndarray] | None = None


def launch_of(
    target: Jitted | Op, args: Sequence[Any], keywords: dict[str, Any], shared_bytes: int
) -> KernelLaunch:
    """`args` are an op's inputs, or a kernel's blocks, threads and arguments. `...` is one left out."""
    args = [arg for arg in args if arg is not ...]
    if isinstance(target, Op):
        if shared_bytes:
            raise TypeError("An op's `grid` gives its shared_bytes, so leave them out here.")
        return _planned(target, args, keywords)
    kernel_function(target)
    args += [keywords.pop(name) for name in ("blocks", "threads")[len(args) :] if name in keywords]
    if len(args) < 2 or keywords:
        given = f"the keywords {list(keywords)}" if keywords else "no threads"
        raise TypeError(
            f"After a kernel come blocks, threads and its arguments, by position, but got {given}."
        )
    return KernelLaunch(target, *launch_shape(*args[:2]), tuple(args[2:]), shared_bytes)


def _planned(op: Op, args: Sequence[object], keywords: dict[str, object]) -> KernelLaunch:
    # All bits set is NaN as a float, as in unset shared memory.
    with FillEmpty(lambda empty: empty.untyped_storage().fill_(1 if empty.dtype == torch.bool else 0xFF)):
        plan = op.plan(*args, **keywords)
    with FillEmpty(lambda empty: empty.untyped_storage().fill_(0)):
        zeroed = op.plan(*args, **keywords).args
    unset = {}
    for position, (arg, other) in enumerate(zip(plan.args, zeroed, strict=True)):
        if isinstance(arg, Tensor) and arg.data_ptr() != other.data_ptr():
            is_filled = arg.isnan() if arg.is_floating_point() else arg != 0
            unset[position] = (is_filled & (other == 0)).numpy(force=True).ravel()
    return KernelLaunch(
        plan.kernel, *launch_shape(plan.blocks, plan.threads), plan.args, plan.shared_bytes, unset
    )


class FillEmpty(TorchFunctionMode):
    """Call `fill` on what `torch.empty` and its like return."""

    def __init__(self, fill: Callable[[Any], object]) -> None:
        super().__init__()
        self._fill = fill

    def __torch_function__(
        self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if func in _ALLOCATORS:
            self._fill(result)
        return result
