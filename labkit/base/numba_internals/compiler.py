"""numba's type inference and code generation."""

import contextlib
import ctypes
import gc
import inspect
import itertools
import pickle
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import TypeAlias

import numba
from llvmlite.ir import Function, IRBuilder, Value
from numba import types
from numba.core import (
    callconv,
    cgutils,
    compiler,
    errors,
    fastmathpass,
    funcdesc,
    ir,
    targetconfig,
    typing,
)
from numba.core.analysis import compute_cfg_from_blocks as control_flow
from numba.core.callconv import CPUCallConv, Status
from numba.core.codegen import CodeLibrary
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.datamodel import default_manager
from numba.core.datamodel.manager import DataModelManager
from numba.core.errors import ForceLiteralArg, NumbaError, TypingError, UnsupportedBytecodeError
from numba.core.ir_utils import build_definitions
from numba.core.lowering import _VarArgItem
from numba.core.pythonapi import PythonAPI
from numba.core.registry import cpu_target
from numba.core.typeinfer import TypeInferer
from numba.core.typing import Context as TypingContext
from numba.core.typing.npydecl import parse_dtype
from numba.core.typing.templates import Signature
from numba.core.utils import OPERATORS_TO_BUILTINS
from numba.np.arrayobj import populate_array

from labkit.base.numba_internals import forms
from labkit.base.numba_internals.forms import strip_phis
from labkit.base.numba_internals.lowering import CPUContext, Lower, resolve_call

__all__ = [
    "OPERATORS_TO_BUILTINS", "CPUCallConv", "CPUContext", "CodeLibrary", "CompileResult", "DataModelManager",
    "ForceLiteralArg", "Lower", "NumbaError", "PythonAPI", "Signature", "Status", "TypeInferer",
    "TypingError", "UnsupportedBytecodeError", "build_definitions", "cgutils", "control_flow", "ir",
    "parse_dtype", "resolve_call", "strip_phis",
]  # fmt: skip

# An array's fields in generated code: data, shape, strides and so on.
ArrayStruct: TypeAlias = cgutils.ValueStructProxy
# What the function under `@intrinsic` returns: a signature, and what emits the call.
Intrinsic: TypeAlias = tuple[Signature, Callable[..., Value]]

# Type inference.


def cpu_typing_context() -> TypingContext:
    return cpu_target.typing_context


def cpu_target_context() -> CPUContext:
    return cpu_target.target_context


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Holds the lock that all of numba's compiling does, and puts off garbage collection.

    A function's code is many small objects that die together. Python would scan them again and again.
    """
    with global_compiler_lock:
        collects = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if collects:
                gc.enable()


def kernel_flags() -> compiler.Flags:
    flags = compiler.Flags()
    flags.nrt = False  # A kernel cannot allocate, and reference counting would cost an atomic per array.
    flags.error_model = "numpy"
    return flags


@contextlib.contextmanager
def generating(context: CPUContext, library: CodeLibrary) -> Iterator[None]:
    cpu_target_context().refresh()  # And with it the typing context.
    with targetconfig.ConfigStack().enter(kernel_flags()), context.push_code_library(library):
        yield


def untyped_form(context: TypingContext, function: FunctionType, args: Sequence[types.Type]) -> ir.FunctionIR:
    if getattr(function.__globals__.get("literal_unroll"), "__module__", "").startswith("numba.cuda"):
        namespace = function.__globals__ | {"literal_unroll": numba.literal_unroll}
        function = FunctionType(
            function.__code__, namespace, None, function.__defaults__, function.__closure__
        )
    state = compiler.Compiler(context, cpu_target_context(), None, args, None, kernel_flags(), {}).state
    return forms.untyped_form(state, function)


@contextlib.contextmanager
def type_inferer(
    context: TypingContext, form: ir.FunctionIR, args: Sequence[types.Type], result: types.Type
) -> Iterator[TypeInferer]:
    inferer = TypeInferer(context, form, errors.WarningsFixer(errors.NumbaWarning))
    with context.callstack.register(cpu_target_context().target, inferer, form.func_id, args):
        for position, (name, kind) in enumerate(zip(form.arg_names, args, strict=True)):
            inferer.seed_argument(name, position, kind)
        if result is not None:
            inferer.seed_return(result)
        inferer.build_constraint()
        yield inferer


def propagate(inferer: TypeInferer) -> list[tuple[int, Exception]]:
    """Find all the types that can be found. Returns each error that is left, unwrapped, with its line."""
    failures: list[tuple[int, Exception]] = []
    before = None
    while before != (before := inferer.get_state_token()):
        failures = []
        for constraint in inferer.constraints.constraints:
            try:
                constraint(inferer)
            except (NumbaError, NotImplementedError) as error:
                failures.append((constraint.loc.line, error))
    return failures


def known_return_types(inferer: TypeInferer) -> list[types.Type]:
    variables = (inferer.typevars[variable.name] for variable in inferer._get_return_vars())
    return [variable.getone() for variable in variables if variable.defined]


def fold_argument_types(
    parameters: inspect.Signature, args: Sequence[types.Type], kws: dict[str, types.Type]
) -> Sequence[types.Type]:
    """A type for each of a function's parameters, with defaults and `*args` as numba has them."""
    return typing.fold_arguments(
        parameters,
        args,
        kws,
        lambda position, parameter, kind: kind,
        lambda position, parameter, default: types.Omitted(default),
        lambda position, parameter, kinds: types.StarArgTuple(kinds),
    )


