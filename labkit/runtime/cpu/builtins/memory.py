"""Shared, local and constant arrays."""

import math
from typing import Any

from llvmlite import ir
from numba import types

from labkit.base.numba_internals.compiler import array_value, cgutils, parse_dtype, populate_array
from labkit.runtime.cpu.accesses import with_memory_number
from labkit.runtime.cpu.builtins.table import builtin
from labkit.runtime.cpu.complaints import Complaint, described
from labkit.runtime.cpu.kinds import Native
from labkit.runtime.cpu.state import I8, I64, Allocation, Launch, Row
from labkit.runtime.geometry import MAX_SHARED_BYTES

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
        if code.typed.returns_array:  # It may outlive this function, so it lies in the thread's own space.
            data = code.builder.gep(code.thread["returned_locals"], [I64(code.program.returned_local_bytes)])
            code.program.returned_local_bytes += size + -size % 64
        else:
            layout = ir.ArrayType(code.context.get_data_type(element), math.prod(sizes))
            data = cgutils.alloca_once(code.builder, layout)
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
