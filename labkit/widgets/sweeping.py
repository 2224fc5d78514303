"""`sweep`: the live comparison of named variants."""

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from labkit.base.frontend import current_frontend
from labkit.measuring import device_label
from labkit.widgets.live import LivePlot
from labkit.widgets.sliders import Sliders
from labkit.widgets.sweep_plan import Function, Row, SweepPlan
from labkit.widgets.sweep_plot import draw_sweep
from labkit.widgets.sweep_steps import Runner


class Sweep(LivePlot):
    """A running or finished sweep: `.results`, `.settings`, `.state`, `.wait()`, `.stop()`, `.run()`."""

    def __init__(self, plan: SweepPlan) -> None:
        self._plan, self._runner = plan, Runner(plan, current_frontend())
        super().__init__(
            self._runner.steps,
            self._draw_rows,
            sliders=plan.sliders.options,
            defaults=plan.sliders.settings,
            description=f"Sweep: {', '.join(plan.variants)}",
        )

    @property
    def results(self) -> list[Row]:
        """A dict for each variant at each point so far. Use `.wait().results` to get them all."""
        return copy.deepcopy(self._runner.rows) if self._progress else []

    def _draw_rows(self) -> Figure:
        runner = self._runner
        device = runner.rows[-1]["device"] if runner.rows else device_label(runner.device)
        return draw_sweep(self._plan, runner.rows, runner.settings, device)

    def __repr__(self) -> str:
        return f"<{self._screen.description}; {self.state}, {len(self.results)} results>"


def sweep(
    variants: Mapping[str, Function],
    make_inputs: Function,
    *,
    over: Mapping[str, Sequence[Any]] | None = None,
    sliders: Mapping[str, Sequence[Any]] | None = None,
    defaults: Mapping[str, Any] | None = None,
    title: str = "",
    items: float | Function | None = None,
    unit: str = "",
    panels: Sequence[str] = ("throughput", "memory", "launches"),
    extra: Mapping[str, Function] | None = None,
    reference: Function | None = None,
    tolerance: float | Mapping[str, float] | None = None,
    memory_budget: float | Function | None = None,
    time_limit: float = 0.5,
    min_seconds: float = 0.1,
    may_fail: Collection[str] = (),
    overlay: Mapping[str, Sequence[Row]] | None = None,
) -> Sweep:
    """Check that `variants` agree, then measure and plot them point by point.

    The values in `over` and `sliders` are the settings. `make_inputs`, `items` and `memory_budget` get those
    that they name. Variants, `reference` and `extra` get the inputs, and the settings that they name as
    keyword-only parameters: `def chunked(x, *, chunk_size)`.

    Args:
        variants: Name to function. Each returns the same result and leaves its inputs unchanged.
        make_inputs: Returns a tuple of arguments, or one argument.
        over: The x axis, as one name and its values. Without it, each variant is a bar.
        sliders: Name to the values that the slider offers.
        defaults: Where sliders start, if not at their first value.
        title: The plot's heading.
        items: The work in one call, for throughput. By default the swept value, if that is a whole number
            which `make_inputs` takes; otherwise throughput is in calls.
        unit: What `items` counts, such as "points".
        panels: Any of "throughput", "time", "memory", "launches" and "error".
        extra: Title to function, for more panels. It returns a number, or a dict of numbers by variant.
        reference: Gives the result to match and is not timed. By default, that of most variants.
        tolerance: Relative error in norm, for all or by variant. By default it follows the results' dtypes.
        memory_budget: Bytes, drawn as a line on the memory panel.
        time_limit: A variant is skipped at sizes where one call is predicted to take more seconds than this.
        min_seconds: How long each point is timed for, at least.
        may_fail: Variants that are expected to fail or differ. Any other raises under nbval and nbconvert.
        overlay: Label to the `.results` of an earlier sweep, drawn dashed.

    In JupyterLab the sweep goes on after the cell ends; anywhere else it is finished on return.

    >>> import labkit, torch
    >>> variants = {"loop": lambda x: torch.stack([row.sum() for row in x]), "vmap": torch.vmap(torch.sum)}
    >>> race = labkit.sweep(variants, lambda rows: torch.ones(rows, 8), over={"rows": [1, 4]}, min_seconds=0)
    >>> [(row["variant"], row["rows"], row["status"]) for row in race.wait().results]
    [('loop', 1, 'ok'), ('vmap', 1, 'ok'), ('loop', 4, 'ok'), ('vmap', 4, 'ok')]
    """
    plan = SweepPlan(
        variants=variants,
        make_inputs=make_inputs,
        over=over,
        sliders=Sliders(sliders, defaults),
        title=title,
        items=items,
        unit=unit,
        panels=panels,
        extra={} if extra is None else extra,
        reference=reference,
        tolerance=tolerance,
        memory_budget=memory_budget,
        time_limit=time_limit,
        min_seconds=min_seconds,
        may_fail=may_fail,
        overlay={} if overlay is None else overlay,
    )
    return Sweep(plan)
