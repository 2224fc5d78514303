"""A kernel frozen with all that it names, its fingerprint, and noticing when that has changed."""

import contextlib
import enum
import functools
import hashlib
import sys
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from numba import types

from labkit.base.explaining import file_label
from labkit.base.numba_internals.functions import Jitted, declared_signatures, jit_options, python_function
from labkit.kernel.copying import Walk, is_compilers, is_followed
from labkit.kernel.cuda_names import cuda_path

T = TypeVar("T")
Owner = dict[str, Any] | CellType | FunctionType

# A constant that goes back and forth between this many values compiles once for each.
_KEPT_READINGS = 16
_PROCESS = uuid.uuid4()
_SHOWN_BY_REPR = (
    *(int, float, complex, str, bytes, frozenset, slice, type(None), type(...)),
    *(np.generic, np.dtype, types.Type, torch.dtype, torch.device),
)


@dataclass(frozen=True, eq=False)
class Reading:
    """A kernel as it was at one moment. Every later step starts from one of these."""

    # A copy, bound for good to the constants, arrays and functions that the original named.
    kernel: Jitted
    fingerprint: str
    # The copies of the functions, in the order in which they were reached.
    functions: tuple[object, ...]
    # False if it names an object that the fingerprint cannot describe, such as a user's intrinsic.
    is_portable: bool
    kept: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    @property
    def files(self) -> tuple[str, ...]:
        functions: list[Any] = [python_function(each) or each for each in self.functions]
        return tuple(dict.fromkeys(function.__code__.co_filename for function in functions))

    def derived(self, key: Hashable, make: Callable[[], T]) -> T:
        """`make()`, kept under `key` for as long as this reading lives."""
        if key not in self.kept:
            self.kept.setdefault(key, make())
        return self.kept[key]


class Bindings:
    """Each name that a walk looked up and what it found, and the contents of each array."""

    def __init__(self) -> None:
        self.found: dict[tuple[int, str], tuple[Owner, object]] = {}
        self.arrays: list[tuple[np.ndarray, bytes]] = []

    @functools.cached_property
    def hold(self) -> Callable[[], bool]:
        """Whether all is still as it was. Each op call asks, so it is compiled into one expression."""
        tests = ["True"]
        names: dict[str, object] = {"_content": _content}
        for k, ((_, name), (owner, value)) in enumerate(self.found.items()):
            names |= {f"owner{k}": owner, f"value{k}": value}
            if isinstance(owner, CellType):
                tests.append(f"_content(owner{k}) is value{k}")
            else:
                lookup = f"get({name!r})" if isinstance(owner, dict) else name
                tests.append(f"owner{k}.{lookup} is value{k}")
        for k, (array, content) in enumerate(self.arrays):
            names |= {f"array{k}": array, f"content{k}": content}
            tests.append(f"array{k}.tobytes() == content{k}")
        return eval(f"lambda: {' and '.join(tests)}", names)


