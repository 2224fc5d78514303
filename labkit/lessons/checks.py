"""Ready-made checks for exercises. Each compares an answer with the specification on the given cases."""

import enum
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import torch

import labkit
from labkit.base.comparing import compare, identical
from labkit.base.frontend import shell
from labkit.base.numba_internals.functions import python_function
from labkit.base.trees import tensors_in
from labkit.lessons.budgets import Limit, require_within
from labkit.lessons.task import Check, WrongAnswer
from labkit.widgets import figures
from labkit.wiring import Op

PICTURE = "What the answer did"

Cases = Callable[[], Iterable[tuple]]


class Output(enum.Enum):
    """An output's place in a kernel's arguments. The specification's result gives its shape and dtype."""

    EMPTY = "starts as garbage, and every element must be written"
    ZEROS = "starts at zero, to be added to"


EMPTY, ZEROS = Output.EMPTY, Output.ZEROS


class InPlace(NamedTuple):
    """A kernel's argument that is both an input and an output."""

    tensor: torch.Tensor


def show_picture(draw: Callable[[], Any]) -> None:
    """Show the figure that `draw` makes. With no notebook to show it in, it is not drawn."""
    if shell():
        figures.show(draw(), PICTURE)


def require(condition: Any, complaint: str) -> None:
    if not condition:
        raise WrongAnswer(complaint)


def require_close(
    name: str,
    got: Any,
    expected: Any,
    rtol: float = 1e-4,
    atol: float = 1e-5,
    names: Sequence[str] | None = None,
) -> None:
    """Compare tensors, nested or not, and name the first element that differs. `names` labels the parts."""
    found = compare(got, expected, rtol, name=name, names=names, margin=atol, same_dtype=True)
    part = re.sub(" (is all zeros|has NaNs|has other values)$", "", found.problem)
    detail = found.detail.removeprefix("1 of 1 elements differ; at [], ")
    require(not detail, f"Wrong values in {part}: {detail}.")
    require(found.ok, f"Unlike the specification, {found.problem}.")


def all_of(*checks: Check) -> Check:
    def check(answer: Any, specification: Callable[..., Any]) -> None:
        for each in checks:
            each(answer, specification)

    return check


def kernel_check(
    cases: Cases,
    *,
    rtol: float = 1e-4,
    atol: float = 1e-5,
    budget: Sequence[Limit] = (),
    draw: Callable[[Any], Any] | None = None,
) -> Check:
    """Trace the kernel on each case, which is `(blocks, threads, *args)`.

    `EMPTY`, `ZEROS` and `InPlace(tensor)` mark the outputs in `args`. The specification takes the tensors and
    numbers, and returns those outputs. The first case is held to `budget`. `draw` makes a figure from its
    trace, or from that of a case that fails.
    """

    def check(kernel: Any, specification: Callable[..., Any]) -> None:
        require(python_function(kernel), "The answer must be a kernel: put @cuda.jit above it.")
        names = list(inspect.signature(kernel.py_func).parameters)
        traces = []
        for blocks, threads, *args in cases():
            require(len(names) == len(args), f"The kernel must take {len(args)} arguments, not {len(names)}.")
            given = dict(zip(names, args, strict=True))
            values, expected = _before_and_after(given, specification)
            with noting(f"Input: blocks={blocks}, threads={threads}, {_describe_all(values)}."):
                to_fill = [name for name in names if given[name] is EMPTY]
                traces.append(labkit.trace(kernel, blocks, threads, *values.values(), outputs=to_fill))
                try:
                    _judge(traces[-1], values, expected, rtol, atol)
                except WrongAnswer:
                    _show_trace(traces[-1], draw)
                    raise
        _show_trace(traces[0], draw)
        require_within(budget, traces[0])

    return check


