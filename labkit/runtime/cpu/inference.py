"""Giving a kernel and its device functions the types that CUDA's compiler would.

numba's inference does the work. It asks `Typing` what each name and call means, and that answers for
`cuda`, `math` and device functions, and leaves the rest to numba's CPU target.
"""

import builtins
import functools
import inspect
import math
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from numba import cuda, types

from labkit.base.explaining import is_users_file
from labkit.base.numba_internals import compiler as internals
from labkit.base.numba_internals.compiler import (
    ForceLiteralArg,
    NumbaError,
    Signature,
    TypingError,
    UnsupportedBytecodeError,
    ir,
)
from labkit.base.numba_internals.functions import (
    Jitted,
    cuda_has,
    declared_signatures,
    known_to_numba,
    overloads_of,
    python_function,
)
from labkit.kernel import cuda_path
from labkit.runtime.cpu import complaints
from labkit.runtime.cpu.builtins import BUILTINS, NAMESPACES, OPERATORS, REGISTERS, choose, printing
from labkit.runtime.cpu.builtins.methods import METHODS, own_method
from labkit.runtime.cpu.complaints import Complaint, suggestion
from labkit.runtime.cpu.kinds import DeviceCall, DeviceFunction, Named, Native, Typed
from labkit.runtime.cpu.searching import stand_in
from labkit.runtime.cpu.shapes import fold_array_shapes
from labkit.runtime.cpu.state import Site
from labkit.runtime.errors import CompileError


def attribute_of(owner: types.Type, name: str) -> object:
    """The object that an attribute of a module, or of a part of `cuda`, stands for."""
    prefix = owner.name if isinstance(owner, Named) else owner.pymod.__name__
    path = f"{prefix}.{name.removeprefix('__')}"
    if path in BUILTINS or path in NAMESPACES or path in REGISTERS:
        return Named(path)
    module = cuda if prefix == "cuda" else getattr(owner, "pymod", None)
    if module is not None and hasattr(module, name):
        return getattr(module, name)
    if prefix in ("cuda.libdevice", "cuda.fp16") and cuda_has(prefix, name):
        raise Complaint(f"{prefix}.{name} has no CPU version, so it needs CUDA tensors.")
    paths = [*BUILTINS, *NAMESPACES, *REGISTERS]
    known = [path.rpartition(".")[2] for path in paths if path.rpartition(".")[0] == prefix] or dir(module)
    raise Complaint(f"{prefix} has no attribute '{name}'.{suggestion(name, known, prefix + '.')}")


def builtin_path(value: object) -> str | None:
    if isinstance(value, Named):
        return value.name
    name = getattr(value, "__name__", None)
    if isinstance(name, str) and getattr(math, name, None) is value and f"math.{name}" in BUILTINS:
        return f"math.{name}"
    return cuda_path(value)


