"""The derivatives of a ragged op, as in `wiring.generated`, but on all the segments at once."""

import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from labkit.wiring import generated
from labkit.wiring.definition import Definition, Values
from labkit.wiring.function import is_differentiable
from labkit.wiring.generated import Derived, placed, positions
from labkit.wiring.ragged.form import run_ragged
from labkit.wiring.ragged.planning import Irregular, RaggedPlan, plan_for, remembered
from labkit.wiring.ragged.registered import run_rule
from labkit.wiring.ragged.values import (
    Layout,
    Ragged,
    Segments,
    flats,
    layouts_of,
    map_by_kind,
    raggeds,
    signature,
    stand_ins,
)
from labkit.wiring.summing import WORTH_SUMMING

# From the inputs, the outputs' gradients and which are needed, to a gradient or None for each input.
Backward = Callable[[Values, Values, Sequence[bool]], list[Any]]


class RaggedOp(NamedTuple):
    op: Definition
    segments: Segments
    # That of a generated derivative, which comes from the symmetry of second derivatives.
    own_backward: Backward | None = None

    def __call__(
        self,
        values: Values,
        validate: bool = False,
        plan: RaggedPlan | None = None,
        totals: Collection[int] = (),
    ) -> list[Ragged]:
        def differentiate(op: Definition, inputs: Sequence[Layout | None], plan: RaggedPlan) -> _OnFlat:
            return _OnFlat(self._replace(op=op), inputs, plan)

        plan = plan or plan_for(self.op, self.segments, values)
        return run_ragged(self.op, plan, values, differentiate, validate, totals)

    def _call_another(self, op: Definition, values: Values, validate: bool) -> list[Ragged]:
        return RaggedOp(op, self.segments)(values, validate)

    def backward(self, inputs: Values, outputs: Values, grads: Values, needs: Sequence[bool]) -> list[Any]:
        """A gradient or None for each input. That of a shared input may not have been summed yet."""
        if self.own_backward:
            return self.own_backward(inputs, grads, needs)
        layouts = layouts_of(_chosen(inputs, needs))
        if rule := self.op.rules.backward:
            arguments, names = (inputs, outputs, _differentiable(grads)), self.op.names(len(inputs))
            return run_rule(rule, self.segments, self._call_another, arguments, names, layouts, needs)
        # All the segments add into one gradient of a large input that they share.
        fewest = WORTH_SUMMING / self.segments.count
        shared = positions([bool(own and own.shared and own.size >= fewest) for own in layouts])
        derived, wrt = self._backward_op(inputs, grads, needs, shared)
        totals = [position for position, k in enumerate(wrt) if k in shared]
        return _by_input(derived((*inputs, *grads), totals=totals), wrt, inputs)

    def _generated(
        self,
        find: Callable[..., Derived],
        inputs: Values,
        outputs: Values,
        wrt: Hashable,
        **options: Hashable,
    ) -> Derived:
        """A generated derivative that suits every kind of segment."""
        common, sizes = signature((*inputs, *outputs))
        key = find, common, wrt, *options.values()
        suited: dict[Hashable, Derived] = remembered(self.op, RaggedOp).setdefault(key, {})
        if len(found := set(map(suited.get, sizes))) > 1 or None in found:
            first, *others = [(stand_ins(inputs, k), stand_ins(outputs, k)) for k in range(len(sizes))]
            suited |= dict.fromkeys(sizes, find(self.op, *first, wrt, others, **options))
        return suited[sizes[0]]

    def jvp(self, inputs: Values, tangents: Values, outputs: Values = ()) -> list[Any]:
        """A tangent or None for each output."""
        plan, count = plan_for(self.op, self.segments, inputs), len(inputs)
        results = len(plan.layouts)
        if rule := self.op.rules.jvp:
            outputs = outputs or (self(inputs, plan=plan) if rule.reads_outputs else [None] * results)
            moves = [t or (v and v.zeros()) for t, v in zip(tangents, _differentiable(inputs), strict=True)]
            likes, names = (
                layouts_of(_differentiable(plan.stand_ins())),
                self.op.names(count + results)[count:],
            )
            return run_rule(rule, self.segments, self._call_another, (inputs, outputs, moves), names, likes)
        moving = positions([tangent is not None for tangent in tangents])
        op, wrt = self._generated(generated.jvp_op, inputs, plan.stand_ins(), moving)
        floats = positions([dtype.is_floating_point for dtype in plan.dtypes])

        def backward(args: Values, cotangents: Values, needs: Sequence[bool]) -> list[Any]:
            # Only the tangents leave this op, so only they have gradients.
            changed = dict(zip(floats, cotangents[results:], strict=False))
            grads = [changed.get(k, cotangents[k]) for k in range(results)]
            wanted = [need or k in wrt for k, need in enumerate(needs[:count])]
            gradients, changes = self._changes(args[:count], grads, wanted, placed(args[count:], wrt, count))
            return changes + [gradients[k] for k in wrt]

        given = [(tangents[k] or inputs[k].zeros()).to(inputs[k].flat.dtype) for k in wrt]
        return placed(RaggedOp(op, self.segments, backward)((*inputs, *given))[results:], floats, results)

    def _backward_op(
        self, inputs: Values, grads: Values, needs: Sequence[bool], shared: tuple[int, ...] = ()
    ) -> tuple["RaggedOp", Sequence[int]]:
        op, wrt = self._generated(generated.backward_op, inputs, grads, positions(needs), shared=shared)
        count = len(inputs)

        def backward(args: Values, cotangents: Values, needs: Sequence[bool]) -> list[Any]:
            inputs, grads = args[:count], args[count:]
            along = _by_input(cotangents, wrt, inputs)
            to_inputs, to_grads = [None] * count, [None] * len(grads)
            if any(needs[:count]):
                other, its = self._backward_op(inputs, grads, needs[:count])
                to_inputs = _by_input(other.jvp(args, along + to_grads), its, inputs)
            return to_inputs + (self.jvp(inputs, along) if any(needs[count:]) else to_grads)

        return RaggedOp(op, self.segments, backward), wrt

    def _changes(
        self, inputs: Values, grads: Values, needs: Sequence[bool], tangents: Values
    ) -> tuple[list[Any], list[Any]]:
        """The gradients, and their tangents as the inputs move."""
        moving, layouts = positions([tangent is not None for tangent in tangents]), dict[int, Layout]()
        # A value and its tangent must lie alike.
        apart = [not (inputs[k].layout.shared and tangents[k].layout.shared) for k in moving]
        starts, steps = (
            [values[k].unshared() if each else values[k] for k, each in zip(moving, apart, strict=True)]
            for values in (inputs, tangents)
        )

        def gradients(*moved: Tensor) -> dict[int, Tensor]:
            own = dict(zip(moving, raggeds(moved, layouts_of(starts)), strict=True))
            values = [own.get(k, value) for k, value in enumerate(inputs)]
            outputs = self(values) if self.op.rules.reads_outputs else [None] * len(grads)
            found = dict(enumerate(_chosen(self.backward(values, outputs, grads, needs), needs)))
            layouts.update({k: gradient.layout for k, gradient in found.items() if gradient})
            return {k: gradient.flat for k, gradient in found.items() if gradient}

        pairs = (tuple(flat.contiguous() for flat in flats(values)) for values in (starts, steps))
        found, changes = (
            [Ragged(each[k], layouts[k]) if k in each else None for k in range(len(inputs))]
            for each in torch.func.jvp(gradients, *pairs)[:2]
        )
        return found, changes


