"""The clock and the scorecard of the capstone's fits. The model and its training step are in the notebook."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from labkit.measuring import peak_bytes

STEPS_PER_RECORD = 25
UNSEEN_POINTS = 2**15
# Short enough that a click on Stop feels immediate, and long beside the pause between two turns.
TURN_SECONDS = 0.2

Field = Callable[[Tensor], Tensor]


class Training(Protocol):
    """What the notebook's class provides. `model` maps `(N, 3)` points to `(members, N)` values."""

    model: Field
    volume: Field
    precision: torch.dtype
    optimizer: torch.optim.Optimizer
    batch_size: int

    def backward(self) -> Tensor:
        """Fill the gradients from one batch, and return the loss."""

    def step(self, progress: float) -> float:
        """Update the model, at `progress` from 0 to 1 through the run, and return the loss."""


class Record(NamedTuple):
    """A fit after `step` steps. `seconds` is the wall time of those steps, without scoring and drawing."""

    step: int
    seconds: float
    loss: float
    psnr: float
    psnr_under_autocast: float
    points_per_second: float
    peak_bytes: int


def psnr(values: Tensor, truth: Tensor) -> float:
    """Peak signal-to-noise ratio in dB, for a peak of 1."""
    return -10 * (values.double() - truth).square().mean().log10().item()


@dataclass
class Run:
    """One training, and its records so far."""

    training: Training
    records: list[Record] = field(default_factory=list)
    out_of_time: bool = False

    @property
    def device(self) -> torch.device:
        return self.training.optimizer.param_groups[0]["params"][0].device

    def predict(self, points: Tensor) -> Tensor:
        """Each member's values, on the CPU."""
        with torch.no_grad():
            return self.training.model(points.to(self.device)).float().cpu()

    def turns(self, steps: int, time_limit: float) -> Iterator[bool]:
        """Train, and pause often: with True after a new record, and with False in between."""
        # Training draws its points from another generator, so it never sees these.
        unseen = 2 * torch.rand(UNSEEN_POINTS, 3, generator=torch.Generator().manual_seed(1994)) - 1
        truth = self.training.volume(unseen)
        self.training.backward()  # Compiles the kernels, off the clock.
        losses: list[float] = []
        seconds = scoring_seconds = paused_at = 0.0
        for step in range(1, steps + 1):
            began = time.perf_counter()
            losses.append(self.training.step((step - 1) / steps))
            stepped = time.perf_counter()
            seconds += stepped - began
            self.out_of_time = step < steps and seconds + scoring_seconds >= time_limit
            if step % STEPS_PER_RECORD == 0 or step == steps or self.out_of_time:
                self._record(step, seconds, losses, unseen, truth)
                scoring_seconds += time.perf_counter() - stepped
                losses, paused_at = [], seconds
                yield True
            elif seconds - paused_at >= TURN_SECONDS:
                paused_at = seconds
                yield False
            if self.out_of_time:
                return

    def _record(self, step: int, seconds: float, losses: list[float], unseen: Tensor, truth: Tensor) -> None:
        training = self.training
        score = narrow_score = psnr(self.predict(unseen).mean(0), truth)
        if training.precision != torch.float32:
            with torch.autocast(self.device.type, training.precision):
                narrow_score = psnr(self.predict(unseen).mean(0), truth)
        # An extra pass with no update, since the profiler would slow a timed step.
        training.optimizer.zero_grad()
        peak = peak_bytes(training.backward, device=self.device)
        elapsed = seconds - (self.records[-1].seconds if self.records else 0)
        rate = len(losses) * training.batch_size / elapsed
        self.records.append(Record(step, seconds, sum(losses) / len(losses), score, narrow_score, rate, peak))


def take_turns(runs: Mapping[str, Run], steps: int, time_limit: float) -> Iterator[tuple[str, bool]]:
    """Advance each run by one record in turn, so that other load on the machine falls on all alike."""
    active = {name: run.turns(steps, time_limit) for name, run in runs.items()}
    while active:
        for name, turns in list(active.items()):
            for recorded in turns:
                yield name, recorded
                if recorded:
                    break
            else:
                del active[name]


def accuracy_table(runs: Mapping[str, Run], baseline: str) -> str:
    """Each run's PSNR, and its gap to `baseline`, at the last step that all of them recorded."""
    by_step = {name: {record.step: record for record in run.records} for name, run in runs.items()}
    shared = set.intersection(*map(set, by_step.values()))
    if not shared:
        return f"The fits ended too early to compare: each needs {STEPS_PER_RECORD} steps."
    step = max(shared)
    base = by_step[baseline][step].psnr
    heading = f"PSNR at step {step}"
    width = max(map(len, [heading, *runs]))
    lines = [f"{heading:{width}}   {'read in float32':16}   read as trained"]
    for name, records in by_step.items():
        scores = records[step].psnr, records[step].psnr_under_autocast
        lines.append("   ".join([f"{name:{width}}", *(f"{s:5.2f} dB ({s - base:+.2f})" for s in scores)]))
    return "\n".join(lines)
