"""CPU versions of the functions that a kernel calls on `cuda` and `math`."""

import math
from typing import Any

import numpy as np
from numba import njit, types
from numba.core.errors import TypingError
from numba.extending import intrinsic

from labkit.runtime.numba_internals import array_value, cgutils, parse_dtype, parse_shape, populate_array

# Local arrays live on a worker's stack, which is as small as 1 MiB on Windows.
MAX_LOCAL_BYTES = 128 * 1024

_ATOMIC_TYPES = (types.int32, types.int64, types.uint32, types.uint64, types.float32, types.float64)

# LLVM's operation for (signed, unsigned, floating) elements. None where CUDA has none.
_ATOMIC_OPERATIONS = {
    "add": ("add", "add", "fadd"),
    "sub": ("sub", "sub", "fsub"),
    "max": ("max", "umax", "fmax"),
    "min": ("min", "umin", "fmin"),
    "nanmax": ("max", "umax", "fmax"),
    "nanmin": ("min", "umin", "fmin"),
    "and_": ("and", "and", None),
    "or_": ("or", "or", None),
    "xor": ("xor", "xor", None),
    "exch": ("xchg", "xchg", None),
    "inc": (None, "uinc_wrap", None),
    "dec": (None, "udec_wrap", None),
    "cas": ("cmpxchg", "cmpxchg", None),
}


def _atomic_operation(name: str, array: Any, index: Any) -> str:
    if not isinstance(array, types.Array):
        raise TypingError(f"cuda.atomic.{name} takes (array, index, value), but got {array} as the array.")
    kinds = list(index) if isinstance(index, types.BaseTuple) else [index]
    if len(kinds) != array.ndim or not all(isinstance(kind, types.Integer) for kind in kinds):
        raise TypingError(f"cuda.atomic.{name} needs {array.ndim} integer indices, but got {index}.")
    element = array.dtype
    if element in _ATOMIC_TYPES:
        column = 2 if isinstance(element, types.Float) else 0 if element.signed else 1
        if operation := _ATOMIC_OPERATIONS[name][column]:
            return operation
    raise TypingError(f"cuda.atomic.{name} does not take {element} arrays, here or on a GPU.")


def _element_pointer(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    array_type, index_type = signature.args[:2]
    if isinstance(index_type, types.BaseTuple):
        parts = list(zip(index_type, cgutils.unpack_tuple(builder, args[1]), strict=True))
    else:
        parts = [(index_type, args[1])]
    indices = [context.cast(builder, value, kind, types.intp) for kind, value in parts]
    array = context.make_array(array_type)(context, builder, args[0])
    return cgutils.get_item_pointer(context, builder, array_type, array, indices, wraparound=True)


def _atomic(name: str) -> Any:
    @intrinsic
    def atomic(typing_context: Any, ary: Any, idx: Any, val: Any) -> Any:
        operation = _atomic_operation(name, ary, idx)

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            pointer = _element_pointer(context, builder, signature, args)
            return builder.atomic_rmw(operation, pointer, args[2], "monotonic")

        return ary.dtype(ary, idx, ary.dtype), generate

    return atomic


@intrinsic
def _cas(typing_context: Any, ary: Any, idx: Any, old: Any, val: Any) -> Any:
    _atomic_operation("cas", ary, idx)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _element_pointer(context, builder, signature, args)
        return builder.extract_value(builder.cmpxchg(pointer, args[2], args[3], "seq_cst", "seq_cst"), 0)

    return ary.dtype(ary, idx, ary.dtype, ary.dtype), generate


@njit
def _compare_and_swap(ary: Any, old: Any, val: Any) -> Any:
    return _cas(ary, 0, old, val)


@intrinsic(prefer_literal=True)
def _local_array(typing_context: Any, shape: Any, dtype: Any) -> Any:
    extents = list(shape) if isinstance(shape, types.BaseTuple) else [shape]
    element = parse_dtype(dtype)
    if element is None or not all(isinstance(extent, types.IntegerLiteral) for extent in extents):
        raise TypingError("cuda.local.array needs a constant shape and a dtype.")
    sizes = [extent.literal_value for extent in extents]
    itemsize = np.dtype(str(element)).itemsize
    if not 0 < math.prod(sizes) * itemsize <= MAX_LOCAL_BYTES:
        raise TypingError(f"cuda.local.array holds 1 to {MAX_LOCAL_BYTES:,} bytes on the CPU, not {sizes}.")
    array_type = types.Array(element, parse_shape(shape), "C")

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = context.make_array(array_type)(context, builder)
        strides = [itemsize * math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
        populate_array(
            array,
            data=cgutils.alloca_once(builder, context.get_data_type(element), size=math.prod(sizes)),
            shape=[context.get_constant(types.intp, size) for size in sizes],
            strides=[context.get_constant(types.intp, stride) for stride in strides],
            itemsize=itemsize,
            meminfo=None,
        )
        return array_value(array)

    return array_type(shape, dtype), generate


@intrinsic
def _fence(typing_context: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.fence("seq_cst")
        return context.get_dummy_value()

    return types.none(), generate


@intrinsic
def _fma(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    real = types.float32 if a == b == c == types.float32 else types.float64
    return real(real, real, real), lambda context, builder, signature, args: builder.fma(*args)


@intrinsic
def _popc(typing_context: Any, x: Any) -> Any:
    if isinstance(x, types.Integer):
        return x(x), lambda context, builder, signature, args: builder.ctpop(args[0])
    return None


def _rounding(name: str) -> Any:
    @intrinsic
    def rounded(typing_context: Any, x: Any) -> Any:
        real = x if isinstance(x, types.Float) else types.float64

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.call(builder.module.declare_intrinsic(f"llvm.{name}", [args[0].type]), args)

        return real(real), generate

    return rounded


ATOMICS = {f"cuda.atomic.{name}": _cas if name == "cas" else _atomic(name) for name in _ATOMIC_OPERATIONS}

CUDA_FUNCTIONS = {
    **ATOMICS,
    "cuda.atomic.compare_and_swap": _compare_and_swap,
    "cuda.local.array": _local_array,
    "cuda.const.array_like": njit(lambda ndarray: ndarray),
    "cuda.selp": njit(lambda predicate, a, b: a if predicate else b),
    "cuda.cbrt": np.cbrt,
    "cuda.fma": _fma,
    "cuda.popc": _popc,
    **{f"cuda.threadfence{scope}": _fence for scope in ("", "_block", "_system")},
}

# On CUDA these return floats, so `table[math.floor(x)]` must fail to compile here too.
MATH_FUNCTIONS = {id(getattr(math, name)): _rounding(name) for name in ("floor", "ceil", "trunc")}
