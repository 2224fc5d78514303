"""The derivatives of an op that has registered none. Each is a generated kernel, made into a further op.

Forward mode applies to any kernel, so it gives every higher order. Reverse mode is only ever applied to the
user's kernel: a derivative's own backward comes from forward mode, because second derivatives are symmetric.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from labkit.base.numba_internals.functions import Jitted
from labkit.derivatives import Derivative, Kind, forward_mode, reverse_mode
from labkit.kernel import first_reading
from labkit.runtime import launch_shape
from labkit.wiring.calling import call_op
from labkit.wiring.definition import Definition, Values
from labkit.wiring.execution import SIXTEEN_BIT, sample_grid
from labkit.wiring.registry import add_entry
from labkit.wiring.rules import Rule, Rules

# A derivative as an op, and the positions of the inputs that it differentiates by.
Derived = tuple[Definition, tuple[int, ...]]

_SYMBOLS = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def backward(op: Definition, inputs: Values, grads: Values, needs: Sequence[bool]) -> list[Any]:
    """A gradient or None for each input."""
    grads = _without_gaps(op, inputs, grads)
    derived, wrt = backward_op(op, inputs, grads, positions(needs))
    return _by_input(call_op(derived, (*inputs, *grads)), wrt, inputs)


def jvp(op: Definition, inputs: Values, tangents: Values) -> list[Any]:
    """A tangent or None for each output."""
    starts = op.starting_outputs(inputs)
    derived, wrt = jvp_op(op, inputs, starts, positions([tangent is not None for tangent in tangents]))
    given = [torch.zeros_like(inputs[k]) if tangents[k] is None else tangents[k] for k in wrt]
    floats = positions([start.is_floating_point() for start in starts])
    return placed(call_op(derived, (*inputs, *given))[len(starts) :], floats, len(starts))


def has_backward(op: Definition, inputs: Values, outputs: Values) -> bool:
    def can_generate() -> bool:
        try:
            backward_op(op, inputs, outputs, floats)
        except NotImplementedError:
            return False
        return True

    floats = positions([isinstance(value, Tensor) and value.is_floating_point() for value in inputs])
    return bool(op.rules.backward) or op.derived(
        (has_backward, _kinds(inputs), _kinds(outputs)), can_generate
    )


def kernel(op: Definition, mode: Callable[..., Derived], inputs: Values, wrt: Sequence[str] | None) -> Jitted:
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
    derived = mode(op, inputs, starts, positions([name in chosen for name in names]))[0]
    return derived.found.derived[Derivative].kernel


def backward_op(op: Definition, inputs: Values, outputs: Values, wrt: tuple[int, ...]) -> Derived:
    """An op from the inputs and the outputs' gradients to the inputs' gradients."""
    key = _kinds(inputs), _kinds(outputs), wrt
    return op.derived((backward_op, *key), lambda: _make_backward_op(op, *key))


def jvp_op(op: Definition, inputs: Values, outputs: Values, wrt: tuple[int, ...]) -> Derived:
    """An op from the inputs and their tangents to the outputs and theirs."""
    key = _kinds(inputs), _kinds(outputs), wrt
    return op.derived((jvp_op, *key), lambda: _make_jvp_op(op, *key))


def _generate(
    op: Definition,
    mode: Callable[..., Derivative],
    inputs: Sequence[Kind],
    outputs: Sequence[Kind],
    wrt: Sequence[int],
) -> tuple[Derivative, tuple[int, ...]]:
    """The derivative's kernel, and its `wrt` as positions among the op's inputs and not the kernel's."""
    places = [*op.passed(range(len(inputs))), *(op.starts or ())]
    key = tuple(op.passed(inputs)), tuple(outputs), tuple(places.index(k) for k in wrt)
    made = op.reading.derived((mode, *key), lambda: mode(op.reading.kernel, *key))
    return made, tuple(places[k] for k in made.wrt)


def _make_backward_op(
    op: Definition, inputs: Sequence[Kind], results: Sequence[Kind], asked: tuple[int, ...]
) -> Derived:
    if set(asked) & set(op.hidden):
        raise NotImplementedError(f"labkit cannot generate a backward for the starting values of {op.name}.")
    (made, wrt), count = _generate(op, reverse_mode, inputs, results, asked), len(inputs)

    def outputs(*args: Any) -> list[Tensor]:
        flags = [torch.zeros_like(_indexable(args[count + k]), dtype=torch.int32) for k in made.claimed]
        return [torch.zeros_like(_indexable(args[k])) for k in wrt] + flags

    def grid(*args: Any) -> Any:
        blocks, threads, _ = sample_grid(op, args[:count], args[count:])
        if made.axes < 3 and op.grid and np.prod(blocks):
            _require_axes(op, made.axes, *launch_shape(blocks, threads))
        return blocks, threads

    def second_order(args: Values, outputs: Values, cotangents: Values, needs: Sequence[bool]) -> list[Any]:
        inputs, grads = args[:count], args[count:]
        along = _by_input(cotangents, wrt, inputs)
        to_inputs, to_grads = [None] * count, [None] * len(grads)
        if needed := positions(needs[:count]):
            other, its = backward_op(op, inputs, grads, needed)
            to_inputs = _by_input(jvp(other, args, along + to_grads), its, inputs)
        return to_inputs + (jvp(op, inputs, along) if any(needs[count:]) else to_grads)

    return _derived(op, "backward", made, second_order, outputs=outputs, grid=grid, starts=()), wrt


