"""The clock and the scorecard of the capstone's live fits."""

import time
from collections.abc import Generator, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from labkit.measuring import peak_bytes
from labkit.workloads.fitting import psnr, unseen_points

STEPS_PER_RECORD = 25
# Short enough that a click on Stop feels immediate, and long beside the pause between two turns.
TURN_SECONDS = 0.2


class Score(NamedTuple):
    """A fit after `step` steps. `seconds` is the wall time of those steps, without scoring and drawing."""

    step: int
    seconds: float
    loss: float
    psnr: float
    psnr_under_autocast: float


class Run:
    """A training, such as `labkit.workloads.fitting.Training`, and its records so far."""

    def __init__(self, training: Any) -> None:
        self.training = training
        self.device: torch.device = training.optimizer.param_groups[0]["params"][0].device
        self.records: list[Score] = []
        self.losses: list[float] = []
        self.seconds, self.peak_bytes, self.out_of_time = 0.0, 0, False
        self._unseen = unseen_points(training.volume)
        self._truth = training.volume(self._unseen)

    @property
    def step(self) -> int:
        return len(self.losses)

    def predict(self, points: Tensor) -> Tensor:
        """Each member's values, on the CPU."""
        with torch.no_grad():
            return self.training.model(points.to(self.device)).float().cpu()

    def turns(self, steps: int, time_limit: float) -> Iterator[bool]:
        """Train, and pause often: with True after a new record, and with False in between."""
        self._warm_up()
        paused_at = 0.0
        while self.step < steps and not self.out_of_time:
            began = time.perf_counter()
            self.losses.append(self.training.step(self.step / steps))
            self.seconds += time.perf_counter() - began
            self.out_of_time = self.step < steps and self.seconds >= time_limit
            due = self.step % STEPS_PER_RECORD == 0 or self.step == steps or self.out_of_time
            if due:
                self.record()
            if due or self.seconds - paused_at >= TURN_SECONDS:
                paused_at = self.seconds
                yield due

    def _warm_up(self) -> None:
        """Compile the kernels and measure the memory, off the clock and without using up any batch."""
        random = getattr(self.training, "random", torch.default_generator)
        state = random.get_state()
        self.training.backward()
        self.training.optimizer.zero_grad()
        self.peak_bytes = peak_bytes(self.training.backward, device=self.device)
        random.set_state(state)

    def record(self) -> None:
        """Score the model as it stands, unless the last record already has."""
        losses = self.losses[self.records[-1].step if self.records else 0 :]
        if not losses:
            return
        score = narrow_score = psnr(self.predict(self._unseen).mean(0), self._truth)
        if self.training.precision != torch.float32:
            with torch.autocast(self.device.type, self.training.precision):
                narrow_score = psnr(self.predict(self._unseen).mean(0), self._truth)
        self.records.append(Score(self.step, self.seconds, sum(losses) / len(losses), score, narrow_score))


def take_turns(
    runs: Mapping[str, Run], steps: int, time_limit: float
) -> Generator[tuple[str, bool], None, None]:
    """Advance each run by one record in turn, so that other load on the machine falls on all alike."""
    active = {name: run.turns(steps, time_limit) for name, run in runs.items()}
    try:
        while active:
            for name, turns in list(active.items()):
                for recorded in turns:
                    yield name, recorded
                    if recorded:
                        break
                else:
                    del active[name]
    finally:
        # Stop comes between two records, and the plot must score the model that is kept.
        for run in runs.values():
            run.record()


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
