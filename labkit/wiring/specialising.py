"""Inputs that are not tensors or numbers: None, tuples and constants.

Each arrangement of them gets a kernel of its own, which takes only tensors and numbers. For
`normalise(x, None, tile=64)` it reads as follows, so no later step needs to know:

    def normalise(x, out):
        normalise_body(x, None, tile, out)  # Inlined, and `tile` is a global.
"""

import collections
import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numba
import numpy as np
import torch

from labkit.kernel import function_from_source, jit_like, read
from labkit.wiring.definition import Definition, Values
from labkit.wiring.rules import Adapter

# One input: "value" for a tensor or a number, ("none",), ("constant", kind, text) or ("tuple", fields,
# parts). It is made of strings and tuples alone, so that a saved program can hold it.
Arrangement: TypeAlias = str | tuple[Any, ...]
VALUE = "value"

_READERS: dict[str, Callable[[str], object]] = {
    "bool": lambda text: text == "True",
    "int": int,
    "float": float,
    "torch": lambda text: getattr(torch, text),
    "numpy": lambda text: np.dtype(text).type,
    "numba": lambda text: getattr(numba, text),
}


def _constant(value: object) -> Arrangement | None:
    if isinstance(value, bool | np.bool_):
        return "constant", "bool", str(value)
    if isinstance(value, int | np.integer | torch.SymInt):
        return "constant", "int", str(operator.index(value))
    if isinstance(value, np.float16 | np.float32):
        return "constant", value.dtype.name, repr(float(value))
    if isinstance(value, float | torch.SymFloat):
        return "constant", "float", repr(float(value))
    if isinstance(value, torch.dtype):
        return "constant", "torch", str(value).removeprefix("torch.")
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return "constant", "numpy", np.dtype(value).name
    return ("constant", "numba", str(value)) if isinstance(value, numba.types.Number) else None


def arrange(value: object, is_constant: bool, leaves: list[Any]) -> Arrangement:
    """One input's arrangement. What is left to pass goes into `leaves`. TypeError for a bad constant."""
    if value is None:
        return ("none",)
    if isinstance(value, tuple):
        parts = [arrange(part, is_constant, leaves) for part in value]
        return "tuple", getattr(value, "_fields", ()), tuple(parts)
    if not is_constant:
        leaves.append(value)
        return VALUE
    if constant := _constant(value):
        return constant
    raise TypeError(type(value).__name__)


@functools.cache
def _named_tuple(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple("Fields", fields)


def _value_of(kind: str, text: str) -> object:
    return _READERS[kind](text) if kind in _READERS else np.dtype(kind).type(text)


def _assemble(arrangement: Arrangement, leaves: Iterator[Any], fixed: Callable[[object], object]) -> Any:
    match arrangement:
        case "tuple", fields, parts:
            items = [_assemble(part, leaves, fixed) for part in parts]
            return _named_tuple(fields)(*items) if fields else tuple(items)
        case "constant", kind, text:
            return fixed(_value_of(kind, text))
        case ("none",):
            return fixed(None)
    return next(leaves)


def _leaves(arrangement: Arrangement, value: Any) -> list[Any]:
    """The parts of a gradient that belong to tensors and numbers. One None may stand for a whole tuple."""
    match arrangement:
        case "tuple", _, parts:
            values = [None] * len(parts) if value is None else value
            return [leaf for part, each in zip(parts, values, strict=True) for leaf in _leaves(part, each)]
    return [value] if arrangement == VALUE else []


def specialised(op: Definition, arrangements: tuple[Arrangement, ...]) -> Definition:
    """The op that takes only the tensors and numbers of inputs that are arranged like this."""
    if all(each == VALUE for each in arrangements):
        return op
    return op.derived(arrangements, lambda: _specialise(op, arrangements))


def _specialise(op: Definition, arrangements: tuple[Arrangement, ...]) -> Definition:
    def assembled(leaves: Values, fixed: Callable[[object], object] = lambda value: value) -> tuple[Any, ...]:
        left = iter(leaves)
        return tuple([_assemble(each, left, fixed) for each in arrangements])

    def flattened(gradients: Values) -> list[Any]:
        return [leaf for pair in zip(arrangements, gradients, strict=True) for leaf in _leaves(*pair)]

    count, names = len(flattened([None] * len(arrangements))), op.names(len(arrangements))
    return dataclasses.replace(
        op,
        key=f"{op.key} inputs={str(arrangements).replace(' ', '')}",
        reading=op.reading.derived(arrangements, lambda: read(_wrapper(op, arrangements))),
        outputs=lambda *leaves: op.packed(op.starting_outputs(assembled(leaves))),
        grid=op.grid and (lambda *leaves: op.given_grid(assembled(leaves))),
        rules=op.rules.adapted(count, Adapter(assembled, flattened, names)),
    )


def _wrapper(op: Definition, arrangements: Sequence[Arrangement]) -> object:
    kernel, parameters = op.reading.kernel, []
    function, title = kernel.py_func, kernel.py_func.__name__.strip("<>")
    body = jit_like(kernel, function, device=True, inline="always")
    namespace: dict[str, object] = {"__name__": function.__module__, f"{title}_body": body}

    def written(arrangement: Arrangement, name: str) -> str:
        match arrangement:
            case "tuple", fields, parts:
                labels = [fresh(f"{name}_{label}") for label in fields or range(len(parts))]
                items = "".join(f"{item}, " for item in map(written, parts, labels))
                if fields:
                    namespace[kind := fresh(f"{name}_type")] = _named_tuple(fields)
                return f"{kind if fields else ''}({items})"
            case "constant", kind, text:
                value = _value_of(kind, text)
                # The kernel gets bfloat16 tensors as float32.
                is_torchs = isinstance(value, torch.dtype)
                namespace[name] = np.dtype(text.replace("bfloat16", "float32")).type if is_torchs else value
                return name
            case ("none",):
                return "None"
        parameters.append(name)
        return name

    def fresh(name: str) -> str:
        return fresh(f"{name}_") if name in op.parameters else name

    names = [name.replace(" ", "_") for name in op.names(max(len(arrangements), len(op.parameters)))]
    arguments = list(map(written, arrangements, names))
    rest = names[len(arrangements) :]
    if function.__code__.co_flags & inspect.CO_VARARGS:
        rest.append("*labkit_rest")
    source = f"def {title}({', '.join(parameters + rest)}):\n    {title}_body({', '.join(arguments + rest)})"
    return jit_like(kernel, function_from_source(source, namespace), device=False)
