"""The derivatives of an op that has registered none. Each is a generated kernel, made into a further op.

Forward mode applies to any kernel, so it gives every higher order. Reverse mode is only ever applied to the
user's kernel: a derivative's own backward comes from forward mode, because second derivatives are symmetric.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from labkit.base.numba_internals.functions import Jitted
from labkit.derivatives import Buffer, Derivative, forward_mode, reverse_mode
from labkit.kernel import first_reading
from labkit.wiring import summing
from labkit.wiring.batch import ONE_SAMPLE, Batch, Grid, Shape
from labkit.wiring.calling import call_op
from labkit.wiring.definition import Definition, Values
from labkit.wiring.execution import LaunchPlan, fill, plan, sample_grid
from labkit.wiring.growing import Growth
from labkit.wiring.registry import add_entry
from labkit.wiring.rules import Rule, Rules
from labkit.wiring.variants import Sample, launch_of, require_suits, variant

# A derivative as an op, and the positions of the inputs that it differentiates by.
Derived = tuple[Definition, tuple[int, ...]]

_LARGE = 2**20


def backward(op: Definition, inputs: Values, grads: Values, needs: Sequence[bool]) -> list[Any]:
    """A gradient or None for each input."""
    grads = _without_gaps(op, inputs, grads)
    derived, wrt = backward_op(op, inputs, grads, positions(needs), shared=_summed(inputs))
    return _by_input(call_op(derived, (*inputs, *grads)), wrt, inputs)


def jvp(op: Definition, inputs: Values, tangents: Values) -> list[Any]:
    """A tangent or None for each output."""
    starts = op.starting_outputs(inputs)
    derived, wrt = jvp_op(op, inputs, starts, positions([tangent is not None for tangent in tangents]))
    count, floats = len(starts), positions([start.is_floating_point() for start in starts])
    del starts
    given = [torch.zeros_like(inputs[k]) if tangents[k] is None else tangents[k].to(inputs[k]) for k in wrt]
    return placed(call_op(derived, (*inputs, *given))[count:], floats, count)


def kernel(mode: Callable[..., Derived], op: Definition, inputs: Values, wrt: Sequence[str] | None) -> Jitted:
    """The kernel of `backward_op` or `jvp_op`, for a learner to read and launch."""
    names, starts = op.names(len(inputs)), op.starting_outputs(inputs)
    floats = [
        names[k] for k, value in enumerate(inputs) if torch.is_tensor(value) and value.is_floating_point()
    ]
    chosen = floats if wrt is None else [wrt] if isinstance(wrt, str) else wrt
    if not chosen or not set(chosen) <= set(floats):
        raise ValueError(
            f"wrt must name floating-point tensors among the inputs of {op.name}, which are "
            f"({', '.join(floats)}), but is {wrt!r}."
        )
    derived = mode(op, inputs, starts, positions([name in chosen for name in names]))[0]

    def its_plan(*args: Any) -> LaunchPlan:
        outputs = [start.detach().clone() for start in derived.starting_outputs(args)]
        if growth := derived.growth:
            outputs = growth.with_room(outputs, growth.first_guess(outputs))
        return plan(derived, ONE_SAMPLE, args, outputs)

    made = derived.found.derived[Derivative].listing.kernel()
    made.plan = its_plan
    return made


def backward_op(
    op: Definition,
    inputs: Values,
    outputs: Values,
    wrt: Sequence[int],
    others: Sequence[Sample] = (),
    shared: Collection[int] = (),
) -> Derived:
    """An op from the inputs and the outputs' gradients to the inputs' gradients, and then its scratch.

    It suits the sizes of this sample and of `others`. Samples may add into one gradient of a `shared` input.
    """
    made, wrt = variant(op, reverse_mode, [(inputs, outputs), *others], wrt, shared)
    return op.derived(made, lambda: _make_backward_op(op, made, wrt, len(inputs))), wrt


def jvp_op(
    op: Definition, inputs: Values, outputs: Values, wrt: Sequence[int], others: Sequence[Sample] = ()
) -> Derived:
    """An op from the inputs and their tangents to the outputs, the float ones' tangents, and its scratch."""
    visible = [k for k in wrt if k not in op.hidden]
    made, taken = variant(op, forward_mode, [(inputs, outputs), *others], visible)
    # A starting value's tangent is where its output's tangent starts, so the kernel need not take it.
    wrt = (*taken, *(k for k in wrt if k in (op.starts or ()) and k not in taken))
    is_float = [output.is_floating_point() for output in outputs]
    return op.derived((made, wrt), lambda: _make_jvp_op(op, made, wrt, len(inputs), is_float)), wrt


