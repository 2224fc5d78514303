"""Finding the tensors that a function closes over, by watching what it hands to torch."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode


class SwapTensors(TorchFunctionMode):
    """Inside this context, every torch operation gets `swap(t)` in place of each tensor argument `t`."""

    def __init__(self, swap: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.swap = swap

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs:
            return func(*map(self._swapped, args), **{name: self._swapped(v) for name, v in kwargs.items()})
        return func(*map(self._swapped, args))

    def _swapped(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.swap(value)
        if isinstance(value, (tuple, list)):
            items = [self._swapped(item) for item in value]
            if type(value) in (tuple, list):
                return type(value)(items)
            # A torch.Size or a named tuple keeps its type unless it held something to swap.
            if any(new is not old for new, old in zip(items, value, strict=True)):
                return tuple(items)
        return value


def leaves_behind(tensors: Iterable[Tensor], stop_at: Callable[[Node], bool] | None = None) -> list[Tensor]:
    """The leaves that a backward pass from `tensors` would reach without crossing a `stop_at` node."""
    leaves, pending = [], []
    for tensor in tensors:
        if tensor.grad_fn is not None:
            pending.append(tensor.grad_fn)
        elif tensor.requires_grad:
            leaves.append(tensor)
    visited = set()
    while pending:
        node = pending.pop()
        if node in visited or (stop_at is not None and stop_at(node)):
            continue
        visited.add(node)
        if hasattr(node, "variable"):
            leaves.append(node.variable)
        pending.extend(parent for parent, _ in node.next_functions if parent is not None)
    return leaves
