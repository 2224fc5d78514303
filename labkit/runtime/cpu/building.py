"""A kernel's machine code for one set of argument types, kept in memory and on disk."""

import contextlib
import ctypes
import inspect
import operator
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import Any

import numpy as np
from numba import typeof, types

from labkit.base.disk_cache import disk_cache
from labkit.base.numba_internals import compiler as internals
from labkit.base.numba_internals.functions import Jitted, declared_signatures, python_function
from labkit.base.numba_internals.machine import machine_identity
from labkit.kernel import Reading, effects_of
from labkit.runtime.arguments import ranks_of
from labkit.runtime.cpu.compiling import WideningReport, compile_kernel, explain_widening
from labkit.runtime.cpu.complaints import Complaint, described
from labkit.runtime.cpu.driver import ENTRY, FRAME_BYTES
from labkit.runtime.cpu.inference import Typing
from labkit.runtime.cpu.kinds import Typed
from labkit.runtime.cpu.machine_code import Loaded, ObjectFile
from labkit.runtime.cpu.state import SLOT_BYTES, Wait
from labkit.runtime.cpu.target import target
from labkit.runtime.cpu.unit import BuildFacts, CompilationUnit
from labkit.runtime.cpu.warps import WarpLayout, layout_for
from labkit.runtime.errors import CompileError
from labkit.runtime.geometry import Dim3
from labkit.runtime.notices import compiling_notice

_LAYOUT_FLAGS = 0x503  # NumPy's: C order, Fortran order, aligned, writeable.
_CONTIGUOUS, _LARGE_BYTES = 0x3, 2**31
_PLAIN = frozenset([float, bool, complex, np.float32, np.float64, np.int32, np.int64, type(None)])


class Build:
    def __init__(
        self, function: FunctionType, facts: BuildFacts, file: ObjectFile, constants: list[np.ndarray]
    ) -> None:
        self.name, self.facts = function.__name__, facts
        self._loaded, self._constants = Loaded(file), constants  # The machine code points into these.
        code = function.__code__
        self.named_arguments = code.co_argcount if code.co_flags & inspect.CO_VARARGS else None
        self.entry = self._loaded.function(
            ENTRY, ctypes.c_int, ctypes.py_object, ctypes.py_object, ctypes.c_void_p
        )
        self.needs_workspace, self.slot_bytes = facts.needs_workspace, facts.slot_bytes
        if facts.waits and not facts.is_widened:
            size = SLOT_BYTES + self._loaded.function(FRAME_BYTES, ctypes.c_int64)()
            # An odd number of cache lines, so that the threads' frames do not all fall into a few cache sets.
            self.slot_bytes = size + -size % 64 | 64
        self.syncs_grid = Wait.GRID in facts.waits
        self.summed: tuple[int, ...] = ()  # The arguments that may be privatised.
        self.seconds_per_thread = 2e-8  # A first guess.


def _is_large(arg: object) -> bool:
    if isinstance(arg, np.ndarray):
        return sum(map(abs, map(operator.mul, arg.shape, arg.strides))) >= _LARGE_BYTES
    return isinstance(arg, tuple) and any(map(_is_large, arg))


def _key(arg: Any) -> object:
    """Equal for two arguments only if their numba types are. It is much quicker to find."""
    if (kind := type(arg)) is np.ndarray:
        flags = arg.flags.num & _LAYOUT_FLAGS
        is_large = arg.nbytes >= _LARGE_BYTES if flags & _CONTIGUOUS else _is_large(arg)
        return arg.dtype, arg.ndim, flags, is_large
    if kind in _PLAIN or (kind is int and -(2**63) < arg < 2**63):
        return kind
    return (kind, *map(_key, arg)) if isinstance(arg, tuple) else typeof(arg)


def _is_told_by_name(kind: types.Type) -> bool:
    """The name of a named tuple's type leaves out its fields, and that of an enum's its values."""
    if isinstance(kind, types.BaseAnonymousTuple):
        return all(map(_is_told_by_name, kind))
    return isinstance(kind, types.Array | types.Number | types.Boolean | types.NoneType)


