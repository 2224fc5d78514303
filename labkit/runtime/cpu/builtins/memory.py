"""Shared, local and constant arrays, atomics and fences."""

import functools
import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from labkit.runtime.cpu.accesses import checked, with_memory_number
from labkit.runtime.cpu.builtins.table import BUILTINS, builtin, concrete
from labkit.runtime.cpu.complaints import Complaint, described, listed
from labkit.runtime.cpu.kinds import Native
from labkit.runtime.cpu.state import I8, I64, Allocation, Launch, Row
from labkit.runtime.geometry import MAX_SHARED_BYTES
from labkit.runtime.numba_internals import array_value, cgutils, parse_dtype, populate_array, variable_name

# Local arrays live on a worker's stack, which is as small as 1 MiB on Windows.
MAX_LOCAL_BYTES = 128 * 1024
_MAX_LOCAL_BYTES_IN_ALL = 512 * 1024
# Static shared memory that no GPU has still runs here, up to this size.
_MAX_INVALID_SHARED_BYTES = 16 * 2**20
# Unset memory holds these bytes: NaN as a float, -1 as an integer. Larger local arrays are not marked.
UNSET, _MAX_MARKED_BYTES = 0xFF, 256


def _array_request(path: str, shape: Any, dtype: Any, alignment: Any) -> tuple[list[int], Any, int]:
    extents = list(shape) if isinstance(shape, types.BaseTuple) else [shape]
    if not all(isinstance(extent, types.IntegerLiteral) for extent in extents):
        dynamic = " For a size that the launch chooses, use shape 0 and shared_bytes." * ("shared" in path)
        raise Complaint(
            f"{path} needs a constant shape: integers, or global variables that hold them.{dynamic}"
        )
    element = parse_dtype(dtype)
    if not isinstance(element, types.Number | types.Boolean | types.Record):
        raise Complaint(f"{path} needs a dtype such as numba.float32, but got {described(dtype)}.")
    boundary = getattr(alignment, "literal_value", 16 if alignment in (None, types.none) else 0)
    if not isinstance(boundary, int) or boundary < 8 or boundary & (boundary - 1):
        raise Complaint(f"The alignment of {path} must be a constant power of 2, and at least 8.")
    sizes = [extent.literal_value for extent in extents]
    if min(sizes, default=1) <= 0 and not (sizes == [0] and "shared" in path):
        raise Complaint(f"{path} needs sizes of at least 1, but got {tuple(sizes)}.")
    return sizes, element, boundary


def _itemsize(code: Any, element: Any) -> int:
    return code.context.get_abi_sizeof(code.context.get_data_type(element))


def _array_at(code: Any, kind: Any, data: Any, shape: list[Any], sizes: list[int], number: int) -> Any:
    itemsize, array = _itemsize(code, kind.dtype), code.context.make_array(kind)(code.context, code.builder)
    strides = [I64(itemsize * math.prod(sizes[axis + 1 :])) for axis in range(len(sizes))]
    data = code.builder.bitcast(data, array.data.type)
    populate_array(array, data=data, shape=shape, strides=strides, itemsize=itemsize, meminfo=None)
    if not code.recording:
        return array_value(array)
    code.log(Row.ALLOCATE, code.builder.ptrtoint(data, I64), I64(number))
    return with_memory_number(code, kind, array_value(array), number)


@builtin("cuda.shared.array")
def _shared_array(shape: Any, dtype: Any, alignment: Any = None) -> Native:
    sizes, element, boundary = _array_request("cuda.shared.array", shape, dtype, alignment)
    kind, dynamic = types.Array(element, len(sizes), "C"), sizes == [0]

    def generate(code: Any, *_: Any) -> Any:
        program, facts, itemsize = code.program, code.program.facts, _itemsize(code, element)
        # As on a GPU, all calls of a device function share its array, unless it is inlined.
        key = code.path if code.typed.inlined else id(code.statement)
        if key not in program.numbers:
            start = None if dynamic else facts.shared_bytes + -facts.shared_bytes % min(boundary, 64)
            name = code.assigned_name() or "shared"
            program.numbers[key] = program.allocate(Allocation(name, "shared", tuple(sizes), itemsize, start))
            if start is not None:
                facts.shared_bytes = start + math.prod(sizes) * itemsize
                _check_shared_size(code, facts.shared_bytes)
        number = program.numbers[key]
        if dynamic:
            count = code.builder.udiv(code.thread.setting(Launch.shared_bytes), I64(itemsize))
            return _array_at(code, kind, code.thread["dynamic_shared"], [count], sizes, number)
        data = code.builder.gep(code.thread["shared"], [I64(facts.allocations[number - 1].start)])
        return _array_at(code, kind, data, [I64(size) for size in sizes], sizes, number)

    return Native(kind, [], generate, cooperates=True)