class Typing:
    """The typing context of one kernel. It remembers each function that it has typed."""

    def __init__(self) -> None:
        self._numba = internals.cpu_typing_context()
        self._typed: dict[tuple, Typed | Complaint] = {}
        self._signatures: dict[tuple, Signature] = {}  # Inference asks about each call in every round.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._numba, name)

    def resolve_value_type(self, value: Any) -> types.Type:
        if path := builtin_path(value):
            if path in REGISTERS:
                return REGISTERS[path]
            if path in BUILTINS or path in NAMESPACES:
                return Named(path)
            raise Complaint(f"{path} cannot be used inside a kernel on the CPU.")
        if python_function(value) or (isinstance(value, FunctionType) and self._has_source(value)):
            return DeviceFunction(value)
        if type(value) is tuple:
            return types.BaseTuple.from_types([self.resolve_value_type(item) for item in value])
        if isinstance(value, list | set | dict):
            raise ValueError("numba would need an allocator for it")
        return self._numba.resolve_value_type(value)

    def _has_source(self, function: FunctionType) -> bool:
        """Whether a plain function is compiled here, which checks its accesses, and not by numba."""
        if overloads_of(function):
            return True
        filename = function.__code__.co_filename
        return (is_users_file(filename) or function.__module__.startswith(__package__)) and (
            not known_to_numba(function)
        )

    def resolve_getattr(self, owner: types.Type, name: str) -> types.Type:
        if isinstance(owner, Named | types.Module):
            value = attribute_of(owner, name)
            return self._constant_type(f"{complaints.described(owner)}.{name}", value)
        if (kind := own_method(owner, name) or self._numba.resolve_getattr(owner, name)) is None:
            raise complaints.no_attribute(owner, name)
        return kind

    def _constant_type(self, name: str, value: object) -> types.Type:
        try:
            return self.resolve_value_type(value)
        except Complaint:
            raise
        except (ValueError, NumbaError):
            if type(value).__name__ == "ExternFunction":
                raise Complaint(f"`{name}` is CUDA C++, from declare_device, so it needs a GPU.") from None
            if callable(value) and not hasattr(value, "shape"):
                raise Complaint(f"A kernel cannot call `{name}`. Write it as a device function.") from None
            way_out = " Use numbers, tuples and NumPy arrays."
            way_out = " Pass it as an argument." if hasattr(value, "shape") else way_out
            raise Complaint(
                f"A kernel cannot use `{name}`, which is a {type(value).__name__}.{way_out}"
            ) from None

    def resolve_setitem(self, target: types.Type, index: types.Type, value: types.Type) -> Signature:
        try:
            signature = self._numba.resolve_setitem(target, _without_none(index), value)
        except TypingError:
            signature = None
        if signature is None:
            raise complaints.bad_store(target, index, value)
        return signature

    def resolve_function_type(
        self, function: types.Type, args: Sequence[types.Type], kws: dict[str, types.Type]
    ) -> Signature:
        if (key := (function, tuple(args), *kws.items())) in self._signatures:
            return self._signatures[key]
        signature = self._resolve(function, args, kws)
        # The result of a recursive call may still widen.
        if not (isinstance(signature, DeviceCall) and signature.callee.inferer):
            self._signatures[key] = signature
        return signature

    def _resolve(
        self, function: types.Type, args: Sequence[types.Type], kws: dict[str, types.Type]
    ) -> Signature:
        if isinstance(function, DeviceFunction):
            return self._call(function.source, args, kws)
        if isinstance(function, Named) and function.name in BUILTINS:
            typer = BUILTINS[function.name]
            return typer(*_bound(function.name, typer, args, kws).args)
        key = getattr(function, "typing_key", None)
        if operator.getitem in (key, function):
            args = args[0], _without_none(args[1])
        if own := stand_in(key, args, kws):
            return self._call(own, args, kws)
        if key in METHODS:
            return METHODS[key](
                *_bound(key.removeprefix("own."), METHODS[key], [function.this, *args], {}).args
            )
        if key in OPERATORS and not kws and (signature := OPERATORS[key](*map(types.unliteral, args))):
            return signature
        try:
            signature, error = internals.resolve_call(function, args, kws), None
        except TypingError as caught:
            signature, error = None, caught
        if signature is None:
            raise complaints.bad_call(function, [*args, *kws.values()], error)
        return signature

    def _call(self, source: Jitted, args: Sequence[types.Type], kws: dict[str, types.Type]) -> DeviceCall:
        function = python_function(source) or _implementation(source, args, kws)
        _bound(function.__name__, function, args, kws)
        parameters = inspect.signature(function)
        folded, result = internals.fold_argument_types(parameters, args, kws), None
        if declared := declared_signatures(source):
            chosen = choose(function.__name__, declared, folded)
            folded, result = chosen.args, chosen.return_type
        callee = self.typed(source, function, tuple(folded), result)
        if callee.inferer is None or callee.result is not None:
            return DeviceCall(callee.result, callee, parameters)
        if not (known := internals.known_return_types(callee.inferer)):
            raise Complaint(f"{function.__name__} calls itself on every path, so it would never return.")
        return DeviceCall(self.unify_types(*map(types.unliteral, known)), callee, parameters)

    def typed(
        self,
        source: Callable,
        function: FunctionType,
        args: tuple[types.Type, ...],
        result: types.Type | None = None,
    ) -> Typed:
        key = (id(source), function, args)
        if key not in self._typed:
            self._typed[key] = typed = Typed(source, function, args, result)
            try:
                self._infer(typed)
            except ForceLiteralArg:
                self._typed[key] = Complaint("`literally` needs a constant.", typed.site(None))
            except (NumbaError, UnsupportedBytecodeError) as error:
                complaint = complaints.from_numba(error)
                complaint.site = complaint.site or typed.site(_line_of(error))
                self._typed[key] = printing.advice(function, complaint.site) or complaint
            except BaseException:
                del self._typed[key]
                raise
        if isinstance(found := self._typed[key], Complaint):
            raise Complaint(found.reason, found.site)
        return found

    def _infer(self, typed: Typed) -> None:
        if inspect.isgeneratorfunction(typed.function):
            raise Complaint("A kernel cannot use `yield`.")
        typed.form = internals.untyped_form(self, typed.function, typed.args)
        self._check_globals(typed)
        typed.rejections += fold_array_shapes(typed.form)
        with internals.type_inferer(self, typed.form, typed.args, typed.result) as typed.inferer:
            if failures := internals.propagate(typed.inferer):
                line, error = failures[0]
                complaint = complaints.from_numba(error)
                # A line inside a library says less than the user's own call of it.
                if complaint.site is None or (typed.is_users and not is_users_file(complaint.site.filename)):
                    complaint.site = typed.site(line)
                raise complaint
            typed.typemap, typed.result, typed.calltypes = typed.inferer.unify()
        typed.inferer = None
        internals.strip_phis(typed.form)
        typed.cooperates = any(
            signature.cooperates
            for signature in typed.calltypes.values()
            if isinstance(signature, DeviceCall | Native)
        )

    def _check_globals(self, typed: Typed) -> None:
        for statement in typed.statements():
            if isinstance(node := getattr(statement, "value", None), ir.Global | ir.FreeVar):
                try:
                    if node.value is ir.UNDEFINED:
                        known = [*typed.function.__code__.co_varnames, *typed.function.__globals__]
                        hint = suggestion(node.name, [*known, *dir(builtins)])
                        raise Complaint(f"The name '{node.name}' is not defined.{hint}")
                    self._constant_type(node.name, node.value)
                    if (path := cuda_path(node.value)) in REGISTERS:
                        typed.rejections.append((f"On a GPU, `{node.name}` must be {path}.", node.loc.line))
                except Complaint as complaint:
                    complaint.site = typed.site(node.loc.line)
                    raise


