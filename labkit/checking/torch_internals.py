"""The checker's uses of private torch names. tests/checking/test_torch_internals.py pins each."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

# An error whose traceback passes through one of these came from a custom vmap rule, not from torch's own.
CUSTOM_RULE_MODULES = ("torch._functorch.autograd_function",)
CUSTOM_OP_MODULES = ("torch._library",)
FALLBACK_ERROR = r"(\S+) hit the vmap fallback"

_functorch: Any = torch._C._functorch


class OpCounter(TorchDispatchMode):
    """Counts the ops that reach the dispatcher below vmap, but not what each does inside."""

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return func(*args, **(kwargs or {}))


class CustomCodeDetector(TorchFunctionMode):
    """Notices a call to a custom op, or work inside an autograd.Function, where grad mode is off."""

    found = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        custom_op = isinstance(func, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
        self.found |= custom_op or not torch.is_grad_enabled()
        return func(*args, **(kwargs or {}))


@contextmanager
def vmap_fallback_raises() -> Iterator[None]:
    before = _functorch._is_vmap_fallback_enabled()
    _functorch._set_vmap_fallback_enabled(False)
    try:
        yield
    finally:
        _functorch._set_vmap_fallback_enabled(before)


@contextmanager
def vmap_fallback_is_quiet() -> Iterator[None]:
    # For a custom op the warning goes straight to stderr, past Python's filters. It has no getter.
    _functorch._set_vmap_fallback_warning_enabled(False)
    try:
        yield
    finally:
        _functorch._set_vmap_fallback_warning_enabled(True)
