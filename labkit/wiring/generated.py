"""The derivatives of an op that has registered none. Each is a generated kernel, made into a further op.

Forward mode applies to any kernel, so it gives every higher order. Reverse mode is only ever applied to the
user's kernel: a derivative's own backward comes from forward mode, because second derivatives are symmetric.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from labkit.derivatives import Derivative, Kind, forward_mode, reverse_mode
from labkit.runtime import launch_shape
from labkit.wiring.execution import SIXTEEN_BIT, Call

if TYPE_CHECKING:
    from labkit.wiring.op import Op

Values = Sequence[Any]

_SYMBOLS = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def backward(op: "Op", inputs: Values, grads: Values, needs: Sequence[bool]) -> list[Any]:
    """A gradient or None for each input."""
    grads = _without_gaps(op, inputs, grads)
    derived, made = backward_op(op, inputs, grads, positions(needs))
    return _by_input(derived(*inputs, *grads), made.wrt, inputs)


def jvp(op: "Op", inputs: Values, tangents: Values) -> list[Any]:
    """A tangent or None for each output."""
    starts = op.starting_outputs(inputs)
    derived, made = jvp_op(op, inputs, starts, positions([tangent is not None for tangent in tangents]))
    given = [torch.zeros_like(inputs[k]) if tangents[k] is None else tangents[k] for k in made.wrt]
    floats = positions([start.is_floating_point() for start in starts])
    return placed(derived(*inputs, *given)[len(starts) :], floats, len(starts))


def has_backward(op: "Op", inputs: Values, outputs: Values) -> bool:
    return op.rules.backward is not None or _can_generate(op, _kinds(inputs), _kinds(outputs))


@functools.cache
def _can_generate(op: "Op", inputs: Sequence[Kind], outputs: Sequence[Kind]) -> bool:
    try:
        reverse_mode(
            op.frozen,
            inputs,
            outputs,
            positions([k.dtype.kind == "f" and k.ndim is not None for k in inputs]),
        )
    except NotImplementedError:
        return False
    return True


def kernel(op: "Op", mode: Callable[..., Any], inputs: Values, wrt: Sequence[str] | None) -> Any:
    """The kernel of `backward_op` or `jvp_op`, for a learner to read and launch."""
    names, starts = op.names(len(inputs)), op.starting_outputs(inputs)
    floats = [
        name for name, v in zip(names, inputs, strict=True) if isinstance(v, Tensor) and v.is_floating_point()
    ]
    chosen = floats if wrt is None else [wrt] if isinstance(wrt, str) else wrt
    if not chosen or not set(chosen) <= set(floats):
        raise ValueError(
            f"wrt must name floating-point tensors among the inputs of {op.name}, which are "
            f"({', '.join(floats)}), but is {wrt!r}."
        )
    return mode(op, inputs, starts, positions([name in chosen for name in names]))[0].kernel


def backward_op(op: "Op", inputs: Values, outputs: Values, wrt: tuple[int, ...]) -> tuple["Op", Derivative]:
    """An op from the inputs and the outputs' gradients to the inputs' gradients."""
    return _generated(op, reverse_mode, _make_backward_op, _kinds(inputs), _kinds(outputs), wrt)


def jvp_op(op: "Op", inputs: Values, outputs: Values, wrt: tuple[int, ...]) -> tuple["Op", Derivative]:
    """An op from the inputs and their tangents to the outputs and theirs."""
    return _generated(op, forward_mode, _make_jvp_op, _kinds(inputs), _kinds(outputs), wrt)


@functools.cache
def _generated(
    op: "Op", mode: Callable[..., Derivative], make: Any, inputs: Any, outputs: Any, wrt: tuple[int, ...]
) -> tuple["Op", Derivative]:
    made = mode(op.frozen, inputs, outputs, wrt)
    return make(op, made, len(inputs)), made


def _make_backward_op(op: "Op", made: Derivative, count: int) -> "Op":
    def outputs(*args: Any) -> list[Tensor]:
        flags = [torch.zeros_like(_indexable(args[count + k]), dtype=torch.int32) for k in made.claimed]
        return [torch.zeros_like(_indexable(args[k])) for k in made.wrt] + flags

    def grid(*args: Any) -> Any:
        blocks, threads, _ = op.launch_shape(args[:count], args[count])
        if made.axes < 3 and op.grid and np.prod(blocks):
            _require_axes(op, made.axes, *launch_shape(blocks, threads))
        return blocks, threads

    def second_order(args: Values, outputs: Values, cotangents: Values, needs: Sequence[bool]) -> list[Any]:
        inputs, grads = args[:count], args[count:]
        along = _by_input(cotangents, made.wrt, inputs)
        to_inputs, to_grads = [None] * count, [None] * len(grads)
        if wrt := positions(needs[:count]):
            other, its = backward_op(op, inputs, grads, wrt)
            to_inputs = _by_input(jvp(other, args, along + to_grads), its.wrt, inputs)
        return to_inputs + (jvp(op, inputs, along) if any(needs[count:]) else to_grads)

    return _derived(op, "backward", made, outputs, grid, second_order)


def _make_jvp_op(op: "Op", made: Derivative, count: int) -> "Op":
    def outputs(*args: Any) -> list[Tensor]:
        starts = op.starting_outputs(args[:count])
        return [*starts, *(torch.zeros_like(start) for start in starts if start.is_floating_point())]

    def grid(*args: Any) -> Any:
        blocks, threads, shared_bytes = op.launch_shape(args[:count], args[0])
        return blocks, threads, made.shared_bytes(shared_bytes)

    def second_order(args: Values, outputs: Values, cotangents: Values, needs: Sequence[bool]) -> list[Any]:
        # Only the tangents leave this op, so only they have gradients.
        inputs, floats = args[:count], positions([each is not None for each in cotangents])
        floats = floats[: len(floats) // 2]
        grads = placed(cotangents[-len(floats) :], floats, len(cotangents) - len(floats))
        wanted = [need or k in made.wrt for k, need in enumerate(needs[:count])]
        gradients, changes = changes_of_backward(
            op, inputs, grads, wanted, placed(args[count:], made.wrt, count)
        )
        return changes + [gradients[k] for k in made.wrt]

    return _derived(op, "jvp", made, outputs, grid if op.grid else None, second_order)


def _derived(op: "Op", suffix: str, made: Derivative, outputs: Any, grid: Any, second_order: Any) -> "Op":
    derived = type(op)(made.kernel, outputs=outputs, grid=grid, name=f"{op.name}_{suffix}", widen=True)
    derived.register_backward(second_order)
    derived.backward_may_sum = False
    return derived


def changes_of_backward(
    op: "Op", inputs: Values, grads: Values, needs: Sequence[bool], tangents: Values
) -> tuple[list[Any], list[Any]]:
    """The op's gradients, by whichever backward it has, and their tangents as the inputs move."""
    moving = positions([tangent is not None for tangent in tangents])

    def gradients(*moved: Tensor) -> dict[int, Tensor]:
        values = tuple(moved[moving.index(k)] if k in moving else value for k, value in enumerate(inputs))
        if rule := op.rules.backward:
            outputs = op.apply(Call(op, False), values) if rule.reads_outputs else (None,) * len(grads)
            returned = rule.function(
                values, outputs, tuple(grads), **{"needs": needs} if rule.takes_needs else {}
            )
            found = rule.results(returned, op.names(len(inputs)), "gradient")
        else:
            found = backward(op, values, grads, needs)
        return {k: gradient for k, gradient in enumerate(found) if needs[k] and gradient is not None}

    starts, steps = (tuple(values[k].contiguous() for k in moving) for values in (inputs, tangents))
    found, changes = torch.func.jvp(gradients, starts, steps)[:2]
    return [*map(found.get, range(len(inputs)))], [*map(changes.get, range(len(inputs)))]