def _make_backward_op(op: Definition, made: Derivative, wrt: tuple[int, ...], count: int) -> Definition:
    passed = op.passed(range(count))

    def source(buffer: Buffer) -> int | None:
        """The position among this op's inputs of what the buffer starts as."""
        if buffer.like is None or buffer.start == "zeros":
            return None
        output = buffer.like - len(passed)
        return count + output if buffer.start == "gradient" else op.starts[output] if op.starts else None

    def outputs(*args: Any) -> list[Tensor]:
        inputs, grads, results = args[:count], args[count:], []
        reads_outputs = any(each.start == "output" for each in made.buffers)
        starts = op.starting_outputs(inputs) if reads_outputs else ()
        for buffer in (each for each in made.buffers if each.like is not None):
            like = [*op.passed(inputs), *(starts if buffer.start == "output" else grads)][buffer.like or 0]
            like, dtype = like if buffer.start == "output" else _indexable(like), _dtype_of(buffer)
            results.append(_zeros_like(like, dtype) if buffer.start == "zeros" else like.to(dtype))
        return results + _scratch(op, made, inputs, grads)

    def second_order(args: Values, outputs: Values, cotangents: Values, needs: Sequence[bool]) -> list[Any]:
        inputs, grads = args[:count], args[count:]
        along = _by_input(cotangents, wrt, inputs)
        to_inputs, to_grads = [None] * count, [None] * len(grads)
        if needed := positions(needs[:count]):
            other, its = backward_op(op, inputs, grads, needed)
            to_inputs = _by_input(jvp(other, args, along + to_grads), its, inputs)
        return to_inputs + (jvp(op, inputs, along) if any(needs[count:]) else to_grads)

    def grid(*args: Any) -> Grid:
        return _grid(op, made, args[:count], args[count:])

    starts = tuple(map(source, made.buffers))
    return _derived(
        op, "backward", made, second_order, outputs=outputs, grid=grid, starts=starts, growth=_growth(made)
    )


def _growth(made: Derivative) -> Growth | None:
    tapes = {
        position: {
            axis: made.growing.index(size) for axis, size in enumerate(each.axes) if size in made.growing
        }
        for position, each in enumerate(made.buffers)
        if not set(made.growing).isdisjoint(each.axes)
    }
    return Growth(tapes, len(made.buffers) - 1) if tapes else None


def _make_jvp_op(
    op: Definition, made: Derivative, wrt: tuple[int, ...], count: int, is_float: Sequence[bool]
) -> Definition:
    results, floats = len(is_float), positions(is_float)
    starts = op.starts or (None,) * results
    tangent_starts = [count + wrt.index(starts[k]) if starts[k] in wrt else None for k in floats]

    def outputs(*args: Any) -> list[Tensor]:
        values = op.starting_outputs(args[:count])
        tangents = [
            torch.zeros_like(values[k])
            if place is None
            else args[place].to(values[k].dtype).reshape_as(values[k])
            for k, place in zip(floats, tangent_starts, strict=True)
        ]
        return values + tangents + _scratch(op, made, args[:count], values)

    def grid(*args: Any) -> Grid:
        return _grid(op, made, args[:count], () if op.grid else op.starting_outputs(args[:count]))

    def second_order(args: Values, outputs: Values, cotangents: Values, needs: Sequence[bool]) -> list[Any]:
        # Only the tangents leave this op, so only they have gradients.
        grads = placed(cotangents[results:], floats, results)
        wanted = [need or k in wrt for k, need in enumerate(needs[:count])]
        tangents = placed(args[count:], wrt, count)
        gradients, changes = _changes_of_backward(op, args[:count], grads, wanted, tangents)
        return changes + [gradients[k] for k in wrt]

    if growth := op.growth:
        twins = {results + floats.index(k): axes for k, axes in growth.tapes.items() if k in floats}
        growth = growth._replace(tapes=growth.tapes | twins)
    hidden = (*op.hidden, *range(count + len(made.wrt), count + len(wrt)))
    all_starts = (*starts, *tangent_starts, *[None] * len(made.buffers))
    parts = {"outputs": outputs, "grid": grid, "starts": all_starts, "hidden": hidden, "growth": growth}
    return _derived(op, "jvp", made, second_order, **parts)