def _check_shared_size(code: Any, total: int) -> None:
    reason = (
        f"This brings a block's shared memory to {total:,} bytes, but a GPU allows {MAX_SHARED_BYTES:,}. "
        "Use smaller tiles."
    )
    if total > _MAX_INVALID_SHARED_BYTES:
        raise Complaint(reason)
    if total > MAX_SHARED_BYTES:
        code.program.reject(reason, code.users_site())


@builtin("cuda.local.array")
def _local_array(shape: Any, dtype: Any, alignment: Any = None) -> Native:
    sizes, element, boundary = _array_request("cuda.local.array", shape, dtype, alignment)
    kind = types.Array(element, len(sizes), "C")

    def generate(code: Any, *_: Any) -> Any:
        facts, itemsize = code.program.facts, _itemsize(code, element)
        size = math.prod(sizes) * itemsize
        facts.local_bytes += size
        if size > MAX_LOCAL_BYTES or facts.local_bytes > _MAX_LOCAL_BYTES_IN_ALL:
            raise Complaint(
                f"cuda.local.array holds 1 to {MAX_LOCAL_BYTES:,} bytes on the CPU, and all of a kernel's "
                f"{_MAX_LOCAL_BYTES_IN_ALL:,}, but this one needs {size:,}."
            )
        data = cgutils.alloca_once(
            code.builder, ir.ArrayType(code.context.get_data_type(element), math.prod(sizes))
        )
        data.align = min(boundary, 64)
        # LLVM may do anything with a value that it knows to be unset, even drop its bounds check.
        if code.recording or size <= _MAX_MARKED_BYTES:
            cgutils.memset(code.builder, data, I64(size), I8(0 if code.recording else UNSET))
        name = code.assigned_name() or "local"
        number = code.program.allocate(Allocation(name, "local", tuple(sizes), itemsize, 0))
        return _array_at(code, kind, data, [I64(size) for size in sizes], sizes, number)

    return Native(kind, [], generate)


@builtin("cuda.const.array_like")
def _constant_array(ndarray: Any) -> Native:
    return Native(ndarray, [ndarray], lambda code, array: array)


def _fence(code: Any, _: Any) -> None:
    code.builder.fence("seq_cst")


for _scope in ("", "_block", "_system"):
    concrete(f"cuda.threadfence{_scope}", [types.none()], _fence)
concrete("cuda.nanosleep", [types.none(types.uint32)], lambda code, _, nanoseconds: None)


