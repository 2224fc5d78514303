"""Finding what a function closes over, by watching what it hands to torch."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

Swap = Callable[[Tensor], Tensor]
# (the operation's name, its arguments, its keyword arguments, its result)
Observer = Callable[[str, tuple[Any, ...], dict[str, Any], Any], None]

_WRITES = re.compile(r".*[^_]_|__setitem__|__i(add|sub|mul|\w*div|mod|pow|and|or|xor|[lr]shift)__")
_KEEP_VALUES = {"requires_grad_", "detach_", "squeeze_", "unsqueeze_", "t_", "transpose_", "share_memory_"}


class Watching(TorchFunctionMode):
    """Every torch operation inside gets `swap(t)` for each tensor argument `t`, and is shown to `observe`."""

    def __init__(self, swap: Swap, observe: Observer) -> None:
        super().__init__()
        self._swap, self._observe = swap, observe

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args = tuple(map(self._swapped, args))
        kwargs = {name: self._swapped(value) for name, value in kwargs.items()} if kwargs else {}
        result = func(*args, **kwargs)
        self._observe(getattr(func, "__name__", ""), args, kwargs, result)
        return result

    def _swapped(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._swap(value)
        if isinstance(value, (tuple, list)):
            items = [self._swapped(item) for item in value]
            if type(value) in (tuple, list):
                return type(value)(items)
            # A torch.Size or a named tuple keeps its type unless it held something to swap.
            if any(new is not old for new, old in zip(items, value, strict=True)):
                return tuple(items)
        return value


def tensors_among(value: object) -> Iterator[Tensor]:
    """The tensors in one argument or result of a torch operation."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (tuple, list)):
        yield from (item for item in value if isinstance(item, Tensor))


def written_by(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments whose values a torch operation changes, going by torch's naming rules."""
    name = name.partition(".")[0]  # torch.ops names an overload, as in "add_.Tensor"
    if (name.endswith("_") and _WRITES.fullmatch(name) and name not in _KEEP_VALUES) or kwargs.get("inplace"):
        return list(tensors_among(args[0] if args else next(iter(kwargs.values()))))
    return list(tensors_among(kwargs["out"])) if "out" in kwargs else []


def running_modules() -> list[nn.Module]:
    """The modules whose call is under way on this thread, and all their submodules."""
    modules: dict[int, nn.Module] = {}
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is nn.Module.__call__.__code__:
            modules.update((id(module), module) for module in frame.f_locals["self"].modules())
        frame = frame.f_back
    return list(modules.values())


def state_of(module: nn.Module) -> dict[str, Tensor]:
    """A module's own parameters and buffers."""
    return {
        **dict(module.named_parameters(recurse=False, remove_duplicate=False)),
        **dict(module.named_buffers(recurse=False, remove_duplicate=False)),
    }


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