def _derived(op: Definition, suffix: str, made: Derivative, backward: Callable, **parts: Any) -> Definition:
    name, reading = f"{op.name}_{suffix}", first_reading(made.kernel)
    key = f"{op.key} {suffix}={reading.fingerprint},{made.limits},{parts['starts']}"
    rules = Rules(backward=Rule("backward", name, backward))
    derived = dataclasses.replace(op, name=name, key=key, reading=reading, rules=rules, **parts)
    derived = _growing(derived, derived.growth) if derived.growth else derived
    derived.found.backward_may_sum, derived.found.derived[Derivative] = False, made
    add_entry(op.module, name)
    return derived


def _growing(op: Definition, growth: Growth) -> Definition:
    @functools.lru_cache(maxsize=64)
    def room_for(shapes: tuple[Shape, ...]) -> list[int]:
        """What the last call with these shapes needed."""
        return []

    def launch(batch: Batch, *args: Any) -> None:
        split = len(op.hidden) + len(op.parameters) - len(op.starts or ())
        inputs, outputs = args[:split], args[split:]
        last = room_for(tuple(each.shape for each in args if isinstance(each, Tensor)))
        # `fill` copies the starts that we still hold, so a failed try leaves them as they were.
        last[:] = growth.fill(
            outputs,
            list(last) or growth.first_guess(outputs),
            lambda room: fill(op, batch, inputs, growth.with_room(outputs, room, batch.levels)),
        )

    # The validation does nothing, but marks the op as one that reads values on the host.
    rules = dataclasses.replace(op.rules, launch=launch, validation=lambda *inputs: None)
    return dataclasses.replace(op, rules=rules)


def _grid(op: Definition, made: Derivative, inputs: Values, outputs: Values) -> Grid:
    blocks, threads, shared_bytes = grid = sample_grid(op, inputs, outputs)
    require_suits(op, made, launch_of(op, inputs, outputs, grid))
    return blocks, threads, made.shared_bytes(shared_bytes)


def _scratch(op: Definition, made: Derivative, inputs: Values, outputs: Values) -> list[Tensor]:
    if not (buffers := [each for each in made.buffers if each.like is None]):
        return []
    launch = launch_of(op, inputs, outputs, sample_grid(op, inputs, outputs))
    like = next(value for value in inputs if isinstance(value, Tensor))
    shapes = (made.shape(each, launch, [0] * len(made.growing)) for each in buffers)
    return [
        (like.new_zeros if each.start == "zeros" else like.new_empty)(shape, dtype=_dtype_of(each))
        for each, shape in zip(buffers, shapes, strict=True)
    ]


def _zeros_like(like: Tensor, dtype: torch.dtype) -> Tensor:
    """Large ones are left for the launch to fill in, which gives them huge pages first."""
    if isinstance(count := like.numel(), int) and count >= _LARGE:
        return like.new_zeros((), dtype=dtype).expand(like.shape)
    return torch.zeros_like(like, dtype=dtype)


def _dtype_of(buffer: Buffer) -> torch.dtype:
    return getattr(torch, buffer.dtype.name)


def _summed(inputs: Values) -> list[int]:
    """The inputs for which the samples of a vmap may add into one gradient."""
    if not (attempt := summing.attempt.get()):
        return []
    fewest = summing.WORTH_SUMMING / attempt.samples.batch.size
    shapes = [own for own, needed, shared in attempt.inputs if needed and shared and math.prod(own) >= fewest]
    return [k for k, value in enumerate(inputs) if isinstance(value, Tensor) and value.shape in shapes]


def _changes_of_backward(
    op: Definition, inputs: Values, grads: Values, needs: Sequence[bool], tangents: Values
) -> tuple[list[Any], list[Any]]:
    """The op's gradients, by whichever backward it has, and their tangents as the inputs move."""
    moving = positions([tangent is not None for tangent in tangents])

    def gradients(*moved: Tensor) -> dict[int, Tensor]:
        values = tuple(moved[moving.index(k)] if k in moving else value for k, value in enumerate(inputs))
        reads_outputs = op.rules.backward and op.rules.backward.reads_outputs
        outputs = call_op(op, values, False) if reads_outputs else (None,) * len(grads)
        found = op.derivatives.backward(op, values, outputs, grads, needs)
        return {k: gradient for k, gradient in enumerate(found) if needs[k] and gradient is not None}

    starts, steps = (tuple(values[k].contiguous() for k in moving) for values in (inputs, tangents))
    found, changes = torch.func.jvp(gradients, starts, steps)[:2]
    return [*map(found.get, range(len(inputs)))], [*map(changes.get, range(len(inputs)))]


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
