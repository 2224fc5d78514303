"""Finding the tensors in nested arguments and results, and naming them."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor


def leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from leaves(item, f"{path}[{key!r}]")
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from leaves(item, f"{path}[{index}]")
    else:
        yield path, value


def named_tensors(value: Any, path: str = "") -> list[tuple[str, Tensor]]:
    return [(name, leaf) for name, leaf in leaves(value, path) if isinstance(leaf, Tensor)]


def refill(template: Any, replacements: Iterator[Any]) -> Any:
    """`template` with each tensor swapped for the next replacement."""
    if isinstance(template, Tensor):
        return next(replacements)
    if not named_tensors(template):
        return template
    if isinstance(template, Mapping):
        return {key: refill(item, replacements) for key, item in template.items()}
    items = [refill(item, replacements) for item in template]
    return type(template)(*items) if hasattr(template, "_fields") else type(template)(items)


def _function_class(fn: Callable[..., Any]) -> type[torch.autograd.Function] | None:
    owner = getattr(fn, "__self__", None)
    return owner if isinstance(owner, type) and issubclass(owner, torch.autograd.Function) else None


def function_name(fn: Callable[..., Any]) -> str:
    if owner := _function_class(fn):
        return f"{owner.__name__}.apply"
    name = type(fn).__name__ if isinstance(fn, torch.nn.Module) else str(getattr(fn, "__name__", ""))
    return name if name.isidentifier() else "fn"


def argument_names(fn: Callable[..., Any], count: int) -> list[str]:
    owner = _function_class(fn)
    target = owner.forward if owner else fn.forward if isinstance(fn, torch.nn.Module) else fn
    try:
        parameters = list(inspect.signature(target).parameters.values())
    except (TypeError, ValueError):  # Built-in functions have no signature.
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if owner and owner.setup_context is torch.autograd.Function.setup_context:
        names = names[1:]  # The first is ctx.
    return [names[index] if index < len(names) else f"arg{index}" for index in range(count)]
