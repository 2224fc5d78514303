"""How an exercise is written down: one solution, from which the stub and the wrong answers are derived."""

import ast
import dis
import inspect
import itertools
import linecache
import re
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

from labkit.base.numba_internals.functions import python_function
from labkit.checking import Counterexample
from labkit.inspecting import Trace
from labkit.lessons.failing import wrapped

# Called as check(answer, specification); raises WrongAnswer.
Check = Callable[[Any, Callable[..., Any]], None]

GAP_MESSAGE = "your code here"
GAP = f'raise NotImplementedError("{GAP_MESSAGE}")'
_MARKED = re.compile(r"^( *)# begin solution\n(.*?)^ *# end solution$\n?", re.MULTILINE | re.DOTALL)
_cell_numbers = itertools.count()


class WrongAnswer(AssertionError):
    """A complaint, with the wrong values or the faulty launch behind it, if there are any."""

    def __init__(
        self, complaint: str, *, example: Counterexample | None = None, trace: Trace | None = None
    ) -> None:
        super().__init__(complaint)
        self.example, self.trace = example, example.trace if example else trace

    def _render_traceback_(self) -> list[str]:
        """IPython shows these lines in place of a traceback, which would only point into the checker."""
        return [wrapped(str(self))]


@dataclass(frozen=True)
class _Edit:
    old: str | tuple[str, ...]
    new: str | tuple[str, ...]

    def apply(self, source: str) -> str:
        olds, news = ((text,) if isinstance(text, str) else text for text in (self.old, self.new))
        for old, new in zip(olds, news, strict=True):
            if source.count(old) != 1:
                raise ValueError(
                    f"{old!r} must occur once in the solution, but occurs {source.count(old)} times."
                )
            source = source.replace(old, new)
        return source


@dataclass(frozen=True)
class Right(_Edit):
    """Another right answer: the solution with `old` replaced by `new`. The check must accept it."""


@dataclass(frozen=True)
class Wrong(_Edit):
    """A plausible mistake: the solution with `old` replaced by `new`. The check must say `complaint`."""

    complaint: str


@dataclass(frozen=True, kw_only=True)
class Task:
    """One exercise. `solution` is a function, kernel or class, or a tuple of them with the answer last.

    The learner starts from the solution less its marked lines or, if there is one, with the mistake `given`.
    """

    name: str
    solution: Any
    specification: Callable[..., Any]
    check: Check
    hints: Sequence[str]
    wrong: Sequence[Wrong] = ()
    right: Sequence[Right] = ()
    given: Wrong | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\dp]\d(-[a-z0-9]+)+", self.name):
            raise ValueError(f'name must look like "01-lookup" or "p1-blur", but it is {self.name!r}.')

    @property
    def parts(self) -> tuple[Any, ...]:
        return self.solution if isinstance(self.solution, tuple) else (self.solution,)

    @property
    def solution_source(self) -> str:
        return self._source(r"\2")

    @property
    def stub_source(self) -> str:
        return self.given.apply(self.solution_source) if self.given else self._source(rf"\1{GAP}\n")

    def _source(self, marked_becomes: str) -> str:
        source, count = _MARKED.subn(marked_becomes, "\n\n".join(map(source_of, self.parts)))
        if not (count or self.given) or re.search("# (begin|end) solution", source):
            raise ValueError(f'{self.name} needs pairs of "# begin solution" and "# end solution" lines.')
        return source.rstrip()

    def answer_from(self, source: str) -> Any:
        """Run `source` as a notebook would run the exercise's cell, and return the answer it defines."""
        return redefined(self.parts[-1], source)

    def unfinished(self, answer: Any) -> str | None:
        """The name of a function that still holds the stub's gap. Compiled kernels ignore `raise`."""
        return next((f.__qualname__ for f in self._functions(answer) if _has_gap(f.__code__)), None)

    def is_as_given(self, answer: Any) -> bool:
        """Whether the answer is still the faulty code that the learner was given."""
        if not self.given:
            return False
        return _syntax(self._functions(answer)) == _syntax(
            self._functions(self.answer_from(self.stub_source))
        )

    def _functions(self, answer: Any) -> list[FunctionType]:
        """The answer's functions, and the learner's copies of the other parts of its cell."""
        functions = list(functions_in(answer))
        for function, part in itertools.product(functions[:], self.parts[:-1]):
            functions += functions_in(function.__globals__.get(_plain(part).__name__))
        return functions


def _plain(definition: Any) -> Any:
    return python_function(definition) or definition


def source_of(definition: Any) -> str:
    return textwrap.dedent(inspect.getsource(_plain(definition)))


def redefined(definition: Any, source: str) -> Any:
    """Run `source` as a cell that sees the globals of `definition`, and return what now has its name."""
    definition = _plain(definition)
    module = sys.modules.get(definition.__module__)
    namespace = dict(vars(module) if module else {})
    filename = f"<exercise cell {next(_cell_numbers)}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    exec(compile(source, filename, "exec"), namespace)
    return namespace[definition.__name__]


def edited(definition: Any, old: str, new: str) -> Any:
    """A function or kernel like `definition`, with one piece of its source replaced."""
    return redefined(definition, _Edit(old, new).apply(source_of(definition)))


def functions_in(answer: Any) -> Iterator[FunctionType]:
    """The Python functions behind a function, a kernel, a class or `SomeFunction.apply`."""
    answer = _plain(getattr(answer, "__self__", answer))
    for member in vars(answer).values() if isinstance(answer, type) else [answer]:
        function = getattr(member, "__func__", member)
        if isinstance(function, FunctionType) and isinstance(inner := inspect.unwrap(function), FunctionType):
            yield inner


def _has_gap(code: CodeType) -> bool:
    # Instructions rather than constants: Python drops a gap that is left after a return.
    constants = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_CONST"]
    return any(
        _has_gap(value) if isinstance(value, CodeType) else value == GAP_MESSAGE for value in constants
    )


def _syntax(functions: list[FunctionType]) -> list[str]:
    """Their source, less comments and layout."""
    try:
        return [ast.dump(ast.parse(source_of(function))) for function in functions]
    except (OSError, SyntaxError):  # Typed at a prompt, or a lambda in the middle of a statement.
        return []