def _without_none(index: types.Type) -> types.Type:
    """An index that might be None is taken as an integer, and raises if it is None after all."""
    if isinstance(index, types.BaseAnonymousTuple) and any(
        isinstance(part, types.Optional) for part in index
    ):
        return types.BaseTuple.from_types([_without_none(part) for part in index])
    return index.type if isinstance(index, types.Optional) else index


def _line_of(error: Exception) -> int | None:
    if in_bytecode := re.search(r"Raised from .* \((\d+)\)", str(error)):
        return int(in_bytecode[1])
    return getattr(getattr(error, "loc", None), "line", None)


def _bound(
    name: str, function: Callable, args: Sequence[types.Type], kws: dict[str, types.Type]
) -> inspect.BoundArguments:
    parameters = inspect.signature(function)
    try:
        return parameters.bind(*args, **kws)
    except TypeError as error:
        raise Complaint(f"{name}({', '.join(parameters.parameters)}) is called wrongly: {error}.") from None


def _implementation(
    function: FunctionType, args: Sequence[types.Type], kws: dict[str, types.Type]
) -> FunctionType:
    """What a plain function's `@overload` gives for these arguments, or the function if it has none."""
    overloads = overloads_of(function)
    conversions: list[Callable[[types.Type], types.Type]] = [lambda kind: kind, types.unliteral]
    for overload, prefers_literals in overloads:
        for convert in conversions if prefers_literals else conversions[::-1]:
            found = overload(*map(convert, args), **{name: convert(kind) for name, kind in kws.items()})
            if isinstance(found, FunctionType):
                return found
    if overloads:
        raise Complaint(f"`{function.__name__}` does not take ({complaints.listed(args)}).")
    return function


@functools.cache
def engine_function(function: FunctionType, args: tuple[types.Type, ...]) -> Typed:
    """A part of the engine that is written in Python. Its types are found once a process."""
    return Typing().typed(function, function, args)


class Assignment(NamedTuple):
    name: str  # As the source has it, or "" for an intermediate value.
    line: int
    operation: str  # "binop", "call", "getitem" and so on. "" for an argument, a constant or a copy.
    type: types.Type
    site: Site
    callee: str  # Of an operator or a call: "truediv", "math.sqrt", or a device function's name.


def _assignments(typed: Typed) -> Iterator[Assignment]:
    for statement in typed.statements():
        if isinstance(statement, ir.Assign):
            operation = statement.value.op if isinstance(statement.value, ir.Expr) else ""
            callee = statement.value.fn.__name__ if operation in ("binop", "inplace_binop", "unary") else ""
            if operation == "call":
                callee = complaints.described(typed.typemap[statement.value.func.name])
            target, site = statement.target, typed.site(statement.loc.line)
            kind = types.unliteral(typed.typemap[target.name])
            yield Assignment(internals.variable_name(target), site.line, operation, kind, site, callee)


def infer_types(
    function: FunctionType, args: Sequence[types.Type], callees: bool = False
) -> list[Assignment]:
    """The type that CUDA gives each value of a function, jitted or plain, for these types of arguments.

    A variable has an entry for each assignment, and for each place where paths with different ones join.
    With `callees`, those of the user's device functions that it calls come after its own.
    """
    plain = python_function(function) or function
    try:
        with internals.compiling(), internals.generating(internals.cpu_target_context(), None):
            found = [Typing().typed(function, plain, tuple(args))]
    except Complaint as complaint:
        raise CompileError(
            complaint.reason + (f"\n{complaint.site.quoted}" if complaint.site else "")
        ) from None
    for typed in found if callees else ():  # The list grows meanwhile.
        called = {callee: None for block in typed.form.blocks.values() for callee in typed.callees(block)}
        found += [callee for callee in called if callee.is_users and callee not in found]
    return [assignment for typed in found for assignment in _assignments(typed)]
