"""Checks of the kernels that a function launches. A trace finds faults that right values can hide."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FunctionType
from typing import NamedTuple

from torch import Tensor

from labkit.base.numba_internals.functions import Jitted, python_function
from labkit.checking.autodiff import as_leaves, vjp, weights_for
from labkit.checking.subject import Subject
from labkit.checking.tensors import Tensors, copies
from labkit.checking.verdicts import Verdict, require_same
from labkit.inspecting import Problem, Trace, TraceTooLong, trace
from labkit.kernel import read
from labkit.runtime import count_launches, cpu_backend, observe_launches

# A finding with this cause is left out of the report.
NO_KERNELS = "no-kernels"
_CAUSES = {
    "out of range": "out-of-bounds",
    "barrier": "bad-barrier",
    "write-write race": "data-race",
    "read-write race": "data-race",
    "uninitialised": "unset-read",
}
_LAUNCHES_OF_EACH_KERNEL, _MAX_PROBLEMS = 4, 3
# A kernel can build locks from these, and a trace does not follow locks.
_ORDERING = {"threadfence", "threadfence_block", "threadfence_system", "cas", "compare_and_swap"}


class TracedLaunch(NamedTuple):
    kernel: Jitted
    trace: Trace | None  # None if its arrays are too large to copy.


@contextmanager
def tracing(generated: bool = True) -> Iterator[list[TracedLaunch]]:
    """Trace the launches in the block as they happen. Ops run their CUDA source, as they would on a GPU."""
    launches: list[TracedLaunch] = []
    seen: Counter[int] = Counter()

    def observe(kernel: Jitted, *args: object, shared_bytes: int) -> None:
        seen[id(kernel)] += 1
        is_wanted = generated or not kernel.py_func.__code__.co_filename.startswith("<labkit")
        if is_wanted and seen[id(kernel)] <= _LAUNCHES_OF_EACH_KERNEL:
            traced = None
            with suppress(TraceTooLong):
                traced = trace(kernel, *args, shared_bytes=shared_bytes, outputs=(), truncate=True)
            launches.append(TracedLaunch(kernel, traced))

    with cpu_backend("source"), observe_launches(observe):
        yield launches


def forward(subject: Subject) -> None:
    _require_sound(subject, subject.text(), True, lambda inputs: lambda: subject.call(*inputs))


def backward(subject: Subject) -> None:
    """Only hand-written kernels: a generated one is not the author's to mend."""

    def after_forward(tensors: Tensors) -> Callable[[], object]:
        inputs = as_leaves(tensors, subject.floats)
        with cpu_backend("source"):
            outputs = subject.smooth(*inputs)
        return lambda: vjp(outputs, [inputs[index] for index in subject.floats], weights_for(outputs))

    _require_sound(subject, f"{subject.text()}.backward(grad)", False, after_forward)


def _require_sound(
    subject: Subject, call: str, generated: bool, prepare: Callable[[Tensors], Callable[[], object]]
) -> None:
    doubt = ""
    for is_given in (True, False):
        run = prepare(copies(subject.inputs if is_given else subject.samples[0]))
        with tracing(generated) as launches:
            try:
                run()
            except Exception:  # A tuned kernel hid a fault in the source, which the trace tells better.
                if not any(launch.trace and _faults(launch.trace) for launch in launches):
                    raise
        if is_given and not launches:
            raise Verdict("skipped", NO_KERNELS, "")
        for launch in launches:
            doubt = _judge(launch, call, "" if is_given else ", on other values like the given ones") or doubt
        # Equal values may be all that makes a race harmless, so then others are tried.
        if not any(_is_race(problem) for each in launches if each.trace for problem in each.trace.problems):
            break
    if doubt:
        raise Verdict("skipped", "inconclusive", doubt)


def _judge(launch: TracedLaunch, call: str, remark: str) -> str:
    """Raise for a fault, or return the reason why one may have been missed."""
    name, traced = launch.kernel.py_func.__name__, launch.trace
    faults = _faults(traced) if traced else []
    if faults and all(map(_is_race, faults)) and _orders_itself(launch.kernel):
        return f"{name} may order its threads with fences or a lock, which a trace cannot follow. {faults[0]}"
    if faults:
        lines = [f"Tracing {name}{remark} found:", *(f"- {fault}" for fault in faults[:_MAX_PROBLEMS])]
        raise Verdict("fail", _CAUSES[faults[0].kind], "\n".join(lines), call, trace=traced)
    if not traced or not traced.complete:
        return f"The launch of {name} is too large to trace to its end. Pass a smaller example."
    return ""


def _is_race(problem: Problem) -> bool:
    return _CAUSES.get(problem.kind) == "data-race"


def _faults(traced: Trace) -> list[Problem]:
    found = (problem for problem in traced.problems if problem.kind in _CAUSES)
    return [problem for problem in found if not _only_repeats_stores(traced, problem)]


def _only_repeats_stores(traced: Trace, problem: Problem) -> bool:
    """Whether the threads that race all store one value, as in raising a flag, so that order is moot."""
    if problem.kind != "write-write race":
        return False
    elements, block_size = set(problem.elements), math.prod(traced.threads)
    histories = defaultdict(list)
    for access in traced.accesses:
        if access.array == problem.array and access.element in elements:
            block = access.thread // block_size if access.array in traced.shared else 0
            histories[block, access.element].append(access)
    for history in histories.values():
        in_one_block = len({access.thread // block_size for access in history}) == 1
        phases = defaultdict(list)
        for access in history:  # A barrier orders only the threads of one block.
            phases[access.barriers if in_one_block else 0].append(access)
        for phase in phases.values():
            kinds, values = {access.kind for access in phase}, {repr(access.value) for access in phase}
            is_contested = "store" in kinds and len({access.thread for access in phase}) > 1
            if is_contested and (kinds != {"store"} or len(values) > 1 or values == {"None"}):
                return False
    return True


def _orders_itself(kernel: Jitted) -> bool:
    functions = (python_function(each) or each for each in (kernel, *read(kernel).functions))
    return any(_ORDERING.intersection(f.__code__.co_names) for f in functions if isinstance(f, FunctionType))


def tuned_kernel(subject: Subject) -> None:
    """An op's CPU kernel must agree with its CUDA source, which a GPU runs and derivatives follow."""
    from_source: list[object] = []
    with count_launches() as launches, observe_launches(lambda kernel, *_, **__: from_source.append(kernel)):
        subject.call(*copies(subject.inputs))
    if launches.count == len(from_source):
        raise Verdict("skipped", NO_KERNELS, "")

    def source(*tensors: Tensor) -> Tensors:
        with cpu_backend("source"):
            return subject.call(*tensors)

    require_same(subject.call, source, subject.inputs, subject.output_names, "tuned-kernel", subject.text())