def _before_and_after(given: dict[str, Any], specification: Callable[..., Any]) -> tuple[dict, dict]:
    """Every argument as the kernel gets it, and the outputs as it must leave them."""
    outputs = [name for name, arg in given.items() if isinstance(arg, Output | InPlace)]
    values = {name: arg.tensor if isinstance(arg, InPlace) else arg for name, arg in given.items()}
    results = specification(*_copies(arg for arg in values.values() if not isinstance(arg, Output)))
    expected = dict(zip(outputs, results if len(outputs) > 1 else [results], strict=True))
    blanks = {name: _blank(expected[name], arg) for name, arg in given.items() if isinstance(arg, Output)}
    return values | blanks, expected


def _may_be_right(trace: Any) -> bool:
    """A negative index may be meant, as in x[-1]. It counts only as the reason for a wrong value."""
    return all(problem.kind == "negative index" for problem in trace.problems)


def _judge(trace: Any, values: dict[str, Any], expected: dict[str, Any], rtol: float, atol: float) -> None:
    found = "The tracer found:\n" + "\n".join(f"- {problem}" for problem in trace.problems[:3])
    require(_may_be_right(trace), found)
    with noting(found) if trace.problems else nullcontext():
        for name, array in trace.arrays.items():
            if name in expected:
                require_close(name, torch.from_numpy(array), expected[name], rtol, atol)
            else:
                _require_unchanged(name, torch.from_numpy(array), values[name])


def _show_trace(trace: Any, draw: Callable[[Any], Any] | None) -> None:
    """The exercise's own picture if it can be drawn, or else the one that marks races and bad indices."""

    def figure() -> Any:
        if draw and _may_be_right(trace):
            with suppress(ValueError):  # The answer did not touch the array that the picture is of.
                return draw(trace)
        return trace.figure()

    if draw and (trace.accesses or any(problem.array for problem in trace.problems)):
        show_picture(figure)


def _blank(like: torch.Tensor, output: Output) -> torch.Tensor:
    fill = 0 if output is ZEROS else torch.nan if like.is_floating_point() else 113
    return torch.full(like.shape, fill, dtype=like.dtype)


def function_check(
    cases: Cases,
    *,
    gradients: bool = False,
    through: Callable[[Callable[..., Any]], Callable[..., Any]] | None = None,
    max_launches: int | None = None,
    names: Sequence[str] | None = None,
    rtol: float = 1e-4,
    atol: float = 1e-5,
) -> Check:
    """Call the answer and the specification on each case, a tuple of arguments.

    `through` wraps both first (`torch.vmap`, say). `gradients` compares those of every floating argument.
    `max_launches` limits the kernels that one forward call may launch. `names` are what complaints
    call the parts of a result that is a tuple.
    """

    def check(answer: Any, specification: Callable[..., Any]) -> None:
        if isinstance(answer, type) and issubclass(answer, torch.autograd.Function):
            answer = answer.apply
        functions = [through(f) if through else f for f in (answer, specification)]
        for args in cases():
            parameters = _parameter_names(specification, len(args))
            mine, theirs = _copies(args, gradients), _copies(args, gradients)
            expected = functions[1](*theirs)
            with noting(f"Input: {_describe_all(dict(zip(parameters, args, strict=True)))}."):
                with labkit.count_launches() as launches:
                    got = functions[0](*mine)
                require_close("the result", got, expected, rtol, atol, names)
                for name, after, before in zip(parameters, mine, args, strict=True):
                    _require_unchanged(name, after, before)
                require(
                    max_launches is None or launches.count <= max_launches,
                    f"The values are right, but took {launches.count} launches; the limit is {max_launches}.",
                )
                if gradients:
                    weights = [torch.randn_like(result) for result in _floats(expected)]
                    wanted = _gradients(expected, theirs, weights)
                    with noting("The values are right, but backward fails."):
                        actual = _gradients(got, mine, weights)
                    for position, gradient in actual.items():
                        name = parameters[position]
                        require(gradient.any() or not wanted[position].any(), f"No gradient reaches {name}.")
                        require_close(f"the gradient of {name}", gradient, wanted[position], rtol, atol)

    return check


