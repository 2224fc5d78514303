"""The ragged form of an op, for the segments of one call."""

import hashlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from labkit.wiring.batch import Batch
from labkit.wiring.definition import Call, Definition, Derivatives, Values
from labkit.wiring.function import apply
from labkit.wiring.ragged.launching import launch_ragged
from labkit.wiring.ragged.planning import Copy, Fill, RaggedPlan
from labkit.wiring.ragged.values import Layout, Ragged, flats, kind_by_kind, layouts_of, map_by_kind, raggeds
from labkit.wiring.starts import with_starts

# From the op as it was run, the layouts of its inputs, and its plan.
Differentiate = Callable[[Definition, Sequence[Layout | None], RaggedPlan], Derivatives]


def run_ragged(
    op: Definition,
    plan: RaggedPlan,
    values: Values,
    differentiate: Differentiate,
    validate: bool,
    totals: Collection[int],
) -> list[Ragged]:
    """The op's outputs for every segment. The segments may all add into one copy of those in `totals`."""
    count, starts = len(values), []
    if None in plan.starts:
        starts = map_by_kind(lambda *own: op.starting_outputs(own), plan.layouts[0].segments, values)
    if op.starts is None and not all(isinstance(start, Fill) for start in plan.starts):
        # Derivatives must flow through the starting values, so they become inputs.
        starts = starts or [_start(plan, k, values) for k in range(len(plan.starts))]
        op, count = with_starts(op, count, len(starts)), count + len(starts)
    if starts:
        plan = plan._replace(starts=[Copy(len(values) + k) for k in range(len(starts))])
        values = (*values, *starts)

    uses, layouts = plan.effects.uses[-len(plan.layouts) :], list(plan.layouts)
    for k in totals:
        if plan.starts[k] == Fill(0) and uses[k].only_adds:
            layouts[k] = replace(layouts[k], shared=True)
    plan, inputs = plan._replace(layouts=layouts), layouts_of(values)
    form = _ragged_form(op, plan, inputs, count, differentiate(op, inputs[:count], plan))
    return raggeds(apply(Call(form, validate), flats(values)), layouts)


def _start(plan: RaggedPlan, output: int, values: Values) -> Ragged:
    start = plan.starts[output]
    assert start is not None
    if isinstance(start, Fill):
        return plan.filled(output, start.value)
    return Ragged(values[start.position].unshared().flat.to(plan.dtypes[output]), plan.layouts[output])


def _ragged_form(
    op: Definition, plan: RaggedPlan, layouts: Sequence[Layout | None], count: int, derivatives: Derivatives
) -> Definition:
    """It takes the op's `count` inputs as flat tensors, and then any starting values that the op does not."""
    segments = plan.layouts[0].segments

    def outputs(*inputs: object) -> list[Tensor]:
        values = raggeds(inputs, layouts)
        return [_start(plan, k, values).flat for k in range(len(plan.starts))]

    def launch(batch: Batch, *args: Any) -> None:
        inputs, outputs = args[:count], args[len(layouts) :]
        launch_ragged(op, plan, op.passed(layouts[:count]), batch, op.passed(inputs), outputs)

    def validation(*inputs: object) -> None:
        assert op.rules.validation
        for own in kind_by_kind(segments, raggeds(inputs, layouts)[:count]):
            op.rules.validation(*own)

    # A graph that holds this key must never get the form for other segments.
    digest = hashlib.sha256(segments.digest)
    for layout in filter(None, (*layouts, *plan.layouts)):
        digest.update(layout.shapes.tobytes() + bytes([layout.shared, layout.shapes.shape[1]]))
    digest.update(plan.grids.tobytes() + repr(plan.starts).encode())
    rules = replace(op.rules, cpu=None, launch=launch, validation=op.rules.validation and validation)
    key = f"{op.key} ragged={digest.hexdigest()[:32]}"
    form = replace(op, key=key, outputs=outputs, grid=None, rules=rules, derivatives=derivatives, starts=())
    form.found.backward_may_sum = False
    return form
