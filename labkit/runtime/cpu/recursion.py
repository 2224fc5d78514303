"""Recursive device functions. They cannot be widened, so a warp calls them for one lane after another."""

from llvmlite import ir
from llvmlite.ir import Function, IRBuilder

from labkit.runtime.cpu.state import Thread
from labkit.runtime.cpu.warps import RECURSIVE

# The registers in which a thread differs from its block.
_OWN = ("threadIdx.x", "threadIdx.y", "threadIdx.z", "rank", "returned_locals")


def _define(like: Function, stem: str, attribute: str, *more: ir.Type) -> IRBuilder:
    kind = ir.FunctionType(like.ftype.return_type, [*like.ftype.args, *more])
    function = Function(like.module, kind, like.module.get_unique_name(stem))
    function.attributes.add(attribute)
    return IRBuilder(function.append_basic_block())


def called_by_a_lane(function: Function) -> Function:
    """A stand-in that hands on a thread's registers by value. By address, they would all be varying."""
    near = _define(function, "labkit.by_a_lane", "alwaysinline")
    result, pointer, *args = near.function.args
    caller = Thread(near, pointer)
    own = [caller[name] for name in _OWN]
    far = _define(function, RECURSIVE, "noinline", *(value.type for value in own))
    near.ret(
        near.call(far.function, [result, near.bitcast(caller["block_registers"], pointer.type), *args, *own])
    )

    result, block, *rest = far.function.args
    thread = Thread(far, block).copy()
    for name, value in zip(_OWN, rest[len(args) :], strict=True):
        thread[name] = value
    far.ret(far.call(function, [result, far.bitcast(thread.pointer, block.type), *rest[: len(args)]]))
    return near.function
