"""`math`'s elementary functions as plain arithmetic, so that they widen to a warp like any other code.

Each is at least as exact as CUDA documents its own to be, and treats NaN, infinities and zeros as C does.
"""

from collections.abc import Callable

from llvmlite import ir

from labkit.runtime.cpu.builtins.elementary import algebra, exponentials, logarithms, trigonometry
from labkit.runtime.cpu.builtins.elementary.numbers import DOUBLE, SINGLE, Term
from labkit.runtime.cpu.machine_code import has_feature

FORMULAS: dict[str, Callable[..., Term]] = {
    name: getattr(module, name)
    for module, names in [
        (algebra, "fmod mod hypot"),
        (exponentials, "exp exp2 expm1 sinh cosh tanh erf erfc"),
        (logarithms, "log log1p log2 log10 pow"),
        (trigonometry, "sin cos tan asin acos atan atan2"),
    ]
    for name in names.split()
}


def has(name: str) -> bool:
    """The formulas rest on fused multiply-adds. Without that instruction, the C library is much quicker."""
    return name in FORMULAS and has_feature("fma")


def emit(builder: ir.IRBuilder, name: str, *values: ir.Value) -> ir.Value:
    """A call of the formula. In a function of its own, it does not get the kernel's fast-math flags."""
    precision = SINGLE if values[0].type == SINGLE.real else DOUBLE
    symbol = f"labkit.math.{name}.{precision.name}"
    if symbol not in builder.module.globals:
        kind = ir.FunctionType(precision.real, [precision.real] * len(values))
        function = ir.Function(builder.module, kind, symbol)
        function.linkage = "internal"
        function.attributes.add("alwaysinline")
        body = ir.IRBuilder(function.append_basic_block())
        body.ret(FORMULAS[name](*(Term(body, precision, argument) for argument in function.args)).value)
    return builder.call(builder.module.globals[symbol], values)
