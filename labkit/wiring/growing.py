"""Tapes whose length only the data can tell: launch with a guess, and again if that was too short."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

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

    def fill(
        self, outputs: Sequence[Tensor], room: list[int], launch: Callable[[list[int]], Sequence[Tensor]]
    ) -> list[int]:
        """Fill the outputs that are no tapes, and return the room that sufficed.

        `launch(room)` returns its results, and leaves `outputs` as they were.
        """
        results = launch(room)
        while any(needed := results[self.needed].reshape(-1, len(room)).amax(0).tolist()):
            del results  # Free the short tapes first.
            results = launch(room := list(map(max, room, needed)))
        for k, output in enumerate(outputs):
            if k not in self.tapes:
                output.copy_(results[k])
        return room
