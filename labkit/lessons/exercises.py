"""An exercise as the learner meets it: check, hint, specification and solution."""

import functools
import importlib
import pkgutil
import textwrap
import traceback
from collections.abc import Callable
from typing import Any

import torch

from labkit.lessons import tasks
from labkit.lessons.failing import brief
from labkit.lessons.task import GAP, GAP_MESSAGE, Task, WrongAnswer, functions_in, source_of


class Listing:
    """Source code that a notebook shows highlighted."""

    def __init__(self, source: str) -> None:
        self.source = source.rstrip()

    def __repr__(self) -> str:
        return self.source

    def _repr_markdown_(self) -> str:
        return f"```python\n{self.source}\n```"


class Specification(Listing):
    """Shows the reference's source, and runs it when called."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(source_of(function))
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


class Exercise:
    def __init__(self, task: Task) -> None:
        self.task = task
        self._hints_shown = 0

    def __repr__(self) -> str:
        return f"Exercise {self.task.name}: use .check(answer), .hint(), .specification() or .solution()"

    def check(self, answer: Any) -> None:
        """Print "passed" or "not attempted", or raise `WrongAnswer` with what is wrong."""
        __tracebackhide__ = True
        name = self.task.name
        if not callable(answer):
            got = type(answer).__name__
            raise WrongAnswer(f"{name}: check needs the function, kernel or class itself, but got a {got}.")
        unfinished, complaint = self.task.unfinished(answer), None
        if not unfinished:
            try:
                # The same inputs every time, and the notebook's own random numbers are left as they were.
                with torch.random.fork_rng(devices=[]), torch.enable_grad():
                    torch.default_generator.manual_seed(0)
                    self.task.check(answer, self.task.specification)
            except Exception as error:
                if isinstance(error, NotImplementedError) and str(error) == GAP_MESSAGE:
                    unfinished = traceback.extract_tb(error.__traceback__)[-1].name
                else:
                    complaint = _complaint(error, answer)
        if complaint is not None:
            raise WrongAnswer(f'{name}: not yet. {complaint}\nFor a hint, run exercise("{name}").hint().')
        print(
            f"{name}: not attempted. In {unfinished}, replace `{GAP}`." if unfinished else f"{name}: passed."
        )

    def hint(self, number: int | None = None) -> None:
        """Print one more hint with each call, or the first `number` of them."""
        hints = self.task.hints
        self._hints_shown = max(1, min(self._hints_shown + 1 if number is None else number, len(hints)))
        for step, hint in enumerate(hints[: self._hints_shown], start=1):
            print(textwrap.fill(f"Hint {step} of {len(hints)}: {hint}", 100, subsequent_indent="  "))
        more = self._hints_shown < len(hints)
        print(
            "Run this again for the next." if more else f'The answer: exercise("{self.task.name}").solution()'
        )

    def specification(self) -> Specification:
        return Specification(self.task.specification)

    def solution(self) -> Listing:
        return Listing(self.task.solution_source)


def _complaint(error: Exception, answer: Any) -> str:
    """What went wrong, then the checks' notes on the input, then the learner's own line if one raised."""
    notes = getattr(error, "__notes__", [])
    if isinstance(error, WrongAnswer):
        return "\n".join([str(error), *notes])
    files = {function.__code__.co_filename for function in functions_in(answer)}
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in files]
    place = [f"{frame.name}, line {frame.lineno}: {frame.line}" for frame in frames[-1:]]
    return "\n".join([f"Running it raised {brief(error)}", *place, *notes])


def lessons_with_tasks() -> list[str]:
    return sorted(module.name.removeprefix("lesson") for module in pkgutil.iter_modules(tasks.__path__))


def tasks_of(lesson: str) -> list[Task]:
    if lesson not in lessons_with_tasks():
        return []
    return list(importlib.import_module(f"{tasks.__name__}.lesson{lesson}").TASKS)


@functools.cache
def exercise(name: str) -> Exercise:
    """The exercise with a name such as "01-lookup"."""
    nearby = tasks_of(str(name)[:2])
    for task in nearby:
        if task.name == name:
            return Exercise(task)
    known = nearby or [task for lesson in lessons_with_tasks() for task in tasks_of(lesson)]
    raise ValueError(f"There is no exercise {name!r}. Choose from {[task.name for task in known]}.")