def _require_axes(op: "Op", axes: int, blocks: Any, threads: Any) -> None:
    if max(*blocks[axes:], *threads[axes:]) > 1:
        raise NotImplementedError(
            f"labkit cannot generate a backward for {op.name}, because its grid ({blocks}, {threads}) "
            "has an axis that the kernel never asks about, so threads repeat each other's stores. "
            "Remove that axis from `grid`, or use `register_backward`."
        )


def _without_gaps(op: "Op", inputs: Values, grads: Values) -> Values:
    """An integer output has no gradient, but the kernel may ask for its shape."""
    if all(grad is not None for grad in grads):
        return grads
    starts = op.starting_outputs(inputs)
    return [start if grad is None else grad for start, grad in zip(starts, grads, strict=True)]


def _indexable(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() else tensor[None]


def _by_input(results: Values, wrt: Sequence[int], inputs: Values) -> list[Any]:
    """A backward op's results in their inputs' places. That of a 0-d input loses its extra axis."""
    gradients = [result if inputs[k].dim() else result[0] for k, result in zip(wrt, results, strict=False)]
    return placed(gradients, wrt, len(inputs))


def positions(flags: Sequence[bool]) -> tuple[int, ...]:
    return tuple(k for k, flag in enumerate(flags) if flag)


def placed(values: Values, places: Sequence[int], count: int) -> list[Any]:
    """A list of `count` items: the first values at these places, and None elsewhere."""
    return [*map(dict(zip(places, values, strict=False)).get, range(count))]


def _kinds(values: Values) -> tuple[Kind, ...]:
    return tuple(
        _array_kind(value.dtype, value.dim())
        if isinstance(value, Tensor)
        else Kind(np.dtype(_SYMBOLS.get(type(value), type(value))))
        for value in values
    )


@functools.cache
def _array_kind(dtype: torch.dtype, ndim: int) -> Kind:
    """Generated kernels get 16-bit floats as float32."""
    return Kind(np.dtype("float32" if dtype in SIXTEEN_BIT else str(dtype).removeprefix("torch.")), ndim)
