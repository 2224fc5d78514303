"""Cutting a call into chunks that fit a memory budget.

Trials measure what a chunk of rows like a given one costs. Where `fn` holds a `switch`, a chunk is stopped
before any branch runs whose cost is unknown or would be too much, and starts again on fewer rows.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor

from labkit.base import torch_internals as internals
from labkit.batching import choices
from labkit.batching.choices import Path
from labkit.batching.chunked_call import ChunkedCall, Chunker, Span
from labkit.batching.effects import StartAgain
from labkit.batching.trials import Trial, rows_within

# The next chunk's branches will differ a little from the last one's, and starting again takes time.
_MARGIN = 0.9


class _Cost(NamedTuple):
    """Up to `fits` rows that are like one row need at most `fixed + per_row * rows` bytes."""

    fixed: float
    per_row: float
    fits: float
    # How many of the row's samples take each branch: one, unless the switch is under a vmap in `fn`.
    branches: dict[Path, int]
    # The parts of `fixed` that rows of other kinds pay too.
    shared: dict[int, int]


class BudgetChunker(Chunker):
    """`prepare` runs one row, and returns the work to measure on rows like it."""

    def __init__(self, call: ChunkedCall, limit: int, budget: int, prepare: Callable[[Span], Trial]) -> None:
        if call.device.type not in ("cpu", "cuda"):
            raise ValueError(
                f"memory_budget works on CPU and CUDA tensors, but got {call.device}. Use chunk_size."
            )
        super().__init__(call, limit)
        self._budget, self._prepare = budget, prepare
        self._costs: list[_Cost] = []
        self._measured_with: object = None
        self._rows = 1
        # A row before this one takes a branch of unknown cost. Halving the chunks finds it.
        self._unknown_before = 0
        self._to_measure: int | None = None
        self._last_measured: int | None = None

    def span_from(self, start: int) -> Span:
        effects = self.call.effects
        # Copies of rewritten rows, or running rows alone, change what was measured.
        if self._measured_with != (way := (len(effects.rewritten), effects.one_at_a_time)):
            self._measured_with, self._costs = way, []
        span = super().span_from(start)
        if not self._costs or self._to_measure == start:
            self._costs.append(self._measure(span._replace(rows=1)))
            self._to_measure, self._last_measured, self._rows = None, start, self._most_rows()
        rows = min(span.rows, self._rows)
        if start < self._unknown_before:
            rows = min(rows, (self._unknown_before - start + 1) // 2)
        return span._replace(rows=rows)

    def _most_rows(self) -> int:
        """What runs before the first switch is a part of every cost, so the cheapest rows vouch for it."""
        return int(min(max(cost.fits for cost in self._costs), self.limit))

    def _measure(self, row: Span) -> _Cost:
        call, labels = self.call, dict[Path, Tensor]()

        def note(path: Path, own: Tensor) -> Tensor:
            labels[path] = own.clone()
            return own

        def repeat(path: Path, own: Tensor) -> Tensor:
            """Labels that are drawn at random must not send the trial's rows down other branches."""
            noted = labels.get(path, own)
            return noted.repeat(len(own) // len(noted)) if len(noted) and not len(own) % len(noted) else own

        def run(rows: int) -> None:
            with choices.reported_to(repeat):
                trial.run(row._replace(rows=rows, repeated=bool(labels) or row.start + rows > call.rows))

        # An enclosing checkpoint must not see the trials, or their backward passes would make it recompute.
        with call.effects.undone(), internals.saved_tensor_hooks_paused():
            with choices.reported_to(note):
                trial = self._prepare(row)
            limit, shared = 1 if row.alone else self.limit, sum(trial.gradients.values())
            one_row, fits = rows_within(self._budget, run, trial.held, shared, limit, call.device)
        if one_row > self._budget:
            raise ValueError(
                f"memory_budget is {self._budget:,} bytes, but one row alone needs {one_row:,}"
                f"{trial.passes} (row {row.start}). Raise the budget to that."
            )
        per_row = (self._budget - one_row) / (fits - 1) if fits > 1 else one_row
        branches = {
            branch: count
            for path, own in labels.items()
            for branch, count in choices.counted(path, own).items()
        }
        return _Cost(max(one_row - per_row, 0), per_row, fits, branches, trial.gradients | {0: trial.held})

    @contextmanager
    def guarding(self, span: Span) -> Iterator[None]:
        taken: dict[Path, int] = {}

        def admit(path: Path, labels: Tensor) -> Tensor:
            taken.update(choices.counted(path, labels))
            room = self._room_for(taken, span.rows)
            if span.rows == 1 and (room or 0) < 1 and self._last_measured != span.start and not span.alone:
                self._to_measure = span.start
            elif span.rows > 1 and room is None:
                self._unknown_before = span.start + span.rows
            else:
                self._rows = max(int(min(_MARGIN * (room or 0) * span.rows, self._most_rows())), 1)
                if span.rows == 1 or (room or 0) >= 1:
                    return labels
            raise StartAgain(self.call.effects)

        with choices.reported_to(admit):
            yield

    def _room_for(self, taken: dict[Path, int], rows: int) -> float | None:
        """How many times over the budget holds these rows, or None if the cost of a branch is unknown.

        The chunk costs no more than any mix of measured rows that takes each branch at least as often.
        """
        mix, covered = Counter[int](), Counter[Path]()
        # The innermost first, since their rows also take the branches around them.
        for branch in sorted(taken, key=len, reverse=True):
            if (missing := taken[branch] - covered[branch]) <= 0:
                continue
            able = [kind for kind, cost in enumerate(self._costs) if branch in cost.branches]
            if not able:
                return None
            kind = min(able, key=lambda k: self._costs[k].per_row / self._costs[k].branches[branch])
            added = math.ceil(missing / self._costs[kind].branches[branch])
            mix[kind] += added
            covered.update({path: added * count for path, count in self._costs[kind].branches.items()})
        mix[next(iter(mix), 0)] += max(rows - mix.total(), 0)

        fixed, growing, paid = 0.0, 0.0, set[int]()
        for kind, count in mix.items():
            cost = self._costs[kind]
            fixed += max(cost.fixed - sum(cost.shared[key] for key in paid & cost.shared.keys()), 0)
            growing += count * cost.per_row
            paid |= cost.shared.keys()
        return (self._budget - fixed) / max(growing, 1)
