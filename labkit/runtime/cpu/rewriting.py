"""Changes to each function as numba has lowered it, before LLVM sees it."""

from llvmlite import ir
from llvmlite.ir import Function, Instruction, IRBuilder, Value

from labkit.base.numba_internals.compiler import allow
from labkit.runtime.cpu.machine_code import has_feature
from labkit.runtime.cpu.state import I64, declare
from labkit.runtime.cpu.warps import WRAPPED

# What an instruction is called if its promise not to overflow is true.
NEVER_WRAPS = "labkit.never_wraps"
_REALS = {"float": "f32", "double": "f64"}


def _instructions(function: Function, *names: str) -> list[Instruction]:
    return [found for block in function.blocks for found in block.instructions if _is_plain(found, *names)]


def _is_plain(value: Value, *names: str) -> bool:
    return isinstance(value, Instruction) and value.opname in names and not getattr(value, "flags", None)


def _before(instruction: Instruction) -> IRBuilder:
    builder = IRBuilder()
    builder.position_before(instruction)
    builder.debug_metadata = instruction.metadata.get("dbg")
    return builder


def fuse(function: Function, is_fast: bool) -> None:
    """Fuse each `a * b + c`, as CUDA does unless told not to. Its fast mode still has NaN and infinity.

    Left to LLVM, what is fused would depend on the code around it, and a warp would round unlike a thread.
    """
    for addition in _instructions(function, "fadd", "fsub") if has_feature("fma") else ():
        products = [operand for operand in addition.operands if _is_plain(operand, "fmul")]
        if products and (suffix := _REALS.get(str(kind := addition.type))):
            builder, (left, right), factors = _before(addition), addition.operands, [*products[0].operands]
            terms = [*factors, right if products[0] is left else left]
            if addition.opname == "fsub":
                negated = 2 if products[0] is left else 0
                terms[negated] = builder.fneg(terms[negated])
            fused = builder.call(declare(builder, f"llvm.fma.{suffix}", kind, kind, kind, kind), terms)
            # Adding -0.0 changes nothing, and the instruction's users need not be found.
            addition.opname, addition.operands = "fadd", (fused, kind(-0.0))
    if is_fast:
        # With "arcp" too, LLVM would estimate 1 / sqrt(x), and make NaN of it at 0 and at infinity.
        allow(function, ["contract", "afn", "nsz", "reassoc"])


def let_integers_wrap(function: Function) -> None:
    """numba promises LLVM that signed arithmetic never overflows, but hashes and generators rely on it."""
    for instruction in (found for block in function.blocks for found in block.instructions):
        if instruction.opname in ("add", "sub", "mul") and not instruction.name.startswith(NEVER_WRAPS):
            instruction.flags = []


def mark_wraparounds(function: Function) -> None:
    """Hide the sum in `index + size if index < 0 else index`, so that widening can tell that it is rare."""
    for choice in _instructions(function, "select"):
        test, total, index = choice.operands
        if not (_is_plain(test, "icmp") and _is_plain(total, "add") and index.type == I64):
            continue
        others = [operand for operand in total.operands if operand is not index]
        is_sign_test = test.op == "slt" and test.operands[0] is index and _is_zero(test.operands[1])
        if is_sign_test and len(others) == 1:
            builder = _before(total)
            total.operands = builder.call(declare(builder, WRAPPED, I64, I64, I64), [index, *others]), I64(0)


def _is_zero(value: Value) -> bool:
    return isinstance(value, ir.Constant) and not value.constant
