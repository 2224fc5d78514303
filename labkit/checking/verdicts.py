"""How a row ends other than by passing, and what an exception says about its cause."""

import dis
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import TracebackType

from labkit.base.torch_internals import CUSTOM_OP_MODULES
from labkit.checking.causes import CAUSES
from labkit.checking.comparing import Mismatch
from labkit.checking.report import Finding, Status

_KNOWN_ERRORS = {
    "setup_context": "no-setup-context",
    "does not have vmap support|could not generate a fallback": "no-vmap-rule",
    "randomness error mode": "random",
    "dynamic shape": "data-dependent-size",
    r"calling \.item\(\)|data-dependent control flow": "data-dependent",
    "(?s)vmap: .* is not possible because|vmap: inplace": "in-place-under-vmap",
}
_NO_MEMORY = "Cannot access data pointer|have storage|Cannot access storage"
_REFUSAL = r"vmap|batch|differentia|gradient|contiguous|support"


@dataclass(eq=False)
class Verdict(Exception):
    """Raised by a row to end it."""

    status: Status
    cause: str
    evidence: str
    call: str = ""
    detail: str = ""
    error: BaseException | None = None

    def finding(self, name: str) -> Finding:
        lesson, advice = CAUSES.get(self.cause, ("", ""))
        message = f"{self.evidence} {advice}".strip()
        return Finding(name, self.status, self.cause, message, self.call, lesson, self.detail, self.error)


def skipped(reason: str) -> Verdict:
    return Verdict("skipped", "not-applicable", reason)


def wrong(cause: str, mismatch: Mismatch, oracle: str, call: str) -> Verdict:
    return Verdict("fail", cause, f"Compared with {oracle}, {mismatch.text}.", call, mismatch.detail)


def quote(error: BaseException) -> str:
    """The start of an error, without the addresses that change from run to run."""
    line = next(iter(str(error).strip().splitlines()), "")
    line = re.sub(r"0x[0-9a-fA-F]+", "0x...", line)
    if len(line) > 160:
        sentence, stop, _ = line[:160].rpartition(". ")
        line = sentence if stop else line[:160].rpartition(" ")[0] + " [...]"
    return f"{type(error).__name__}: {line}".rstrip(".: ") + "."


def _frames(error: BaseException) -> list[TracebackType]:
    frames, frame = [], error.__traceback__
    while frame is not None:
        frames.append(frame)
        frame = frame.tb_next
    return frames


def _module(frame: TracebackType) -> str:
    return str(frame.tb_frame.f_globals.get("__name__"))


def passed_through(error: BaseException, *modules: str) -> bool:
    return any(_module(frame).startswith(modules) for frame in _frames(error))


def is_refusal(error: BaseException) -> bool:
    """Whether the function's author wrote a `raise` that explains what the function does not do."""
    last = _frames(error)[-1]
    if _module(last).startswith(("torch.", "numba", "numpy", "labkit.runtime")):
        return False
    # An error from torch's C++ also ends in the author's frame, but at a call and not at a raise.
    if dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] != "RAISE_VARARGS":
        return False
    if isinstance(error, NotImplementedError):
        return bool(str(error))
    return isinstance(error, RuntimeError) and bool(re.search(_REFUSAL, str(error), re.IGNORECASE))


def _cause_of(error: BaseException, default: str, no_memory: str | None) -> str:
    for pattern, cause in _KNOWN_ERRORS.items():
        if re.search(pattern, str(error)):
            from_custom_op = cause == "no-setup-context" and passed_through(error, *CUSTOM_OP_MODULES)
            return "custom-op-autograd" if from_custom_op else cause
    if no_memory and re.search(_NO_MEMORY, str(error)):
        return no_memory
    from_kernel = isinstance(error, IndexError) and passed_through(error, "labkit.runtime")
    return "out-of-bounds" if from_kernel and default in ("raises", "backward-raises") else default


@contextmanager
def errors_fail(cause: str, call: str, no_memory: str | None = None) -> Iterator[None]:
    """Turn an exception into a failure. `no_memory` is the cause if a kernel was handed a wrapped tensor."""
    try:
        yield
    except Verdict:
        raise
    except Exception as error:
        if cause != "raises" and is_refusal(error):
            raise Verdict("unsupported", "refused", quote(error), call, error=error) from error
        cause = _cause_of(error, cause, no_memory)
        raise Verdict("fail", cause, quote(error), call, error=error) from error


@contextmanager
def errors_are_unsupported(call: str) -> Iterator[None]:
    try:
        yield
    except Verdict:
        raise
    except Exception as error:
        raise Verdict("unsupported", "not-implemented", quote(error), call, error=error) from error


@contextmanager
def noting_unsupported(verdicts: list[Verdict]) -> Iterator[None]:
    """Let a row go on to its other cases, since a wrong value there outranks a refusal here."""
    try:
        yield
    except Verdict as verdict:
        if verdict.status != "unsupported":
            raise
        verdicts.append(verdict)
