"""Copies of Python functions that see other globals."""

from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any


def names_used(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_used(constant)


def rebind(function: Any, replace: Callable[[Any], Any]) -> FunctionType:
    """A copy of `function` in which each global it names, and each closure value, is `replace(value)`."""
    namespace = dict(function.__globals__)
    for name in set(names_used(function.__code__)) & namespace.keys():
        namespace[name] = replace(namespace[name])
    closure = tuple(CellType(replace(cell.cell_contents)) for cell in function.__closure__ or ())
    copy = FunctionType(function.__code__, namespace, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
