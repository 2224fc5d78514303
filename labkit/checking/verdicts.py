"""How a check ends other than by passing, and what an exception says about its cause."""

import dis
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import TracebackType

from labkit.base.comparing import Comparison
from labkit.base.explaining import explain
from labkit.base.torch_internals import CUSTOM_OP_MODULES, MissingTorchName
from labkit.checking.agreement import Trial
from labkit.checking.causes import CAUSES
from labkit.checking.report import Finding, Status
from labkit.checking.tensors import TensorFunction, Tensors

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
    "needs-input-grad": "asking for every gradient",
    "func-gradient": ".backward()",
    "backward-rule": "a loop over .backward()",
}
_REFUSAL = r"vmap|batch|differentia|gradient|contiguous|support"
_NOT_THE_AUTHOR = ("torch.", "numba", "numpy", "labkit.runtime")


class BadCall(ValueError):
    """A fault in what was passed to `check`. It ends the audit, and is no finding."""


@dataclass(eq=False)
class Verdict(Exception):
    """Raised by a check to end it."""

    status: Status
    cause: str
    evidence: str
    call: str = ""
    detail: str = ""
    error: BaseException | None = None

    def finding(self, name: str) -> Finding:
        lesson, advice = CAUSES.get(self.cause, ("", ""))
        message = ("\n" if self.error else " ").join([self.evidence, advice]).strip()
        return Finding(name, self.status, self.cause, message, self.call, lesson, self.detail, self.error)


def skipped(reason: str) -> Verdict:
    return Verdict("skipped", "not-applicable", reason)


def wrong(cause: str, comparison: Comparison, call: str, against: str = "") -> Verdict:
    against = against or _ORACLES.get(cause, "a loop over the samples")
    if " has dtype " in comparison.problem and call.startswith("vmap("):
        cause = "rule-dtype"
    elif cause == "vmap-gradient" and comparison.problem.endswith("is all zeros"):
        cause = "rule-drops-gradient"
    return Verdict("fail", cause, f"Compared with {against}, {comparison.problem}.", call, comparison.detail)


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
    with errors_fail(None if cause.startswith("compile") else cause, call):
        got = function(*inputs)
    if comparison := Trial(function, oracle, inputs, got, floor).difference(names):
        raise wrong(cause, comparison, call)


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
