"""The functions that have been registered on an op, and the checks on what its derivatives return."""

import dis
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from labkit.base.explaining import quote_line


def definition_of(function: Any) -> str:
    """The first line of a function, on new lines to end a message with. Empty if it is not Python's."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f"\n{quote_line(code.co_filename, code.co_firstlineno)}" if code else ""


class Derivative:
    """A registered backward or jvp: `function(inputs, outputs, grads or tangents)`."""

    def __init__(self, kind: str, op_name: str, function: Callable[..., Any]) -> None:
        self.title, self.function = f"the {kind} of op {op_name}", function
        signature = inspect.signature(function)
        self.takes_needs = kind == "backward" and "needs" in signature.parameters
        try:
            signature.bind((), (), (), **{"needs": ()} if self.takes_needs else {})
        except TypeError:
            last = "grads" if kind == "backward" else "tangents"
            raise TypeError(
                f"{self.title} must take three tuples, (inputs, outputs, {last}), but takes {signature}."
                + definition_of(function)
            ) from None
        self.reads_outputs = _may_read_second_argument(function)

    def results(self, returned: Any, names: Sequence[str], what: str) -> Sequence[Any]:
        """What the function returned, as one item for each name."""
        results = returned if isinstance(returned, tuple | list) else (returned,)
        if len(results) != len(names):
            raise ValueError(
                f"{self.title} must return a {what}, or None, for each of ({', '.join(names)}), "
                f"but returned {len(results)}.{definition_of(self.function)}"
            )
        return results

    def require_shape(self, result: Any, name: str, shape: Sequence[int]) -> None:
        if not isinstance(result, Tensor) or result.shape != shape:
            got = (
                f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
            )
            raise ValueError(
                f"{self.title} returned {got} for `{name}`, which needs a tensor of shape {tuple(shape)} "
                f"or None.{definition_of(self.function)}"
            )


def _may_read_second_argument(function: Callable[..., Any]) -> bool:
    """Outputs that no derivative reads are not saved: they can be freed, or changed in place."""
    if not inspect.isfunction(function) or function.__code__.co_argcount < 2:
        return True
    name = function.__code__.co_varnames[1]
    used = (step.argval for step in dis.get_instructions(function))
    return any(name in (value if isinstance(value, tuple) else (value,)) for value in used)


@dataclass(frozen=True)
class Rules:
    backward: Derivative | None = None
    jvp: Derivative | None = None
    cpu: Callable[..., Any] | None = None
    launch: Callable[..., Any] | None = None
    validation: Callable[..., None] | None = None

    @property
    def reads_outputs(self) -> bool:
        return any(rule.reads_outputs for rule in (self.backward, self.jvp) if rule)
