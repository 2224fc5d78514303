"""Starting values that derivatives or vmap's randomness must see.

Most `outputs` functions make constants, such as zeros, and run inside the op. Any other runs outside it, as
ordinary torch code, and what it makes goes into the op as further inputs.
"""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

from torch import Size, Tensor
from torch.overrides import TorchFunctionMode

from labkit.base import torch_internals as internals
from labkit.wiring.definition import Definition, Values
from labkit.wiring.rules import Adapter

_FILLS = ("empty", "zeros", "ones", "full")
# With the number of tensors that each takes for its sizes alone. Any further one gives it values.
_FACTORIES = {
    **dict.fromkeys((*_FILLS, "arange", "eye"), 0),
    **{name: 1 for fill in _FILLS for name in (f"{fill}_like", f"new_{fill}")},
}
_KEEP_CONSTANT = {
    *("__get__", "__getitem__", "contiguous", "view", "reshape", "expand"),
    *("to", "float", "double", "half", "int", "long", "fill_", "zero_"),
}
_KEPT_SIGNATURES = 256


class _Constants(TorchFunctionMode):
    """Collects the tensors that are made of sizes and numbers alone."""

    def __init__(self) -> None:
        super().__init__()
        self.made: dict[int, Tensor] = {}
        self.reads_values = False

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        given = [leaf for leaf in internals.tree_flatten((args, kwargs))[0] if isinstance(leaf, Tensor)]
        self.reads_values |= name in ("item", "tolist", "__int__", "__index__", "__float__", "__bool__")
        constant = [id(tensor) in self.made for tensor in given]
        if name in _FACTORIES:
            is_constant = len(given) == _FACTORIES[name]
        else:
            is_constant = name in _KEEP_CONSTANT and bool(given) and all(constant)
        if is_constant and isinstance(result, Tensor):
            self.made[id(result)] = result
        elif any(constant) and not is_constant and not isinstance(result, int | Size):
            self.made.clear()  # It may have changed one in place.
        return result


def _signature(inputs: Values) -> Hashable:
    return tuple([(value.shape, value.dtype) if isinstance(value, Tensor) else value for value in inputs])


def settle_starts(op: Definition, inputs: Values) -> tuple[Definition, Values]:
    """The op and the inputs to go on with."""
    if op.starts is not None:
        return op, inputs
    # A tracer's sizes are symbols or tensors, which cannot be compared.
    remembers = op.outputs_is_pure and not internals.is_tracing()
    known: dict[Hashable, Any] = op.derived(_Constants, dict)
    if remembers and (signature := _signature(inputs)) in known:
        op.found.structure = known[signature]
        return op, inputs
    with _Constants() as constants:
        starts = op.starting_outputs(inputs)
    # A tracer makes a new symbol for each value that is read, so it must see them read only once.
    reads_while_tracing = constants.reads_values and internals.is_tracing()
    if reads_while_tracing or not all(id(start) in constants.made for start in starts):
        return with_starts(op, len(inputs), len(starts)), (*inputs, *starts)
    if remembers and not constants.reads_values:
        if len(known) >= _KEPT_SIGNATURES:
            known.clear()
        known[signature] = op.found.structure
    return op, inputs


def with_starts(op: Definition, count: int, outputs: int) -> Definition:
    """The op that takes its `count` inputs, and then each output's starting value."""

    def make() -> Definition:
        places = tuple(range(count, count + outputs))
        # A registered derivative is the whole derivative, so nothing is left for the starts.
        adapter = Adapter(
            lambda own, _=None: own[:count], lambda own: (*own, *[None] * outputs), op.names(count)
        )
        return dataclasses.replace(
            op,
            key=f"{op.key} starts={count},{outputs}",
            outputs=lambda *inputs: inputs[count:],
            grid=op.grid and (lambda *inputs: op.given_grid(inputs[:count])),
            rules=op.rules.adapted(count + outputs, adapter),
            starts=places,
            hidden=places,
        )

    return op.derived((with_starts, count, outputs), make)
