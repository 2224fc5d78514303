"""Why a kernel does not compile, in a sentence or two."""

import difflib
import operator
import re
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numba import types

from labkit.base.numba_internals.compiler import OPERATORS_TO_BUILTINS, TypingError
from labkit.base.numba_internals.lowering import parts_of
from labkit.runtime.cpu.kinds import DeviceFunction, Named, method_name
from labkit.runtime.cpu.state import Site

NO_ALLOCATION = "A kernel cannot allocate or use whole-array expressions. Use a loop, or cuda.local.array."
_ALLOCATORS = (np.empty, np.zeros, np.ones, np.full, np.array, np.arange, np.empty_like, np.zeros_like)


class Complaint(TypingError):
    """A reason not to compile. Whoever knows the line sets `site`."""

    def __init__(self, reason: str, site: Site | None = None) -> None:
        super().__init__(reason)
        self.reason, self.site = reason, site


def described(kind: types.Type) -> str:
    """A type as a learner would say it."""
    if isinstance(kind, types.Array):
        return f"{kind.ndim}-D {described(kind.dtype)}"
    if isinstance(kind, types.BaseTuple):
        return f"({listed(kind)}{',' * (len(kind) == 1)})"
    if isinstance(kind, types.Optional):
        return f"{described(kind.type)} or None"
    if isinstance(kind, types.Record):
        return "record"
    if isinstance(kind, types.Function):
        return getattr(kind.typing_key, "__name__", "function")
    if isinstance(kind, types.Module):
        return kind.pymod.__name__
    return {"none": "None", "unicode_type": "str"}.get(name := str(types.unliteral(kind)), name)


def listed(kinds: Iterable[types.Type]) -> str:
    return ", ".join(map(_noun, kinds))


def _noun(kind: types.Type) -> str:
    return described(kind) + " array" * isinstance(kind, types.Array)


def suggestion(name: str, known: Iterable[str], prefix: str = "") -> str:
    close = difflib.get_close_matches(name, [other for other in known if not other.startswith("_")], 1)
    return f" Did you mean {prefix}{close[0]}?" if close else ""


def no_attribute(owner: types.Type, name: str) -> Complaint:
    known: Iterable[str] = getattr(owner, "fields", ())
    if isinstance(owner, types.Array):
        known = ("shape", "size", "ndim", "strides", "dtype")
    what = "An index register" if known == ("x", "y", "z") else f"A value of type {_noun(owner)}"
    return Complaint(f"{what} has no attribute '{name}'.{suggestion(name, known, '.')}")


def _bad_index(array: types.Type, index: types.Type) -> str | None:
    parts = parts_of(index)
    if isinstance(array, types.Number | types.Boolean):
        return f"A single {described(array)} cannot be indexed. Is there one index too many?"
    if floats := [part for part in parts if isinstance(part, types.Float)]:
        return (
            f"An index must be an integer, but this one is {floats[0]}: put int() around it. "
            "On a GPU, `/` and math.floor both give a float."
        )
    if not isinstance(array, types.Array):
        return f"A value of type {_noun(array)} cannot be indexed by {_noun(index)}."
    if len(parts) > array.ndim:
        return f"A {_noun(array)} got {len(parts)} {'index' if len(parts) == 1 else 'indices'}."
    if not all(isinstance(part, types.Integer | types.SliceType) for part in parts):
        return f"An array's index must be integers or slices, but is {_noun(index)}."
    return None


def bad_store(array: types.Type, index: types.Type, value: types.Type) -> Complaint:
    if isinstance(array, types.Array) and not array.mutable:
        return Complaint("This array is read-only. A kernel cannot write to a global or a constant array.")
    if isinstance(array, types.BaseTuple):
        return Complaint("A tuple cannot be changed. Use cuda.local.array.")
    return Complaint(
        _bad_index(array, index) or f"A {_noun(array)} cannot hold {_noun(value)} at this index."
    )


def bad_call(
    function: types.Type | Callable, args: Sequence[types.Type], error: Exception | None
) -> Complaint:
    """For an operator, or a function of numba's own, that does not take these arguments."""
    key = getattr(function, "typing_key", function)
    if "NRT" in str(error) or key in _ALLOCATORS:
        return Complaint(NO_ALLOCATION)
    if key is operator.getitem and (reason := _bad_index(*args)):
        return Complaint(reason)
    if key in ("getiter", "exhaust_iter"):
        return Complaint(f"A value of type {_noun(args[0])} cannot be looped over or unpacked.")
    if not isinstance(function, types.Callable | Named | DeviceFunction | str):
        return Complaint(f"A value of type {_noun(function)} cannot be called.")
    if key in (np.max, np.min, np.amax, np.amin):
        return Complaint(f"A kernel cannot use np.{key.__name__}. Use Python's own max or min, or a loop.")
    if isinstance(function, types.BoundFunction):
        method = method_name(function)
        way_out = f" Use Python's own {method}, or a loop." if method in ("max", "min") else ""
        return Complaint(
            f"A kernel cannot call .{method}({listed(args)}) on a {_noun(function.this)}.{way_out}"
        )
    name = OPERATORS_TO_BUILTINS.get(key) or getattr(key, "__name__", None) or described(function)
    return Complaint(f"`{name}` does not take ({listed(args)}) in a kernel.")


def from_numba(error: Exception) -> Complaint:
    """numba's own error, without its colours, its pipeline's name and its copy of the source."""
    if isinstance(error, Complaint):
        return error
    text = re.sub(r"\x1b\[[0-9;]*m", "", str(error))
    if "NRT" in text or "Only accept returning of array" in text:
        return Complaint(NO_ALLOCATION)
    if clash := re.search(r"Cannot unify (.*) and (.*) for '(.*?)(\.\d+)*'", text):
        name = "This value" if "$" in clash[3] else f"`{clash[3]}`"
        return Complaint(f"{name} is {clash[1]} on one path and {clash[2]} on another. Give it one type.")
    if unset := re.search(r"The compiler failed to analyze the bytecode. Variable '(.*?)'", text):
        return Complaint(f"`{unset[1]}` is used before it is set.")
    if re.search(r"Type of variable '\$\d+call[.\d]*' cannot be determined", text):
        return Complaint(
            "numba lost track of a call's result, as it can after `:=`. Assign it on its own line."
        )
    if "IMPORT_NAME" in text:
        return Complaint("A kernel cannot use `import`. Put it above the kernel.")
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    reason = next((line for line in lines if not line.startswith("Failed in")), type(error).__name__)
    return Complaint(reason.partition(" Raised from ")[0].rstrip(".") + ".")
