"""Running a registered derivative, which is torch code for one segment, once for all of them.

It gets stand-ins for its tensors. An op that it calls on them takes one launch, and other torch functions
run on the flat tensors if they are elementwise, and otherwise as a vmap for each kind of segment.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from labkit.base import torch_internals as internals
from labkit.wiring.definition import Definition, Values
from labkit.wiring.op import Op
from labkit.wiring.ragged.binding import bind
from labkit.wiring.ragged.planning import Irregular, may_write
from labkit.wiring.ragged.values import Layout, Ragged, Segments, flats, map_by_kind
from labkit.wiring.rules import Rule

# Calls an op on values for all the segments.
CallOp = Callable[[Definition, Values, bool], list[Ragged]]

_ELEMENTWISE = {
    *("add", "sub", "__rsub__", "mul", "div", "__rdiv__", "neg", "pow", "square", "sqrt", "exp", "log"),
    *("contiguous", "clone", "float", "double", "zeros_like", "ones_like"),
}
_DESCRIBING = {"dtype", "device", "is_cpu", "is_cuda", "requires_grad", "is_floating_point", "element_size"}


class _RuleRun(NamedTuple):
    segments: Segments
    call_op: CallOp
    level: int | None


class _StandIn(Tensor):
    value: Ragged
    run: _RuleRun

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves, structure = internals.tree_flatten((args, kwargs or {}))
        run = next(leaf.run for leaf in leaves if isinstance(leaf, _StandIn))
        values = [_value_of(leaf) for leaf in leaves]
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if internals.current_level() != run.level or (may_write(name, kwargs) and not isinstance(func, Op)):
            raise Irregular

        def on(*own: Any) -> Any:
            args, kwargs = internals.tree_unflatten(own, structure)
            return func(*args, **kwargs)

        if isinstance(func, Op):
            op, inputs, validate = bind(func, run.segments, *internals.tree_unflatten(values, structure))
            return op.packed([_stand_in(output, run) for output in run.call_op(op, inputs, validate)])
        if name in _DESCRIBING:  # The flat tensor gives the same answer.
            return on(*flats(values))
        if name in _ELEMENTWISE and (layout := _common_layout(values)):
            return _stand_in(Ragged(on(*flats(values)), layout), run)
        return _kind_by_kind(on, values, run)


def _stand_in(value: Any, run: _RuleRun) -> Any:
    if not isinstance(value, Ragged):
        return value
    shape = value.layout.shapes[0].tolist()
    with internals.transforms_paused():
        tensor = torch.empty(shape, dtype=value.flat.dtype, device="meta").as_subclass(_StandIn)
    tensor.value, tensor.run = value, run
    return tensor


def _value_of(leaf: Any) -> Any:
    if isinstance(leaf, _StandIn):
        return leaf.value
    if isinstance(leaf, Tensor) and leaf.is_meta:
        raise Irregular  # It was computed from a stand-in, by code that does not ask.
    return leaf


def _common_layout(values: Values) -> Layout | None:
    first, *others = (value.layout for value in values if isinstance(value, Ragged))
    alike = all(first.has_shapes_of(other) and first.shared == other.shared for other in others)
    has_axes = first.shapes.shape[1] > 0  # Otherwise torch promotes dtypes in another way.
    return first if alike and has_axes and not any(isinstance(value, Tensor) for value in values) else None


def _kind_by_kind(function: Callable[..., Any], values: Values, run: _RuleRun) -> Any:
    """What is no tensor, such as a size, must be the same for every kind."""
    seen = []

    def tensors_of(*own: Any) -> list[Tensor]:
        leaves, structure = internals.tree_flatten(function(*own), lambda part: isinstance(part, torch.Size))
        seen.append(([Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves], structure))
        if seen[-1] != seen[0]:
            raise Irregular
        return [leaf for leaf in leaves if isinstance(leaf, Tensor)]

    results = iter(map_by_kind(tensors_of, run.segments, values))
    leaves, structure = seen[0]
    leaves = [_stand_in(next(results), run) if leaf is Tensor else leaf for leaf in leaves]
    return internals.tree_unflatten(leaves, structure)


def run_rule(
    rule: Rule,
    segments: Segments,
    call_op: CallOp,
    arguments: tuple[Values, Values, Values],
    names: Sequence[str],
    likes: Sequence[Layout | None],
    needs: Sequence[bool] = (),
) -> list[Ragged | None]:
    """The rule's results, one for each segment, in the shapes of `likes`. Where that is None, None."""
    run = _RuleRun(segments, call_op, internals.current_level())
    inputs, outputs, changes = ([_stand_in(value, run) for value in values] for values in arguments)
    try:
        found = rule.call(inputs, outputs, changes, names, needs)
    except Exception as error:
        raise Irregular from error  # If the fault is the rule's own, it will be raised again.
    results: list[Ragged | None] = []
    for value, like in zip(map(_value_of, found), likes, strict=True):
        if like is None or value is None:
            results.append(None)
        elif isinstance(value, Ragged) and value.layout.has_shapes_of(like):
            results.append(value.unshared())
        else:
            raise Irregular
    return results