def _exchange_if(comparison: str) -> Callable[..., Any]:
    """A float maximum or minimum that never replaces a NaN and never stores one, as numba-cuda's does."""

    def update(builder: Any, pointer: Any, value: Any) -> Any:
        bits = ir.IntType(32 if isinstance(value.type, ir.FloatType) else 64)
        pointer = builder.bitcast(pointer, bits.as_pointer())
        look, swap, done = (builder.append_basic_block(name) for name in ("look", "swap", "done"))
        builder.branch(look)
        builder.position_at_end(look)
        old_bits = builder.load_atomic(pointer, "monotonic", bits.width // 8)
        old = builder.bitcast(old_bits, value.type)
        builder.cbranch(builder.fcmp_ordered(comparison, value, old), swap, done)
        builder.position_at_end(swap)
        outcome = builder.cmpxchg(pointer, old_bits, builder.bitcast(value, bits), "monotonic", "monotonic")
        builder.cbranch(builder.extract_value(outcome, 1), done, look)
        builder.position_at_end(done)
        return old

    return update


def _compare_and_swap(builder: Any, pointer: Any, old: Any, value: Any) -> Any:
    return builder.extract_value(builder.cmpxchg(pointer, old, value, "seq_cst", "seq_cst"), 0)


# LLVM's operation for (signed, unsigned, floating) elements. None where CUDA has none.
_ATOMICS: dict[str, tuple[Any, Any, Any]] = {
    "add": ("add", "add", "fadd"),
    "sub": ("sub", "sub", "fsub"),
    "max": ("max", "umax", _exchange_if(">")),
    "min": ("min", "umin", _exchange_if("<")),
    "nanmax": ("max", "umax", "fmax"),
    "nanmin": ("min", "umin", "fmin"),
    "and_": ("and", "and", None),
    "or_": ("or", "or", None),
    "xor": ("xor", "xor", None),
    "exch": ("xchg", "xchg", None),
    "inc": (None, "uinc_wrap", None),
    "dec": (None, "udec_wrap", None),
    "cas": (_compare_and_swap, _compare_and_swap, None),
}


def _atomic(name: str, array: Any, index: Any, *operands: Any) -> Native:
    path = f"cuda.atomic.{name}"
    if not isinstance(array, types.Array) or operands[-1] is None:
        shown = "old, value" if name == "cas" else "value"
        raise Complaint(
            f"{path} takes (array, index, {shown}), but got "
            f"({listed(kind for kind in (array, index, *operands) if kind is not None)}). "
            "Pass the array and the index apart: `table, i`, not `table[i]`."
        )
    element, rejected = array.dtype, ""
    column = 2 if isinstance(element, types.Float) else 0 if getattr(element, "signed", False) else 1
    operation = _ATOMICS[name][column]
    if not (isinstance(element, types.Integer | types.Float) and element.bitwidth >= 32 and operation):
        raise Complaint(f"{path} does not take {described(element)} arrays, here or on a GPU.")
    if not array.mutable:
        raise Complaint(f"{path} cannot change a read-only array.")
    if isinstance(index, types.BaseTuple):
        fits = len(index) == array.ndim and all(isinstance(part, types.Integer) for part in index)
        if array.ndim < 2:
            rejected = f"On a GPU, {path} takes a 1-D array and a plain integer, or more axes and a tuple."
    else:
        fits = array.ndim == 1 and isinstance(
            getattr(index, "type", index), types.Integer | types.Float | types.Boolean
        )
    if not fits:
        raise Complaint(f"{path} needs {array.ndim} integer indices, but got {listed([index])}.")
    if unfit := [
        kind
        for kind in operands
        if not isinstance(getattr(kind, "type", kind), types.Integer | types.Float | types.Boolean)
    ]:
        raise Complaint(f"{path} needs a single number as its value, but got {listed(unfit)}.")
    index_type = (
        types.UniTuple(types.int64, array.ndim) if isinstance(index, types.BaseTuple) else types.int64
    )

    def generate(code: Any, values: Any, position: Any, *numbers: Any) -> Any:
        builder, context = code.builder, code.context

        def update() -> Any:
            indices = (
                [position]
                if index_type == types.int64
                else cgutils.unpack_tuple(builder, position, array.ndim)
            )
            view = context.make_array(array)(context, builder, values)
            pointer = cgutils.get_item_pointer(context, builder, array, view, indices, wraparound=True)
            code.log_access(Row.ATOMIC, element, pointer)
            if callable(operation):
                return operation(builder, pointer, *numbers)
            return builder.atomic_rmw(operation, pointer, *numbers, "monotonic")

        name = variable_name(code.operands(code.statement.value)[0])
        return checked(code, "atomic", name, (array, index_type), (values, position), element, update)

    return Native(element, [array, index_type, *[element] * len(operands)], generate, rejected=rejected)


def _with_one_value(name: str, ary: Any, idx: Any, val: Any = None) -> Native:
    return _atomic(name, ary, idx, val)


BUILTINS.update({f"cuda.atomic.{name}": functools.partial(_with_one_value, name) for name in _ATOMICS})


@builtin("cuda.atomic.cas")
def _cas(ary: Any, idx: Any, old: Any, val: Any = None) -> Native:
    return _atomic("cas", ary, idx, old, val)


@builtin("cuda.atomic.compare_and_swap")
def _cas_first(ary: Any, old: Any, val: Any) -> Native:
    cas = _atomic("cas", ary, types.int64, old, val)
    return Native(
        cas.return_type,
        [ary, *cas.args[2:]],
        lambda code, array, *numbers: cas.generate(code, array, I64(0), *numbers),
    )
