"""The functions that have been registered on an op, and the checks on what its derivatives return."""

import copy
import dis
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from labkit.base.explaining import quote_line

# Tensors and numbers, and among gradients and tangents None too.
Values: TypeAlias = Sequence[Any]


class Adapter(NamedTuple):
    """Between the inputs of a form of an op and those that the op's own rules take."""

    # `to_own(values, fixed)`, with `fixed(value)` for each input that the form has fixed.
    to_own: Callable[..., Values]
    from_own: Callable[[Values], Values]
    own_names: Sequence[str]


def definition_of(function: Any) -> str:
    """The first line of a function, on new lines to end a message with. Empty if it is not Python's."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f"\n{quote_line(code.co_filename, code.co_firstlineno)}" if code else ""


class Rule:
    """A registered backward or jvp: `function(inputs, outputs, grads or tangents)`."""

    def __init__(self, kind: str, op_name: str, function: Callable[..., Any]) -> None:
        self.kind, self.title, self.function = kind, f"the {kind} of op {op_name}", function
        signature = inspect.signature(function)
        takes_needs = kind == "backward" and "needs" in signature.parameters
        try:
            signature.bind((), (), (), **{"needs": ()} if takes_needs else {})
        except TypeError:
            last = "grads" if kind == "backward" else "tangents"
            raise TypeError(
                f"{self.title} must take three tuples, (inputs, outputs, {last}), but takes {signature}."
                + definition_of(function)
            ) from None
        self.reads_outputs = _may_read_second_argument(function)
        self._run: Callable[..., Any] = function if takes_needs else lambda *given, needs: function(*given)

    def call(
        self, inputs: Values, outputs: Values, changes: Values, names: Sequence[str], needs: Values = ()
    ) -> Values:
        """What the function returns, as one item for each name."""
        returned = self._run(tuple(inputs), tuple(outputs), tuple(changes), needs=tuple(needs))
        results = returned if isinstance(returned, tuple | list) else (returned,)
        if len(results) != len(names):
            what = "gradient" if self.kind == "backward" else "tangent"
            raise ValueError(
                f"{self.title} must return a {what}, or None, for each of ({', '.join(names)}), "
                f"but returned {len(results)}.{definition_of(self.function)}"
            )
        return results

    def require_shape(self, result: Any, name: str, shape: Sequence[int]) -> None:
        if not isinstance(result, Tensor) or result.shape != shape:
            got = f"shape {(*result.shape,)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
            raise ValueError(
                f"{self.title} returned {got} for `{name}`, which needs a tensor of shape {tuple(shape)} "
                f"or None.{definition_of(self.function)}"
            )

    def adapted(self, adapter: Adapter) -> "Rule":
        to_own, from_own, names = adapter

        def backward(inputs: Values, outputs: Values, grads: Values, needs: Values) -> Values:
            return from_own(self.call(to_own(inputs), outputs, grads, names, to_own(needs, lambda _: False)))

        def jvp(inputs: Values, outputs: Values, tangents: Values, needs: Values) -> Values:
            return self._run(to_own(inputs), outputs, to_own(tangents, lambda _: None), needs=needs)

        rule = copy.copy(self)
        rule._run = backward if self.kind == "backward" else jvp
        return rule


def _may_read_second_argument(function: Callable[..., Any]) -> bool:
    """Outputs that no derivative reads are not saved: they can be freed, or changed in place."""
    if not inspect.isfunction(function) or function.__code__.co_argcount < 2:
        return True
    if {"locals", "vars", "eval", "breakpoint"} & set(function.__code__.co_names):
        return True
    name = function.__code__.co_varnames[1]
    used = (step.argval for step in dis.get_instructions(function))
    return any(name in (value if isinstance(value, tuple) else (value,)) for value in used)


@dataclass(frozen=True)
class Rules:
    backward: Rule | None = None
    jvp: Rule | None = None
    cpu: Callable[..., Any] | None = None
    launch: Callable[..., Any] | None = None
    validation: Callable[..., None] | None = None

    @property
    def reads_outputs(self) -> bool:
        return any(rule.reads_outputs for rule in (self.backward, self.jvp) if rule)

    def adapted(self, count: int, adapter: Adapter) -> "Rules":
        """The rules for a form of the op that takes `count` other inputs."""

        def filling(rule: Callable[..., Any] | None) -> Callable[..., Any] | None:
            return rule and (lambda batch, *args: rule(batch, *adapter.to_own(args[:count]), *args[count:]))

        backward, jvp = (rule and rule.adapted(adapter) for rule in (self.backward, self.jvp))
        check = self.validation
        validation = check and (lambda *inputs: check(*adapter.to_own(inputs)))
        return Rules(backward, jvp, filling(self.cpu), filling(self.launch), validation)
