"""What numba's decorators know about a function."""

import contextlib
import importlib
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any, TypeAlias

import numpy as np
from numba.core import sigutils
from numba.core.registry import cpu_target
from numba.core.typing import templates
from numba.core.typing.templates import Signature

# numba-cuda 0.30 overloads this name when it first compiles for a GPU, and NumPy 2.5 removed it.
vars(np).setdefault("row_stack", np.vstack)

# What `@cuda.jit` or `@njit` returns. Its class differs between numba, numba-cuda and the simulator.
Jitted: TypeAlias = Any
_Template: TypeAlias = type[templates.AbstractTemplate]


def python_function(jitted: object) -> FunctionType | None:
    """The Python function behind a `@cuda.jit` or `@njit` object."""
    if not type(jitted).__module__.startswith("numba"):
        return None
    function = getattr(jitted, "py_func", None)
    return function if isinstance(function, FunctionType) else None


def jit_option(jitted: object, name: str) -> Any:
    return getattr(jitted, "targetoptions", {}).get(name, False)


def declared_signatures(jitted: Jitted) -> list[Signature]:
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


def _overload_templates(function: FunctionType) -> tuple[list[_Template], list[_Template]]:
    """Those in numba's own registry, and those in numba-cuda's."""
    package = (function.__module__ or "").partition(".")[0]
    if package in ("numba", "numpy") or package in sys.stdlib_module_names:
        return [], []

    def registered(module: ModuleType | None) -> list[_Template]:
        kinds = (
            [kind for value, kind in module.builtin_registry.globals if value is function] if module else []
        )
        return [each for kind in kinds for each in kind.templates if hasattr(each, "_overload_func")]

    return registered(templates), registered(sys.modules.get("numba.cuda.typing.templates"))


def overloads_of(function: object) -> list[tuple[FunctionType, bool]]:
    """A function's `@overload`s that are not numba's own, and whether each prefers literals.

    Those for the CPU are taken if there are any, since those for CUDA may hold a GPU's instructions.
    """
    cpu, gpu = _overload_templates(function) if isinstance(function, FunctionType) else ([], [])
    return [(template._overload_func, template.prefer_literal) for template in cpu or gpu]


def is_jitable(function: object) -> bool:
    """Whether `register_jitable` made the function its own overload."""
    return any(overload.__name__ == "ov_wrap" for overload, _ in overloads_of(function))


def overload_like(
    original: FunctionType, function: FunctionType, change: Callable[[FunctionType], FunctionType]
) -> None:
    """Give `function` each of the original's overloads, as `change` returns it."""
    for module, found in zip(("numba", "numba.cuda"), _overload_templates(original), strict=True):
        for template in found:
            register = importlib.import_module(f"{module}.extending").overload(
                function,
                template._jit_options,
                template._strict,
                prefer_literal=template.prefer_literal,
                **template.metadata,
            )
            register(change(template._overload_func))


def jit_options(jitted: object) -> dict[str, Any]:
    return dict(getattr(jitted, "targetoptions", {}))


def cuda_has(namespace: str, name: str) -> bool:
    with contextlib.suppress(ImportError):
        return hasattr(importlib.import_module(f"numba.{namespace}"), name)
    return False