def _content(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # The variable is not set.
        return None


class _Freezer(Walk):
    def __init__(self, bindings: Bindings, earlier: Bindings | None) -> None:
        super().__init__()
        self.bindings, self.earlier = bindings, earlier
        self.digest, self.is_portable = hashlib.sha256(), True
        self.functions: list[object] = []
        self._numbers: dict[int, int] = {}

    def note(self, *parts: object) -> None:
        self.digest.update(repr(parts).encode())

    def look_up(self, owner: Owner, name: str) -> Any:
        self.note(name)
        _, value = (self.earlier.found if self.earlier else {}).get((id(owner), name), (owner, None))
        try:
            value = super().look_up(owner, name) if value is None else value
        finally:  # A name that is not set yet is watched too.
            if not _is_librarys(owner):
                self.bindings.found.setdefault((id(owner), name), (owner, value))
        return value

    def wrap(self, original: object, function: FunctionType) -> object:
        self.functions.append(copy := super().wrap(original, function))
        self.note(function.__name__, file_label(function.__code__.co_filename))
        self.note(sorted(jit_options(copy).items()), declared_signatures(copy))
        self._note_code(function.__code__)
        self._numbers[id(original)] = len(self._numbers)
        return copy

    def _note_code(self, code: CodeType) -> None:
        self.note(code.co_code, code.co_names, code.co_varnames, code.co_freevars, code.co_argcount)
        self.note(code.co_flags, code.co_firstlineno, code.co_linetable, code.co_exceptiontable)
        for value in code.co_consts:
            self._note_code(value) if isinstance(value, CodeType) else self.note(value)

    def visit(self, value: Any) -> Any:
        if id(value) in self._numbers:
            self.note("again", self._numbers[id(value)])
        elif isinstance(value, np.ndarray):
            return self._array(value)
        elif isinstance(value, tuple):
            self.note(len(value), getattr(value, "_fields", None))
        elif isinstance(value, ModuleType):
            self.note(value.__name__)
            self._numbers[id(value)] = len(self._numbers)
        elif not is_followed(value, self.package):
            self.note(self._description(value))
        return super().visit(value)

    def _array(self, array: np.ndarray) -> np.ndarray:
        kept = (content for known, content in (self.earlier.arrays if self.earlier else ()) if known is array)
        content = next(kept, None) or array.tobytes()
        self.bindings.arrays.append((array, content))
        self.note(array.dtype, array.shape, array.flags.f_contiguous)
        self.digest.update(content)
        copy = super().visit(array)
        if self.earlier and not array.dtype.hasobject:
            copy[...] = np.frombuffer(content, array.dtype).reshape(array.shape)
        return copy

    def _description(self, value: Any) -> object:
        if isinstance(value, enum.Enum | enum.EnumMeta):
            return value, list(value if isinstance(value, enum.EnumMeta) else type(value))
        if isinstance(value, _SHOWN_BY_REPR):
            return type(value).__name__, value.tobytes() if isinstance(value, np.generic) else None, value
        if isinstance(value, type) and issubclass(value, tuple):
            return value.__name__, getattr(value, "_fields", None)
        module, name = getattr(value, "__module__", None), getattr(value, "__name__", None)
        is_known = isinstance(module, str) and (is_compilers(module) or _is_installed(module))
        if (is_known or isinstance(value, np.ufunc)) and _is_public(value, module, name):
            return module, name
        if path := cuda_path(value):
            return path
        self.is_portable = False
        return _PROCESS, id(value)  # The copy keeps it alive, so no other object can take its id.


def _is_installed(module: str) -> bool:
    return module.partition(".")[0] in ("labkit", "labkit_kernels", "torch")


def _is_public(value: object, module: str | None, name: object) -> bool:
    """Whether the name is enough to find it. That is not so for a bound method, or a wrapper of user code."""
    return isinstance(name, str) and getattr(sys.modules.get(module or "numpy"), name, None) is value


def _is_librarys(owner: Owner) -> bool:
    """The library's constants do not change, and its ops need not spend time on looking."""
    module = owner.get("__name__") if isinstance(owner, dict) else getattr(owner, "__module__", None)
    return f"{module}.".startswith(("labkit_kernels.", "labkit.ops.", "torch."))


_readings: weakref.WeakValueDictionary[Hashable, Reading] = weakref.WeakValueDictionary()
_earlier: ContextVar[Bindings | None] = ContextVar("labkit_earlier_bindings", default=None)


def _read(root: object, bindings: Bindings, earlier: Bindings | None = None) -> Reading:
    reader = _Freezer(bindings, earlier)
    copy = reader.copy(root)
    reading = Reading(copy, reader.digest.hexdigest()[:32], tuple(reader.functions), reader.is_portable)
    if python_function(copy) is None:
        return reading
    copy.labkit_reading = reading
    # Equal readings are one object, so they share all that is made from them.
    return _readings.setdefault((reading.fingerprint, reading.files), reading)


def read(kernel: Jitted) -> Reading:
    """The kernel with the values that it names now."""
    return _read(kernel, Bindings())


def first_reading(kernel: Jitted) -> Reading:
    """The kernel as it was when this was first asked, which is numba's own rule for a launch."""
    try:
        return kernel.labkit_reading
    except AttributeError:
        kernel.labkit_reading = reading = read(kernel)
        return reading


def forget_reading(kernel: Jitted) -> None:
    """For a kernel that does not compile: a later cell may yet define what it lacks."""
    if first_reading(kernel).kernel is not kernel:
        del kernel.labkit_reading


class Follower(Generic[T]):
    """Reads some functions again whenever a value that they name has changed, and makes a `T` of them."""

    def __init__(self, roots: Sequence[object], make: Callable[[list[Reading], Bindings], T]) -> None:
        self._roots, self._make = roots, make
        self._latest: tuple[Bindings, T] | None = None
        self._kept: deque[Reading] = deque(maxlen=_KEPT_READINGS)

    def current(self) -> T:
        earlier, latest = _earlier.get(), self._latest
        if latest and not earlier and latest[0].hold():
            return latest[1]
        bindings = Bindings()
        readings = [_read(root, bindings, earlier) for root in self._roots]
        if readings[0] not in self._kept:
            self._kept.append(readings[0])
        made = self._make(readings, bindings)
        self._latest = bindings, made
        return made


@contextlib.contextmanager
def as_read_by(bindings: Bindings) -> Iterator[None]:
    """Inside, followers see each of these names with the value that it had then."""
    token = _earlier.set(_earlier.get() if bindings.hold() else bindings)
    try:
        yield
    finally:
        _earlier.reset(token)
