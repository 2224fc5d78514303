"""Under `grad(vmap)`, one gradient for a large shared input, not one for each sample.

A backward is written for one sample. But where it gets a gradient from an op whose kernel only adds to it
atomically, and returns that untouched, all samples can add into the same array.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from labkit.base import torch_internals as internals
from labkit.wiring.batch import Batch
from labkit.wiring.definition import Call, Values
from labkit.wiring.samples import Samples

# Below this many elements in all, private copies are cheap, and their atomics collide less.
WORTH_SUMMING = 2**16


class Sum:
    """A gradient that is already summed over samples. It is no tensor, so computing with it raises."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class Summing:
    """One attempt at a backward in which ops return a `Sum` wherever they can."""

    def __init__(self, samples: Samples, inputs: Values, needs: Sequence[bool]) -> None:
        self.samples, self.made_a_sum = samples, False
        batch = samples.batch
        self.inputs = [
            (batch.sample_shape(value), needed, self._shared_levels(value))
            for value, needed in zip(inputs, needs, strict=True)
            if isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())
        ]

    def _shared_levels(self, tensor: Tensor) -> int:
        sizes = reversed(tensor.shape[: self.samples.batch.levels])
        return sum(1 << bit for bit, size in enumerate(sizes) if size == 1)

    def _levels_to_sum(self, start: Tensor) -> int:
        """Which input this is the gradient of is not known yet, so it must suit all of its shape."""
        if start.numel() * self.samples.batch.size < WORTH_SUMMING:
            return 0
        alike = [(needed, shared) for shape, needed, shared in self.inputs if shape == start.shape]
        levels = 0
        for _, shared in alike:
            levels |= shared
        for needed, shared in alike:
            levels &= shared if needed else -1
        return levels

    def call(
        self, call: Call, inputs: Values, apply: Callable[[Call, Values], tuple[Any, ...]]
    ) -> tuple[Any, ...]:
        op, samples = call.op, self.samples
        if op.rules.reads_outputs or internals.current_level() != samples.levels[-1]:
            return apply(call, inputs)
        starts = op.starting_outputs(inputs)
        uses, given = op.effects(inputs, starts).uses[-len(starts) :], op.starts or [None] * len(starts)
        summed = tuple(
            self._levels_to_sum(start) if use.only_adds and place is None else 0
            for start, use, place in zip(starts, uses, given, strict=True)
        )
        del starts
        shown = samples.show(inputs)
        # A launch sums over the samples that its inputs show it, so they must show them all.
        if not any(summed) or Batch(samples.batch.levels, shown).shape != samples.batch.shape:
            return apply(call, inputs)
        self.made_a_sum = True
        outputs = apply(call._replace(levels=samples.batch.levels, summed=summed), shown)
        return tuple(Sum(t) if summed[k] else samples.hide([t])[0] for k, t in enumerate(outputs))


attempt: ContextVar[Summing | None] = ContextVar("labkit_summing", default=None)
