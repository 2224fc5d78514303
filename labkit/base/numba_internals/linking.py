"""A device function with a shared array that several functions may call.

numba-cuda hands the linker a function once for each caller. It marks the functions as mergeable but not their
shared arrays, so the link fails with "symbol multiply defined".
"""

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.extending import intrinsic

from labkit.base.numba_internals.compiler import CPUContext, Intrinsic, Signature

_SHARED_ADDRESS_SPACE = 3


@intrinsic
def merge_shared_arrays(typing_context: object) -> Intrinsic:
    """Let the linker merge the copies of the shared arrays that the calling function has made so far."""

    def generate(context: CPUContext, builder: IRBuilder, signature: Signature, args: list[Value]) -> Value:
        for value in builder.module.global_values:
            if isinstance(value, ir.GlobalVariable) and value.addrspace == _SHARED_ADDRESS_SPACE:
                value.linkage = "linkonce_odr"
        return context.get_dummy_value()

    return types.none(), generate
