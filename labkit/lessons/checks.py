"""Ready-made checks for exercises. Each compares an answer with the specification on the given cases."""

import enum
import inspect
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import torch

import labkit
from labkit.base.comparing import compare, identical
from labkit.base.frontend import shell
from labkit.base.numba_internals.functions import python_function
from labkit.base.trees import tensors_in
from labkit.checking import Counterexample
from labkit.inspecting import Trace
from labkit.lessons.budgets import Limit, require_within
from labkit.lessons.cases import Cases, on_each_case
from labkit.lessons.task import Check, WrongAnswer
from labkit.widgets import figures
from labkit.wiring import Op

PICTURE = "What the answer did"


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
    inputs: Mapping[str, object] | None = None,
    trace: Trace | None = None,
) -> None:
    """Compare tensors, nested or not, and name the first element that differs. `names` labels the parts.

    `inputs`, and the `trace` that wrote the array `name`, help to explain that element.
    """
    found = compare(got, expected, rtol, name=name, names=names, margin=atol, same_dtype=True)
    if found.mismatch:
        example = Counterexample(found.mismatch, inputs or {}, trace)
        _, *details = str(example).splitlines()
        headline = f"Wrong values in {found.mismatch.name}: {found.mismatch}."
        raise WrongAnswer("\n".join([headline, *details]), example=example)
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
    draw: Callable[[Trace], Any] | None = None,
) -> Check:
    """Trace the kernel on each case, which is `(blocks, threads, *args)`.

    `EMPTY`, `ZEROS` and `InPlace(tensor)` mark the outputs in `args`. The specification takes the tensors and
    numbers, and returns those outputs. The first case is held to `budget`. `draw` makes a figure from its
    trace, or from that of a case that fails.
    """

    def check(kernel: Any, specification: Callable[..., Any]) -> None:
        require(python_function(kernel), "The answer must be a kernel: put @cuda.jit above it.")
        names = list(inspect.signature(kernel.py_func).parameters)

        def attempt(blocks: Any, threads: Any, *args: Any) -> Trace:
            require(len(names) == len(args), f"The kernel must take {len(args)} arguments, not {len(names)}.")
            given = dict(zip(names, args, strict=True))
            inputs = {
                name: arg.tensor if isinstance(arg, InPlace) else arg
                for name, arg in given.items()
                if not isinstance(arg, Output)
            }
            outputs = [name for name, arg in given.items() if isinstance(arg, Output | InPlace)]
            results = specification(*_copies(inputs.values()))
            expected = dict(zip(outputs, results if len(outputs) > 1 else [results], strict=True))
            values = [
                inputs[name] if name in inputs else _blank(expected[name], given[name]) for name in names
            ]
            with noting(f"It ran with blocks={blocks}, threads={threads}, {_describe_all(inputs)}."):
                to_fill = [name for name in names if given[name] is EMPTY]
                trace = labkit.trace(kernel, blocks, threads, *values, outputs=to_fill)
                return _judged(trace, inputs, expected, rtol, atol)

        try:
            first, *_ = on_each_case(cases, attempt)
        except WrongAnswer as wrong:
            if wrong.trace:
                _show_trace(wrong.trace, draw)
            raise
        _show_trace(first, draw)
        require_within(budget, first)

    return check


def _may_be_right(trace: Trace) -> bool:
    """A negative index may be meant, as in x[-1]. It counts only as the reason for a wrong value."""
    return all(problem.kind == "negative index" for problem in trace.problems)


def _judged(
    trace: Trace, inputs: dict[str, Any], expected: dict[str, Any], rtol: float, atol: float
) -> Trace:
    found = "".join(f"\n- {problem}" for problem in [*trace.problems, *trace.not_finite][:3])
    if not _may_be_right(trace):
        raise WrongAnswer(f"The tracer found:{found}", trace=trace)
    with noting(f"The tracer found:{found}") if found else nullcontext():
        for name, array in trace.arrays.items():
            if name in expected:
                require_close(name, torch.from_numpy(array), expected[name], rtol, atol, None, inputs, trace)
            else:
                _require_unchanged(name, torch.from_numpy(array), inputs[name])
    return trace


