"""An exercise as the learner meets it: check, hint, specification and solution."""

import functools
import importlib
import pkgutil
import textwrap
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import torch

from labkit.base.explaining import explain
from labkit.base.frontend import shell
from labkit.lessons import tasks
from labkit.lessons.failing import COLUMNS, wrapped
from labkit.lessons.task import GAP_MESSAGE, Task, WrongAnswer, source_of
from labkit.runtime import InvalidKernelWarning


class Listing:
    """Source code that a notebook shows highlighted."""

    def __init__(self, source: str) -> None:
        self.source = source.rstrip()

    def __repr__(self) -> str:
        return self.source

    def _repr_markdown_(self) -> str:
        return f"```python\n{self.source}\n```"

    def _repr_html_(self) -> str:
        from pygments import formatters, highlight, lexers

        # JupyterLab colours this class by its theme. Markdown's code has margins, and wraps at 52 columns.
        style = "margin: 0; font-size: var(--jp-code-font-size, 1em)"
        return highlight(self.source, lexers.PythonLexer(), formatters.HtmlFormatter(prestyles=style))


class Specification(Listing):
    """Shows the reference's source, and runs it when called."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(source_of(function))
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


def listing(*definitions: Any) -> Listing:
    """The source of functions, kernels or classes, which a notebook shows highlighted.

    >>> from labkit.lessons import listing
    >>> print(repr(listing(listing)).splitlines()[0])
    def listing(*definitions: Any) -> Listing:
    """
    return Listing("\n\n".join(map(source_of, definitions)))


class Exercise:
    """The other methods ignore an answer, so each can take the place of `check`."""

    def __init__(self, task: Task) -> None:
        self.task, self.name = task, task.name
        self.state = "not attempted"
        self._hints_shown = 0
        self._wrong: WrongAnswer | None = None
        self._answer: object = None

    def __repr__(self) -> str:
        return f"Exercise {self.name}: use .check(answer), .hint(), .specification() or .solution()"

    def check(self, answer: Any) -> None:
        """Print "passed" or "not attempted", or raise `WrongAnswer` with what is wrong."""
        __tracebackhide__ = True
        if not callable(answer):
            got = type(answer).__name__
            raise WrongAnswer(
                f"{self.name}: check needs the function, kernel or class itself, but got a {got}."
            )
        self.state, self._answer, self._wrong = "not attempted", answer, None  # In case of an interrupt.
        self.state, details = self._judge(answer)
        verdict = f"{self.name}: {self.state}. {details}".rstrip()
        if self.state == "not yet":
            raise WrongAnswer(f'{verdict}\nFor a hint, run exercise("{self.name}").hint().')
        print(verdict)

    def _judge(self, answer: Any) -> tuple[str, str]:
        if unfinished := self.task.unfinished(answer):
            return "not attempted", f"Replace the `raise` in {unfinished}."
        try:
            # The same inputs every time, and the notebook's own random numbers are left as they were.
            with torch.random.fork_rng(devices=[]), torch.enable_grad(), warnings.catch_warnings():
                warnings.simplefilter("error", InvalidKernelWarning)
                torch.default_generator.manual_seed(0)
                self.task.check(answer, self.task.specification)
        except Exception as error:
            if isinstance(error, WrongAnswer):
                self._explain(error)
            if isinstance(error, NotImplementedError) and str(error) == GAP_MESSAGE:
                unfinished = traceback.extract_tb(error.__traceback__)[-1].name
                return "not attempted", f"Replace the `raise` in {unfinished}."
            if self.task.is_as_given(answer):
                return "not attempted", f"As given, it fails like this.\n{wrapped(_complaint(error))}"
            return "not yet", _complaint(error)
        return "passed", ""

    def _explain(self, wrong: WrongAnswer) -> None:
        self._wrong = wrong
        if wrong.example and shell():
            from IPython.display import display

            display(wrong.example.picture())
        if wrong.trace and wrong.trace.accesses:
            wrong.add_note(f'To step through it, run exercise("{self.name}").stepper().')

    def answer_or_solution(self) -> object:
        """The answer, if its last check passed. Otherwise the solution, so that the lesson can go on."""
        if self.state == "passed":
            return self._answer
        print(f"Using the solution, since {self.name} has not passed yet.")
        return self.task.parts[-1]

    def stepper(self, answer: Any = None) -> object:
        """Step through the launch that failed the last check, from where it went wrong."""
        if not (self._wrong and self._wrong.trace):
            raise ValueError(
                f"No launch failed the last check of {self.name}, so there is none to step through. "
                "For any other launch, use labkit.trace(...).stepper()."
            )
        return (self._wrong.example or self._wrong.trace).stepper()

    def hint(self, number: Any = None) -> None:
        """Print one more hint with each call, or the first `number` of them."""
        hints = self.task.hints
        wanted = number if isinstance(number, int) else self._hints_shown + 1
        self._hints_shown = max(1, min(wanted, len(hints)))
        for step, hint in enumerate(hints[: self._hints_shown], start=1):
            print(textwrap.fill(f"Hint {step} of {len(hints)}: {hint}", COLUMNS, subsequent_indent="  "))
        more = self._hints_shown < len(hints)
        print("Run this again for the next." if more else f'The answer: exercise("{self.name}").solution()')

    def specification(self, answer: Any = None) -> Specification:
        return Specification(self.task.specification)

    def solution(self, answer: Any = None) -> Listing:
        return Listing(self.task.solution_source)


def _complaint(error: Exception) -> str:
    """What went wrong, then the learner's own line if one raised, then the checks' notes on the input."""
    if isinstance(error, WrongAnswer):
        return "\n".join([str(error), *getattr(error, "__notes__", [])])
    return f"Running it raised {explain(error)}"


def _modules() -> dict[str, str]:
    """The module of each notebook's tasks, by the prefix of their names: "01" or, for puzzles, "p1"."""
    names = sorted(module.name for module in pkgutil.iter_modules(tasks.__path__))
    return {name.replace("lesson", "").replace("puzzles", "p"): name for name in names}


def lessons_with_tasks() -> list[str]:
    return list(_modules())


def tasks_of(lesson: str) -> list[Task]:
    module = _modules().get(lesson)
    return list(importlib.import_module(f"{tasks.__name__}.{module}").TASKS) if module else []


@functools.cache
def exercise(name: str) -> Exercise:
    """The exercise with a name such as "01-nearest" or "p1-blur".

    >>> from labkit.lessons import exercise
    >>> exercise("01-nearest")
    Exercise 01-nearest: use .check(answer), .hint(), .specification() or .solution()
    """
    known = tasks_of(str(name)[:2]) or [task for lesson in _modules() for task in tasks_of(lesson)]
    for task in known:
        if task.name == name:
            return Exercise(task)
    raise ValueError(f"There is no exercise {name!r}. Choose from {[task.name for task in known]}.")


def progress(prefix: str) -> None:
    """Print how the last check of each exercise went, for the names that begin with `prefix`, such as "p1".

    >>> from labkit.lessons import progress
    >>> progress("01")  # doctest: +ELLIPSIS
    Solved ...
    """
    states = {task.name: exercise(task.name).state for task in tasks_of(prefix)}
    if not states:
        raise ValueError(f"prefix must be one of {lessons_with_tasks()}, but it is {prefix!r}.")
    print(f"Solved {list(states.values()).count('passed')} of {len(states)} since the kernel started.")
    for name, state in states.items():
        print(f"[{'x' if state == 'passed' else ' '}] {name:<{max(map(len, states))}}  {state}")
