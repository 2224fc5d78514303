"""What torch code costs: the operations that it runs, under vmap too, and the memory that it takes."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

import labkit
from labkit.base import torch_internals as internals
from labkit.base.allocations import allocations
from labkit.base.trees import tensors_in
from labkit.lessons.budgets import Limit, require_within
from labkit.lessons.checks import describe, show_picture
from labkit.lessons.pictures.costs import work_figure
from labkit.lessons.task import Check, WrongAnswer


class Operation(NamedTuple):
    """A torch operation that is more than a view, or the launch of a kernel."""

    name: str
    result: str = ""
    nbytes: int = 0
    has_nan: bool = False

    @property
    def is_launch(self) -> bool:
        return not self.result


@dataclass(frozen=True)
class Work:
    steps: list[Operation]
    allocations: list[int]

    @property
    def held(self) -> list[int]:
        return list(itertools.accumulate(self.allocations, initial=0))


class _Recorder(internals.TorchDispatchMode):
    """A dispatch mode sits below vmap and autograd, so it sees whole batches, and backward too."""

    def __init__(self, launches: Any) -> None:
        super().__init__()
        self.steps: list[Operation] = []
        self._launches = launches

    def note_launches(self) -> None:
        self.steps += [Operation("launch")] * self._launches.count
        self._launches.count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.note_launches()
        result, name = func(*args, **kwargs or {}), func.__name__.partition(".")[0]
        given = {_memory(tensor) for tensor in tensors_in((args, kwargs))}
        made = [tensor for tensor in tensors_in(result) if name.endswith("_") or _memory(tensor) not in given]
        if made:
            # Memory that is not yet filled in may hold anything.
            has_nan = not ("empty" in name or name.endswith("_")) and bool(made[0].isnan().any())
            self.steps.append(Operation(name.lstrip("_"), describe(made[0]), made[0].nbytes, has_nan))
        return result


def _memory(tensor: torch.Tensor) -> int:
    return (tensor.values() if tensor.is_nested else tensor).untyped_storage().data_ptr()


def record_work(call: Callable[[], object]) -> Work:
    with labkit.count_launches() as launches, _Recorder(launches) as recorder:
        call()
        recorder.note_launches()
    # In a call of its own, since the recorder allocates too.
    return Work(recorder.steps, allocations(call))


def with_budget(
    check: Check,
    case: Callable[[], tuple],
    budget: Sequence[Limit],
    through: Callable[[Any], Callable[..., Any]] = lambda answer: answer,
) -> Check:
    """Run `check`, then draw the work of `through(answer)(*case())` and hold it to the budget."""

    def work_of(answer: Any) -> Work:
        function, args = through(getattr(answer, "apply", answer)), case()
        return record_work(lambda: function(*args))

    def check_and_count(answer: Any, specification: Callable[..., Any]) -> None:
        try:
            check(answer, specification)
        except WrongAnswer:
            with suppress(Exception):  # The complaint matters more, and a wrong answer may not even run here.
                show_picture(lambda: work_figure(work_of(answer)))
            raise
        work = work_of(answer)
        show_picture(lambda: work_figure(work))
        require_within(budget, work)

    return check_and_count
