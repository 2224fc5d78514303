"""Saving and restoring the random number generators that a function draws from."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor

from labkit.base import torch_internals as internals

T = TypeVar("T")
RandomState = list[Tensor]


class Draws:
    """torch's own generators, and any that the function hands to torch. Idle for randomness="error"."""

    def __init__(self, device: torch.device, randomness: str) -> None:
        self._device, self.randomness = device, randomness
        # Each of the function's generators, with its state before its first draw.
        self._generators: dict[torch.Generator, Tensor] = {}

    def note(self, generator: object) -> None:
        if isinstance(generator, torch.Generator) and generator not in self._generators:
            with internals.transforms_paused():
                self._generators[generator] = generator.get_state()

    def state(self) -> RandomState:
        if self.randomness == "error":
            return []
        with internals.transforms_paused():
            state = [torch.get_rng_state()]
            if self._device.type != "cpu":
                state.append(torch.get_device_module(self._device).get_rng_state(self._device))
            return state + [generator.get_state() for generator in self._generators]

    def restore(self, state: RandomState) -> None:
        if not state:
            return
        parts = iter(self._completed(state))
        with internals.transforms_paused():
            torch.set_rng_state(next(parts))
            if self._device.type != "cpu":
                torch.get_device_module(self._device).set_rng_state(next(parts), self._device)
            for generator, part in zip(self._generators, parts, strict=True):
                generator.set_state(part)

    def drew_since(self, state: RandomState) -> bool:
        with internals.transforms_paused(), internals.torch_functions_paused():
            return bool(state) and not all(map(torch.equal, self._completed(state), self.state()))

    def _completed(self, state: RandomState) -> RandomState:
        """`state`, with the generators that have been noted since it was taken."""
        known = len(state) - (1 if self._device.type == "cpu" else 2)
        return state + list(self._generators.values())[known:]

    @contextmanager
    def undone(self) -> Iterator[None]:
        state = self.state()
        try:
            yield
        finally:
            self.restore(state)

    def alike(self, turns: Iterable[T]) -> Iterator[T]:
        """With randomness="same", every turn starts from the same state."""
        if self.randomness != "same":
            yield from turns
            return
        start = end = self.state()
        for turn in turns:
            self.restore(start)
            yield turn
            # If the last turn draws nothing, the next call must still get new numbers.
            if self.drew_since(start):
                end = self.state()
        self.restore(end)
