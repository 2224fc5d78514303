"""Recognising the parts of `numba.cuda`, however a kernel imported them."""

import functools
from types import ModuleType
from typing import Any

from numba import cuda, types

NAMESPACES = ("atomic", "local", "shared", "const", "libdevice", "fp16", "cg")


@functools.cache
def _paths() -> dict[int, str]:
    paths = {}
    for name, value in vars(cuda).items():
        is_namespace = name in NAMESPACES
        is_feature = callable(value) and not isinstance(value, ModuleType | types.Type)
        if not name.startswith("_") and (is_namespace or is_feature):
            paths[id(value)] = f"cuda.{name}"
        if is_namespace:
            members = {key: item for key, item in vars(value).items() if callable(item) and key[0] != "_"}
            paths.update({id(item): f"cuda.{name}.{key}" for key, item in members.items()})
    return paths


def cuda_path(value: Any) -> str | None:
    """For example "cuda.atomic.add"; None for anything that is not part of `numba.cuda`."""
    return "cuda" if value is cuda else _paths().get(id(value))
