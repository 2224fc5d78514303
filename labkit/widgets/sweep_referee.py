"""Deciding, at one point of a sweep, which variants computed the right thing."""

import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from labkit.base.comparing import Comparison, compare
from labkit.base.trees import map_tensors
from labkit.measuring import device_of, fresh_gradients, result_and_device
from labkit.widgets.sweep_inputs import Backup
from labkit.widgets.sweep_plan import SweepPlan, with_settings


class Marked(Exception):
    """A variant gets no measurement at this point."""

    def __init__(self, status: str, note: str) -> None:
        self.status, self.note = status, note


@dataclass
class Camp:
    """A result, the variant that gave it first, and how near to it those that agree have come."""

    leader: str
    result: object
    allies: dict[str, Comparison] = field(default_factory=dict)


def _kept(result: object) -> object:
    """A copy, since a result may lie in a buffer that the next call writes to."""
    if isinstance(result, np.ndarray):
        return result.copy()
    if hasattr(result, "copy_to_host"):  # One of numba's device arrays.
        return result.copy_to_host()
    return map_tensors(lambda tensor: tensor.detach().clone(), result)


class Referee:
    """Calls each variant on unspoilt inputs, and compares its result with that of `baseline`."""

    def __init__(self, plan: SweepPlan, settings: dict[str, object], inputs: tuple[object, ...]) -> None:
        self._plan, self._settings, self.inputs = plan, settings, inputs
        self.device = device_of(inputs)
        # Where each variant works. A function of no tensors may still use the GPU.
        self.devices: dict[str, torch.device] = {}
        self.backup = Backup(inputs)
        self.baseline: Camp | None = None
        # A remark for each variant that writes to its inputs, but gives the same result when called again.
        self.remarks: dict[str, str] = {}
        self._reference: Camp | None = None
        self._rivals: dict[str, Camp] = {}
        self._errors: dict[str, Exception] = {}

    def use_reference(self, result: object) -> None:
        self.baseline = self._reference = Camp("reference", _kept(result))
        self.backup.restore()

    def elect(self, names: Sequence[str]) -> Iterator[str]:
        """Make the result that most of `names` agree on the baseline. Yields each name before calling it."""
        camps: list[Camp] = []
        for name in names:
            yield name
            try:
                result = self._result_of(name)
                for camp in camps:
                    if (comparison := self._compare(name, result, camp)).ok:
                        camp.allies[name] = comparison
                        break
                else:
                    camps.append(Camp(name, result))
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # They hold its tensors.
                self._errors[name] = error
            if any(2 * (1 + len(camp.allies)) > len(names) for camp in camps):
                break
        self.baseline = max(camps, key=lambda camp: len(camp.allies), default=None)
        self._rivals = {camp.leader: camp for camp in camps if camp is not self.baseline}

    def judge(self, name: str) -> Comparison | None:
        """The comparison with the baseline, or None if it is the baseline. Raises what it raised."""
        if name in self._errors:
            raise self._errors.pop(name)
        if self.baseline is None:
            self.baseline = Camp(name, self._result_of(name))
            return None
        if name == self.baseline.leader and self.baseline is not self._reference:
            return None
        if name in self.baseline.allies:
            return self.baseline.allies[name]
        rival = self._rivals.pop(name, None)
        comparison = self._compare(name, rival.result if rival else self._result_of(name), self.baseline)
        if comparison.ok:
            return comparison
        problem = (
            f"against {' and '.join([self.baseline.leader, *self.baseline.allies])}, {comparison.problem}"
        )
        if rival and len(rival.allies) == len(self.baseline.allies):
            problem += ". Either side may be the wrong one: pass reference= to settle it"
        return Comparison(comparison.error, problem)

    def _compare(self, name: str, result: object, camp: Camp) -> Comparison:
        stated = [each for each in map(self._plan.tolerance_of, (name, camp.leader)) if each is not None]
        return compare(result, camp.result, max(stated, default=None))

    def _result_of(self, name: str) -> object:
        with fresh_gradients(with_settings(self._plan.variants[name], self._settings), self.inputs) as call:
            try:
                result, self.devices[name] = result_and_device(call, self.inputs)
                result = _kept(result)
            finally:
                changed = self.backup.restore()
            if not changed:
                return result
            # Timing calls it many times over, which is fair if it only fills a buffer.
            try:
                call()
                is_repeatable = self._compare(name, call(), Camp(name, result)).ok
            finally:
                self.backup.restore()
        if not is_repeatable:
            raise Marked(
                "failed", f"it changes its {changed}, so a second call gives another result. Use a copy"
            )
        self.remarks[name] = f"it changes its {changed}, which was put back for the others"
        return result
