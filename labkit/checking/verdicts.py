"""How a check ends other than by passing, and what an exception says about its cause."""

import dis
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import TracebackType
from typing import NamedTuple

from labkit.base.comparing import Comparison, Mismatch
from labkit.base.explaining import explain
from labkit.base.torch_internals import CUSTOM_OP_MODULES, MissingTorchName
from labkit.checking.agreement import OracleTrial
from labkit.checking.causes import CAUSES
from labkit.checking.counterexample import Counterexample
from labkit.checking.report import Finding, Status
from labkit.checking.tensors import TensorFunction, Tensors
from labkit.inspecting import Trace
from labkit.runtime import DeadlockError

_KNOWN_ERRORS = {
    "setup_context": "no-setup-context",
    "does not have vmap support|could not generate a fallback": "no-vmap-rule",
    "randomness error mode": "random",
    "dynamic shape": "data-dependent-size",
    r"calling \.item\(\)|data-dependent control flow": "data-dependent",
    "(?s)vmap: .* is not possible because|vmap: inplace": "in-place-under-vmap",
}
_NO_MEMORY = "Cannot access data pointer|have storage|Cannot access storage"
# What it means, in the check that has each usual cause, if a kernel is handed a tensor with no memory.
_WRAPPED_TENSOR_CAUSES = {
    **dict.fromkeys(["wrong-vmap-rule", "not-batchable"], "no-vmap-rule"),
    **dict.fromkeys(["shared-argument", "batched-argument"], "no-vmap-rule"),
    **dict.fromkeys(["func-gradient", "backward-rule"], "kernel-in-backward"),
    "vmap-gradient": "rule-drops-gradient",
}
_ORACLES = {
    **dict.fromkeys(["input-strides", "gradient-strides", "saved-strides"], "contiguous copies"),
    **dict.fromkeys(["shared-state", "spoils-saved-state"], "one forward and one backward"),
    **dict.fromkeys(["compile-values", "compile-gradient"], "eager mode"),
    "wrong-values": "the reference",
    "tuned-kernel": "the CUDA source",
    "needs-input-grad": "asking for every gradient",
    "func-gradient": ".backward()",
    "backward-rule": "a loop over .backward()",
}
_REFUSAL = r"vmap|batch|differentia|gradient|contiguous|support"
_NOT_THE_AUTHOR = ("torch.", "numba", "numpy", "labkit.runtime")


class BadCall(ValueError):
    """A fault in what was passed to `check`. It ends the audit, and is no finding."""


class Reproducer(NamedTuple):
    """How to show a wrong value again: `attempt(inputs)` gives a counterexample, or None if it is right.

    `inputs` may end with incoming gradients. `run` makes the wrong result, so that its launch can be traced.
    `quick_attempt` stops at the first wrong element, where finding the others is costly.
    """

    inputs: Tensors
    attempt: Callable[[Tensors], Counterexample | None]
    run: Callable[[Tensors], object] | None = None
    can_shrink: bool = True
    quick_attempt: Callable[[Tensors], Counterexample | None] | None = None


def already_shown(inputs: Tensors, mismatch: Mismatch | None) -> Reproducer | None:
    return Reproducer(inputs, lambda _: Counterexample(mismatch), can_shrink=False) if mismatch else None


def shown_by(comparison: Comparison | None) -> Counterexample | None:
    return Counterexample(comparison.mismatch) if comparison and comparison.mismatch else None


@dataclass(eq=False)
class Verdict(Exception):
    """Raised by a check to end it."""

    status: Status
    cause: str
    evidence: str
    call: str = ""
    detail: str = ""
    error: BaseException | None = None
    reproducer: Reproducer | None = None
    trace: Trace | None = None

    def finding(self, name: str, example: Counterexample | None = None) -> Finding:
        lesson, advice = CAUSES.get(self.cause, ("", ""))
        message = ("\n" if self.error or self.trace else " ").join([self.evidence, advice]).strip()
        detail, trace = (str(example.mismatch), example.trace) if example else (self.detail, self.trace)
        return Finding(
            name, self.status, self.cause, message, self.call, lesson, detail, self.error, example, trace
        )


def skipped(reason: str) -> Verdict:
    return Verdict("skipped", "not-applicable", reason)


