"""What numba's decorators know about a function."""

import contextlib
import importlib
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np
from numba.core import (
    sigutils,
)
from numba.core.registry import cpu_target
from numba.core.typing.templates import Signature

# numba-cuda 0.30 overloads this name when it first compiles for a GPU, and NumPy 2.5 removed it.
vars(np).setdefault("row_stack", np.vstack)


def python_function(jitted: Any) -> FunctionType | None:
    """The Python function behind a `@cuda.jit` or `@njit` object."""
    if not type(jitted).__module__.startswith("numba"):
        return None
    function = getattr(jitted, "py_func", None)
    return function if isinstance(function, FunctionType) else None


def jit_option(jitted: Any, name: str) -> Any:
    return getattr(jitted, "targetoptions", {}).get(name, False)


def declared_signatures(jitted: Any) -> list[Any]:
    """The signatures that a decorator was given. `emulate_gpu` leaves them in `labkit_signatures`."""
    declared = getattr(jitted, "labkit_signatures", None)
    if declared is None and not getattr(jitted, "_can_compile", True):
        declared = [getattr(compiled, "signature", args) for args, compiled in jitted.overloads.items()]
    return [
        Signature(result, tuple(args), None)
        for args, result in map(sigutils.normalize_signature, declared or ())
    ]


def known_to_numba(function: FunctionType) -> bool:
    return cpu_target.typing_context._lookup_global(function) is not None


def overloads_of(function: Any) -> list[tuple[Callable[..., Any], bool]]:
    """A function's `@overload`s that are not numba's own, and whether each prefers literals.

    Those for the CPU are taken if there are any, since those for CUDA may hold a GPU's instructions.
    """
    if (getattr(function, "__module__", None) or "").partition(".")[0] in (
        "numba",
        "numpy",
        *sys.stdlib_module_names,
    ):
        return []
    found = getattr(cpu_target.typing_context._lookup_global(function), "templates", ())
    if not found and (templates := sys.modules.get("numba.cuda.typing.templates")):
        kinds = [kind for value, kind in templates.builtin_registry.globals if value is function]
        found = [template for kind in kinds for template in kind.templates]
    return [(t._overload_func, t.prefer_literal) for t in found if hasattr(t, "_overload_func")]


def cuda_has(namespace: str, name: str) -> bool:
    with contextlib.suppress(ImportError):
        return hasattr(importlib.import_module(f"numba.{namespace}"), name)
    return False
