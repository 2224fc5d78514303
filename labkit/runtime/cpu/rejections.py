"""What numba's CPU target compiles and CUDA's does not. Such kernels run, with a warning and the way out."""

import math
from collections.abc import Callable

import numpy as np
from numba import prange, types

from labkit.base.numba_internals.compiler import ir
from labkit.base.numba_internals.functions import overloads_of, python_function
from labkit.base.numba_internals.lowering import parts_of
from labkit.runtime.cpu.kinds import DIM3, DeviceFunction, Named, Typed, method_name

_CUDA_UFUNCS = """
    sin cos tan arcsin arccos arctan arctan2 hypot sinh cosh tanh arcsinh arccosh arctanh deg2rad radians
    rad2deg degrees greater greater_equal less less_equal not_equal equal logical_and logical_or logical_xor
    logical_not maximum minimum fmax fmin bitwise_and bitwise_or bitwise_xor invert left_shift right_shift
    log log2 log10 isnan conjugate divide
"""
_INSTEAD = {
    "absolute": "abs",
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "negative": "-",
    "power": "**",
    "square": "x * x",
    "remainder": "%",
    "floor_divide": "//",
    "reciprocal": "1 / x",
    "rint": "round",
    "cbrt": "cuda.cbrt",
    "sign": "(x > 0) - (x < 0)",
}
# Other functions and methods, with what to use in their place.
_MISSING = {
    **dict.fromkeys((np.dot, np.vdot, np.interp, np.max, np.min, np.amax, np.amin, any, all), "a loop"),
    **dict.fromkeys((np.round, np.around), "round"),
    np.clip: "min and max",
    np.isclose: "abs(a - b) <= tolerance",
    hash: "arithmetic on the bits",
    prange: "range",
    math.gcd: "a loop",
}
_MISSING_METHODS = ("max", "min", "sort", "dot")
_TAKE_KEYWORDS = (
    "cuda.shared.",
    "cuda.local.",
    "cuda.const.",
    "cuda.grid",
    "cuda.shfl_",
    "cuda.syncthreads_",
)


def _of_function(function: Callable) -> str | None:
    name, module = getattr(function, "__name__", ""), getattr(function, "__module__", None) or ""
    owner = type(getattr(function, "__self__", None)).__module__
    if "random" in module or "random" in owner:
        return f"CUDA has no random.{name}. Use uniform or normal from labkit_kernels.random."
    if name == "mark_try_block":
        return "On a GPU, a kernel cannot use `try`. Test for the case with `if`."
    if isinstance(function, np.ufunc) and name not in _CUDA_UFUNCS.split():
        instead = _INSTEAD.get(name) or (f"math.{name}" if hasattr(math, name) else "the math module")
        return f"CUDA has no np.{name}. Use {instead}."
    if function in _MISSING or module.startswith("numpy.linalg"):
        prefix = module.replace("numpy", "np") + "." if module.startswith(("numpy", "math")) else ""
        return f"CUDA has no {prefix}{name}. Use {_MISSING.get(function, 'a loop')}."
    return None


def _of_builtin(function: Callable, given: list[types.Type]) -> str | None:
    if function is float and given == [types.boolean]:
        return "On a GPU, float() takes no bool. Use numba.float32() or numba.float64()."
    if function is bool and given == [types.float16]:
        return "On a GPU, a float16 is neither true nor false. Compare it with 0."
    if function in (min, max) and types.boolean in given and len(set(given)) > 1:
        return f"On a GPU, {function.__name__} cannot mix a bool with numbers. Put int() around it."
    return None


def _of_call(typed: Typed, call: ir.Expr) -> str | None:
    function, signature = typed.typemap[call.func.name], typed.calltypes[call]
    if isinstance(function, Named):
        if call.kws and not function.name.startswith(_TAKE_KEYWORDS) and not function.name.endswith("_sync"):
            return f"On a GPU, {function.name} takes no keywords. Pass its arguments by position."
    elif isinstance(function, DeviceFunction):
        callee, name = signature.callee, function.name
        if callee.is_users and not python_function(callee.source) and not overloads_of(callee.source):
            return f"{name} is a plain Python function. Decorate it with @cuda.jit(device=True)."
        if isinstance(callee.result, types.Array) and not callee.inlined and _returns_new_array(callee):
            return f'{name} returns an array that is not one of its arguments. Give it inline="always".'
    elif isinstance(function, types.BoundFunction):
        if isinstance(function.this, types.Array) and (method := method_name(function)) in _MISSING_METHODS:
            return f"On a GPU, an array has no {method}(). Use a loop."
    elif isinstance(function, types.Function):
        given = [types.unliteral(typed.typemap[variable.name]) for variable in call.args]
        return _of_builtin(function.typing_key, given) or _of_function(function.typing_key)
    return None


def _returns_new_array(typed: Typed) -> bool:
    casts = [expr for block in typed.form.blocks.values() for expr in block.find_exprs("cast")]
    return python_function(typed.source) is not None and any(
        cast.value.name not in typed.form.arg_names for cast in casts
    )


def _of_index(kind: types.Type) -> str | None:
    if any(isinstance(part, types.Optional) for part in parts_of(kind)):
        return "On a GPU, only an atomic takes an index that might be None. Return -1 for no index."
    return None


def of_statement(typed: Typed, statement: ir.Stmt) -> str | None:
    if isinstance(statement, ir.SetItem):
        return _of_index(typed.typemap[statement.index.name])
    if not (isinstance(statement, ir.Assign) and isinstance(expr := statement.value, ir.Expr)):
        return None
    if expr.op == "call":
        return _of_call(typed, expr)
    if expr.op == "inplace_binop" and isinstance(typed.typemap[expr.lhs.name], types.Array):
        return "On a GPU, an operator takes single numbers and not whole arrays. Use a loop."
    if expr.op in ("getitem", "static_getitem", "exhaust_iter") and typed.typemap[expr.value.name] == DIM3:
        return "On a GPU, threadIdx and its like are not tuples. Use .x, .y and .z."
    return _of_index(typed.typemap[expr.index.name]) if expr.op == "getitem" else None