def wrong(
    cause: str, comparison: Comparison, call: str, against: str = "", reproducer: Reproducer | None = None
) -> Verdict:
    against = against or _ORACLES.get(cause, "a loop over the samples")
    if " has dtype " in comparison.problem and call.startswith("vmap("):
        cause = "rule-dtype"
    elif cause == "vmap-gradient" and comparison.problem.endswith("is all zeros"):
        cause = "rule-drops-gradient"
    evidence = f"Compared with {against}, {comparison.problem}."
    return Verdict("fail", cause, evidence, call, reproducer=reproducer if comparison.mismatch else None)


def inaccurate(
    cause: str, against: str, case: Tensors, mismatch: Mismatch, limit: float, call: str
) -> Verdict:
    evidence = f"Compared with {against}, {mismatch.name} is off by more than {limit:.0%}."
    # A smaller input may be far off only because it cancels.
    return Verdict("fail", cause, evidence, call, reproducer=already_shown(case, mismatch))


def require_same(
    function: TensorFunction,
    oracle: TensorFunction,
    inputs: Tensors,
    names: Sequence[str],
    cause: str,
    call: str,
    floor: float = 0.0,
) -> None:
    """Fail with `cause` if `function` raises on `inputs`, or differs from `oracle`."""

    def attempt(tensors: Tensors) -> Counterexample | None:
        return shown_by(OracleTrial(function, oracle, tensors, function(*tensors), floor).difference(names))

    is_compiled = cause.startswith("compile")  # Then each smaller shape would compile again.
    with errors_fail(None if is_compiled else cause, call):
        got = function(*inputs)
    if comparison := OracleTrial(function, oracle, inputs, got, floor).difference(names):
        raise wrong(
            cause, comparison, call, reproducer=Reproducer(inputs, attempt, can_shrink=not is_compiled)
        )


def _frames(error: BaseException) -> Iterator[tuple[str, TracebackType]]:
    """Each step of the traceback, with the name of its module."""
    step = error.__traceback__
    while step is not None:
        yield str(step.tb_frame.f_globals.get("__name__")), step
        step = step.tb_next


def passed_through(error: BaseException, *modules: str) -> bool:
    return any(module.startswith(modules) for module, _ in _frames(error))


def is_refusal(error: BaseException) -> bool:
    """Whether the function's author wrote a `raise` that explains what the function does not do."""
    *_, (module, last) = _frames(error)
    # An error from torch's C++ also ends in the author's frame, but at a call and not at a raise.
    raised = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    if module.startswith(_NOT_THE_AUTHOR) or not raised:
        return False
    if isinstance(error, NotImplementedError):
        return bool(str(error))
    # labkit.op's other errors report the author's mistakes, often in the same words.
    explains = re.search(_REFUSAL, str(error), re.IGNORECASE) and not module.startswith("labkit.wiring")
    return isinstance(error, RuntimeError) and bool(explains)


def _cause_of(error: BaseException, default: str) -> str:
    if isinstance(error, DeadlockError):
        return "bad-barrier"
    for pattern, cause in _KNOWN_ERRORS.items():
        if re.search(pattern, str(error)):
            from_custom_op = cause == "no-setup-context" and passed_through(error, *CUSTOM_OP_MODULES)
            return "custom-op-autograd" if from_custom_op else cause
    if re.search(_NO_MEMORY, str(error)):
        return _WRAPPED_TENSOR_CAUSES.get(default, default)
    from_kernel = isinstance(error, IndexError) and passed_through(error, "labkit.runtime")
    return "out-of-bounds" if from_kernel and default in ("raises", "backward-raises") else default


@contextmanager
def errors_fail(cause: str | None, call: str) -> Iterator[None]:
    """Turn an exception into a failure, or with no `cause`, into "unsupported"."""
    try:
        yield
    except (Verdict, BadCall):
        raise
    except Exception as error:
        if cause is None or isinstance(error, MissingTorchName):
            raise Verdict("unsupported", "not-implemented", explain(error), call, error=error) from error
        if cause != "raises" and is_refusal(error):
            raise Verdict("unsupported", "refused", explain(error), call, error=error) from error
        raise Verdict("fail", _cause_of(error, cause), explain(error), call, error=error) from error
