"""Recognising the parts of `numba.cuda`, however a kernel imported them."""

import functools
from types import ModuleType
from typing import Any

from numba import cuda, types

_NAMESPACES = ("atomic", "local", "shared", "const", "fp16", "cg")
# These are imported only on demand, so they and their functions are known by the module's name.
_MODULES = {
    "numba.cuda": "cuda",
    "numba.cuda.libdevice": "cuda.libdevice",
    "numba.cuda.fp16": "cuda.fp16",
    "numba.cuda._internal.cuda_fp16": "cuda.fp16",
}


@functools.cache
def _paths() -> dict[int, tuple[str, Any]]:
    """By id. Each object is kept too, so that no other can come to have its id."""
    paths: dict[int, tuple[str, Any]] = {}
    for name, value in vars(cuda).items():
        is_namespace = name in _NAMESPACES
        is_feature = callable(value) and not isinstance(value, ModuleType | types.Type)
        if not name.startswith("_") and (is_namespace or is_feature):
            paths.setdefault(id(value), (f"cuda.{name}", value))
        if is_namespace and getattr(value, "__name__", "") not in _MODULES:
            members = {key: item for key, item in vars(value).items() if callable(item) and key[0] != "_"}
            paths.update({id(item): (f"cuda.{name}.{key}", item) for key, item in members.items()})
    return paths


def cuda_path(value: Any) -> str | None:
    """For example "cuda.atomic.add"; None for anything that is not part of `numba.cuda`."""
    if isinstance(value, ModuleType) and value.__name__ in _MODULES:
        return _MODULES[value.__name__]
    if id(value) in _paths():
        return _paths()[id(value)][0]
    module = _MODULES.get(getattr(value, "__module__", ""))
    if module and callable(value) and hasattr(value, "__name__"):
        return f"{module}.{value.__name__.removeprefix('__')}"
    return None