def _show_trace(trace: Trace, draw: Callable[[Trace], Any] | None) -> None:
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

        def attempt(*args: Any) -> None:
            parameters = _parameter_names(specification, len(args))
            inputs = dict(zip(parameters, args, strict=True))
            mine, theirs = _copies(args, gradients), _copies(args, gradients)
            expected = functions[1](*theirs)
            with noting(f"It ran with {_describe_all(inputs)}."):
                with labkit.count_launches() as launches:
                    got = functions[0](*mine)
                require_close("the result", got, expected, rtol, atol, names, inputs)
                for name, after, before in zip(parameters, mine, args, strict=True):
                    _require_unchanged(name, after, before)
                require(
                    max_launches is None or launches.count <= max_launches,
                    f"The values are right, but took {launches.count} launches; the limit is {max_launches}.",
                )
                if gradients:
                    weights = [digits(*result.shape).to(result) for result in _floats(expected)]
                    inputs["the result's gradient"] = weights[0] if len(weights) == 1 else weights
                    wanted = _gradients(expected, theirs, weights)
                    with noting("The values are right, but backward fails."):
                        actual = _gradients(got, mine, weights)
                    for at, found in actual.items():
                        name = parameters[at]
                        require(found.any() or not wanted[at].any(), f"No gradient reaches {name}.")
                        require_close(f"the gradient of {name}", found, wanted[at], rtol, atol, None, inputs)

        on_each_case(cases, attempt, may_cut=True)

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
    """For an answer that takes nothing and returns a `labkit.op`. `options` are `function_check`'s.

    Its kernel is traced first, since running it would miss a race, and never return from an endless loop.
    """

    def check(make: Any, specification: Callable[..., Any]) -> None:
        op = make()
        require(isinstance(op, Op), f"It must return what labkit.op makes, but returns {describe(op)}.")

        def attempt(*args: Any) -> None:
            names = list(inspect.signature(op.plan(*args).kernel.py_func).parameters)
            inputs, results = dict(zip(names, args, strict=False)), tensors_in(specification(*_copies(args)))
            outputs = names[len(args) :]
            require(len(outputs) == len(results), f"It needs {len(results)} outputs, not {len(outputs)}.")
            with noting(f"It ran with {_describe_all(inputs)}."):
                trace = labkit.trace(op, *args)
                try:
                    _judged(trace, inputs, dict(zip(outputs, results, strict=True)), 1e-4, 1e-5)
                except WrongAnswer:
                    _require_enough_threads(op, args, trace)
                    raise

        on_each_case(cases, attempt)
        function_check(cases, **options)(op, specification)

    return check


def _require_enough_threads(op: Op, args: tuple, trace: Trace) -> None:
    """There were too few if one more block finds work to do inside the arrays."""
    plan, (blocks, *others) = op.plan(*args), trace.blocks
    more = labkit.trace(
        plan.kernel, (blocks + 1, *others), plan.threads, *plan.args, shared_bytes=plan.shared_bytes
    )
    require(
        len(more.accesses) <= len(trace.accesses) or any(p.kind == "out of range" for p in more.problems),
        f"Only {math.prod(trace.blocks) * math.prod(trace.threads):,} threads ran, and the kernel has work "
        "for more. `grid` must start them all.",
    )


def calling(name: str, case: Callable[[], tuple]) -> Check:
    """The answer must call a function of that name."""

    def check(answer: Any, specification: Callable[..., Any]) -> None:
        called, before, args = set(), sys.getprofile(), case()
        sys.setprofile(lambda frame, *_: called.add(frame.f_code.co_name))
        try:
            answer(*args)
        finally:
            sys.setprofile(before)
        require(name in called, f"The values are right, but it never calls {name}.")

    return check


def audit_check(cases: Cases, **options: Any) -> Check:
    """Run `labkit.check(answer, *case, reference=specification, **options)` on each case."""
    quiet = {"progress": False} | options

    def check(answer: Any, specification: Callable[..., Any]) -> None:
        for args in cases():
            for finding in labkit.check(answer, *args, reference=specification, **quiet).failures[:1]:
                raise WrongAnswer(
                    f'labkit.check fails at "{finding.name}" ({finding.cause}). {finding.message}\n'
                    f"Call: {finding.call}\n{finding.counterexample or ''}",
                    example=finding.counterexample,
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
    """Whole numbers, so that a complaint is easy to read, and the same on every machine."""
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