def _chosen(values: Values, flags: Sequence[bool]) -> list[Any]:
    return [value if flag else None for value, flag in zip(values, flags, strict=True)]


def _differentiable(values: Values) -> list[Any]:
    return _chosen(values, [isinstance(value, Ragged) and is_differentiable(value.flat) for value in values])


def _by_input(results: Values, wrt: Sequence[int], inputs: Values) -> list[Any]:
    """A backward op's results in their inputs' places. That of a 0-d input loses its extra axis."""
    gradients = [
        Ragged(result.flat, Layout(result.layout.segments, inputs[k].layout.shapes, result.layout.shared))
        for k, result in zip(wrt, results, strict=False)
    ]
    return placed(gradients, wrt, len(inputs))


class _OnFlat(NamedTuple):
    """What autograd calls, with the flat tensors of a ragged form."""

    ragged: RaggedOp
    inputs: Sequence[Layout | None]
    plan: RaggedPlan

    def backward(
        self, op: Definition, inputs: Values, outputs: Values, grads: Values, needs: Sequence[bool]
    ) -> Values:
        count, layouts, inner = len(self.inputs), self.plan.layouts, self.ragged.op
        values, needs = raggeds(inputs[:count], self.inputs), needs[:count]
        results, given = raggeds(outputs, layouts), raggeds(grads, layouts)
        try:
            # An integer output has no gradient, but the kernel may ask for its shape.
            complete = [grad or self.plan.filled(k, 0) for k, grad in enumerate(given)]
            found = self.ragged.backward(values, results, complete, needs)
        except Irregular:
            rule = functools.partial(inner.derivatives.backward, inner, needs=needs)
            found = self._kind_by_kind(rule, (values, results, given), _chosen(values, needs))
        return _in_layouts(found, self.inputs) + [None] * (len(inputs) - count)

    def jvp(self, op: Definition, inputs: Values, outputs: Values, tangents: Values) -> Values:
        values, moves = (raggeds(each[: len(self.inputs)], self.inputs) for each in (inputs, tangents))
        results, inner = raggeds(outputs, self.plan.layouts), self.ragged.op
        try:
            found = self.ragged.jvp(values, moves, results)
        except Irregular:
            rule = functools.partial(inner.derivatives.jvp, inner)
            likes = _differentiable([self.plan.filled(k, 0) for k in range(len(results))])
            found = self._kind_by_kind(rule, (values, results, moves), likes)
        return _in_layouts(found, self.plan.layouts)

    def _kind_by_kind(self, rule: Callable[..., Values], arguments: Values, likes: Values) -> list[Any]:
        """One segment's derivative, as a vmap for each kind. `likes` are like the results that are wanted."""
        wanted = positions([like is not None for like in likes])
        groups, name = (*arguments, likes), self.ragged.op.name

        def results(*own: Any) -> list[Tensor]:
            left = iter(own)
            *values, like = ([next(left) for _ in group] for group in groups)
            found = rule(*values)
            if any(found[k] is not None and found[k].shape != like[k].shape for k in wanted):
                raise ValueError(f"A derivative of op {name} has another shape than its tensor.")
            return [torch.zeros_like(like[k]) if found[k] is None else found[k] for k in wanted]

        found = map_by_kind(results, self.ragged.segments, [value for group in groups for value in group])
        return placed(found, wanted, len(likes))


def _in_layouts(found: Values, layouts: Sequence[Layout | None]) -> list[Tensor | None]:
    pairs = zip(found, layouts, strict=True)
    return [value.as_gradient_in(own) if value and own else None for value, own in pairs]