def _make_jvp_op(
    op: Definition, inputs: Sequence[Kind], results: Sequence[Kind], asked: tuple[int, ...]
) -> Derived:
    count, starts = len(inputs), op.starts or (None,) * len(results)
    made, taken = _generate(op, forward_mode, inputs, results, [k for k in asked if k not in op.hidden])
    # A starting value's tangent is where its output's tangent starts, so the kernel need not take it.
    wrt = (*taken, *(k for k in asked if k in starts and k not in taken))
    floats = positions([kind.dtype.kind == "f" for kind in results])
    tangent_starts = [count + wrt.index(starts[k]) if starts[k] in wrt else None for k in floats]

    def outputs(*args: Any) -> list[Tensor]:
        values = op.starting_outputs(args[:count])
        pairs = zip(floats, tangent_starts, strict=True)
        return [
            *values,
            *(torch.zeros_like(values[k]) if place is None else args[place] for k, place in pairs),
        ]

    def grid(*args: Any) -> Any:
        blocks, threads, shared_bytes = sample_grid(
            op, args[:count], () if op.grid else op.starting_outputs(args[:count])
        )
        return blocks, threads, made.shared_bytes(shared_bytes)

    def second_order(args: Values, outputs: Values, cotangents: Values, needs: Sequence[bool]) -> list[Any]:
        # Only the tangents leave this op, so only they have gradients.
        grads = placed(cotangents[len(results) :], floats, len(results))
        wanted = [need or k in wrt for k, need in enumerate(needs[:count])]
        gradients, changes = changes_of_backward(
            op, args[:count], grads, wanted, placed(args[count:], wrt, count)
        )
        return changes + [gradients[k] for k in wrt]

    hidden = (*op.hidden, *range(count + len(taken), count + len(wrt)))
    parts = {"outputs": outputs, "grid": grid, "starts": (*starts, *tangent_starts), "hidden": hidden}
    return _derived(op, "jvp", made, second_order, **parts), wrt


def _derived(
    op: Definition, suffix: str, made: Derivative, backward: Callable[..., Values], **parts: Any
) -> Definition:
    name, reading = f"{op.name}_{suffix}", first_reading(made.kernel)
    key = f"{op.key} {suffix}={reading.fingerprint},{parts['starts']}"
    rules = Rules(backward=Rule("backward", name, backward))
    derived = dataclasses.replace(op, name=name, key=key, reading=reading, rules=rules, widen=True, **parts)
    derived.found.backward_may_sum, derived.found.derived[Derivative] = False, made
    add_entry(op.module, name)
    return derived


def changes_of_backward(
    op: Definition, inputs: Values, grads: Values, needs: Sequence[bool], tangents: Values
) -> tuple[list[Any], list[Any]]:
    """The op's gradients, by whichever backward it has, and their tangents as the inputs move."""
    moving = positions([tangent is not None for tangent in tangents])

    def gradients(*moved: Tensor) -> dict[int, Tensor]:
        values = tuple(moved[moving.index(k)] if k in moving else value for k, value in enumerate(inputs))
        if rule := op.rules.backward:
            outputs = call_op(op, values, False) if rule.reads_outputs else (None,) * len(grads)
            found = rule.call(values, outputs, grads, op.names(len(inputs)), needs)
        else:
            found = backward(op, values, grads, needs)
        return {k: gradient for k, gradient in enumerate(found) if needs[k] and gradient is not None}

    starts, steps = (tuple(values[k].contiguous() for k in moving) for values in (inputs, tangents))
    found, changes = torch.func.jvp(gradients, starts, steps)[:2]
    return [*map(found.get, range(len(inputs)))], [*map(changes.get, range(len(inputs)))]


def _require_axes(op: Definition, axes: int, blocks: Any, threads: Any) -> None:
    if max(*blocks[axes:], *threads[axes:]) > 1:
        raise NotImplementedError(
            f"labkit cannot generate a backward for {op.name}, because its grid ({blocks}, {threads}) "
            "has an axis that the kernel never asks about, so threads repeat each other's stores. "
            "Remove that axis from `grid`, or use `register_backward`."
        )


def _without_gaps(op: Definition, inputs: Values, grads: Values) -> Values:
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
