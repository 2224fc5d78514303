"""An op as it stands at one call. It never changes, so a backward sees what its forward saw."""

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

from torch import Tensor

from labkit.base.explaining import quote_caller
from labkit.kernel import Bindings, Effects, Reading, effects_of
from labkit.runtime import ranks_of
from labkit.wiring.batch import Batch, Grid, Shape
from labkit.wiring.growing import Growth
from labkit.wiring.rules import Rules, Values, definition_of

T = TypeVar("T")


class Derivatives(Protocol):
    """An op's derivatives for one sample. They call further ops, so they are handed in from above."""

    def backward(
        self, op: "Definition", inputs: Values, outputs: Values, grads: Values, needs: Sequence[bool]
    ) -> Values:
        """A gradient or None for each input."""

    def jvp(self, op: "Definition", inputs: Values, outputs: Values, tangents: Values) -> Values:
        """A tangent or None for each output."""


@dataclass(eq=False)
class Findings:
    """What calls of an op have shown."""

    # The type of tuple or list that `outputs` returns, or None for a tensor.
    structure: type | None = None
    # False once its backward has been seen to compute with a gradient. See `summing`.
    backward_may_sum: bool = True
    derived: dict[Hashable, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Definition:
    """Its inputs are tensors and numbers. Forms of an op are made with `dataclasses.replace`."""

    name: str
    # Tells it from every other in a traced graph.
    key: str
    reading: Reading
    # The names that the kernel, `outputs` and `grid` looked up, with the values that they had.
    bindings: Bindings
    outputs: Callable[..., Any]
    grid: Callable[..., Any] | None
    rules: Rules
    derivatives: Derivatives
    # Whether `outputs` and `grid` name nothing that can change, and so do the same for the same sizes.
    outputs_is_pure: bool = False
    # For each output, the input that it starts as a copy of, or None if its start is a constant.
    # It is () if they are all constants, and None if that is not known yet. See `starts`.
    starts: tuple[int | None, ...] | None = None
    # The inputs that the kernel does not take.
    hidden: tuple[int, ...] = ()
    # For a generated derivative: its tapes whose length depends on the data.
    growth: Growth | None = None
    found: Findings = field(init=False, default_factory=Findings)

    def derived(self, key: Hashable, make: Callable[[], T]) -> T:
        """`make()`, kept under `key` for as long as this definition lives."""
        kept = self.found.derived
        return kept[key] if key in kept else kept.setdefault(key, make())

    @property
    def parameters(self) -> tuple[str, ...]:
        code = self.reading.kernel.py_func.__code__
        return code.co_varnames[: code.co_argcount]

    @property
    def module(self) -> str:
        return self.key.partition(":")[0].replace("/", ".")

    def names(self, count: int) -> tuple[str, ...]:
        """What to call the first `count` of the inputs and outputs."""
        names = [*self.parameters, *(f"argument {k}" for k in range(len(self.parameters), count))]
        for position in self.hidden:
            names.insert(position, "a starting value")
        return tuple(names[:count])

    def passed(self, inputs: Values) -> Values:
        """Those that the kernel takes."""
        return [value for k, value in enumerate(inputs) if k not in self.hidden] if self.hidden else inputs

    def packed(self, outputs: Values) -> Any:
        """The outputs in the structure that `outputs` gave them."""
        kind = self.found.structure
        return outputs[0] if kind is None else getattr(kind, "_make", kind)(outputs)

    def effects(self, inputs: Values, outputs: Values, levels: int = 0) -> Effects:
        return effects_of(self.reading, ranks_of((*self.passed(inputs), *outputs), levels))

    def starting_outputs(self, inputs: Values) -> list[Tensor]:
        """What `outputs` makes of one sample's inputs."""
        try:
            made = self.outputs(*inputs)
        except TypeError:
            self._require_takes(self.outputs, "outputs", inputs)
            raise
        starts, structure = ([made], None) if isinstance(made, Tensor) else (self._tensors(made), type(made))
        if len(inputs) + len(starts) != self._arity and self._arity:
            raise TypeError(
                f"kernel {self.name} takes {len(self.parameters)} arguments ({', '.join(self.parameters)}), "
                f"but its op got {len(inputs)} inputs and `outputs` made {len(starts)} more."
                + definition_of(self.reading.kernel.py_func)
            )
        self.found.structure = structure
        return starts

    @functools.cached_property
    def _arity(self) -> int:
        """The number of inputs and outputs together, or 0 if the kernel takes any number."""
        takes_any_number = self.reading.kernel.py_func.__code__.co_flags & inspect.CO_VARARGS
        return 0 if takes_any_number else len(self.parameters) + len(self.hidden)

    def _tensors(self, made: object) -> list[Tensor]:
        if isinstance(made, tuple | list) and made and all(isinstance(each, Tensor) for each in made):
            return list(made)
        raise TypeError(
            f"`outputs` of op {self.name} must return a tensor, or a tuple or list of them, but returned "
            f"{made!r}. For example, torch.empty_like(x).{definition_of(self.outputs)}"
        )

    def given_grid(self, inputs: Values) -> Grid:
        """What `grid` makes of one sample's inputs: blocks, threads and bytes of dynamic shared memory."""
        assert self.grid is not None
        try:
            shape = self.grid(*inputs)
        except TypeError:
            self._require_takes(self.grid, "grid", inputs)
            raise
        if not isinstance(shape, tuple | list) or len(shape) not in (2, 3):
            raise TypeError(
                f"`grid` of op {self.name} must return (blocks, threads) or (blocks, threads, shared_bytes), "
                f"but returned {shape!r}.{definition_of(self.grid)}"
            )
        return shape[0], shape[1], shape[2] if len(shape) == 3 else 0

    def _require_takes(self, function: Callable[..., Any], role: str, inputs: Values) -> None:
        if not inspect.isfunction(function):
            return
        try:
            inspect.signature(function).bind(*inputs)
        except TypeError:
            raise TypeError(
                f"op {self.name} got {len(inputs)} inputs, but its `{role}` takes "
                f"{inspect.signature(function)}. Pass the kernel's inputs, and not its outputs."
                + (f"\n{line}" if (line := quote_caller()) else definition_of(function))
            ) from None


class Call(NamedTuple):
    """Everything about a call but its inputs."""

    op: Definition
    validate: bool
    # The number of vmaps that have become leading axes of every tensor. See `Batch`.
    levels: int = 0
    # For each output, a bit for each vmap whose samples all add into one copy. The innermost is bit 0.
    summed: tuple[int, ...] = ()

    def leading_shape(self, batch: Batch, output: int) -> Shape:
        if not self.summed:
            return batch.shape
        bits = self.summed[output]
        return tuple(1 if bits >> (self.levels - 1 - k) & 1 else size for k, size in enumerate(batch.shape))
