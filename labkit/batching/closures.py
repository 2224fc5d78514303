"""Finding what a function closes over, by watching what it hands to torch."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from labkit.base import torch_internals as internals

Swap = Callable[[Tensor], Tensor]
# Runs an operation: (the operation, its arguments, its keyword arguments) -> its result.
Runner = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class Watching(TorchFunctionMode):
    """Every torch operation inside gets `swap(t)` for each tensor argument `t`, and goes through `run`."""

    def __init__(self, swap: Swap, run: Runner) -> None:
        super().__init__()
        self._swap, self._run = swap, run

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args = tuple(map(self._swapped, args))
        kwargs = {name: self._swapped(value) for name, value in kwargs.items()} if kwargs else {}
        return self._run(func, args, kwargs)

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


def under_batching(swap: Swap) -> Swap:
    """Extend `swap` to plain tensors that the function has handed to a vmap of its own."""

    def extended(tensor: Tensor) -> Tensor:
        if not internals.is_wrapped(tensor):
            return swap(tensor)
        if not internals.is_batched(tensor):
            return tensor
        inner = internals.unwrap_once(tensor)
        swapped = extended(inner)
        if swapped is inner:
            return tensor
        return internals.add_batch_dim(swapped, internals.batch_dim_of(tensor), internals.level_of(tensor))

    return extended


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
    listings = module.named_parameters, module.named_buffers
    return {name: t for listing in listings for name, t in listing(recurse=False, remove_duplicate=False)}


class ModuleSnapshot(nn.ModuleList):
    """The running modules, with the tensors that they hold now, which `functional_call` may have lent."""

    def __init__(self) -> None:
        super().__init__(running_modules())
        self._states = [state_of(module) for module in self]

    def run(self, work: Callable[[], None]) -> None:
        lent: dict[str, Tensor] = {}
        for number, (module, state) in enumerate(zip(self, self._states, strict=True)):
            now = state_of(module)
            lent |= {f"{number}.{name}": old for name, old in state.items() if now.get(name) is not old}
        torch.func.functional_call(self, lent, (work,), tie_weights=False)

    def forward(self, work: Callable[[], None]) -> None:
        work()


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