def _floats(result: Any) -> list[torch.Tensor]:
    return [tensor for tensor in tensors_in(result) if tensor.is_floating_point()]


def _gradients(result: Any, args: list[Any], weights: list[torch.Tensor]) -> dict[int, torch.Tensor]:
    """Of a randomly weighted result: under a plain sum, a backward that ignores its input would pass."""
    leaves = {position: arg for position, arg in enumerate(args) if getattr(arg, "requires_grad", False)}
    terms = [(out * weight).sum() for out, weight in zip(_floats(result), weights, strict=True)]
    loss = sum(terms, torch.zeros((), requires_grad=True))
    found = torch.autograd.grad(loss, [*leaves.values()], materialize_grads=True)
    return dict(zip(leaves, found, strict=True))


def op_check(cases: Cases, **options: Any) -> Check:
    """For an answer that takes nothing and returns a `labkit.op`. `options` are `function_check`'s."""

    def check(make: Any, specification: Callable[..., Any]) -> None:
        op = make()
        require(isinstance(op, Op), f"It must return what labkit.op makes, but returns {describe(op)}.")
        with empty_is_nan():
            inputs = next(iter(cases()))
            starts = op.plan(*inputs).args[len(inputs) :]
        require(
            all((start.abs() < 2**31 - 1).all() for start in starts),
            "An output starts as whatever was in memory, but the kernel does not set all of it.",
        )
        function_check(cases, **options)(op, specification)

    return check


@contextmanager
def empty_is_nan() -> Iterator[None]:
    """Fresh memory often happens to hold zeros. In this mode torch fills it with NaN or a huge int."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


def audit_check(cases: Cases, **options: Any) -> Check:
    """Run `labkit.check(answer, *case, reference=specification, **options)` on each case."""
    quiet = {"progress": False} | options

    def check(answer: Any, specification: Callable[..., Any]) -> None:
        for args in cases():
            for finding in labkit.check(answer, *args, reference=specification, **quiet).failures[:1]:
                raise WrongAnswer(
                    f'labkit.check fails at "{finding.name}" ({finding.cause}). {finding.message}\n'
                    f"Call: {finding.call}"
                )

    return check


def _copies(args: Iterable[Any], gradients: bool = False) -> list[Any]:
    """Copies with the same strides, gaps and broadcasts, which `clone` would tidy away."""
    copies = []
    for arg in args:
        if isinstance(arg, torch.Tensor):
            storage = arg.untyped_storage().clone()
            arg = arg.new_empty(0).set_(storage, arg.storage_offset(), arg.shape, arg.stride())
            arg.requires_grad_(gradients and arg.is_floating_point())
        copies.append(arg)
    return copies


def _require_unchanged(name: str, after: Any, before: Any) -> None:
    if isinstance(before, torch.Tensor):
        require(identical(after, before), f"It changes its input {name}, which the caller still needs.")


def _parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    names = inspect.getfullargspec(function).args
    return [names[i] if i < len(names) else f"argument {i}" for i in range(count)]


@contextmanager
def noting(note: str) -> Iterator[None]:
    """Add a line to whatever complaint or error comes from the block."""
    try:
        yield
    except Exception as error:
        error.add_note(note)
        raise


def digits(*shape: int) -> torch.Tensor:
    """Whole numbers, so that a complaint in a saved notebook reads the same on every machine."""
    return torch.randint(1, 10, shape).float()


def describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        shape = "(ragged)" if value.is_nested else tuple(value.shape)
        return f"{str(value.dtype).removeprefix('torch.')} {shape}"
    if isinstance(value, tuple | list) and not all(isinstance(item, int | None) for item in value):
        return f"a {type(value).__name__} of {len(value)}"
    return getattr(value, "__name__", None) or repr(value)[:60]


def _describe_all(values: dict[str, Any]) -> str:
    return ", ".join(f"{name}={describe(value)}" for name, value in values.items())
