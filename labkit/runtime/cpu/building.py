"""A kernel's machine code for one set of argument types, kept in memory and on disk."""

import ctypes
import inspect
from collections.abc import Sequence
from types import FunctionType
from typing import Any

import numpy as np
from numba import typeof, types

from labkit.base.disk_cache import disk_cache
from labkit.base.numba_internals import compiler as internals
from labkit.base.numba_internals.functions import declared_signatures
from labkit.base.numba_internals.machine import machine_identity
from labkit.kernel import Reading
from labkit.runtime.cpu.complaints import Complaint, described
from labkit.runtime.cpu.driver import ENTRY, FRAME_BYTES, Driver
from labkit.runtime.cpu.inference import Typing
from labkit.runtime.cpu.kinds import Typed
from labkit.runtime.cpu.machine_code import Loaded, ObjectFile, compile_object
from labkit.runtime.cpu.state import SLOT_BYTES, Wait
from labkit.runtime.cpu.target import target
from labkit.runtime.cpu.unit import CompilationUnit, Facts
from labkit.runtime.errors import CompileError

_LAYOUT_FLAGS = 0x503  # NumPy's: C order, Fortran order, aligned, writeable.
_PLAIN = frozenset([float, bool, complex, np.float32, np.float64, np.int32, np.int64, type(None)])


class Build:
    def __init__(self, function: FunctionType, facts: Facts, file: ObjectFile, constants: list[Any]) -> None:
        self.name, self.facts, self._constants, self._loaded = (
            function.__name__,
            facts,
            constants,
            Loaded(file),
        )
        code = function.__code__
        self.named_arguments = code.co_argcount if code.co_flags & inspect.CO_VARARGS else None
        self.entry = self._loaded.function(
            ENTRY, ctypes.c_int, ctypes.py_object, ctypes.py_object, ctypes.c_void_p
        )
        self.needs_workspace, self.slot_bytes = facts.needs_workspace, 0
        if facts.waits:
            size = SLOT_BYTES + self._loaded.function(FRAME_BYTES, ctypes.c_int64)()
            # An odd number of cache lines, so that the threads' frames do not all fall into a few cache sets.
            self.slot_bytes = size + -size % 64 | 64
        self.syncs_grid = Wait.GRID in facts.waits
        self.seconds_per_thread = 2e-8  # A first guess.


def _key(arg: Any) -> Any:
    """Equal for two arguments only if their numba types are. It is much quicker to find."""
    if (kind := type(arg)) is np.ndarray:
        return arg.dtype, arg.ndim, arg.flags.num & _LAYOUT_FLAGS
    if kind in _PLAIN or (kind is int and -(2**63) < arg < 2**63):
        return kind
    return (kind, *map(_key, arg)) if isinstance(arg, tuple) else typeof(arg)


def build_for(reading: Reading, args: Sequence[object], recording: bool = False) -> Build:
    builds, key = reading.derived(Build, dict), (recording, *map(_key, args))
    try:
        return builds[key]
    except KeyError:
        pass
    with internals.compiling():
        if key not in builds:
            builds[key] = _build(reading, tuple(map(typeof, args)), recording)
        return builds[key]


def _build(reading: Reading, given: tuple[types.Type, ...], recording: bool) -> Build:
    kernel, function = reading.kernel, reading.kernel.py_func
    cache = disk_cache() if reading.is_portable else None
    key = Build.__name__, reading.fingerprint, given, recording, machine_identity()
    if cache and (stored := cache.load(key, reading.files)) and not stored[1].missing():
        return Build(function, stored[0], stored[1], [])
    try:
        unit, sources = generate(kernel, given, recording)
        file = compile_object(sources, unit.libraries, [ENTRY, FRAME_BYTES], 1 if recording else 3)
        if missing := file.missing():
            raise Complaint(f"It calls {', '.join(missing)}, which has no CPU version on this system.")
    except Complaint as complaint:
        names = function.__code__.co_varnames[: function.__code__.co_argcount]
        shown = ", ".join(f"{name}: {described(kind)}" for name, kind in zip(names, given, strict=False))
        place = f"\n{complaint.site.quoted}" if complaint.site else ""
        message = f"{complaint.reason}\nSo kernel {function.__name__}({shown}) does not compile.{place}"
        raise CompileError(message) from None
    if cache and "numba.dynamic.globals" not in sources[0]:  # Those are addresses in this process.
        cache.save(key, (unit.facts, file), reading.files)
    return Build(function, unit.facts, file, unit.constants)


def generate(kernel: Any, given: tuple[Any, ...], recording: bool) -> tuple[CompilationUnit, list[str]]:
    """The kernel and its driver, as LLVM assembly."""
    function, taken = kernel.py_func, _as_declared(kernel, given)
    parameters = inspect.signature(function)
    given, taken = (tuple(internals.fold_argument_types(parameters, kinds, {})) for kinds in (given, taken))
    unit = CompilationUnit(target(), recording)
    with internals.generating(unit.context, unit):
        typed = (typing := Typing()).typed(kernel, function, taken)
        unit.may_suspend = typed.cooperates and not typing.met_recursion
        _check_returns_nothing(typed)
        support = Driver(unit, typed, given).emit()
    return unit, [str(unit.module), support]


def _check_returns_nothing(typed: Typed) -> None:
    for block in typed.form.blocks.values():
        for cast in block.find_exprs("cast"):
            if typed.typemap[cast.value.name] != types.none:
                reason = "A kernel cannot return a value. Store it in an output array."
                raise Complaint(reason, typed.site(cast.loc.line))


def _fits(given: Any, declared: Any) -> bool:
    if isinstance(declared, types.BaseTuple):
        return (
            isinstance(given, types.BaseTuple)
            and len(given) == len(declared)
            and all(map(_fits, given, declared))
        )
    if not isinstance(declared, types.Array):
        return internals.cpu_typing_context().can_convert(given, declared) is not None
    if not isinstance(given, types.Array) or given.ndim != declared.ndim:
        return False
    # A GPU does not look at the sign, and programs rely on that.
    same_bits = str(given.dtype).removeprefix("u") == str(declared.dtype).removeprefix("u")
    return same_bits and declared.layout in (
        "A",
        given.layout,
        "F" * (given.ndim == 1 and given.layout == "C"),
    )


def _as_declared(kernel: Any, given: tuple[Any, ...]) -> tuple[Any, ...]:
    declared = [signature.args for signature in declared_signatures(kernel)]
    fitting = [args for args in declared if _fits(types.Tuple(given), types.Tuple(args))]
    if declared and not fitting:
        shown = " or ".join(f"({', '.join(map(str, args))})" for args in declared)
        raise Complaint(f"The arguments do not match the signature that @cuda.jit was given: {shown}.")
    return max(fitting, key=lambda args: sum(map(lambda a, b: a == b, args, given)), default=given)