def build_for(reading: Reading, args: Sequence[object], block: Dim3, recording: bool = False) -> Build:
    layout = None if recording else layout_for(block)
    builds: dict[tuple[object, ...], Build] = reading.derived(Build, dict)
    key = recording, layout, *map(_key, args)
    try:
        return builds[key]
    except KeyError:
        pass
    with internals.compiling():
        if key not in builds:
            layout = layout and layout._replace(has_small_arrays=not _is_large(tuple(args)))
            build = _build(reading, tuple(map(typeof, args)), recording, layout)
            build.summed = _only_added_to(reading, args) if build.facts.is_widened else ()
            builds[key] = build
        return builds[key]


def _only_added_to(reading: Reading, args: Sequence[object]) -> tuple[int, ...]:
    """Their places. There are none if the kernel might add to an array through a view of another dtype."""
    for function in reading.kernel, *reading.functions:
        source: Any = python_function(function) or function
        if "view" in source.__code__.co_names:
            return ()
    return tuple(place for place, use in enumerate(effects_of(reading, ranks_of(args)).uses) if use.only_adds)


def _build(
    reading: Reading, given: tuple[types.Type, ...], recording: bool, layout: WarpLayout | None
) -> Build:
    function = reading.kernel.py_func
    cache = disk_cache() if reading.is_portable and all(map(_is_told_by_name, given)) else None
    key = Build.__name__, reading.fingerprint, given, recording, layout, machine_identity()
    if cache and (stored := cache.load(key, reading.files)) and not stored[1].missing():
        return Build(function, stored[0], stored[1], [])
    with compiling_notice(function.__name__), _as_compile_error(function, given):
        unit, file = compile_kernel(*_typed(reading.kernel, given), recording, layout)
        if missing := file.missing():
            raise Complaint(f"It calls {', '.join(missing)}, which has no CPU version on this system.")
    if cache and not unit.holds_addresses:
        cache.save(key, (unit.facts, file), reading.files)
    return Build(function, unit.facts, file, unit.constants)


def report_on_widening(reading: Reading, args: Sequence[object], block: Dim3) -> WideningReport:
    given = tuple(map(typeof, args))
    with internals.compiling(), _as_compile_error(reading.kernel.py_func, given):
        return explain_widening(*_typed(reading.kernel, given), layout_for(block))


@contextlib.contextmanager
def _as_compile_error(function: FunctionType, given: tuple[types.Type, ...]) -> Iterator[None]:
    try:
        yield
    except Complaint as complaint:
        names = function.__code__.co_varnames[: function.__code__.co_argcount]
        shown = ", ".join(f"{name}: {described(kind)}" for name, kind in zip(names, given, strict=False))
        place = f"\n{complaint.site.quoted}" if complaint.site else ""
        message = f"{complaint.reason}\nSo kernel {function.__name__}({shown}) does not compile.{place}"
        raise CompileError(message) from None


def _typed(kernel: Jitted, given: tuple[types.Type, ...]) -> tuple[Typed, tuple[types.Type, ...]]:
    """Also gives the arguments' types as the kernel's parameters take them, with any `*args` as one."""
    function, taken = kernel.py_func, _as_declared(kernel, given)
    parameters = inspect.signature(function)
    given, taken = (tuple(internals.fold_argument_types(parameters, kinds, {})) for kinds in (given, taken))
    with internals.generating(target(), CompilationUnit(target(), recording=False)):
        typed = Typing().typed(kernel, function, taken)
    _check_returns_nothing(typed)
    return typed, given


def _check_returns_nothing(typed: Typed) -> None:
    for block in typed.form.blocks.values():
        for cast in block.find_exprs("cast"):
            if typed.typemap[cast.value.name] != types.none:
                reason = "A kernel cannot return a value. Store it in an output array."
                raise Complaint(reason, typed.site(cast.loc.line))


def _fits(given: types.Type, declared: types.Type) -> bool:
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
    is_also_fortran = given.ndim == 1 and given.layout == "C"
    return same_bits and (declared.layout in ("A", given.layout) or is_also_fortran)


def _as_declared(kernel: Jitted, given: tuple[types.Type, ...]) -> tuple[types.Type, ...]:
    declared = [signature.args for signature in declared_signatures(kernel)]
    fitting = [args for args in declared if _fits(types.Tuple(given), types.Tuple(args))]
    if declared and not fitting:
        shown = " or ".join(f"({', '.join(map(str, args))})" for args in declared)
        raise Complaint(f"The arguments do not match the signature that @cuda.jit was given: {shown}.")
    return max(fitting, key=lambda args: sum(map(lambda a, b: a == b, args, given)), default=given)
