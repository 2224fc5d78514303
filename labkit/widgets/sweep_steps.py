"""Running a sweep as short steps: predict, compare, time, weigh. Nothing here draws."""

import time
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from labkit.base.explaining import explain
from labkit.base.frontend import Frontend
from labkit.base.trees import map_tensors
from labkit.measuring import (
    Forecast,
    Stopwatch,
    bytes_in,
    device_label,
    format_bytes,
    format_seconds,
    free_memory,
    fresh_gradients,
    host_seconds,
    kernel_seconds,
    peak_bytes,
)
from labkit.runtime import count_launches
from labkit.widgets.live import Progress, Steps
from labkit.widgets.sliders import describe
from labkit.widgets.sweep_inputs import seeded
from labkit.widgets.sweep_plan import (
    MEASURED,
    SPLIT_TIMES,
    Function,
    Row,
    SweepPlan,
    evaluate,
    is_number,
    names_taken,
    with_settings,
)
from labkit.widgets.sweep_referee import Marked, Referee

# Room left for a forecast that falls short, and for the copy that is kept of the inputs.
VARIANT_MARGIN, INPUT_MARGIN = 1.5, 2.0
# A call this slow varies little, so fewer samples of it are enough.
SLOW_SECONDS, SLOW_SAMPLES = 0.1, 3
# How long timing goes on before the kernel gets to look for a click.
STEP_SECONDS = 0.1
# Time jumps where the inputs outgrow a cache. Extending such a jump in full would drop a quick variant.
STEEPEST_TIME_POWER = 1.5
# Times the limit that is allowed for an unsure forecast, and for the reference, which runs only once a point.
PATIENCE = 10
OUT_OF_MEMORY_WORDS = ("can't allocate memory", "not enough memory", "out of memory")

# One value on the x axis, with the sliders' values.
Point = dict[str, Any]


def _mark_for(error: Exception) -> Marked:
    exhausted = isinstance(error, MemoryError) or any(words in str(error) for words in OUT_OF_MEMORY_WORDS)
    return Marked("too big" if exhausted else "failed", explain(error))


def _lack_of_room(who: str, predicted: float, margin: float, device: torch.device) -> Marked | None:
    if predicted * margin <= (free := free_memory(device)):
        return None
    return Marked(
        "too big", f"{who} would need about {format_bytes(predicted)}, with {format_bytes(free)} free"
    )


def _peak_and_launches(
    function: Function, inputs: tuple[object, ...], device: torch.device
) -> tuple[int, int]:
    """Measuring memory can take two calls, so launches are counted in each on its own."""
    counts: list[int] = []

    def counted() -> object:
        with count_launches() as launches:
            result = call()
        counts.append(launches.count)
        return result

    with fresh_gradients(function, inputs) as call:
        return peak_bytes(counted, device=device), counts[0]


