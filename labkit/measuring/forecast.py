"""Predicting a cost at a larger size from the costs at smaller ones, before anything is allocated."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

# Noise between two tiny costs can suggest any power. Nothing in the lessons grows faster than a cube.
STEEPEST_POWER = 3


def extrapolate(costs: Sequence[tuple[float, float]], size: float, steepest: float = STEEPEST_POWER) -> float:
    """The cost at `size`, from `(size, cost)` pairs at smaller sizes in rising order. It errs upwards."""
    last_size, last = costs[-1]
    if len(costs) == 1:
        return last * size / last_size if last_size > 0 else last
    earlier_size, earlier = costs[-2]
    # A power law alone falls short where a fixed cost hides the growth, and a line alone on a square.
    line = last + (last - earlier) * (size - last_size) / (last_size - earlier_size)
    if min(earlier_size, earlier, last) <= 0:
        return max(last, line)
    power = math.log(last / earlier) / math.log(last_size / earlier_size)
    return max(last, line, last * (size / last_size) ** min(power, steepest))


class Forecast:
    """One cost, such as a variant's peak bytes, as seen at each setting so far.

    `swept` names the numeric setting that rises through a run, if the cost can depend on it. `sizes` names
    the sliders that may scale the cost; they carry earlier runs over to the first point of a new one.
    """

    def __init__(
        self, swept: str | None, sizes: Collection[str] = (), steepest: float = STEEPEST_POWER
    ) -> None:
        self._swept, self._sizes, self._steepest = swept, sizes, steepest
        self._this_run: list[tuple[float, float]] = []
        self._first_points: list[tuple[Mapping[str, Any], float]] = []

    @property
    def points(self) -> int:
        """How many costs this run has recorded."""
        return len(self._this_run)

    def start_run(self) -> None:
        self._this_run = []

    def record(self, settings: Mapping[str, Any], cost: float) -> None:
        if not self._this_run:
            self._first_points.append((settings, cost))
        self._this_run.append((settings[self._swept] if self._swept else 0, cost))

    def predict(self, settings: Mapping[str, Any]) -> float:
        """0 if there is nothing to go on."""
        if self._this_run and self._swept:
            return extrapolate(self._this_run, settings[self._swept], self._steepest)
        if self._this_run:
            return self._this_run[-1][1]
        scaled = [(self._growth(seen, settings), cost) for seen, cost in self._first_points]
        # The run that needs the least scaling is the best guide.
        return math.prod(min(scaled, key=lambda pair: abs(math.log(pair[0])), default=(0, 0)))

    def _growth(self, seen: Mapping[str, Any], settings: Mapping[str, Any]) -> float:
        names = [*self._sizes, *([self._swept] if self._swept else [])]
        return math.prod(settings[name] / seen[name] for name in names if min(settings[name], seen[name]) > 0)
