"""The one walk over all that a kernel names. It makes a copy that later changes cannot reach."""

import dis
import functools
import itertools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from numba import cuda

from labkit.base.explaining import is_users_file
from labkit.base.numba_internals.functions import (
    Jitted,
    declared_signatures,
    is_jitable,
    jit_options,
    overload_like,
    overloads_of,
    python_function,
)

_COMPILERS = frozenset(["numba", "numpy", "llvmlite", *sys.stdlib_module_names])
_DEVICE_OPTIONS = ("fastmath", "inline", "forceinline", "debug", "opt", "lineinfo")
_KERNEL_OPTIONS = ("launch_bounds", "max_registers", "link", "extensions", "lto", "shared_memory_carveout")


def is_compilers(module: str | None) -> bool:
    """Whether a module is Python's, NumPy's or numba's, and so changes only with their versions."""
    return (module or "").partition(".")[0] in _COMPILERS


def jit_like(original: object, function: FunctionType, *, device: bool, **changes: Any) -> Jitted:
    """`function` as a lazy kernel or device function, with the options that `original` was given."""
    given, names = jit_options(original), _DEVICE_OPTIONS + (() if device else _KERNEL_OPTIONS)
    options = {name: given[name] for name in names if given.get(name) is not None}
    return cuda.jit(function, device=device, **options | changes)


@functools.lru_cache(1024)
def _names(code: CodeType) -> dict[str, list[str]]:
    """For each kind of instruction, the names that it has in a function and in its inner functions."""
    names = defaultdict(list)
    for step in _instructions(code):
        names[step.opname].append(step.argval)
    return names


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


class Walk:
    """Copies functions, and the modules, tuples and arrays that they name. A subclass may do more."""

    def __init__(self) -> None:
        self.package = ""
        self._copies: dict[int, Any] = {}
        self._modules: list[tuple[ModuleType, ModuleType]] = []
        self._attributes: dict[str, None] = {}

    def look_up(self, owner: dict[str, Any] | CellType | FunctionType, name: str) -> Any:
        """A global, a closure variable or a part of a function. KeyError or ValueError if it is not set."""
        return owner[name] if isinstance(owner, dict) else getattr(owner, name)

    def wrap(self, original: object, function: FunctionType) -> object:
        """What stands for a function's copy. The copy's globals are filled in afterwards."""
        if python_function(original) is None:
            return cuda.jit(function, device=True) if is_jitable(original) else function
        is_kernel = jit_options(original).get("device") is False
        copy = jit_like(original, function, device=not is_kernel)
        if signatures := declared_signatures(original):
            copy.labkit_signatures = signatures
        return copy

    def copy(self, root: object) -> Any:
        self.package = _package(python_function(root) or root)
        result = self._function(root) if python_function(root) else self.visit(root)
        # A module may be passed to a device function, so it gets each attribute that any function names.
        done: set[tuple[tuple[ModuleType, ModuleType], str]] = set()
        while waiting := [
            each for each in itertools.product(self._modules, self._attributes) if each not in done
        ]:
            done.update(waiting)
            for (original, copy), name in waiting:
                self._fill(vars(copy), vars(original), name)
        return result

    def _fill(self, copy: dict[str, Any], original: dict[str, Any], name: str) -> None:
        try:
            value = self.look_up(original, name)
        except KeyError:  # A builtin, or a name that the compiler will say is missing.
            copy.pop(name, None)
        else:
            copy[name] = self.visit(value)

    def visit(self, value: object) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)([self.visit(part) for part in value])
        if isinstance(value, np.ndarray):
            return value.copy(order="A")
        if isinstance(value, ModuleType) and not is_compilers(value.__name__):
            module = self._copies[id(value)] = ModuleType(value.__name__)
            vars(module)["__getattr__"] = functools.partial(getattr, value)
            self._modules.append((value, module))
            return module
        return self._function(value) if is_followed(value, self.package) else value

    def _function(self, original: Any) -> object:
        function = python_function(original) or original
        code = self.look_up(function, "__code__")
        names = _names(code)
        self._attributes.update(dict.fromkeys(names["LOAD_ATTR"] + names["LOAD_METHOD"]))
        # Other names are kept without their values, for "Did you mean".
        namespace = {
            name: value if name.startswith("__") else None
            for name, value in function.__globals__.copy().items()
        }
        cells = tuple(CellType() for _ in code.co_freevars)
        copy = FunctionType(code, namespace, function.__name__, None, cells)
        copy.__qualname__, copy.__module__ = function.__qualname__, function.__module__
        # numba takes the parameters, defaults included, when it wraps the function.
        copy.__defaults__ = self.visit(self.look_up(function, "__defaults__"))
        copy.__kwdefaults__ = {
            name: self.visit(value) for name, value in (function.__kwdefaults__ or {}).items()
        }
        vars(copy).update(vars(function))
        result = self._copies[id(original)] = self.wrap(original, copy)
        for name in dict.fromkeys(names["LOAD_GLOBAL"]):
            self._fill(namespace, function.__globals__, name)
        for cell, own in zip(cells, function.__closure__ or (), strict=True):
            try:
                value = self.look_up(own, "cell_contents")
            except ValueError:
                continue
            cell.cell_contents = self.visit(value)
        if result is copy and function is original:
            overload_like(function, copy, self.visit)
        self.finish(copy)
        return result

    def finish(self, function: FunctionType) -> None:
        """Called with each copy, once it has its globals."""


def _package(value: object) -> str:
    return (getattr(value, "__module__", None) or "").partition(".")[0]


def is_followed(value: object, package: str = "") -> bool:
    """Whether a value is a function whose source counts, for a kernel from this package."""
    if function := python_function(value):
        return not is_compilers(function.__module__)
    if not isinstance(value, FunctionType) or _package(value) in ("labkit_kernels", "torch", *_COMPILERS):
        return False
    is_near = is_users_file(value.__code__.co_filename) or _package(value) == package or overloads_of(value)
    return bool(is_near) and not _keeps_state(value.__code__) and vars(value).keys() <= {"__wrapped__"}


def _keeps_state(code: CodeType) -> bool:
    """Whether it assigns to a variable outside itself, which a copy would then have for its own."""
    return bool(_names(code)["STORE_GLOBAL"] or set(_names(code)["STORE_DEREF"]) & set(code.co_freevars))


def copy_kernel(
    kernel: Jitted,
    *,
    replace: Callable[[object], object] = lambda value: value,
    wrap: Callable[[object, FunctionType], object] | None = None,
    finish: Callable[[FunctionType], None] = lambda function: None,
) -> Any:
    """A copy of a kernel and of the functions that it reaches.

    Args:
        replace: takes each value that they name. If it returns another, the copy names that.
        wrap: takes each original and the copy of its Python function, and returns what stands for it.
            By default that is a kernel or a device function with the original's options.
        finish: takes each Python function's copy once it has its globals, and may change it.
    """

    class Changing(Walk):
        def visit(self, value: object) -> Any:
            return super().visit(value) if (other := replace(value)) is value else other

        def wrap(self, original: object, function: FunctionType) -> object:
            return wrap(original, function) if wrap else super().wrap(original, function)

        def finish(self, function: FunctionType) -> None:
            finish(function)

    return Changing().copy(kernel)