def positional_arguments(call: ir.Expr, typemap: dict[str, types.Type]) -> list[ir.Var]:
    starred = range(len(typemap[call.vararg.name])) if call.vararg else ()
    return [*call.args, *(_VarArgItem(call.vararg, position) for position in starred)]


def live_variables(form: ir.FunctionIR, label: int, position: int) -> set[str]:
    """Those that are set before a block's statement, and may be read after it."""
    lifetime, body = form.variable_lifetime, form.blocks[label].body
    live = set().union(*(lifetime.livemap[following] for following, _ in lifetime.cfg.successors(label)))
    for statement in reversed(body[position:]):
        target = {statement.target.name} if isinstance(statement, ir.Assign) else set()
        live = live - target | {variable.name for variable in statement.list_vars()} - target
    return live


def variable_name(variable: ir.Var) -> str:
    """As the source has it, or "" for an intermediate value."""
    return "" if getattr(variable, "is_temp", True) else variable.unversioned_name


# Code generation.

_function_numbers = itertools.count()


def isolate(context: CPUContext, own_models: dict[type, Callable]) -> None:
    """Give a copy of numba's target its own data models, helpers and (absent) division errors."""
    context.data_model_manager = DataModelManager(dict(own_models)).chain(default_manager)
    context.cached_internal_func = {}
    context.error_model = callconv.create_error_model("numpy", context)


def describe_function(
    form: ir.FunctionIR,
    typemap: dict[str, types.Type],
    result: types.Type,
    calltypes: dict[ir.Inst, Signature],
) -> funcdesc.FunctionDescriptor:
    description = funcdesc.PythonFunctionDescriptor.from_specialized_function(
        *(form, typemap, result, calltypes),
        mangler=None,
        inline=True,
        noalias=False,
        abi_tags=[f"labkit{next(_function_numbers)}"],
    )
    description.global_dict = {"__name__": __name__}  # Or numba would import the function's module.
    return description


def call_with(
    context: CPUContext,
    builder: IRBuilder,
    function: Function,
    args: Sequence[types.Type],
    kind: types.Type,
    extra: Value,
    values: Sequence[Value],
) -> tuple[Value, Value, Value]:
    """Call by numba's convention, with the pointer `extra` as the parameter that is meant for exceptions.

    Returns the code that the function gave, whether that is a failure, and the result.
    """
    place, exceptions = (parameter.type for parameter in function.args[:2])
    result = cgutils.alloca_once_value(builder, cgutils.get_null_value(place.pointee))
    packed = context.get_arg_packer(args).as_arguments(builder, values)
    code = builder.call(function, [result, builder.bitcast(extra, exceptions), *packed])
    value = context.get_returned_value(builder, kind, builder.load(result))
    is_some, is_other = (
        builder.icmp_signed("!=", code, ok) for ok in (callconv.RETCODE_NONE, callconv.RETCODE_OK)
    )
    if isinstance(kind, types.Optional):
        value = builder.select(
            is_some,
            context.make_optional_value(builder, kind.type, value),
            context.make_optional_none(builder, kind.type),
        )
    return code, builder.and_(is_some, is_other), value


def allow(function: Function, flags: list[str]) -> None:
    """Put LLVM's fast-math flags on a function's arithmetic, where it has none yet."""
    fastmathpass.FastFloatBinOpVisitor(flags).visit_Function(function)
    fastmathpass.FastFloatCallVisitor(flags).visit_Function(function)


def contiguous_array(
    context: CPUContext, builder: IRBuilder, kind: types.Array, data: Value, shape: Sequence[Value]
) -> ArrayStruct:
    array = context.make_array(kind)(context, builder)
    strides = [context.get_constant(types.intp, context.get_abi_sizeof(context.get_data_type(kind.dtype)))]
    for size in reversed(shape):
        strides.insert(0, builder.mul(size, strides[0]))
    return populate_array(
        array, builder.bitcast(data, array.data.type), shape, strides[1:], strides[-1], None
    )


def array_value(array: ArrayStruct) -> Value:
    return array._getvalue()


def stored_exception(address: int) -> tuple[type[BaseException], tuple[object, ...]]:
    """The class and arguments of an exception that one of numba's own helpers raised."""
    if not address:
        return RuntimeError, ()
    data, size = ctypes.c_void_p.from_address(address), ctypes.c_int32.from_address(address + 8)
    kind, args, _ = pickle.loads(ctypes.string_at(data, size.value))
    return kind, tuple(args or ())