class Runner:
    """Fills `rows` for the latest run, and remembers costs from earlier ones."""

    def __init__(self, plan: SweepPlan, frontend: Frontend) -> None:
        self._plan, self._frontend = plan, frontend
        self.rows: list[Row] = []
        self.settings = dict(plan.sliders.settings)
        self.device = torch.device("cpu")
        shaping = names_taken(plan.make_inputs, plan.setting_names)
        sizes = [
            n for n, values in plan.sliders.options.items() if n in shaping and all(map(is_number, values))
        ]
        swept = plan.swept if plan.is_numeric else None
        self._input_bytes = Forecast(swept if plan.inputs_grow else None, sizes)
        self._reference_bytes = Forecast(swept, sizes)
        self._bytes = {name: Forecast(swept, sizes) for name in plan.variants}
        # By variant, and under None for the reference.
        self._seconds: dict[str | None, Forecast] = {}
        self._faults: dict[str, str] = {}
        self._reference_is_warm = False

    def steps(self, **sliders: Any) -> Steps:
        plan = self._plan
        self.rows, self.settings, self._faults = [], sliders, {}
        self._seconds = {
            name: Forecast(plan.swept, (), STEEPEST_TIME_POWER) for name in [*plan.variants, None]
        }
        for forecast in (self._input_bytes, self._reference_bytes, *self._bytes.values()):
            forecast.start_run()
        for value in plan.values:
            yield from self._point({**({plan.swept: value} if plan.swept else {}), **sliders})

    def _progress(self, point: Point, doing: str, redraw: bool = False) -> Progress:
        plan = self._plan
        where = f"{describe({plan.swept: point[plan.swept]})}: " if plan.swept else ""
        return Progress(len(self.rows) / (len(plan.values) * len(plan.variants)), where + doing, redraw)

    def _point(self, point: Point) -> Steps:
        plan = self._plan
        yield self._progress(point, "making inputs")
        marks = {name: mark for name in plan.variants if (mark := self._obstacle(name, point))}
        # Large inputs take long to build, so they are not built for nobody.
        if len(marks) < len(plan.variants):
            try:
                referee = self._make_inputs(point)
            except Marked as error:
                marks = {name: marks.get(name, error) for name in plan.variants}
        if len(marks) == len(plan.variants):
            self.rows += [self._row(name, point, mark.status, mark.note) for name, mark in marks.items()]
            yield self._progress(point, "skipped", redraw=True)
            return
        extra = {name: with_settings(f, point)(*referee.inputs) for name, f in plan.extra.items()}
        referee.backup.restore()
        items = 1 if plan.items is None else float(evaluate(plan.items, point))
        if plan.reference:
            yield self._progress(point, "computing the reference")
            self._compute_reference(point, referee)
        if referee.baseline is None:
            suspects = {*plan.may_fail, *self._faults}
            voters = [
                name for name in plan.variants if name not in suspects and not self._obstacle(name, point)
            ]
            for name in referee.elect(voters):
                yield self._progress(point, f"checking {name}")
        for name in plan.variants:
            row = self._row(name, point, "ok", "")
            for column, value in extra.items():
                own = value.get(name) if isinstance(value, Mapping) else value
                row[column] = None if own is None else float(own)
            try:
                yield from self._variant(name, point, referee, row)
                row["throughput"] = items / row["seconds"]
            except Exception as error:
                self._mark(name, point, row, error)
            self.rows.append(row)
            yield self._progress(point, f"finished {name}", redraw=True)

    def _row(self, name: str, point: Point, status: str, note: str) -> Row:
        blank = dict.fromkeys([*MEASURED, *SPLIT_TIMES, *self._plan.extra])
        device = device_label(self.device)
        return {"variant": name, **point, "status": status, "note": note, **blank, "device": device}

    def _make_inputs(self, point: Point) -> Referee:
        if mark := _lack_of_room("the inputs", self._input_bytes.predict(point), INPUT_MARGIN, self.device):
            raise mark
        try:
            with seeded():
                inputs = evaluate(self._plan.make_inputs, point)
            referee = Referee(self._plan, point, inputs if isinstance(inputs, tuple) else (inputs,))
        except (MemoryError, RuntimeError) as error:
            if (mark := _mark_for(error)).status == "too big":
                raise mark from None
            raise
        self.device = referee.device
        self._input_bytes.record(point, bytes_in(referee.inputs))
        return referee

    def _compute_reference(self, point: Point, referee: Referee) -> None:
        """If the reference is too big or too slow, the variants are compared with one another."""
        assert self._plan.reference is not None
        if _lack_of_room("it", self._reference_bytes.predict(point), VARIANT_MARGIN, self.device):
            return
        if self._seconds[None].predict(point) > PATIENCE * self._plan.time_limit:
            return
        with fresh_gradients(with_settings(self._plan.reference, point), referee.inputs) as call:
            if not self._reference_is_warm:
                call()
                referee.backup.restore()
                self._reference_is_warm = True
            results: list[object] = []
            watch = Stopwatch(lambda: results.append(map_tensors(torch.Tensor.detach, call())), self.device)
            peak = peak_bytes(watch.sample, device=self.device)
        # A very quick call leaves no sample, and is no reason to skip the next.
        if self._plan.inputs_grow and watch.timing.samples:
            self._seconds[None].record(point, watch.timing.seconds)
        self._reference_bytes.record(point, peak)
        referee.use_reference(results[0])

    def _variant(self, name: str, point: Point, referee: Referee, row: Row) -> Steps:
        plan = self._plan
        if mark := self._obstacle(name, point):
            raise mark
        # With nothing to compare it with, a variant known to be wrong would pass and become the baseline.
        if self._faults.get(name) == "differs" and referee.baseline is None:
            raise Marked("skipped", "it differed at an earlier point")
        yield self._progress(point, f"checking {name}")
        comparison = referee.judge(name)
        self.device = referee.devices[name]
        if comparison and referee.baseline:
            row.update(error=comparison.error, compared_with=referee.baseline.leader)
            if not comparison.ok:
                raise Marked("differs", comparison.problem)
        function = with_settings(plan.variants[name], point)
        try:
            with fresh_gradients(function, referee.inputs) as call:
                watch = Stopwatch(call, self.device)
                while not self._is_timed(watch):
                    yield self._progress(point, f"timing {name}")
                    step_ends = time.monotonic() + STEP_SECONDS
                    while not self._is_timed(watch) and time.monotonic() < step_ends:
                        watch.sample()
                row["kernel_seconds"] = kernel_seconds(call, self.device)
                row["host_seconds"] = host_seconds(call, self.device)
            yield self._progress(point, f"measuring the memory of {name}")
            peak, launches = _peak_and_launches(function, referee.inputs, self.device)
        finally:
            referee.backup.restore()
        timing = watch.timing
        row.update(seconds=timing.seconds, quartiles=list(timing.quartiles), peak_bytes=peak)
        row.update(launches=launches, device=device_label(self.device), note=referee.remarks.get(name, ""))
        self._bytes[name].record(point, peak)
        if plan.inputs_grow:
            self._seconds[name].record(point, min(timing.samples))

    def _is_timed(self, watch: Stopwatch) -> bool:
        wanted = self._plan.min_seconds
        return watch.has_enough(wanted) or watch.has_enough(
            max(wanted, SLOW_SAMPLES * SLOW_SECONDS), SLOW_SAMPLES
        )

    def _obstacle(self, name: str, point: Point) -> Marked | None:
        """Why the variant should not even be called here, if there is a reason."""
        # Larger inputs are a risk for a variant whose memory was never measured.
        if name in self._faults and self._plan.inputs_grow:
            return Marked("skipped", f"it was marked {self._faults[name]!r} at an earlier point")
        if mark := _lack_of_room("it", self._bytes[name].predict(point), VARIANT_MARGIN, self.device):
            return mark
        # One point cannot tell a fixed cost from one that grows.
        patience = PATIENCE if self._seconds[name].points == 1 else 1
        if (seconds := self._seconds[name].predict(point)) > patience * self._plan.time_limit:
            predicted, limit = format_seconds(seconds), format_seconds(self._plan.time_limit)
            return Marked("too slow", f"a call would take about {predicted}; the limit is {limit}")
        return None

    def _mark(self, name: str, point: Point, row: Row, error: Exception) -> None:
        mark = error if isinstance(error, Marked) else _mark_for(error)
        row.update(status=mark.status, note=mark.note)
        if mark.status == "differs" or mark is not error:
            self._faults[name] = mark.status
        if mark.status in ("failed", "differs") and name not in self._plan.may_fail:
            message = f"Variant {name!r} {mark.status} at {describe(point) or 'its inputs'}: {mark.note}"
            # Nobody sees a mark on the plot of a notebook under test, or of a script.
            if self._frontend is Frontend.BATCH:
                cause = None if error is mark else error
                raise RuntimeError(f"{message}\nIf that is expected, pass may_fail=[{name!r}].") from cause
            if self._frontend is Frontend.SCRIPT:
                warnings.warn(message, RuntimeWarning, stacklevel=1)
