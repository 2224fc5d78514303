"""Tapes whose length only the data can tell: launch with a guess, and again if that was too short."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from labkit.wiring.batch import Batch, Shape
from labkit.wiring.definition import Definition
from labkit.wiring.execution import fill

_FIRST_GUESS_BYTES = 4 * 2**20
_FEWEST_TURNS, _MOST_TURNS = 8, 4096


class Growth(NamedTuple):
    """Which outputs of an op are such tapes. `outputs` makes them with no turns at all."""

    # For each tape's position: for each axis that grows, the number of its loop.
    tapes: dict[int, dict[int, int]]
    # The position of the output that says how many turns each loop needs, if any needs more than it had.
    needed: int

    def first_guess(self, outputs: Sequence[Tensor]) -> list[int]:
        depth = max(map(len, self.tapes.values()))
        one_turn = sum(
            outputs[k].element_size() * math.prod(filter(None, outputs[k].shape)) for k in self.tapes
        )
        turns = int((_FIRST_GUESS_BYTES / one_turn) ** (1 / depth))
        return [min(max(turns, _FEWEST_TURNS), _MOST_TURNS)] * outputs[self.needed].shape[-1]

    def with_room(self, outputs: Sequence[Tensor], room: Sequence[int], levels: int = 0) -> list[Tensor]:
        made = list(outputs)
        for k, loops in self.tapes.items():
            sizes = enumerate(outputs[k].shape, -levels)
            made[k] = outputs[k].new_empty([room[loops[axis]] if axis in loops else n for axis, n in sizes])
        return made


def growing(op: Definition, growth: Growth) -> Definition:
    @functools.lru_cache(maxsize=64)
    def room_for(shapes: tuple[Shape, ...]) -> list[int]:
        """What the last call with these shapes needed."""
        return []

    def launch(batch: Batch, *args: Any) -> None:
        split = len(op.hidden) + len(op.parameters) - len(op.starts or ())
        inputs, outputs = args[:split], args[split:]
        room = room_for(tuple(each.shape for each in args if isinstance(each, Tensor)))
        room[:] = room or growth.first_guess(outputs)
        while True:
            # `fill` copies the starts that we still hold, so a failed try leaves them as they were.
            results = fill(op, batch, inputs, growth.with_room(outputs, list(room), batch.levels))
            needed = results[growth.needed].reshape(-1, len(room)).amax(0).tolist()
            if not any(needed):
                break
            room[:] = map(max, room, needed)
            del results
        for k, output in enumerate(outputs):
            if k not in growth.tapes:
                output.copy_(results[k])

    # The validation does nothing, but marks the op as one that reads values on the host.
    rules = dataclasses.replace(op.rules, launch=launch, validation=lambda *inputs: None)
    return dataclasses.replace(op, rules=rules)
