"""How a report writes a function, its arguments and a call."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from html import escape

import torch

from labkit.base.numba_internals.functions import python_function


def _function_class(fn: Callable[..., object]) -> type[torch.autograd.Function] | None:
    owner = getattr(fn, "__self__", None)
    return owner if isinstance(owner, type) and issubclass(owner, torch.autograd.Function) else None


def function_name(fn: Callable[..., object]) -> str:
    if owner := _function_class(fn):
        return f"{owner.__name__}.apply"
    name = type(fn).__name__ if isinstance(fn, torch.nn.Module) else str(getattr(fn, "__name__", ""))
    return name if name.isidentifier() else "fn"


def argument_names(fn: Callable[..., object], count: int) -> list[str]:
    owner = _function_class(fn)
    target = owner.forward if owner else fn.forward if isinstance(fn, torch.nn.Module) else fn
    target = python_function(getattr(fn, "kernel", None)) or target  # An op takes its kernel's inputs.
    try:
        parameters = list(inspect.signature(target).parameters.values())
    except (TypeError, ValueError):  # Built-in functions have no signature.
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if owner and owner.setup_context is torch.autograd.Function.setup_context:
        names = names[1:]  # The first is ctx.
    return [names[index] if index < len(names) else f"arg{index}" for index in range(count)]


def named_gradients(incoming: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
    return {f"grad[{n}]" if len(incoming) > 1 else "grad": tensor for n, tensor in enumerate(incoming)}


def value_text(value: object) -> str:
    """Like `repr`, but a tensor shows as its type and shape, and an object shows no address."""
    if isinstance(value, torch.Tensor):
        strides = "" if value.is_contiguous() else f" with strides {value.stride()}"
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}{strides}"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{value_text(key)}: {value_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, tuple | list):
        items = ", ".join(map(value_text, value))
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    simple = value is None or isinstance(value, int | float | str | torch.dtype)
    return repr(value) if simple else f"<{type(value).__name__}>"


def html_text(text: str) -> str:
    """Escaped, with each quoted line of source set as code."""
    return re.sub(r"(?m)(, line \d+: )(.+)$", r"\1<code>\2</code>", escape(text))
