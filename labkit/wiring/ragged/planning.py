"""What an op's `outputs` and `grid` come to for each kind of segment."""

import operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from labkit.base import torch_internals as internals
from labkit.kernel import Effects, effects_of
from labkit.runtime import launch_shape
from labkit.wiring.definition import Definition, Values
from labkit.wiring.execution import sample_grid
from labkit.wiring.ragged.values import Layout, Ragged, Segments, layouts_of, ranks_in, signature

_KEPT_KINDS = 4096
_FILLS = {"empty": None, "zeros": 0, "ones": 1}
# These keep the elements in their order.
_COPIES = {"clone", "contiguous", "to", "float", "double", "reshape", "reshape_as", "flatten", "__getitem__"}
# What is written through their results cannot be seen.
_HAND_OUT_MEMORY = {"numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage"}


class Irregular(Exception):
    """The op does something that one launch cannot follow. It is then called for each kind of segment."""


@dataclass(frozen=True)
class Fill:
    # None where the kernel sets every element.
    value: complex | None


@dataclass(frozen=True)
class Copy:
    position: int


# An output's starting value. None if it takes torch code to compute.
Start = Fill | Copy | None


class _KindPlan(NamedTuple):
    shapes: tuple[tuple[int, ...], ...]
    # Each output's dtype, device and rank, and the type of tuple or list that holds them.
    form: tuple[tuple[tuple[torch.dtype, torch.device, int], ...], type | None]
    starts: tuple[Start, ...]
    # Blocks along x, y and z, then threads, then bytes of dynamic shared memory.
    grid: tuple[int, ...]


class RaggedPlan(NamedTuple):
    layouts: list[Layout]
    dtypes: list[torch.dtype]
    starts: list[Start]
    # A row for each kind, as in `_KindPlan.grid`.
    grids: np.ndarray
    effects: Effects
    device: torch.device

    def stand_ins(self) -> list[Ragged]:
        """The outputs' layouts, dtypes and device, with no elements."""
        pairs = zip(self.layouts, self.dtypes, strict=True)
        return [Ragged(torch.empty(0, dtype=dtype, device=self.device), layout) for layout, dtype in pairs]

    def filled(self, output: int, value: complex | None) -> Ragged:
        layout, dtype = self.layouts[output], self.dtypes[output]
        flat = torch.empty(layout.size, dtype=dtype, device=self.device)
        return Ragged(flat if value is None else flat.fill_(value), layout)


def remembered(op: Definition, topic: Hashable) -> dict[Hashable, Any]:
    """Where to keep what has been found for each kind's sizes, if it will be the same next time."""
    kept: dict[Hashable, Any] = op.derived(topic, dict) if op.outputs_is_pure else {}
    if sum(map(len, list(kept.values()))) > _KEPT_KINDS:
        kept.clear()
    return kept


def plan_for(op: Definition, segments: Segments, values: Values) -> RaggedPlan:
    tensors = [value for value in values if isinstance(value, Ragged)]
    device = tensors[0].flat.device
    has_own_launch = op.rules.launch and not op.growth
    if has_own_launch or any(value.flat.device != device for value in tensors):
        raise Irregular
    common, sizes = signature(values)
    known: dict[Hashable, _KindPlan] = remembered(op, plan_for).setdefault(common, {})
    kinds = [known.get(own) or known.setdefault(own, _probe(op, values, k)) for k, own in enumerate(sizes)]
    forms = {kind.form for kind in kinds}
    outputs, op.found.structure = forms.pop()
    if forms or any(place != device for _, place, _ in outputs):
        raise Irregular
    passed = op.passed(ranks_in(layouts_of(values)))
    effects = effects_of(op.reading, (*passed, *(rank for *_, rank in outputs)))
    if any(use.write for use in effects.uses[: len(passed)]):
        raise Irregular  # The op itself will say what is wrong.
    shapes = zip(*(kind.shapes for kind in kinds), strict=True)
    starts = map(set, zip(*(kind.starts for kind in kinds), strict=True))
    return RaggedPlan(
        [Layout(segments, np.array(own, np.int64)) for own in shapes],
        [dtype for dtype, *_ in outputs],
        [own.pop() if len(own) == 1 else None for own in starts],
        np.array([kind.grid for kind in kinds], np.int64),
        effects,
        device,
    )


def _probe(op: Definition, values: Values, kind: int) -> _KindPlan:
    """Under a vmap, so that a function that reads values or draws random ones raises."""
    level = internals.enter_vmap(1, "error")
    try:
        inputs = [
            internals.add_batch_dim(_zeros(value, kind), 0, level) if isinstance(value, Ragged) else value
            for value in values
        ]
        with _Starts(inputs) as seen:
            outputs = op.starting_outputs(inputs)
        blocks, threads, shared_bytes = sample_grid(op, inputs, outputs)
        is_empty = not np.all(blocks)
        grid = (0, 1, 1, 1, 1, 1) if is_empty else sum(launch_shape(blocks, threads), ())
        return _KindPlan(
            tuple(tuple(output.shape) for output in outputs),
            (tuple((t.dtype, t.device, t.dim()) for t in outputs), op.found.structure),
            tuple(seen.starts.get(id(output), (None, None))[1] for output in outputs),
            (*grid, 0 if is_empty else operator.index(shared_bytes)),
        )
    except Exception as error:
        raise Irregular from error
    finally:
        internals.leave_vmap()


def _zeros(value: Ragged, kind: int) -> Tensor:
    zeros = value.stand_in(kind)[None]
    return zeros if value.layout.shared else zeros.contiguous()  # What is shared may be large.


class _Starts(TorchFunctionMode):
    """Collects the tensors that hold one number throughout, or an input's values."""

    def __init__(self, inputs: Values) -> None:
        super().__init__()
        self._inputs = inputs
        # Each entry holds its tensor, so that the id is not reused.
        self.starts: dict[int, tuple[Tensor, Start]] = {
            id(value): (value, Copy(position))
            for position, value in enumerate(inputs)
            if isinstance(value, Tensor)
        }

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        fill = name.removeprefix("new_").removesuffix("_like")
        start: Start = None
        if fill in _FILLS:
            start = Fill(_FILLS[fill])
        elif fill == "full" and isinstance(value := (kwargs or {}).get("fill_value", args[-1]), int | float):
            start = Fill(value)
        elif name in _COPIES and (name != "__getitem__" or args[1] is None):
            start = self.starts.get(id(args[0]), (None, None))[1]
            # One conversion is made again when the start is. A second could undo the rounding of the first.
            is_first = isinstance(start, Copy) and args[0].dtype == self._inputs[start.position].dtype
            if result.dtype != args[0].dtype and not is_first:
                start = None
        elif may_write(name, kwargs) or name.endswith("grad_enabled") or name in _HAND_OUT_MEMORY:
            self.starts.clear()
        if start is not None:
            self.starts[id(result)] = result, start
        return result


def may_write(name: str, kwargs: dict[str, Any] | None) -> bool:
    """Whether a torch function may change an argument in place, going by torch's naming rules."""
    in_place = name.startswith(("__i", "__set")) or (name.endswith("_") and not name.endswith("__"))
    return in_place or bool(kwargs and ("out" in kwargs or kwargs.get("inplace")))
