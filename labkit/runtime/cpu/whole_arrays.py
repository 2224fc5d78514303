"""The accesses of a call that takes a whole array, such as `row.sum()`.

numba compiles such functions apart from the kernel, so the engine does not see their loads and stores.
"""

import operator
from collections.abc import Iterator

import numpy as np
from llvmlite.ir import Value
from numba import types

from labkit.base.numba_internals.compiler import cgutils, ir
from labkit.runtime.cpu.emitter import Action, Emitter
from labkit.runtime.cpu.state import I64

# These give a number without reading every element.
_NO_FULL_READ = (np.ndim, np.size, np.searchsorted, np.interp)


def _reads_all(function: object) -> bool:
    """Others, such as an intrinsic, may take an array only for its type or its address."""
    is_numpys = (getattr(function, "__module__", None) or "").startswith("numpy")
    return function in (sum, min, max, any, all) or (is_numpys and function not in _NO_FULL_READ)


def _touched(code: Emitter, expr: ir.Expr, result: types.Type) -> Iterator[tuple[Action, types.Array, Value]]:
    """What is done to each operand that is an array, with its type and its value."""
    if expr.op == "binop" and expr.fn is operator.contains:
        function, variables = None, [expr.lhs, expr.rhs]
    elif expr.op == "call":
        function, variables = code.typeof(expr.func.name), list(expr.args)
    else:
        return
    operands = [(code.typeof(variable.name), variable) for variable in variables]
    key, written = getattr(function, "typing_key", None), len(operands)
    if is_method := isinstance(function, types.BoundFunction):
        operands.insert(0, (function.this, expr.func))
        written = 0 if "fill" in str(key) else len(operands)
    elif isinstance(key, np.ufunc):
        written = key.nin
    gives_number = isinstance(result, types.Number | types.Boolean)
    if written < len(operands) or (gives_number and (function is None or is_method or _reads_all(key))):
        for position, (kind, variable) in enumerate(operands):
            if isinstance(kind, types.Array):
                yield "load" if position < written else "store", kind, code.loadvar(variable.name)


def whole_array_accesses(
    code: Emitter, expr: ir.Expr, result: types.Type, action: Action
) -> Iterator[tuple[types.Type, Value]]:
    """Emits a loop over each array that gets `action`, and yields the dtype and a pointer inside it."""
    builder = code.builder
    for done, kind, value in _touched(code, expr, result):
        if done == action:
            array = code.array(kind, value)
            with cgutils.loop_nest(
                builder, cgutils.unpack_tuple(builder, array.shape, kind.ndim), I64
            ) as index:
                yield kind.dtype, cgutils.get_item_pointer(code.context, builder, kind, array, index)
