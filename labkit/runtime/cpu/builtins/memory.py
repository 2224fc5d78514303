"""Shared, local and constant arrays."""

import math

from llvmlite import ir
from llvmlite.ir import Value
from numba import types

from labkit.base.numba_internals.compiler import array_value, cgutils, contiguous_array, parse_dtype
from labkit.base.numba_internals.lowering import parts_of
from labkit.runtime.cpu.builtins.table import builtin
from labkit.runtime.cpu.complaints import Complaint, described
from labkit.runtime.cpu.emitter import Emitter
from labkit.runtime.cpu.kinds import Native
from labkit.runtime.cpu.state import I8, I64, Control, DeclaredArray
from labkit.runtime.geometry import MAX_SHARED_BYTES

# Local arrays live on a worker's stack, which is as small as 1 MiB on Windows.
MAX_LOCAL_BYTES = 128 * 1024
_MAX_LOCAL_BYTES_IN_ALL = 512 * 1024
# Static shared memory that no GPU has still runs here, up to this size.
_MAX_INVALID_SHARED_BYTES = 16 * 2**20
# Unset memory holds these bytes: NaN as a float, -1 as an integer.
UNSET = 0xFF


def _array_request(
    path: str, shape: types.Type, dtype: types.Type, alignment: types.Type
) -> tuple[list[int], types.Type, int]:
    extents = parts_of(shape)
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


def _array_at(code: Emitter, kind: types.Array, data: Value, shape: list[Value], number: int) -> Value:
    array = array_value(contiguous_array(code.context, code.builder, kind, data, shape))
    return code.hooks.allocated(kind, array, number) if code.hooks else array


@builtin("cuda.shared.array")
def _shared_array(shape: types.Type, dtype: types.Type, alignment: types.Type | None = None) -> Native:
    sizes, element, boundary = _array_request("cuda.shared.array", shape, dtype, alignment)
    kind, dynamic = types.Array(element, len(sizes), "C"), sizes == [0]

    def generate(code: Emitter, *_: Value) -> Value:
        unit, facts, itemsize = code.unit, code.unit.facts, code.itemsize(element)
        # As on a GPU, all calls of a device function share its array, unless it is inlined.
        key = code.path if code.typed.inlined else id(code.statement)
        if key not in unit.shared_arrays:
            start = None if dynamic else facts.shared_bytes + -facts.shared_bytes % min(boundary, 64)
            name = code.assigned_name() or "shared"
            unit.shared_arrays[key] = unit.allocate(
                DeclaredArray(name, "shared", tuple(sizes), itemsize, start)
            )
            if start is not None:
                facts.shared_bytes = start + math.prod(sizes) * itemsize
                _check_shared_size(code, facts.shared_bytes)
        number = unit.shared_arrays[key]
        if dynamic:
            count = code.builder.udiv(code.thread.setting(Control.shared_bytes), I64(itemsize))
            return _array_at(code, kind, code.thread["dynamic_shared"], [count], number)
        data = code.builder.gep(code.thread["shared"], [I64(facts.allocations[number - 1].start)])
        return _array_at(code, kind, data, [I64(size) for size in sizes], number)

    return Native(kind, [], generate, cooperates=True)


def _check_shared_size(code: Emitter, total: int) -> None:
    reason = (
        f"This brings a block's shared memory to {total:,} bytes, but a GPU allows {MAX_SHARED_BYTES:,}. "
        "Use smaller tiles."
    )
    if total > _MAX_INVALID_SHARED_BYTES:
        raise Complaint(reason)
    if total > MAX_SHARED_BYTES:
        code.unit.reject(reason, code.users_site())


@builtin("cuda.local.array")
def _local_array(shape: types.Type, dtype: types.Type, alignment: types.Type | None = None) -> Native:
    sizes, element, boundary = _array_request("cuda.local.array", shape, dtype, alignment)
    kind = types.Array(element, len(sizes), "C")

    def generate(code: Emitter, *_: Value) -> Value:
        facts, itemsize = code.unit.facts, code.itemsize(element)
        size = math.prod(sizes) * itemsize
        facts.local_bytes += size
        if size > MAX_LOCAL_BYTES or facts.local_bytes > _MAX_LOCAL_BYTES_IN_ALL:
            raise Complaint(
                f"cuda.local.array holds 1 to {MAX_LOCAL_BYTES:,} bytes on the CPU, and all of a kernel's "
                f"{_MAX_LOCAL_BYTES_IN_ALL:,}, but this one needs {size:,}."
            )
        if code.typed.returns_array:  # It may outlive this function, so it lies in the thread's own space.
            data = code.builder.gep(code.thread["returned_locals"], [I64(code.unit.returned_local_bytes)])
            code.unit.returned_local_bytes += size + -size % 64
        else:
            layout = ir.ArrayType(code.context.get_data_type(element), math.prod(sizes))
            with code.builder.goto_entry_block():
                data = code.builder.alloca(layout)
            data.align = min(boundary, 64)
        # LLVM may do anything with a value that it knows to be unset, even drop its bounds check.
        cgutils.memset(code.builder, data, I64(size), I8(UNSET))
        name = code.assigned_name() or "local"
        number = code.unit.allocate(DeclaredArray(name, "local", tuple(sizes), itemsize, 0))
        return _array_at(code, kind, data, [I64(size) for size in sizes], number)

    return Native(kind, [], generate)


@builtin("cuda.const.array_like")
def _constant_array(ndarray: types.Type) -> Native:
    return Native(ndarray, [ndarray], lambda code, array: array)
