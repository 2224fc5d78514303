"""Where a stepper stands in a trace: one step of one thread, and the ways to move from there."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from labkit.inspecting.history import History, Step
from labkit.inspecting.problems import Problem
from labkit.inspecting.records import WARP_SIZE, Recording, element_name
from labkit.inspecting.stepper.replay import Replay
from labkit.runtime import BadIndex


class Lane(NamedTuple):
    thread: int
    is_active: bool  # Whether it runs the current line too, in the same iteration.
    value: object


class _Thread:
    """A history, with what is needed to match its steps with another thread's."""

    def __init__(self, recording: Recording, releases: dict[int, list[tuple[int, int]]], number: int) -> None:
        self.history, self.keys = History(recording, number), []
        visits: Counter[tuple] = Counter()
        for step in self.history:
            visits[place := (step.callers, step.line, step.iteration)] += 1
            self.keys.append((place, visits[place]))
        self.positions = {key: position for position, key in enumerate(self.keys)}
        # The position of each barrier, and the time at which it opened.
        self.barriers = {self.history.at(passed): opened for passed, opened in releases.get(number, ())}


class Position:
    def __init__(self, recording: Recording, replay: Replay, problems: Sequence[Problem]) -> None:
        self.recording, self.replay, self._problems = recording, replay, problems
        releases: dict[int, list[tuple[int, int]]] = {}
        for meeting in recording.meetings():
            for sync in meeting:
                releases.setdefault(sync.thread, []).append((sync.time, meeting[0].time))
        self._thread = functools.lru_cache(2 * WARP_SIZE)(functools.partial(_Thread, recording, releases))
        self.thread = self.index = 0
        self.note = ""  # How it came to be here.
        self.marked: tuple[str, int] | None = None  # An array and an element.
        self.watched: str | None = None  # A variable.

    @property
    def history(self) -> History:
        return self._thread(self.thread).history

    @property
    def step(self) -> Step:
        return self.history[self.index]

    @property
    def block(self) -> int:
        return self.thread // self.recording.block_size

    @property
    def barriers(self) -> list[int]:
        """The positions of the thread's barriers."""
        return list(self._thread(self.thread).barriers)

    @property
    def time(self) -> int:
        """Just after the step. At a barrier, every thread of the block has arrived and none has gone on."""
        opened = self._thread(self.thread).barriers.get(self.index)
        return self.step.end if opened is None or self.step.accesses else opened

    def variables(self) -> dict[str, object]:
        return self.history.variables(self.index, self.step.callers)

    def local_elements(self) -> dict[str, object]:
        """Those of the thread's local arrays that it has set, the latest last."""
        found: dict[str, object] = {}
        following = self.history[self.index + 1].start if self.index + 1 < len(self.history) else math.inf
        for access in self.recording.local_accesses:
            if access.thread == self.thread and access.kind != "load" and access.time < following:
                found.pop(name := element_name(access.memory.name, access.memory.shape, access.element), None)
                found[name] = "?" if access.value is None else access.value.item()
        return found

    def bad_indices(self) -> list[BadIndex]:
        own = (bad for bad in self.recording.log.bad_indices if bad.thread == self.thread)
        return [bad for bad in own if self.history.at(bad.time - 1) == self.index]

    def problems(self) -> list[Problem]:
        """Those whose first case is this step."""
        own = [problem for problem in self._problems if problem.thread == self.thread]
        return [problem for problem in own if self.history.at(problem.time) == self.index]

    def warp_variable(self) -> str | None:
        """The one that was chosen, or else the one that was set last."""
        if self.watched in (variables := self.variables()):
            return self.watched
        steps = (step for step in self.history[self.index :: -1] if step.callers == self.step.callers)
        return next((name for step in steps for name in step.values), next(iter(variables), None))

    def warp(self, name: str) -> list[Lane]:
        """A variable in each lane. One that is not active shows what it held when it last was."""
        lanes = []
        for thread in self._warp(self.thread):
            index, is_active = self._matching(thread)
            value = self._thread(thread).history.variables(index, self.step.callers).get(name)
            lanes.append(Lane(thread, is_active, value))
        return lanes

    def _warp(self, thread: int) -> range:
        first, size = thread - self.recording.lane(thread), self.recording.block_size
        return range(first, min(first + WARP_SIZE, (thread // size + 1) * size))

    def _matching(self, thread: int) -> tuple[int, bool]:
        """Another thread's position at the latest step that both ran, and whether that is this one."""
        keys, positions = self._thread(self.thread).keys, self._thread(thread).positions
        shared = (positions[key] for key in keys[self.index :: -1] if key in positions)
        return next(shared, -1), keys[self.index] in positions

    def go(self, thread: int, index: int = 0, note: str = "") -> None:
        self._thread(self._warp(thread)[-1])  # Raises now if the trace has kept only part of the warp.
        if steps := len(self._thread(thread).history):
            self.thread, self.index, self.note = thread, min(max(index, 0), steps - 1), note
        else:
            self.note = f"The trace stopped before {self.recording.name(thread)} began."

    def go_to_time(self, thread: int, time: int, note: str = "") -> None:
        self.go(thread, self._thread(thread).history.at(time), note)

    def go_to_thread(self, thread: int) -> None:
        index, is_same = self._matching(thread)
        note = f"This thread does not run line {self.step.line} there. Here is the last step that both ran."
        self.go(thread, index, "" if is_same else note)

    def go_to_barrier(self, direction: int) -> None:
        """The next (1) or the previous (-1) one, or else the end."""
        beyond = [index for index in self.barriers[::direction] if (index - self.index) * direction > 0]
        self.go(self.thread, beyond[0] if beyond else direction * len(self.history))

    def go_to_writer(self, array: str, element: int, time: float = math.inf) -> None:
        """The step that last wrote an element before a time. If none had, the one that does in the end."""
        self.marked, name = (array, element), self.recording.element_name(array, element)
        for until, note in (
            (time, "was last written here"),
            (math.inf, "had not been written yet. It is written here"),
        ):
            if writer := self.replay.cells(array, [element], self.block, until)[0].writer:
                return self.go_to_time(writer.thread, writer.moment.time, f"{name} {note}.")
        self.note = f"No thread writes {name}."
